"""Makes a finding of what one rule's messages say."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from ..._findings import Evidence, Finding, Fix, Severity
from ..._text import capitalised, name_ranks, one_line
from ..facts import nccl_facts, stacks
from ..facts.attempt import AttemptFacts, Process, quote, ranks_of, who
from ..rules import LogRule, fixes
from ..rules.scan import LogMatch
from .exits import Death

PREFIX = "log-"


def by_rule(deaths: Iterable[Death]) -> list[list[Death]]:
    """Rules that say the same thing count as one."""
    alike: dict[tuple[str, str], list[Death]] = {}
    for death in deaths:
        assert death.match
        alike.setdefault((death.match.rule.kind, death.match.rule.summary), []).append(death)
    return list(alike.values())


def finding(deaths: Sequence[Death], facts: AttemptFacts, severity: Severity = "error") -> Finding:
    said = [(death.process, death.match) for death in deaths if death.match]
    rule = said[0][1].rule
    speakers = [process for process, _ in said]
    named = culprits((match for _, match in said), all_of_them=rule.kind == "duplicate-device")
    personal = "{who}" in rule.summary
    ranks = named or (ranks_of(speakers) if personal else ())
    summary = rule.summary.replace("{who}", name_ranks(named) if named else who(speakers))
    raised = next((death for death in deaths if death.exception and death.exception.stack), None)
    if raised and raised.exception and rule.summary.startswith("{who}"):
        place = stacks.at_place(raised.exception.stack, own_only=True)
        summary += f",{place}" if place else ""
    if named and not personal:
        summary += f": {name_ranks(named)} differ{'s' if len(named) == 1 else ''}"
    elif detail := next(
        (match.fields["detail"] for _, match in said if "detail" in match.fields), ""
    ):
        summary += f": {one_line(detail, 100)}"
    lost = [match.fields["host"] for _, match in said if "host" in match.fields]
    return Finding(
        id=PREFIX + rule.name,
        kind=rule.kind,
        severity=severity,
        confidence=rule.confidence,
        ranks=ranks,
        affected_ranks=tuple(rank for rank in ranks_of(speakers) if rank not in ranks),
        hosts=tuple(dict.fromkeys(lost or (a.host for a in speakers if a.host))),
        summary=capitalised(summary),
        evidence=(*quote(said, most=2), *(stack_of(raised) if raised else ())),
        fixes=usable(rule.fixes, facts),
        detector="log",
    )


def stack_of(death: Death) -> tuple[Evidence, ...]:
    if not death.exception or not death.exception.stack:
        return ()
    return (death.process.evidence("stack", stacks.show(death.exception.stack, most=3)),)


def culprits(matches: Iterable[LogMatch], all_of_them: bool = False) -> tuple[int, ...]:
    """Unless all are asked for, those named most often: the odd rank names another in turn."""
    named = Counter(
        int(number)
        for match in matches
        for number in re.findall(r"[0-9]{1,7}", match.fields.get("culprits", ""))
    )
    most = max(named.values(), default=0)
    return tuple(sorted(rank for rank, times in named.items() if all_of_them or times == most))


def usable(offered: Iterable[Fix], facts: AttemptFacts) -> tuple[Fix, ...]:
    """Those that suit the job's NCCL, and that are not in force already."""
    version = nccl_facts.oldest_version(facts)
    return tuple(
        fix for fix in offered if fixes.suits(fix, version) and not nccl_facts.in_force(fix, facts)
    )


def unheeded(said: Iterable[tuple[Process, LogMatch]]) -> list[Death]:
    """Messages that nobody is known to have died of, in the shape that `finding` takes."""
    return [Death(process, float("-inf"), None, match) for process, match in said]


def rule_of(death: Death) -> LogRule:
    assert death.match
    return death.match.rule
