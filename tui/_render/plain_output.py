"""`--plain`: the ranks' lines, what happens to them, and a verdict."""

from __future__ import annotations

import re
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Iterator

from ...launchers._client.control import next_job
from ...launchers._spec.job import describe_changes
from ...launchers._store import records
from ...launchers._store.records import Record
from ...launchers._store.state import AttemptState
from ...probes._bars import Redraws
from ...probes._findings import Finding, Variables
from ...probes._kinds import kind_of
from ...probes._text import name_some, visible
from . import outdated, words
from .finding import Section, as_text, headline, sections
from .stop_words import Saving, killed, left_running
from .sync_words import own_folders

_ORDINARY = bytes(range(0x20, 0x7F)) + b"\t\n"
_BACKLOG_EVERY = 30
_PLACEHOLDER = re.compile(r"<[\w' ,.@-]+>")


def _prefixed(output: records.Output, data: bytes) -> str:
    tag = f"[{output.host}:{'launcher' if output.rank is None else output.rank}] "
    if data.translate(None, _ORDINARY):
        return "".join(f"{tag}{visible(n)}\n" for n in data.decode("utf-8", "replace").split("\n"))
    head = tag.encode("utf-8", "replace")  # Bytes are replaced three times as fast as text.
    return b"".join((head, data.replace(b"\n", b"\n" + head), b"\n")).decode()


class TaggedLines:
    """The ranks' lines, each behind its host and rank, without a line for each update of a bar."""

    def __init__(self) -> None:
        self._redraws: dict[str, Redraws] = defaultdict(Redraws)
        self._latest: dict[str, records.Output] = {}

    def text(self, output: records.Output, data: bytes) -> str:
        self._latest[output.file] = output
        lines = self._redraws[output.file].lines(data, output.time)
        return _prefixed(output, data) if lines is None else self._joined(output, lines)

    def rest(self) -> Iterator[tuple[records.Output, str]]:
        for file, output in self._latest.items():
            yield output, self._joined(output, self._redraws[file].rest())

    @staticmethod
    def _joined(output: records.Output, lines: list[bytes]) -> str:
        return _prefixed(output, b"\n".join(lines)) if lines else ""


class PlainOutput:
    def __init__(self) -> None:
        self._printed: set[tuple[str, str, str]] = set()
        self._unreachable: set[str] = set()
        self._backlog_told_at: float | None = None
        self._saving = Saving()
        self._tagged = TaggedLines()

    def lines(self, output: records.Output, data: bytes, _state: AttemptState) -> None:
        sys.stdout.write(self._tagged.text(output, data))

    def note(self, text: str) -> None:
        print(f"ranktop: {visible(text)}")

    def event(self, record: Record, state: AttemptState) -> None:
        if waiting := words.preparation(record):
            self.note(waiting)
        run_id = state.folder.run.id
        match record:
            case records.Plan():
                self.note(
                    f"{run_id}, attempt {state.folder.number}: {words.shape(record)} launcher"
                )
                for change in state.start.changes if state.start else ():
                    self.note(f"changed: {change}")
            case records.Node() if state.plan:
                self._node(record)
            case records.Rank() if record.saving:
                for news in self._saving.news(state):
                    self.note(news)
            case records.Rank(state="failed"):
                self.note(f"rank {record.rank} on {record.host} {words.rank_state(record)}")
            case records.Gap():
                self.note(outdated.gap(record))
            case records.Backlog():
                self._backlog(record, state)
            case records.Stale():
                self.note(outdated.stale(record))
            case records.FindingRecord() if state.plan:
                self._finding(record, state)
            case records.Remembered():
                self.note(words.remembered(record, run_id))
            case records.End() if not record.error or state.folder.request.by != "user":
                sys.stdout.writelines(text for _, text in self._tagged.rest())
                print("\n" + "\n".join(verdict(state)))

    def _backlog(self, record: records.Backlog, state: AttemptState) -> None:
        told_at = self._backlog_told_at
        if told_at is not None and not record.seconds and not state.backlogs():
            self._backlog_told_at = None
            self.note("the logs are no longer behind")
        elif (told_at is None or record.time >= told_at + _BACKLOG_EVERY) and record.seconds:
            self._backlog_told_at = record.time
            self.note(outdated.backlog(state) or "the logs came late")

    def _node(self, node: records.Node) -> None:
        host = node.host
        if node.state == "unreachable" and host not in self._unreachable:
            self._unreachable.add(host)
            self.note(f"{host} is unreachable, and its ranks are left running: {node.reason}")
        elif node.state == "connected" and host in self._unreachable:
            self._unreachable.remove(host)
            self.note(f"{host} is reachable again")

    def _finding(self, finding: Finding, state: AttemptState) -> None:
        """Prints each finding once, however many ranks join it."""
        key = (finding.id, finding.severity, finding.status)
        if key in self._printed or finding.caused_by:
            return
        self._printed = {old for old in self._printed if old[0] != finding.id} | {key}
        label = finding.severity if finding.status == "open" else "resolved"
        self.note(f"{label}: {finding.summary} [{finding.kind}]")
        if finding.status == "open":
            self._explain(finding, state)

    def _explain(self, finding: Finding, state: AttemptState) -> None:
        # The verdict, which has the evidence and the fix, may be half an hour away.
        if finding.check or (kind_of(finding.kind).urgent and not state.end):
            print("\n".join(_advice(finding, state)))


