"""Divides an attempt's time among queued, starting, running and stalled, record by record."""

from __future__ import annotations

from collections.abc import Iterable

from .. import records
from ..records import FindingRecord, RankLoad, Record, Timeline

TURNING = (
    records.Run, records.Allocation, records.GpuChoice, records.Plan, FindingRecord,
    records.FirstStep, records.Stopping, records.End,
)  # fmt: skip


def follow(line: Timeline, record: Record, loads: Iterable[RankLoad] = ()) -> None:
    match record:
        case records.Run() if not line.since:
            line.since, line.doing = record.time, "starting"
        case records.Allocation() | records.GpuChoice() if line.doing in ("queued", "starting"):
            is_queued = record.state in ("pending", "waiting")
            _turn(line, "queued" if is_queued else "starting", record.time)
        case records.Plan() if line.doing in ("queued", "starting"):
            _turn(line, "running", record.time)
        case records.FirstStep():  # Only now is it known that the ranks were still starting.
            _turn(line, line.doing, record.time)
            line.seconds["starting"] = sum(line.seconds.pop(p, 0) for p in ("starting", "running"))
        case FindingRecord() if not line.is_ending:
            _follow_hang(line, record, loads)
        case records.Stopping():  # A hang that a stop ends lasts until the ranks are gone.
            line.is_ending = True
        case records.End():
            _turn(line, "", record.time)


def _follow_hang(line: Timeline, finding: FindingRecord, loads: Iterable[RankLoad]) -> None:
    is_open = finding.status == "open" and (finding.is_hang or finding.kind == "at-breakpoint")
    (line.hangs.add if is_open else line.hangs.discard)(finding.id)
    if line.hangs and line.doing == "running":  # It began when the last rank stopped moving.
        still_for = min((load.still_for for load in loads if load.still_for is not None), default=0)
        _turn(line, "stalled", finding.time - still_for)
    elif not line.hangs and line.doing == "stalled":
        _turn(line, "running", finding.time)


def _turn(line: Timeline, doing: str, at: float) -> None:
    line.seconds = seconds_until(line, at)
    line.doing, line.since = doing, max(at, line.since)


def seconds_until(line: Timeline, now: float) -> dict[str, float]:
    if not line.doing:
        return line.seconds
    return line.seconds | {line.doing: line.seconds.get(line.doing, 0) + max(0, now - line.since)}


def of_latest(latest: Iterable[Record]) -> Timeline:
    """For a snapshot that has none. It lacks the hangs that were resolved."""
    line = Timeline()
    for record in sorted(latest, key=lambda record: record.time):
        if isinstance(record, records.Allocation) and line.doing == "starting" and not line.seconds:
            line.doing = "queued"
        follow(line, record)
    return line
