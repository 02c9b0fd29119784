"""Ranks that share a GPU. Devices are compared by UUID: indices differ from process to process."""

from __future__ import annotations

import re
from dataclasses import replace

from ..._devices import chosen_gpus
from ..._findings import Evidence, Finding, Severity, manual_fix
from ..._text import capitalised, count, name_ranks
from ..facts.attempt import AttemptFacts, quote, ranks_of
from ..rules import Role
from .binding_history import BindingHistory, shared
from .bindings import Binding, all_gpus, unmatched_processes
from .reassignment import device_names, is_overwritten
from .sharing_causes import SET_DEVICE, SharedGpus

DUPLICATE = "duplicate-device"
STRAY = "stray-context"
# Ranks often touch GPU 0 on their way to their own.
_MIN_SHARED_SECONDS = 1.5
_MOST_SHOWN = 16
_NAMED = re.compile(r"rank (\d{1,9}) and rank (\d{1,9})")
# All that old NCCL says of a duplicate, unless NCCL_DEBUG is set.
_INVALID_USAGE = re.compile(r"ncclInvalidUsage|NCCL error.*invalid usage")


class SharingCheck:
    def __init__(self, history: BindingHistory) -> None:
        self._history = history
        self._since: dict[str, float] = {}
        self._confirmed: set[str] = set()  # These stay shared until a rank is seen elsewhere.
        self._stray_since: dict[int, float] = {}
        self._all_apart_at = -1  # The history's `changes` when no two ranks had a GPU in common.

    def update(self, facts: AttemptFacts, now: float) -> None:
        history = self._history
        if history.changes == self._all_apart_at:
            return
        present = shared(b for bindings in history.present.values() for b in bindings.values())
        keys = [key for key, group in present.items() if self._has_enough_processes(facts, group)]
        self._since = {key: self._since.get(key, now) for key in keys}
        self._confirmed |= {k for k, at in self._since.items() if now - at >= _MIN_SHARED_SECONDS}
        self._confirmed &= shared(history.bindings.values()).keys()
        self._stray_since = {rank: self._stray_since.get(rank, now) for rank in self._strays()}
        self._all_apart_at = -1 if present or self._stray_since else history.changes

    def _has_enough_processes(self, facts: AttemptFacts, bindings: list[Binding]) -> bool:
        """Two containers may each take the same process for their own rank."""
        if all(b.known_by != "count" for b in bindings):
            return True
        readings = ((facts.nodes[b.host], self._history.last_reading(b)) for b in bindings)
        pids = {p.pid for node, gpu in readings if gpu for p in unmatched_processes(node, gpu)}
        return len(pids) >= len(bindings)

    def duplicate(self, facts: AttemptFacts) -> Finding | None:
        history = self._history
        logged = facts.matches(DUPLICATE, Role.CAUSE)
        refused = bool(logged) or _died_of_invalid_usage(facts)
        has_gpus = history.readings or any(node.gpus for node in facts.nodes.values())
        if not (self._confirmed or refused) or not has_gpus:
            return None
        bindings = self._after_refusal(facts, guess=bool(logged)) if refused else history.bindings
        groups = {
            key: group
            for key, group in shared(bindings.values()).items()
            # "Invalid usage" has other causes too.
            if logged or (not self._are_apart(group) and (refused or self._is_unwanted(key, group)))
        }
        if not groups and not logged:
            return None
        sharing = [b for group in groups.values() for b in group]
        cause = SharedGpus(facts, history, bindings, list(groups.values())).cause()
        certain = all(b.known_by == "pid" for b in sharing) or bool(logged)
        if groups and all(b.known_by != "guess" for b in sharing):
            ranks = tuple(sorted(b.rank for b in sharing))
            summary, evidence = _describe(list(groups.values()))
        else:
            # NCCL counts within a communicator, which is the world's unless the script splits it.
            named = {int(n) for _, c in logged for pair in _NAMED.findall(c.line) for n in pair}
            ranks = tuple(sorted(named & facts.ranks.keys()))
            summary = f"NCCL found {name_ranks(ranks) if len(ranks) == 2 else 'ranks'} on one GPU"
            evidence, certain = (), bool(ranks)
            if not ranks:  # From 2.30 NCCL names none, but those that say so are among them.
                said = set(ranks_of(process for process, _ in logged))
                peers = (g for g in groups.values() if not said.isdisjoint(b.rank for b in g))
                ranks = tuple(sorted(said.union(b.rank for group in peers for b in group)))
        # NCCL refuses to share a GPU; gloo only runs slower.
        severity: Severity = "warning"
        if refused or not history.on_nccl.isdisjoint(ranks):
            severity = "error"
        elif all(self._was_requested(facts, group) for group in groups.values()):
            severity, summary = "info", f"as requested, {summary}"
        return Finding(
            id=DUPLICATE,
            kind=DUPLICATE,
            severity=severity,
            confidence="certain" if certain else "likely",
            ranks=ranks,
            hosts=facts.hosts_of(ranks or ranks_of(process for process, _ in logged)),
            summary=capitalised(summary) + (f": {cause.words}" if cause.words else ""),
            evidence=(*cause.evidence, *evidence, *quote(logged, most=1)),
            fixes=cause.fixes,
        )

    def _after_refusal(self, facts: AttemptFacts, guess: bool) -> dict[int, Binding]:
        """NCCL may end the ranks before any reading shows them on a GPU."""
        history = self._history
        likely = {rank: b for rank in facts.ranks if (b := history.likely_binding(rank))}
        if not guess or shared(likely.values()):
            return likely
        on_0 = (history.binding_at(rank, 0) for rank in facts.ranks if rank not in likely)
        return likely | {b.rank: replace(b, known_by="guess") for b in on_0 if b}

    def _are_apart(self, group: list[Binding]) -> bool:
        """Whether NCCL has been told that each of them is on a machine of its own."""
        return len({self._history.host_id(b.rank) for b in group}) == len(group)

    def _is_unwanted(self, key: str, group: list[Binding]) -> bool:
        gpu = self._history.last_reading(group[0])
        is_meant = all(self._history.use(b.rank).may_share for b in group)
        return key in self._confirmed and not is_meant and not (gpu and gpu.has_mps)

    def _was_requested(self, facts: AttemptFacts, group: list[Binding]) -> bool:
        """The user named the GPUs, and more ranks than that; and the ranks spread evenly."""
        history, node = self._history, facts.nodes[group[0].host]
        if any(s.host != node.host or is_overwritten(s.rank, history) for s in group):
            return False
        is_even = (len(group) - 1) * len(device_names(node)) < len(node.ranks)
        # A value that the node's login happens to set is not the user's.
        chosen, by_login = (chosen_gpus(env, all_gpus(node)) for env in (node.env, node.facts.env))
        return is_even and chosen not in (None, by_login)

    def _strays(self) -> dict[int, list[Binding]]:
        """For each rank, the other ranks' GPUs on which it also has a context."""
        bindings = self._history.bindings.values()
        owners = {(b.host, b.gpu): b for b in bindings}
        strays = {
            b.rank: [owners[b.host, i] for i in b.others if (b.host, i) in owners] for b in bindings
        }
        return {rank: found for rank, found in strays.items() if found}

    def stray_context(self, facts: AttemptFacts, now: float) -> Finding | None:
        lasting = {r for r, at in self._stray_since.items() if now - at >= _MIN_SHARED_SECONDS}
        strays = self._strays() if lasting else {}
        ranks = tuple(sorted(lasting & strays.keys()))
        if not ranks:
            return None
        strays_by_owner: dict[Binding, list[int]] = {}
        for rank in ranks:
            for owner in strays[rank]:
                strays_by_owner.setdefault(owner, []).append(rank)
        sentences = [
            f"{name_ranks(who)} also hold{'s' * (len(who) == 1)} memory on {owner.where}, "
            f"which is rank {owner.rank}'s"
            for owner, who in strays_by_owner.items()
        ]
        more = f", and so on {count(len(sentences) - 1, 'more GPU')}" if sentences[1:] else ""
        advice = f"{SET_DEVICE} Give torch.load map_location='cpu', or the rank's own device."
        return Finding(
            id=STRAY,
            kind=STRAY,
            severity="warning",
            ranks=ranks,
            hosts=facts.hosts_of(ranks),
            summary=capitalised(sentences[0]) + more,
            evidence=tuple(
                Evidence("gpu", None, owner.host, f"{owner.key} has a context of {name_ranks(who)}")
                for owner, who in strays_by_owner.items()
            )[:_MOST_SHOWN],
            fixes=(manual_fix("set-device-first", "Keep each rank to its own GPU", advice),),
        )


def _died_of_invalid_usage(facts: AttemptFacts) -> bool:
    for process in facts.ranks.values():
        if process.raised and _INVALID_USAGE.search(process.raised.message):
            return True
        exited = process.exited
        failed = exited and exited.exit_code != 0 and not exited.asked_by
        if exited and failed and _INVALID_USAGE.search(exited.tail[-2000:]):
            return True
    return False


def _describe(groups: list[list[Binding]]) -> tuple[str, tuple[Evidence, ...]]:
    first, more = groups[0], len(groups) - 1
    summary = f"{name_ranks(binding.rank for binding in first)} share {first[0].where}"
    if more:
        summary += f", and {count(more, 'more GPU')} {'is' if more == 1 else 'are'} shared"
    evidence = []
    for group in groups[:_MOST_SHOWN]:
        text = f"{group[0].key} holds {name_ranks(binding.rank for binding in group)}"
        if any(b.known_by == "count" for b in group):
            text += ", going by the number of its processes"
        elif any(b.known_by == "choice" for b in group):
            text += ", going by the devices that they chose"
        evidence.append(Evidence("gpu", None, group[0].host, text))
    return summary, tuple(evidence)
