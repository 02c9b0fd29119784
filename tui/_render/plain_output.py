"""`--plain`: the ranks' lines, what happens to them, and a verdict."""

from __future__ import annotations

import re
import shlex
import sys
import time

from msgspec import convert

from ...launchers._client.control import next_job
from ...launchers._spec.job import describe_changes
from ...launchers._store.state import AttemptState, Record
from ...probes._findings import Finding, Fix
from ...probes._text import name_some, visible
from . import outdated, words
from .finding import Section, as_text, headline, sections
from .stop_words import Saving, killed, left_running

_ORDINARY = bytes(range(0x20, 0x7F)) + b"\t\n"
_PLACEHOLDER = re.compile(r"<[\w' ,.@-]+>")


def prefixed(output: Record, data: bytes) -> str:
    tag = f"[{output['host']}:{'launcher' if output['rank'] is None else output['rank']}] "
    text = data.decode("utf-8", "replace")
    if data.translate(None, _ORDINARY):
        text = "\n".join(map(visible, text.split("\n")))
    return tag + text.replace("\n", "\n" + tag) + "\n"


class PlainOutput:
    def __init__(self) -> None:
        self._told: set[tuple[str, str, str]] = set()
        self._unreachable: set[str] = set()
        self._saving = Saving()

    def lines(self, output: Record, data: bytes, _state: AttemptState) -> None:
        sys.stdout.write(prefixed(output, data))

    def note(self, text: str) -> None:
        print(f"ranktop: {visible(text)}")

    def event(self, record: Record, state: AttemptState) -> None:
        kind = record["type"]
        if waiting := words.preparation(record):
            self.note(waiting)
        elif kind == "plan":
            self.note(
                f"{state.folder.run.id}, attempt {state.folder.number}: {words.shape(record)}"
            )
            for change in (state.get("run") or {}).get("changes", ()):
                self.note(f"changed: {change}")
        elif kind == "node" and state.get("plan"):
            self._node(record)
        elif kind == "rank" and record.get("saving"):
            for news in self._saving.news(state):
                self.note(news)
        elif kind == "rank" and record["state"] == "failed":
            self.note(f"rank {record['rank']} on {record['host']} {words.rank_state(record)}")
        elif kind == "gap":
            self.note(outdated.gap(record))
        elif kind == "stale":
            self.note(outdated.stale(record))
        elif kind == "finding" and state.get("plan"):
            self._finding(record, state)
        elif kind == "remembered":
            self.note(words.remembered(record, state.folder.run.id))
        elif kind == "end" and ("error" not in record or state.folder.request.by != "user"):
            print("\n" + "\n".join(verdict(state)))

    def _node(self, node: Record) -> None:
        host = node["host"]
        if node["state"] == "unreachable" and host not in self._unreachable:
            self._unreachable.add(host)
            self.note(f"{host} is out of reach, and its ranks are left running: {node['reason']}")
        elif node["state"] == "connected" and host in self._unreachable:
            self._unreachable.remove(host)
            self.note(f"{host} is back")

    def _finding(self, finding: Record, state: AttemptState) -> None:
        """Tells of each finding once, however many ranks join it."""
        key = (finding["id"], finding["severity"], finding["status"])
        if key in self._told or finding["caused_by"]:
            return
        self._told = {told for told in self._told if told[0] != finding["id"]} | {key}
        label = finding["severity"] if finding["status"] == "open" else "resolved"
        self.note(f"{label}: {finding['summary']} [{finding['kind']}]")
        if finding["kind"] in words.HANGS and finding["status"] == "open" and not state.end:
            # The verdict, which has the evidence and the fix, may be half an hour away.
            print("\n".join(_advice(finding, state)))
        elif finding["id"].startswith("check-") and finding["status"] == "open":
            print("\n".join(_advice(finding, state)))


