"""From the segments of saved logs to findings, through the diagnosis that live runs use."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from msgspec.structs import replace

from .._diagnosis.facts.attempt import AttemptFacts, Process, ranks_of
from .._diagnosis.failures import causes, signals
from .._diagnosis.failures.exits import Death
from .._diagnosis.losses.finding import not_finite
from .._diagnosis.network import logged
from .._diagnosis.rules import Role
from .._diagnosis.rules.fixes import without_run
from .._findings import Finding
from . import endings, relevance
from .endings import Ending, State
from .launches import runs_of
from .own_output import with_verdict
from .prefixes import Source
from .rank_mapping import RankMapping, failed_ranks
from .segment import Entry, Segment, Strength

_MOST_OF_A_RUN = 8
_MOST_EARLIER_RUNS = 5
_LINES_OF_A_LIVE_JOB = 10


class Steps(NamedTuple):
    """What a Slurm job's script says of its programs, which are named without `.py`."""

    rerun: frozenset[str] = frozenset()  # A launch after its failure shows that it ran again.
    optional: frozenset[str] = frozenset()


def explain(
    segments: Sequence[Segment], steps: Steps | None = None, may_be_well: bool = True
) -> list[Finding]:
    """Those of the current run, root cause first. Then the causes of earlier runs.

    The last launch in a file is the current one. In the output of one Slurm job the launches are
    its steps, so there a failure counts unless the script runs it again or allows for it.
    Without `may_be_well`, the job is known to have ended badly, whatever its steps say.
    """
    runs = runs_of(segments)
    found: list[Finding] = []
    last = _Run(runs[-1]) if runs else None
    later_files: set[str] = set()
    for number, run in reversed(list(enumerate(runs, 1))):
        findings = (last if last and number == len(runs) else _Run(run)).findings(may_be_well)
        ended = (entry.ended_script for segment in run for entry in segment.entries)
        failed = {PurePath(path).stem for path in ended if path}
        is_history = run[-1].file in later_files and (
            not steps
            or (run[-1].was_restarted and runs[-1][-1].end != run[-1].end)
            or bool(failed and failed <= steps.rerun)
        )
        is_history |= bool(steps and failed and failed <= steps.optional)
        later_files |= {segment.file for segment in run}
        if not causes.has_error(findings):
            found = found if number < len(runs) else findings
        elif causes.has_error(found) or is_history:
            earlier = replace(findings[0], id=f"{findings[0].id}-run-{number}", status="resolved")
            found.append(
                earlier if causes.has_error(found) else replace(earlier, severity="warning")
            )
        else:
            found = findings
        if sum(finding.status == "resolved" for finding in found) >= _MOST_EARLIER_RUNS:
            break
    found += last.warnings() if last else []
    found = [replace(f, fixes=tuple(map(without_run, f.fixes))) for f in found]
    verdict = segments[-1].verdict if segments else None
    return with_verdict(found, verdict) if verdict else found


def with_last_lines(found: list[Finding], segments: Sequence[Segment]) -> list[Finding]:
    """Adds what the ends of the files say, where no known error explains the job's end."""
    root = found[0] if causes.has_error(found[:1]) else None
    if root and not (root.id == "log-failed" or root.signal in signals.CRASHES):
        return found
    if has_finished(found):
        return found
    ends = endings_of(segments)
    if root:
        return [endings.with_suspects(root, ends), *found[1:]]
    ending = endings.of_job(ends)
    is_failing = ending is not None and ending.state is State.FAILING
    return [endings.seems_failed(ending), *found] if ending and is_failing else found


def has_finished(found: Sequence[Finding]) -> bool:
    return any(finding.id == endings.AFTER_TRAINING for finding in found[:1])


def endings_of(segments: Sequence[Segment]) -> list[Ending]:
    return [segment.ending for segment in segments if segment.ending]


