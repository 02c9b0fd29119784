"""`ranktop watch` as lines: of text, or of JSON."""

from __future__ import annotations

import sys
import time

from msgspec.structs import replace

from ...launchers._store import records, secrets
from ...launchers._store.records import Record
from ...launchers._store.state import AttemptState
from ...probes._findings import Finding
from ...probes._text import name_some, visible
from . import words
from .finding import as_text, headline, sections
from .json_output import print_json
from .plain_output import prefixed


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
            f"{gpu.index}: {'?' if gpu.utilization is None else gpu.utilization}%, "
            + ("?" if gpu.memory_used is None else words.size(gpu.memory_used))
            for gpu in state.all(records.Gpu)
            if rank.rank in (gpu.ranks or ())
        ]
        number = f"{rank.rank}" + (f" (says {rank.claims})" if rank.claims is not None else "")
        shown = ("; ".join(held) or "-", ", ".join(rank.logs or ()) or "-")
        rows.append((number, rank.host, str(rank.pid), rank.state, *shown))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [visible("  ".join(map(str.ljust, row, widths)).rstrip()) for row in rows]
    return lines if rows[1:] else []


def verdict(state: AttemptState, is_moving: bool) -> list[str]:
    lines = [describe(state), *_table(state)]
    found = [finding for finding in state.findings() if not finding.caused_by]
    for finding in found:
        lines += ["", *_explained(finding)]
    if state.end:
        lines += ["", f"{words.GLYPHS['unknown']} It has ended; how, only its launcher knows"]
    elif not is_moving and all(finding.kind == "ranks-unseen" for finding in found):
        told = "No fault found, but it was not seen to move: it rests, starts or has just paused"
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

    def __init__(self, state: AttemptState, as_json: bool) -> None:
        self._state = state
        self._as_json = as_json
        self._secrets = secrets.of_attempt(state.folder)
        self._told: dict[str, tuple[str, str]] = {}

    def print_new(self, names_job: bool) -> None:
        state = self._state
        for record in state.read_new():
            if isinstance(record, records.Output):
                self._print_lines(record, f"{state.folder.run.id} " * names_job)
            elif self._as_json and not isinstance(
                record, records.Run | records.Node | records.Shift
            ):
                _print_json(record, state)
            elif not self._as_json and (lines := self._told_of(record)):
                print("ranktop:", "\n".join(lines))

    def _print_lines(self, output: records.Output, job: str) -> None:
        with open(self._state.folder.path / output.file, "rb") as log:
            log.seek(output.start)
            data = log.read(output.end - output.start).removesuffix(b"\n")
        data = self._secrets.mask_bytes(data)
        if not self._as_json:
            sys.stdout.write(prefixed(replace(output, host=job + output.host), data))
            return
        shared = {"type": "log", "time": output.time, "rank": output.rank, "host": output.host}
        for line in data.decode("utf-8", "replace").split("\n"):
            print_json(
                {**shared, "text": line.removesuffix("\r"), "job": self._state.folder.run.id}
            )

    def _told_of(self, record: Record) -> list[str]:
        job = self._state.folder.run.id
        if isinstance(record, records.Plan):
            return [describe(self._state)]
        if isinstance(record, records.End):
            return [f"{job} has ended; how, only its launcher knows"]
        if isinstance(record, records.Gap):
            return [visible(f"{job}: {words.size(record.bytes)} of a log was skipped")]
        if isinstance(record, records.Rank) and record.state == "unknown":
            return [visible(f"{job}: rank {record.rank} on {record.host} has ended")]
        if not isinstance(record, records.FindingRecord) or self._told.get(record.id) == _standing(
            record
        ):
            return []
        self._told[record.id] = _standing(record)
        if record.status != "open":
            return [visible(f"{job}: no longer so: {record.summary}")]
        head, *rest = _explained(record)
        return [f"{job}: {head}", *rest]


def _standing(finding: Finding) -> tuple[str, str]:
    return finding.severity, finding.status
