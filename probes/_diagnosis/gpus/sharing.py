"""Ranks that share a GPU. Devices are compared by UUID: indices differ from process to process."""

from __future__ import annotations

import re
from dataclasses import replace

from ..._devices import VISIBLE
from ..._findings import Evidence, Finding, Severity, manual_fix
from ..._observations import NodeSetting
from ..._text import capitalised, count, name_ranks
from ..facts.attempt import AttemptFacts, quote, ranks_of
from ..rules import Role
from .binding_history import Whereabouts, shared
from .bindings import Seat, nameless, seat_at
from .reassignment import device_names, is_overwritten
from .sharing_causes import SET_DEVICE, Sharing

DUPLICATE = "duplicate-device"
STRAY = "stray-context"
# Ranks often touch GPU 0 on their way to their own.
_LASTING = 1.5
_MOST_SHOWN = 16
_NAMED = re.compile(r"rank (\d{1,9}) and rank (\d{1,9})")
# All that old NCCL says of a duplicate, unless NCCL_DEBUG is set.
_REFUSAL = re.compile(r"ncclInvalidUsage|NCCL error.*invalid usage")


class Placement:
    def __init__(self, whereabouts: Whereabouts) -> None:
        self._whereabouts = whereabouts
        self._since: dict[str, float] = {}
        self._lasted: set[str] = set()  # These stay shared until a rank is seen elsewhere.
        self._stray_since: dict[int, float] = {}

    def update(self, facts: AttemptFacts, now: float) -> None:
        known = self._whereabouts
        present = shared(seat for seats in known.present.values() for seat in seats.values())
        keys = [key for key, seats in present.items() if self._adds_up(facts, seats)]
        self._since = {key: self._since.get(key, now) for key in keys}
        self._lasted |= {key for key, since in self._since.items() if now - since >= _LASTING}
        self._lasted &= shared(known.seats.values()).keys()
        self._stray_since = {rank: self._stray_since.get(rank, now) for rank in self._strays()}

    def _adds_up(self, facts: AttemptFacts, seats: list[Seat]) -> bool:
        """Two containers may each take the same process for their own rank."""
        if all(seat.known_by != "count" for seat in seats):
            return True
        sights = ((facts.nodes[seat.host], self._whereabouts.last_sight(seat)) for seat in seats)
        pids = {holder.pid for node, gpu in sights if gpu for holder in nameless(node, gpu)}
        return len(pids) >= len(seats)

    def duplicate(self, facts: AttemptFacts) -> Finding | None:
        known = self._whereabouts
        said = facts.matches(DUPLICATE, Role.CAUSE)
        refused = bool(said) or _died_of_invalid_usage(facts)
        if not (self._lasted or refused) or not (known.readings or _lists_gpus(facts)):
            return None
        seats = self._after_refusal(facts, guess=bool(said)) if refused else known.seats
        groups = {
            key: group
            for key, group in shared(seats.values()).items()
            if refused or (key in self._lasted and not self._is_permitted(group))
        }
        if not groups and not said:
            return None
        sharers = [seat for group in groups.values() for seat in group]
        cause = Sharing(facts, known, seats, list(groups.values())).cause()
        certain = all(seat.known_by == "pid" for seat in sharers) or bool(said)
        if groups and all(seat.known_by != "guess" for seat in sharers):
            ranks = tuple(sorted(seat.rank for seat in sharers))
            summary, evidence = _describe(list(groups.values()))
        else:
            # NCCL counts within a communicator, which is the world's unless the script splits it.
            named = {int(n) for _, c in said for pair in _NAMED.findall(c.line) for n in pair}
            ranks = tuple(sorted(named & facts.ranks.keys()))
            summary = f"NCCL found {name_ranks(ranks) if len(ranks) == 2 else 'ranks'} on one GPU"
            evidence, certain = (), bool(ranks)
        # NCCL refuses to share a GPU; gloo only runs slower.
        severity: Severity = "warning"
        if refused or not known.on_nccl.isdisjoint(ranks):
            severity = "error"
        elif all(self._was_asked_for(facts, group) for group in groups.values()):
            severity, summary = "info", f"as asked, {summary}"
        return Finding(
            id=DUPLICATE,
            kind=DUPLICATE,
            severity=severity,
            confidence="certain" if certain else "likely",
            ranks=ranks,
            hosts=facts.hosts_of(ranks or ranks_of(process for process, _ in said)),
            summary=capitalised(summary) + (f": {cause.words}" if cause.words else ""),
            evidence=(*cause.evidence, *evidence, *quote(said, most=1)),
            fixes=cause.fixes,
        )

    def _after_refusal(self, facts: AttemptFacts, guess: bool) -> dict[int, Seat]:
        """NCCL may end the ranks before any reading shows them on a GPU."""
        known, seats = self._whereabouts, {}
        for node in facts.nodes.values():
            for rank in node.ranks:
                if seat := known.likeliest_seat(node, rank):
                    seats[rank] = seat
        if not guess or shared(seats.values()):
            return seats
        for node in facts.nodes.values():
            for rank in node.ranks:
                if rank not in seats and (seat := seat_at(node, rank, known.use(rank), 0)):
                    seats[rank] = replace(seat, known_by="guess")
        return seats

    def _is_permitted(self, group: list[Seat]) -> bool:
        return all(self._whereabouts.use(seat.rank).may_share for seat in group)

    def _was_asked_for(self, facts: AttemptFacts, group: list[Seat]) -> bool:
        """The user named the GPUs, and more ranks than that; and these spread evenly."""
        known, node = self._whereabouts, facts.nodes[group[0].host]
        if any(s.host != node.host or is_overwritten(node, s.rank, known) for s in group):
            return False
        return _names_its_gpus(node) and (len(group) - 1) * len(device_names(node)) < len(
            node.ranks
        )

    def _strays(self) -> dict[int, list[Seat]]:
        """By rank, the seats of others on which it keeps a context besides its own."""
        seats = self._whereabouts.seats.values()
        owners = {(seat.host, seat.gpu): seat for seat in seats}
        visited = {
            seat.rank: [owners[seat.host, i] for i in seat.others if (seat.host, i) in owners]
            for seat in seats
        }
        return {rank: found for rank, found in visited.items() if found}

    def stray_context(self, facts: AttemptFacts, now: float) -> Finding | None:
        ranks = tuple(sorted(r for r, at in self._stray_since.items() if now - at >= _LASTING))
        visited = self._strays() if ranks else {}
        ranks = tuple(rank for rank in ranks if rank in visited)
        if not ranks:
            return None
        visitors: dict[Seat, list[int]] = {}
        for rank in ranks:
            for owner in visited[rank]:
                visitors.setdefault(owner, []).append(rank)
        sentences = [
            f"{name_ranks(who)} also hold{'s' * (len(who) == 1)} memory on {owner.where}, "
            f"which is rank {owner.rank}'s"
            for owner, who in visitors.items()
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
                for owner, who in visitors.items()
            )[:_MOST_SHOWN],
            fixes=(manual_fix("set-device-first", "Keep each rank to its own GPU", advice),),
        )