class _Run:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments
        self._entries = [entry for segment in segments for entry in segment.entries]
        self._mapping = RankMapping(self._entries)
        self._unnumbered: dict[Source, Process] = {}
        self._facts = AttemptFacts([])
        self._facts.ended = True

    def findings(self, may_be_well: bool) -> list[Finding]:
        counted = [
            entry
            for segment in self._segments
            for entry in relevance.without_consequences(
                relevance.not_survived(segment), lambda one: self._mapping.rank(one.source)
            )
        ]
        counted = _one_error_each(counted)
        attributed = failed_ranks(counted, self._mapping)
        died = [
            Death(self._process(source), entry.at, entry.exception, entry.match, entry.place)
            for entry in counted
            for source in attributed.get(entry, [entry.source])
        ]
        for death in died:
            if death.match:
                death.process.note(death.match)
        for entry in self._entries:
            is_evidence = entry.strength in (Strength.NONE, Strength.LOGGED)
            if entry.match and is_evidence and entry.role is not Role.VICTIM:
                self._process(attributed.get(entry, [entry.source])[0]).note(entry.match)
        self._facts.unnumbered = list(self._unnumbered.values())
        self._facts.got_further = any(map(_got_further, self._segments))
        affected = ranks_of(death.process for death in died if death.is_provoked)
        found = causes.fold(causes.explain(self._facts, died), affected)
        if may_be_well and causes.has_error(found) and (last := self._last_step(counted)):
            found = [endings.after_training(last, found[0])]
            return [*found, *self._survived()][:_MOST_OF_A_RUN]
        return (found if causes.has_error(found) else [*self._survived(), *found])[:_MOST_OF_A_RUN]

    def warnings(self) -> list[Finding]:
        """What was wrong with the job, whether or not it failed."""
        losses = (pair for segment in self._segments for pair in segment.losses.items())
        streaks = [(self._process(source), streak) for source, streak in losses]
        slow = logged.findings(segment.network for segment in self._segments)
        return [*not_finite(streaks, has_ended=True), *slow]

    def _last_step(self, errors: Sequence[Entry]) -> endings.Line | None:
        """The training's, if it got there and nothing but NCCL's teardown went wrong."""
        has_died = any(e.strength is Strength.FATAL or e.role is Role.ENDING for e in self._entries)
        if has_died or not errors or not all(entry.may_be_of_teardown for entry in errors):
            return None
        last = None
        for segment in self._segments:
            ending = segment.training() if segment.training else None
            if not ending or ending.state in (State.FAILING, State.WORKING):
                return None
            last = last or next(iter(ending.shown), None)
        return last

    def _survived(self) -> list[Finding]:
        """A whole traceback that more work follows: an earlier run's, or a helper process's."""
        died = [
            Death(self._process(r.source), r.at, r.exception, r.match, r.place)
            for r in self._entries
            if r.strength is Strength.UNCAUGHT and r.is_a_cause
        ]
        return [
            replace(finding, id=f"{finding.id}-outlived", severity="warning", status="resolved")
            for finding in causes.explain(self._facts, died[-_MOST_EARLIER_RUNS:])
            if died and finding.severity == "error"
        ]

    def _process(self, source: Source) -> Process:
        rank, host = self._mapping.rank(source), self._mapping.host(source)
        if rank is not None:
            return self._facts.ranks.setdefault(rank, Process(rank, host))
        key = Source(host=host, task=source.task, local=source.local)
        return self._unnumbered.setdefault(key, Process(None, host, is_unnumbered=True))


def _one_error_each(entries: list[Entry]) -> list[Entry]:
    """An exception without a traceback is only a repeat, if another of its class has one."""
    raised = [(entry, entry.exception) for entry in entries if entry.exception]
    traced = {exception.name for _, exception in raised if exception.stack}
    bare = {entry for entry, one in raised if not one.stack and one.name in traced}
    return [entry for entry in entries if entry.match or entry not in bare]


def _got_further(segment: Segment) -> bool:
    offers = [entry for entry in segment.entries if entry.is_of("nccl-bootstrap")]
    since = segment.end.since(offers[-1].mark) if offers else None
    return bool(since and (since.steps or since.lines >= _LINES_OF_A_LIVE_JOB))