def verdict(state: AttemptState) -> list[str]:
    end = state.end
    assert end
    outcome = "has an unknown outcome" if end["state"] == "unknown" else end["state"]
    outcome = "was held back by a check" if end.get("held_back") else outcome
    took = words.duration(state.elapsed(time.time()))
    lines = [f"{words.GLYPHS[end['state']]} {state.folder.run.id} {outcome} after {took}"]
    if unconfirmed := end.get("unconfirmed"):
        lines += _field(
            "Unknown", [f"{name_some(unconfirmed)}: out of reach; ranks may be left there"]
        )
    if end["cause"] and "next" in end:
        lines += _field("Cause", [f"{end['cause']['summary']} [{end['cause']['kind']}]"])
    elif end["cause"]:
        lines += explanation(end["cause"], state)
    elif end["state"] == "failed":
        lines += _field("Cause", [f"unknown. See: ranktop logs {state.folder.run.id}"])
    others = [f for f in state.findings() if not f["caused_by"] and f["severity"] != "info"]
    also = [f["summary"] for f in others if not end["cause"] or f["id"] != end["cause"]["id"]]
    lines += _field("Also", also[:3])
    lines += _field("Killed", killed(state))
    lines += _field("Runs on", left_running(state))
    if "next" in end:
        return [*lines, *_field("Next", [end["next"]["reason"]]), ""]
    lines += _field("Gave up", [end["no_retry"]] if "no_retry" in end else [])
    mended = [applied.fix for applied in state.folder.request.fixes if applied.against]
    if end["state"] == "succeeded" and state.folder.number > 1 and mended:
        keep = f"to keep it: ranktop fixes {state.folder.run.id} --save, or --export"
        lines += _field("Fixed by", [*(fix.title for fix in mended), keep])
    run, slurm = state.folder.run, state.folder.job.slurm
    if end["state"] == "failed" and slurm and slurm.keep and run.holds_allocation():
        kept = f"job {slurm.job_id} is kept {slurm.keep:g} s for a retry"
        lines += _field("Slurm", [kept, f"to free it now: ranktop stop {run.id}"])
    return lines


def explanation(record: Record, state: AttemptState) -> list[str]:
    return _field("Cause", [headline(convert(record, Finding))]) + _advice(record, state)


def _advice(record: Record, state: AttemptState) -> list[str]:
    best = state.best_fix(record)
    shown = sections(
        convert(record, Finding),
        [convert(best, Fix)] if best else [],
        lambda _: describe_changes(state.folder.job, next_job(state.folder, best)),
    )
    retry = words.retry_command(state, best if best and best["applicable"] else None)
    return as_text([*shown, Section("Retry", [retry])])


def _field(label: str, lines: list[str]) -> list[str]:
    return as_text([Section(label, lines)])


def plan_lines(plan: Record) -> list[str]:
    lines = [words.shape(plan)]
    if plan["client"]:
        lines += ["", f"here: {' '.join(map(_quoted, plan['client']))}"]
    for node in plan["nodes"]:
        lines += ["", f"{node['host']}, in {node['cwd']}"]
        lines.append(f"  set: {_assignments(node['env'])}")
        lines.append(f"  unless set there: {_assignments(node['default_env'])}")
        for command in node["commands"]:
            who = "launcher" if command["rank"] is None else f"rank {command['rank']}"
            line = [_assignments(command["env"]), *map(_quoted, command["argv"])]
            lines.append(f"  {who}: {' '.join(line).strip()}")
    return [visible(line.replace("\n", "\\n").replace("\r", "\\r")) for line in lines]


def _assignments(env: dict[str, str | None]) -> str:
    return " ".join(
        f"-u {k}" if value is None else f"{k}={_quoted(value)}" for k, value in env.items()
    )


def _quoted(word: str) -> str:
    """What is picked only at the launch stands in <angle brackets>, unquoted."""
    bare = _PLACEHOLDER.sub("x", word)
    return word if bare == "***" or shlex.quote(bare) == bare else shlex.quote(word)