def verdict(state: AttemptState) -> list[str]:
    end = state.end
    assert end
    outcome = "has an unknown outcome" if end.state == "unknown" else end.state
    outcome = "was blocked by a check" if end.held_back else outcome
    took = words.duration(state.elapsed(time.time()))
    outcome = f"was {end.interrupted}" if end.interrupted else outcome
    glyph = words.GLYPHS[state.shown_phase]
    lines = [f"{glyph} {state.folder.run.id} {outcome} after {took}"]
    if hosts := name_some(end.unconfirmed or ()):
        lines += _field("Unknown", [f"{hosts}: unreachable; ranks may be left there"])
    if end.cause and end.next:
        lines += _field("Cause", [f"{end.cause.summary} [{end.cause.kind}]"])
    elif end.cause:
        lines += explanation(end.cause, state)
    elif end.state == "failed":
        lines += _field("Cause", [f"unknown. See: ranktop logs {state.folder.run.id}"])
    others = [f for f in state.findings() if not f.caused_by and f.severity != "info"]
    also = [f.summary for f in others if not end.cause or f.id != end.cause.id]
    lines += _field("Also", also[:3])
    lines += _field("Killed", killed(state))
    lines += _field("Running", left_running(state))
    if end.next:
        return [*lines, *_field("Next", [end.next.reason]), ""]
    if state.folder.number > 1:
        from .side_by_side import earlier_attempts  # It loads the reader of progress.

        lines += _field("Attempts", earlier_attempts(state))
    lines += _field("No retry", [end.no_retry] if end.no_retry else [])
    lines += _field("Files", _remote_files(state))
    fixes = [applied.fix for applied in state.folder.request.fixes if applied.against]
    if end.state == "succeeded" and state.folder.number > 1 and fixes:
        keep = f"to keep it: ranktop fixes {state.folder.run.id} --save, or --export"
        lines += _field("Fixed by", [*(fix.title for fix in fixes), keep])
    run, slurm = state.folder.run, state.folder.job.slurm
    if end.state == "failed" and slurm and slurm.keep and run.holds_allocation():
        kept = f"job {slurm.job_id} is kept for {slurm.keep:g} s for a retry"
        lines += _field("Slurm", [kept, f"to free it now: ranktop stop {run.id}"])
    return lines


def _remote_files(state: AttemptState) -> list[str]:
    job = state.folder.job
    remote = {h.name for h in job.hosts if job.uses_ssh(h) or h.exec_prefix or job.exec_prefix}
    nodes = state.plan.nodes if state.plan else ()
    if not (folders := {node.host: node.cwd for node in nodes if node.host in remote}):
        return []
    return [own_folders(folders), f"to copy what it wrote: ranktop pull {state.folder.run.id}"]


def explanation(finding: Finding, state: AttemptState) -> list[str]:
    return _field("Cause", [headline(finding)]) + _advice(finding, state)


def _advice(finding: Finding, state: AttemptState) -> list[str]:
    best = state.best_fix(finding)
    shown = sections(
        finding,
        [best] if best else [],
        lambda _: describe_changes(state.folder.job, next_job(state.folder, best)),
    )
    if best and best.id == "debug" and not state.end:
        return as_text([*shown, Section("Debug", [f"ranktop debug {state.folder.run.id}"])])
    return as_text([*shown, Section("Retry", [words.retry_command(state, best)])])


def _field(label: str, lines: list[str]) -> list[str]:
    return as_text([Section(label, lines)])


def plan_lines(plan: records.Plan) -> list[str]:
    lines = [f"{words.shape(plan)} launcher"]
    if plan.client:
        lines += ["", f"here: {' '.join(map(_quoted, plan.client))}"]
    for node in plan.nodes:
        lines += ["", f"{node.host}, in {node.cwd}"]
        lines.append(f"  set: {_assignments(node.env)}")
        lines.append(f"  unless set there: {_assignments(node.default_env)}")
        for command in node.commands:
            who = "launcher" if command.rank is None else f"rank {command.rank}"
            line = [_assignments(command.env), *map(_quoted, command.argv)]
            lines.append(f"  {who}: {' '.join(line).strip()}")
    return [visible(line.replace("\n", "\\n").replace("\r", "\\r")) for line in lines]


def _assignments(env: Variables) -> str:
    return " ".join(
        f"-u {k}" if value is None else f"{k}={_quoted(value)}" for k, value in env.items()
    )


def _quoted(word: str) -> str:
    """A value that is chosen only at the launch is in <angle brackets>, unquoted."""
    bare = _PLACEHOLDER.sub("x", word)
    return word if bare == "***" or shlex.quote(bare) == bare else shlex.quote(word)
