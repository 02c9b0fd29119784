"""Joins the checks' warnings with what then happens: one that explains a failure is its cause."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from .._findings import Finding, distinct_fixes
from .facts.attempt import AttemptFacts

# By check, the vaguer kinds of failure that its warning can explain.
_EXPLAINS = {
    "nccl-address": ("nccl-error",),
    "nccl": ("nccl-error",),
    "infiniband": ("nccl-error",),
    "memlock": ("nccl-error",),
    "script": ("collective-mismatch",),
}
# What it looks like when ranks have met at the master, and then can't connect.
_NEVER_CONNECTED = ("collective-hang", "collective-timeout", "rendezvous-failure")


def with_warnings(
    found: list[Finding], warnings: Sequence[Finding], facts: AttemptFacts
) -> list[Finding]:
    """`found` has its root cause first. A warning of severity info is not shown by itself."""
    root = found[0] if found and (found[0].severity == "error" or found[0].is_hang) else None
    if root and (same := next((w for w in warnings if _is_same(w, root)), None)):
        found = [_joined(root, same), *found[1:]]
    elif root and (cause := next((w for w in warnings if _explains(w, root, facts)), None)):
        leading = replace(
            cause,
            severity="error",
            confidence="likely" if cause.kind == "wrong-interface" else "possible",
            ranks=tuple(rank for host in cause.hosts for rank in facts.nodes[host].ranks),
            evidence=(*cause.evidence, *root.evidence),
            fixes=distinct_fixes(*cause.fixes, *root.fixes),
        )
        found = [leading, replace(root, caused_by=cause.id), *found[1:]]
    kinds = {finding.kind for finding in found}
    remaining = (w for w in warnings if w.severity != "info" and not _is_outdated(w, facts))
    return [*found, *(warning for warning in remaining if warning.kind not in kinds)]


def _is_same(warning: Finding, root: Finding) -> bool:
    if warning.kind != root.kind or warning.kind == "duplicate-device":
        return False
    if warning.kind == "wrong-interface":
        # A variable that names no interface needs no check to explain it.
        if root.confidence == "certain" or any(fix.id == "edit-interface" for fix in root.fixes):
            return False
        return warning.check == f"{root.library}-address"
    if root.hosts and set(root.hosts).isdisjoint(warning.hosts):
        return False
    if warning.kind == "killed":
        return root.signal in ("SIGTERM", "SIGHUP")
    return any(a.id == b.id for a in root.fixes for b in warning.fixes)


def _joined(root: Finding, warning: Finding) -> Finding:
    """The check has tried the addresses, so it knows better than the log which would work."""
    root = replace(root, evidence=(*root.evidence, *warning.evidence))
    if warning.kind == "wrong-interface":
        return replace(root, summary=warning.summary, fixes=warning.fixes)
    summary = f"{root.summary}. Before the launch: {warning.summary}"
    return replace(root, summary=summary, fixes=distinct_fixes(*root.fixes, *warning.fixes))


def _explains(warning: Finding, root: Finding, facts: AttemptFacts) -> bool:
    if warning.kind == "wrong-interface" and _has_connected(facts):
        return False
    if root.kind in _EXPLAINS.get(warning.check or "", ()):
        return True
    is_suspect = warning.kind == "wrong-interface" and warning.severity == "warning"
    if root.kind == "rendezvous-failure" and root.confidence == "certain":
        return False
    return is_suspect and root.kind in _NEVER_CONNECTED and _all_arrived(facts)


def _has_connected(facts: AttemptFacts) -> bool:
    seen = (process.progress for process in facts.ranks.values())
    return any(progress and progress.groups and not progress.is_first for progress in seen)


def _all_arrived(facts: AttemptFacts) -> bool:
    """Or the others wait for a rank that is elsewhere, whatever the network is like."""
    arrived = {a.known_rank for readings in facts.readings.values() for a in readings.arrivals}
    return not arrived or all(r in arrived or p.has_joined for r, p in facts.ranks.items())


def _is_outdated(warning: Finding, facts: AttemptFacts) -> bool:
    """From then on the readings tell who holds a GPU, and when that ends."""
    is_read = warning.kind in ("gpu-occupied", "gpu-unresponsive")
    return is_read and all(host in facts.readings for host in warning.hosts)