def _lists_gpus(facts: AttemptFacts) -> bool:
    return any(node.gpus for node in facts.nodes.values())


def _names_its_gpus(node: NodeSetting) -> bool:
    """With --gpus or -e, and not by what the node's login happens to set."""
    return node.env.get(VISIBLE) not in (None, node.facts.env.get(VISIBLE))


def _died_of_invalid_usage(facts: AttemptFacts) -> bool:
    for process in facts.ranks.values():
        if process.raised and _REFUSAL.search(process.raised.message):
            return True
        exited = process.exited
        if exited and not exited.asked_by and _REFUSAL.search(exited.tail[-2000:]):
            return True
    return False


def _describe(groups: list[list[Seat]]) -> tuple[str, tuple[Evidence, ...]]:
    first, more = groups[0], len(groups) - 1
    summary = f"{name_ranks(seat.rank for seat in first)} share {first[0].where}"
    if more:
        summary += f", and {count(more, 'more GPU')} {'is' if more == 1 else 'are'} shared"
    evidence = []
    for group in groups[:_MOST_SHOWN]:
        text = f"{group[0].key} holds {name_ranks(seat.rank for seat in group)}"
        if any(seat.known_by == "count" for seat in group):
            text += ", going by the number of its processes"
        elif any(seat.known_by == "choice" for seat in group):
            text += ", going by the devices that they chose"
        evidence.append(Evidence("gpu", None, group[0].host, text))
    return summary, tuple(evidence)
