"""What NCCL's INFO lines and its banner say: versions, settings, addresses, communicators."""

from __future__ import annotations

import re

from ..._findings import Finding, Fix, Severity
from ..._text import name_some
from ..rules import fixes
from ..rules.fixes import Version
from ..rules.scan import LogMatch
from .attempt import AttemptFacts, Process, ranks_of


def _versions(facts: AttemptFacts) -> dict[Version, list[tuple[Process, LogMatch]]]:
    found: dict[Version, list[tuple[Process, LogMatch]]] = {}
    for process, match in facts.said("nccl-version"):
        numbers = re.findall(r"[0-9]{1,4}", match.fields["version"])[:3]
        found.setdefault(tuple(map(int, numbers)), []).append((process, match))
    return found


def oldest_version(facts: AttemptFacts) -> Version | None:
    """Where no banner shows it, torch's errors name the one that it was built with."""
    built_with = (
        tuple(map(int, named.groups()))
        for _, match in facts.said("nccl-exception", "nccl-remote-error")
        if (named := re.search(r"NCCL version ([0-9])\.([0-9]{1,2})\.([0-9]{1,2})", match.line))
    )
    return min(_versions(facts) or built_with, default=None)


def in_force(fix: Fix, facts: AttemptFacts) -> bool:
    """Whether the job already ran with all that the fix would set."""
    wanted = (fix.env or {}).get("*")
    if not wanted:
        return False
    if facts.nodes:
        return all(
            node.env.get(name) == value
            for node in facts.nodes.values()
            for name, value in wanted.items()
        )
    told = {
        c.fields["variable"]: c.fields["value"].rstrip(".") for _, c in facts.said("nccl-setting")
    }
    if facts.said("nccl-bootstrap", "nccl-init", "nccl-setting"):
        told["NCCL_DEBUG"] = "INFO"
    return all(name in told and told[name] == value for name, value in wanted.items())


def has_connected(facts: AttemptFacts) -> bool:
    return any("Init COMPLETE" in match.line for _, match in facts.said("nccl-init"))


def world_size(facts: AttemptFacts) -> int:
    """As far as the log shows it."""
    said = facts.said("nccl-init", "store-timeout", "barrier-waits")
    sizes = [match.number("size") or 0 for _, match in said]
    return max(*sizes, max(facts.ranks, default=-1) + 1, 0)


def version_mismatch(facts: AttemptFacts, severity: Severity) -> Finding | None:
    versions = _versions(facts)
    hosts = {
        v: [process.host for process, _ in said if process.host] for v, said in versions.items()
    }
    if len(versions) < 2 or len({host for names in hosts.values() for host in names}) < 2:
        return None
    fewest_first = sorted(versions, key=lambda version: (len(set(hosts[version])), version))
    rarest, next_rarest = fewest_first[:2]
    odd = [process for process, _ in versions[rarest]]
    odd += [process for process in facts.ranks.values() if process.host in hosts[rarest]]
    is_clear = len(set(hosts[rarest])) < len(set(hosts[next_rarest]))
    parts = (f"{'.'.join(map(str, v))} on {name_some(hosts[v])}" for v in fewest_first[:3])
    examples = (versions[version][0] for version in fewest_first)
    return Finding(
        id="log-nccl-versions",
        kind="version-mismatch",
        severity=severity,
        confidence="likely",
        ranks=ranks_of(odd) if is_clear else (),
        hosts=tuple(dict.fromkeys(hosts[rarest])),
        summary=f"The nodes run different versions of NCCL: {'; '.join(parts)}",
        evidence=tuple(process.quote(match) for process, match in examples),
        fixes=(fixes.SAME_VERSIONS,),
        detector="log",
    )
