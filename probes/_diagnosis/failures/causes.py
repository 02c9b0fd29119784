"""Puts what the processes said and died of in order, for a live attempt or a saved log.

A verdict from the scheduler leads. Then come causes, exceptions and fatal signals, the earliest
first. A vague error counts only without any of those, and a victim's complaint after that.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from ..._findings import Finding
from ..facts import nccl_facts
from ..facts.attempt import AttemptFacts, quote
from ..rules import Role, Weight
from . import exits, log_findings, logged_exits, nccl_addresses, network, victims
from .exits import Death

_SEVERITIES = ("error", "warning", "info")
_OF_NETWORK = ("wrong-interface", "nccl-error", "version-mismatch")
_TIMEOUTS = ("collective-timeout", "rendezvous-failure")


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def explain(
    facts: AttemptFacts, died: Sequence[Death], standing: Sequence[Finding] = ()
) -> list[Finding]:
    """`died` is earliest first. `standing` is what is known to have been wrong all along."""
    died = [*_unheeded_causes(facts, died), *died]
    timed = [
        *((same[0].at, _from_rule(same, facts)) for same in _grouped(died, Role.CAUSE)),
        *exits.explain([death for death in died if death.match is None], facts),
        *logged_exits.causes(_with_role(died, Role.ENDING), facts),
    ]
    found = [
        *(_from_rule(same, facts) for same in _grouped(died, Role.VERDICT)),
        *(finding for _, finding in sorted(timed, key=lambda pair: pair[0])),
    ]
    found = _with_oom_victims(found)
    if not has_error(standing) and all(finding.kind == "wrong-interface" for finding in found):
        found = _deduced(facts, died) or found
    known = {finding.kind for finding in standing if finding.severity == "error"}
    found = [*standing, *_one_of_each_kind(found, known)]
    if not has_error(found):
        found = [*filter(None, [_vague(facts, died)]), *found]
    found += _warnings(facts, died, found)
    return sorted(found, key=lambda finding: _SEVERITIES.index(finding.severity))


def fold(findings: list[Finding], suffered: Iterable[int]) -> list[Finding]:
    """Hangs the ranks and the NCCL errors that merely followed on the root cause."""
    if not findings or findings[0].severity != "error":
        return findings
    root, *rest = findings
    rest = [replace(f, caused_by=root.id) if f.kind == "nccl-error" else f for f in rest]
    if root.id == victims.ID and not root.ranks:
        return [root, *rest]  # With no culprit known, nobody is cleared.
    affected = tuple(sorted({*suffered, *root.affected_ranks}.difference(root.ranks)))
    return [replace(root, affected_ranks=affected), *rest]


def _with_oom_victims(found: list[Finding]) -> list[Finding]:
    """The scheduler says why a process was killed, and the launcher which."""
    killed = next((finding for finding in found if finding.id == "log-sigkill"), None)
    if not killed or found[0].id != "log-oom-killer":
        return found
    evidence = (*found[0].evidence, *killed.evidence[:1])
    joined = replace(found[0], ranks=killed.ranks, hosts=killed.hosts, evidence=evidence)
    return [joined, *(finding for finding in found[1:] if finding is not killed)]


def _one_of_each_kind(found: Iterable[Finding], known: set[str]) -> Iterator[Finding]:
    """Only exceptions and signals differ enough within their kind to be told one by one."""
    for finding in found:
        if finding.kind not in known:
            yield finding
        if finding.kind not in ("user-exception", "killed", "unknown"):
            known.add(finding.kind)


def _with_role(died: Iterable[Death], role: Role) -> list[Death]:
    return [death for death in died if death.match and death.match.rule.role is role]


def _grouped(died: Iterable[Death], role: Role) -> list[list[Death]]:
    return log_findings.by_rule(_with_role(died, role))


def _unheeded_causes(facts: AttemptFacts, died: Sequence[Death]) -> list[Death]:
    """Live, a library's complaint counts once ranks die of nothing that says more."""
    if not facts.nodes:
        return []  # Whoever read the saved log has weighed each message.
    vague = bool(died) and all(d.match and d.match.rule.role is not Role.CAUSE for d in died)
    weights = (Weight.FATAL, Weight.LOGGED) if vague else (Weight.FATAL,)
    said = facts.matches(None, Role.VERDICT, Role.CAUSE)
    return log_findings.unheeded(pair for pair in said if pair[1].rule.weight in weights)


