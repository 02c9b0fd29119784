"""From the stretches of saved logs to findings, through the diagnosis that live runs use."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from .._diagnosis.facts.attempt import AttemptFacts, Process, ranks_of
from .._diagnosis.failures import causes
from .._diagnosis.failures.exits import Death
from .._diagnosis.rules import Role
from .._findings import Finding
from . import relevance
from .own_output import with_verdict
from .prefixes import Speaker
from .rank_mapping import Numbering, failed_ranks
from .segment import Remark, Strength, Stretch, runs_of

_MOST_OF_A_RUN = 8
_MOST_EARLIER_RUNS = 5
_LINES_OF_A_LIVE_JOB = 10


def explain(stretches: Sequence[Stretch]) -> list[Finding]:
    """Those of the last run that failed, root cause first. Then the causes of earlier runs."""
    runs = runs_of(stretches)
    found: list[Finding] = []
    is_mended = False
    for number, run in reversed(list(enumerate(runs, 1))):
        findings = _Run(run).findings()
        if not causes.has_error(findings):
            found = found if number < len(runs) else findings
            is_mended = number == len(runs) and run[-1].end != runs[number - 2][-1].end
        elif causes.has_error(found) or (is_mended and run[-1].was_restarted):
            earlier = replace(findings[0], id=f"{findings[0].id}-run-{number}", status="resolved")
            # The launcher restarted the ranks, and they went on.
            found.append(
                earlier if causes.has_error(found) else replace(earlier, severity="warning")
            )
        else:
            found = findings
        if sum(finding.status == "resolved" for finding in found) >= _MOST_EARLIER_RUNS:
            break
    verdict = stretches[-1].verdict if stretches else None
    return with_verdict(found, verdict) if verdict else found


class _Run:
    def __init__(self, stretches: Sequence[Stretch]) -> None:
        self._stretches = stretches
        self._remarks = [remark for stretch in stretches for remark in stretch.remarks]
        self._numbering = Numbering(self._remarks)
        self._unnumbered: dict[Speaker, Process] = {}
        self._facts = AttemptFacts([])
        self._facts.ended = True

    def findings(self) -> list[Finding]:
        counted = [
            remark
            for stretch in self._stretches
            for remark in relevance.without_fallout(
                relevance.not_outlived(stretch), lambda one: self._numbering.rank(one.speaker)
            )
        ]
        counted = _one_error_each(counted)
        signatures = failed_ranks(counted, self._numbering)
        died = [
            Death(self._process(speaker), remark.at, remark.exception, remark.match, remark.place)
            for remark in counted
            for speaker in signatures.get(remark, [remark.speaker])
        ]
        for death in died:
            if death.match:
                death.process.note(death.match)
        for remark in self._remarks:
            is_evidence = remark.strength in (Strength.NONE, Strength.LOGGED)
            if remark.match and is_evidence and remark.role is not Role.VICTIM:
                self._process(signatures.get(remark, [remark.speaker])[0]).note(remark.match)
        self._facts.unnumbered = list(self._unnumbered.values())
        self._facts.got_further = any(map(_got_further, self._stretches))
        suffered = ranks_of(death.process for death in died if death.is_provoked)
        found = causes.fold(causes.explain(self._facts, died), suffered)
        return (found if causes.has_error(found) else [*self._outlived(), *found])[:_MOST_OF_A_RUN]

    def _outlived(self) -> list[Finding]:
        """A whole traceback that more work follows: an earlier run's, or a helper process's."""
        died = [
            Death(self._process(r.speaker), r.at, r.exception, r.match, r.place)
            for r in self._remarks
            if r.strength is Strength.UNCAUGHT and r.is_a_cause
        ]
        return [
            replace(finding, id=f"{finding.id}-outlived", severity="warning", status="resolved")
            for finding in causes.explain(self._facts, died[-_MOST_EARLIER_RUNS:])
            if died and finding.severity == "error"
        ]

    def _process(self, speaker: Speaker) -> Process:
        rank, host = self._numbering.rank(speaker), self._numbering.host(speaker)
        if rank is not None:
            return self._facts.ranks.setdefault(rank, Process(rank, host))
        key = Speaker(host=host, task=speaker.task, local=speaker.local)
        return self._unnumbered.setdefault(key, Process(None, host, is_unnumbered=True))


def _one_error_each(remarks: list[Remark]) -> list[Remark]:
    """An exception's words without a traceback are an echo, where others have theirs."""
    traced = {r.exception.name for r in remarks if r.exception and r.exception.stack}
    return [
        remark
        for remark in remarks
        if remark.match
        or not remark.exception
        or remark.exception.stack
        or remark.exception.name not in traced
    ]


def _got_further(stretch: Stretch) -> bool:
    offers = [r for r in stretch.remarks if r.match and r.match.rule.name == "nccl-bootstrap"]
    since = stretch.end.since(offers[-1].mark) if offers else None
    return bool(since and (since.steps or since.finishes or since.lines >= _LINES_OF_A_LIVE_JOB))
