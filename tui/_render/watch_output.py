"""`ranktop watch` as lines: of text, or of JSON."""

from __future__ import annotations

import sys
import time

from msgspec.structs import replace

from ...launchers._client.events import Feed, log_head, log_texts
from ...launchers._store import records
from ...launchers._store.records import Record
from ...launchers._store.state import AttemptState
from ...probes._findings import Finding
from ...probes._text import name_some, visible
from . import words
from .finding import as_text, headline, sections
from .json_output import print_json
from .plain_output import prefixed

_HAS_ENDED = "has ended. Only its launcher knows its exit status"


def describe(state: AttemptState) -> str:
    began, plan = state.start, state.plan
    assert began and plan
    shape = words.shape(plan) if plan.world_size else f"no rank yet, {plan.launcher}"
    age = words.duration(state.elapsed(time.time()))
    where = name_some(began.hosts)
    return visible(f"{state.folder.run.id}: {began.command[0]}, {shape}; {where}; {age} old")


def _explained(finding: Finding) -> list[str]:
    head = f"{words.GLYPHS[finding.severity]} {finding.severity}: {headline(finding)}"
    return [head, *as_text(sections(finding, finding.fixes[:1]))]


def _table(state: AttemptState) -> list[str]:
    rows = [("RANK", "HOST", "PID", "STATE", "GPU", "LOG")]
    for rank in state.ranks():
        held = [
            f"{gpu.index}: {words.gpu_use(gpu)}"
            for gpu in state.all(records.Gpu)
            if rank.rank in (gpu.ranks or ())
        ]
        number = f"{rank.rank}" + (f" (says {rank.claims})" if rank.claims is not None else "")
        shown = ("; ".join(held) or "-", ", ".join(rank.logs or ()) or "-")
        rows.append((number, rank.host, str(rank.pid), rank.state, *shown))
    return words.table(rows) if rows[1:] else []


def verdict(state: AttemptState, is_moving: bool) -> list[str]:
    lines = [describe(state), *_table(state)]
    found = [finding for finding in state.findings() if not finding.caused_by]
    for finding in found:
        lines += ["", *_explained(finding)]
    if state.end:
        lines += ["", f"{words.GLYPHS['unknown']} The job {_HAS_ENDED}"]
    elif not is_moving and all(finding.kind == "ranks-unseen" for finding in found):
        told = "No fault found, but no progress either. The job may be idle or still starting"
        lines += ["", f"{words.GLYPHS['unknown']} {told}"]
    elif not found:
        lines += ["", f"{words.GLYPHS['succeeded']} No fault found"]
    return lines


def print_present(state: AttemptState) -> None:
    ranks = state.ranks()
    present: list[Record] = [*state.all(records.Plan), *ranks, *state.all(records.Gpu)]
    for record in present + state.findings():
        _print_json(record, state)


def _print_json(record: Record, state: AttemptState) -> None:
    fields = {name: value for name, value in record.to_json().items() if name != "seq"}
    if isinstance(record, records.Plan) and state.start:
        fields = {name: fields[name] for name in ("time", "launcher", "world_size")}
        fields |= {"type": "job", "script": state.start.command[0], "started": state.start.time}
        fields["nodes"] = [{"host": node.host, "ranks": node.ranks} for node in record.nodes]
    print_json({**fields, "job": state.folder.run.id})


class Follower:
    """Prints what is new in one job."""

    def __init__(self, feed: Feed, as_json: bool) -> None:
        self._feed = feed
        self._job = feed.state.folder.run.id
        self._as_json = as_json
        self._told: dict[str, tuple[str, str]] = {}  # Each finding's severity and status.

    def print_new(self, names_job: bool) -> None:
        for record in self._feed.read_new():
            if isinstance(record, records.Output) and self._as_json:
                for text in log_texts(self._feed.lines(record)):
                    print_json({**log_head(record), "text": text, "job": self._job})
            elif isinstance(record, records.Output):
                host = f"{self._job} " * names_job + record.host
                sys.stdout.write(prefixed(replace(record, host=host), self._feed.lines(record)))
            elif self._as_json and not isinstance(record, records.Run | records.Node):
                _print_json(record, self._feed.state)
            elif not self._as_json and (lines := self._as_lines(record)):
                print("ranktop:", "\n".join(map(visible, lines)))

    def _as_lines(self, record: Record) -> list[str]:
        job = self._job
        match record:
            case records.Plan():
                return [describe(self._feed.state)]
            case records.End():
                return [f"{job} {_HAS_ENDED}"]
            case records.Gap():
                return [f"{job}: {words.size(record.bytes)} of a log was skipped"]
            case records.Rank(state="unknown"):
                return [f"{job}: rank {record.rank} on {record.host} has ended"]
            case records.FindingRecord(severity=severity, status=status):
                if self._told.get(record.id) != (severity, status):
                    self._told[record.id] = severity, status
                    is_open = status == "open"
                    head, *rest = _explained(record) if is_open else [f"resolved: {record.summary}"]
                    return [f"{job}: {head}", *rest]
        return []