def _from_rule(same: Sequence[Death], facts: AttemptFacts) -> Finding:
    finding = log_findings.finding(same, facts)
    if finding.kind != "wrong-interface":
        return finding
    if facts.nodes:
        return replace(
            finding, fixes=(network.interface_fix(facts, log_findings.rule_of(same[0])),)
        )
    return nccl_addresses.with_offers(
        finding, (death.match for death in same if death.match), facts
    )


def _deduced(facts: AttemptFacts, died: Sequence[Death]) -> list[Finding]:
    """What NCCL's start-up lines show to be wrong, in a job where it failed or never connected."""
    failures = [
        (death.process, death.match)
        for death in died
        if death.match and death.match.rule.kind in _OF_NETWORK and not death.is_victim
    ]
    if not failures and (nccl_facts.has_connected(facts) or facts.nodes):
        return []
    versions = nccl_facts.version_mismatch(facts, "error") if died else None
    evidence = quote(failures, most=1)
    if versions:
        return [replace(versions, evidence=(*versions.evidence, *evidence))]
    is_stuck = bool(died) or not facts.got_further
    offer = nccl_addresses.wrong_offer(facts, evidence) if is_stuck and not facts.nodes else None
    return [offer] if offer else []


def _vague(facts: AttemptFacts, died: Sequence[Death]) -> Finding | None:
    suffering = _with_role(died, Role.VICTIM)
    timeouts = [death for death in suffering if log_findings.rule_of(death).kind in _TIMEOUTS]
    symptoms = _symptoms(facts, died)
    first = min((*symptoms, *timeouts), key=lambda death: death.at, default=None)
    if symptoms and first not in timeouts:
        # A precise symptom says more than the NCCL error that carries it.
        precise = [death for death in symptoms if log_findings.rule_of(death).kind != "nccl-error"]
        if precise:
            return _from_rule(log_findings.by_rule(precise)[0], facts)
        return network.nccl_error(facts, symptoms)
    if not facts.ended:  # A culprit may yet say why it left.
        return victims.left_early(suffering, facts) if suffering else None
    ended = _with_role(died, Role.ENDING)
    if suffering and not timeouts and (mute := logged_exits.left_unheard(ended, died)):
        return logged_exits.last_resort(mute, facts)
    if suffering and not logged_exits.came_first(ended, suffering):
        lost_first = first is None or (
            first.file == suffering[0].file and first is not suffering[0]
        )
        return victims.explain(suffering if lost_first else timeouts, facts)
    return logged_exits.last_resort(ended, facts) if ended else None


def _symptoms(facts: AttemptFacts, died: Sequence[Death]) -> list[Death]:
    """Not NCCL's errors in a process that also says that it lost a peer."""
    excused = {id(death.process) for death in died if death.is_victim}
    symptoms = [
        death
        for death in _with_role(died, Role.SYMPTOM)
        if id(death.process) not in excused or log_findings.rule_of(death).kind != "nccl-error"
    ]
    if facts.nodes and died:
        logged = (p for p in facts.matches(None, Role.SYMPTOM) if p[1].rule.weight is Weight.LOGGED)
        symptoms += log_findings.unheeded(logged)
    return symptoms


def _warnings(
    facts: AttemptFacts, died: Sequence[Death], found: Sequence[Finding]
) -> list[Finding]:
    """Complaints that the job has outlived, or that nobody has died of so far."""
    kinds = {finding.kind for finding in found}
    counted = {death.match.rule for death in died if death.match}
    said = [
        (process, match)
        for process, match in facts.matches(None, Role.VERDICT, Role.CAUSE, Role.SYMPTOM)
        if match.rule.weight is Weight.LOGGED and match.rule not in counted
    ]
    warnings = [
        log_findings.finding(same, facts, "warning")
        for same in log_findings.by_rule(log_findings.unheeded(said))
        if log_findings.rule_of(same[0]).kind not in kinds
    ]
    others = [
        None if "version-mismatch" in kinds else nccl_facts.version_mismatch(facts, "warning"),
        None if "nccl-error" in kinds else network.nccl_error(facts, [], has_error(found)),
    ]
    return [*warnings, *filter(None, others)]
