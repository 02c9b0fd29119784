"""What a launcher or a shell says in a saved log of how a process ended."""

from __future__ import annotations

from collections.abc import Sequence

from ..._findings import Finding
from ..._text import capitalised
from ..facts.attempt import AttemptFacts, quote, ranks_of, who
from ..rules import Role, fixes
from ..rules.scan import LogMatch
from . import log_findings, signals
from .exits import Death, hosts_of, matches_of


def is_from_outside(match: LogMatch) -> bool:
    return match.rule.kind == "killed" and match.rule.name != "crashed"


def is_a_cause(match: LogMatch) -> bool:
    """SIGTERM is not: it is how launchers and schedulers end the rest of a failed job."""
    return bool(match.rule.summary) or signals.named_in(match) not in (None, "SIGTERM")


def causes(ended: Sequence[Death], facts: AttemptFacts) -> list[tuple[float, Finding]]:
    alike: dict[str | None, list[Death]] = {}
    for death in ended:
        if death.match and is_a_cause(death.match):
            key = death.match.rule.summary or signals.named_in(death.match)
            alike.setdefault(key, []).append(death)
    return [(same[0].at, _finding(same, facts)) for same in alike.values()]


def came_first(ended: Sequence[Death], victims: Sequence[Death]) -> bool:
    """Whether a rank failed silently before any other lost a peer."""
    return any(
        all(v.at > d.at and v.file == d.file and v.process is not d.process for v in victims)
        for d in _failed_ranks(ended[:16])
    )


def exited_silently(ended: Sequence[Death], died: Sequence[Death]) -> list[Death]:
    """Ranks that failed silently, if every error in the log is known to be another rank's.

    A launcher notices an exit late, so its peers' errors often come before its own report.
    """
    reported = {d.process.rank for d in died if d.role is not Role.ENDING}
    if None in reported:
        return []
    return [d for d in _failed_ranks(ended) if d.process.rank not in reported]


def _failed_ranks(ended: Sequence[Death]) -> list[Death]:
    return [death for death in ended if _status(death) and death.process.rank is not None]


def without_cause(ended: Sequence[Death], facts: AttemptFacts) -> Finding:
    """A status that no SIGTERM came before is the process's own doing."""
    asked = [
        d for d in ended if d.match and (is_from_outside(d.match) or signals.named_in(d.match))
    ]
    failed = [death for death in ended if _status(death)]
    if asked and (asked[0] is ended[0] or not failed):
        return _finding(asked, facts)
    processes = [death.process for death in failed or ended]
    how = f"exited with status {_status(failed[0])}" if failed else "failed"
    return Finding(
        id="log-failed",
        kind="unknown",
        confidence="possible",
        ranks=ranks_of(processes),
        hosts=hosts_of(processes),
        summary=capitalised(f"{who(processes)} {how}, and the log doesn't show why"),
        evidence=quote(matches_of(ended)),
        fixes=(fixes.SHOW_MORE,),
    )


def _status(death: Death) -> int | None:
    return death.match.number("code") if death.match and not signals.named_in(death.match) else None


def _finding(same: Sequence[Death], facts: AttemptFacts) -> Finding:
    logged = matches_of(same)
    first = logged[0][1]
    if first.rule.summary:
        return log_findings.finding(same, facts)
    name = signals.named_in(first) or "SIGTERM"
    processes = [process for process, _ in logged]
    summary = f"{who(processes)} {signals.predicate(name, len(ranks_of(processes)) > 1)}"
    if is_from_outside(first):
        summary, processes = f"The job was ended from outside, by {name}", []
    hosts = hosts_of(processes)
    return Finding(
        id=f"log-{name.lower().replace(' ', '-')}",
        kind="killed",
        ranks=ranks_of(processes),
        hosts=hosts,
        summary=capitalised(summary),
        evidence=quote(logged, most=2),
        fixes=signals.fixes_for(name, hosts[0] if hosts else ""),
        signal=name,
    )
