"""`ranktop watch` as lines: of text, or of JSON."""

from __future__ import annotations

import sys
import time

from msgspec import convert

from ...launchers._store import secrets
from ...launchers._store.state import AttemptState, Record
from ...probes._findings import Finding
from ...probes._text import name_some, visible
from . import words
from .finding import as_text, headline, sections
from .json_output import print_json
from .plain_output import prefixed


def describe(state: AttemptState) -> str:
    began, plan = state.get("run") or {}, state.get("plan") or {}
    shape = words.shape(plan) if plan["world_size"] else f"no rank yet, {plan['launcher']}"
    age = words.duration(state.elapsed(time.time()))
    where = name_some(began["hosts"])
    return visible(f"{state.folder.run.id}: {began['command'][0]}, {shape}; {where}; {age} old")


def _explained(record: Record) -> list[str]:
    finding = convert(record, Finding)
    head = f"{words.GLYPHS[finding.severity]} {finding.severity}: {headline(finding)}"
    return [head, *as_text(sections(finding, finding.fixes[:1]))]


def _table(state: AttemptState) -> list[str]:
    rows = [("RANK", "HOST", "PID", "STATE", "GPU", "LOG")]
    for rank in sorted(state.all("rank"), key=lambda rank: rank["rank"]):
        held = [
            f"{gpu['index']}: {'?' if gpu['utilization'] is None else gpu['utilization']}%, "
            + ("?" if gpu["memory_used"] is None else words.size(gpu["memory_used"]))
            for gpu in state.all("gpu")
            if rank["rank"] in (gpu["ranks"] or ())
        ]
        number = f"{rank['rank']}" + (f" (says {rank['claims']})" if "claims" in rank else "")
        shown = ("; ".join(held) or "-", ", ".join(rank["logs"]) or "-")
        rows.append((number, rank["host"], str(rank["pid"]), rank["state"], *shown))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [visible("  ".join(map(str.ljust, row, widths)).rstrip()) for row in rows]
    return lines if rows[1:] else []


def verdict(state: AttemptState, is_moving: bool) -> list[str]:
    lines = [describe(state), *_table(state)]
    found = [finding for finding in state.findings() if not finding["caused_by"]]
    for finding in found:
        lines += ["", *_explained(finding)]
    if state.end:
        lines += ["", f"{words.GLYPHS['unknown']} It has ended; how, only its launcher knows"]
    elif not is_moving and all(finding["kind"] == "ranks-unseen" for finding in found):
        told = "No fault found, but it was not seen to move: it rests, starts or has just paused"
        lines += ["", f"{words.GLYPHS['unknown']} {told}"]
    elif not found:
        lines += ["", f"{words.GLYPHS['succeeded']} No fault found"]
    return lines


def print_present(state: AttemptState) -> None:
    ranks = sorted(state.all("rank"), key=lambda rank: rank["rank"])
    for record in (*state.all("plan"), *ranks, *state.all("gpu"), *state.findings()):
        _print_json(record, state)


def _print_json(record: Record, state: AttemptState) -> None:
    if record["type"] == "plan":
        began = state.get("run") or {}
        nodes = [{"host": node["host"], "ranks": node["ranks"]} for node in record["nodes"]]
        about = {"script": began["command"][0], "started": began["time"], "nodes": nodes}
        record = {**record, "type": "job", **about}
    print_json({**{k: v for k, v in record.items() if k != "seq"}, "job": state.folder.run.id})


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
            if record["type"] == "output":
                self._print_lines(record, f"{state.folder.run.id} " * names_job)
            elif self._as_json and record["type"] not in ("run", "node", "shift"):
                _print_json(record, state)
            elif not self._as_json and (lines := self._told_of(record)):
                print("ranktop:", "\n".join(lines))

    def _print_lines(self, output: Record, job: str) -> None:
        with open(self._state.folder.path / output["file"], "rb") as log:
            log.seek(output["start"])
            data = log.read(output["end"] - output["start"]).removesuffix(b"\n")
        data = self._secrets.mask_bytes(data)
        if not self._as_json:
            sys.stdout.write(prefixed({**output, "host": job + output["host"]}, data))
            return
        shared = {"type": "log", **{name: output[name] for name in ("time", "rank", "host")}}
        for line in data.decode("utf-8", "replace").split("\n"):
            _print_json({**shared, "text": line.removesuffix("\r")}, self._state)

    def _told_of(self, record: Record) -> list[str]:
        kind, job = record["type"], self._state.folder.run.id
        if kind == "plan":
            return [describe(self._state)]
        if kind == "end":
            return [f"{job} has ended; how, only its launcher knows"]
        if kind == "gap":
            return [visible(f"{job}: {words.size(record['bytes'])} of a log was skipped")]
        if kind == "rank" and record["state"] == "unknown":
            return [visible(f"{job}: rank {record['rank']} on {record['host']} has ended")]
        if kind != "finding" or self._told.get(record["id"]) == _standing(record):
            return []
        self._told[record["id"]] = _standing(record)
        if record["status"] != "open":
            return [visible(f"{job}: no longer so: {record['summary']}")]
        head, *rest = _explained(record)
        return [f"{job}: {head}", *rest]


def _standing(finding: Record) -> tuple[str, str]:
    return finding["severity"], finding["status"]
