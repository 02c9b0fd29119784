"""Who holds a GPU's memory: strangers on the job's GPUs, and the holders when it runs out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..._devices import GpuReading, Holder
from ..._findings import Evidence, Finding, Fix, manual_fix
from ..._observations import NodeSetting
from ..._text import capitalised, count, name_ranks, one_line
from ..facts.attempt import AttemptFacts
from .binding_history import Whereabouts
from .bindings import Seat, all_gpus, earlier_pids, seat_at
from .reassignment import avoiding

OCCUPIED = "gpu-occupied"
# Shares of a GPU's memory. The larger is asked for where the process or the rank's place is unsure.
_NOTABLE = 0.05
_CROWDING = 0.5
_MOST_HOLDERS = 5
_NAMED_GPU = re.compile(r"\bGPU (\d{1,3})\b")


@dataclass(frozen=True)
class _Occupancy:
    """The GPU or MIG instance of one rank."""

    seat: Seat
    total: int | None
    used: int | None
    holders: tuple[Holder, ...]  # The largest first.
    strangers: tuple[Holder, ...]  # Those that are proven not to be the job's.

    def holds(self, holder: Holder, share: float) -> bool:
        if holder.memory is None or not self.total:
            return share < _CROWDING
        return holder.memory >= share * self.total

    def name(self, holder: Holder) -> str:
        if holder.rank is not None:
            return f"rank {holder.rank}"
        if holder.is_ours:
            return f"pid {holder.pid} of this job"
        if holder not in self.strangers:
            return f"pid {holder.pid} (unidentified; in a container it may be a rank)"
        if holder.command is None:
            return f"pid {holder.pid} (not of this job, and not visible from it)"
        return f"pid {holder.pid} ({one_line(f'{holder.command}, of {holder.user}')})"

    def share_of(self, holder: Holder) -> str:
        amount = "memory" if holder.memory is None else _gib(holder.memory)
        total = f" of {_gib(self.total)}" if self.total and holder.memory is not None else ""
        return f"{self.name(holder)} holds {amount}{total} on {self.seat.where}"

    def evidence(self) -> list[Evidence]:
        texts = [self.share_of(holder) for holder in self.holders[:_MOST_HOLDERS]]
        if not texts and self.used and self.total:
            texts = [f"{_gib(self.used)} of {_gib(self.total)} are in use; NVML lists no holder"]
        return [Evidence("gpu", None, self.seat.host, text) for text in texts]


def _gib(size: int) -> str:
    return f"{size / (1 << 30):.{0 if size >= 10 << 30 else 1}f} GiB"


def _occupancy(node: NodeSetting, seat: Seat, gpu: GpuReading, known: Whereabouts) -> _Occupancy:
    is_part = seat.key.startswith("MIG-")
    holders = [
        h for h in gpu.holders if not is_part or h.instance == seat.key or h.rank == seat.rank
    ]
    holders.sort(key=lambda holder: -(holder.memory or 0))
    foreign = [holder for holder in holders if holder.rank is None and not holder.is_ours]
    if foreign:
        earlier = earlier_pids(node)
        foreign = [h for h in foreign if h.pid in earlier or _is_no_rank(node, seat, h, known)]
    part = next((instance for instance in gpu.instances if instance.uuid == seat.key), gpu)
    return _Occupancy(seat, part.memory_total, part.memory_used, tuple(holders), tuple(foreign))


def _is_no_rank(node: NodeSetting, seat: Seat, holder: Holder, known: Whereabouts) -> bool:
    """A pid that matches no rank proves nothing, unless the ranks' own pids do match."""
    matched = [rank in known.seats and known.seats[rank].known_by == "pid" for rank in node.ranks]
    if holder.command is not None:
        return any(matched)
    next_door = any(s.key == seat.key and s.host != seat.host for s in known.seats.values())
    return all(matched) and not next_door


def occupied(facts: AttemptFacts, known: Whereabouts) -> Finding | None:
    crowded: list[tuple[_Occupancy, Holder]] = []
    for host, readings in known.readings.items():
        node = facts.nodes[host]
        gpus = {g.index: g for g in readings.gpus if any(not h.is_ours for h in g.holders)}
        for rank in node.ranks if gpus else ():
            seat = known.expected_seat(node, rank)
            if seat and seat.gpu in gpus:
                found = _occupancy(node, seat, gpus[seat.gpu], known)
                for holder in found.strangers:
                    is_sure = rank in known.seats and holder.command is not None
                    if found.holds(holder, _NOTABLE if is_sure else _CROWDING):
                        crowded.append((found, holder))
    if not crowded:
        return None
    first, holder = crowded[0]
    ranks = tuple(sorted({found.seat.rank for found, _ in crowded}))
    there = name_ranks(found.seat.rank for found, _ in crowded if found.seat.key == first.seat.key)
    more = len({found.seat.key for found, _ in crowded}) - 1
    is_sure = first.seat.rank in known.seats and holder.command is not None
    lines = (Evidence("gpu", None, found.seat.host, found.share_of(h)) for found, h in crowded)
    return Finding(
        id=OCCUPIED,
        kind=OCCUPIED,
        severity="warning",
        confidence="certain" if is_sure else "likely",
        ranks=ranks,
        hosts=facts.hosts_of(ranks),
        summary=capitalised(f"{first.seat.where}, for {there}, is in use by {first.name(holder)}")
        + (f", and {count(more, 'more GPU')} {'is' if more == 1 else 'are'} too" if more else ""),
        evidence=tuple(dict.fromkeys(lines))[:8],
        fixes=_against_strangers(facts, known, crowded),
    )


def _against_strangers(
    facts: AttemptFacts, known: Whereabouts, crowded: Sequence[tuple[_Occupancy, Holder]]
) -> tuple[Fix, ...]:
    first, holder = crowded[0]
    advice = (
        f"Wait for {first.name(holder)} on {first.seat.host} to end, or end it if it is yours "
        "(an earlier job may have left it); then retry."
    )
    by_hand = manual_fix("free-gpu", f"Free {first.seat.where}", advice)
    busy = {found.seat.key for found, _ in crowded} | _busy_elsewhere(facts, known)
    away = avoiding(facts, known, busy, "use-free-gpus", "Use the GPUs that are free")
    return (by_hand, *away) if away and away[0].nproc_per_node else (*away, by_hand)


def _busy_elsewhere(facts: AttemptFacts, known: Whereabouts) -> set[str]:
    """The devices that the job doesn't use, and that are no better."""
    own = {seat.key for seat in known.seats.values()}
    keys = {
        holder.instance or gpu.uuid or str(gpu.index)
        for host in facts.nodes
        for gpu in _gpus_now(facts.nodes[host], known)
        for holder in gpu.holders
        if holder.rank is None
        and not holder.is_ours
        and (holder.memory is None or holder.memory >= _NOTABLE * (gpu.memory_total or 0))
    }
    return keys - own


def _gpus_now(node: NodeSetting, known: Whereabouts) -> Sequence[GpuReading]:
    """A job may be over before its first reading."""
    if readings := known.readings.get(node.host):
        return readings.gpus
    return [
        GpuReading(gpu.index, gpu.uuid, memory_total=gpu.memory_total, holders=gpu.holders)
        for gpu in all_gpus(node)
    ]


def with_holders(
    finding: Finding, facts: AttemptFacts, known: Whereabouts, placements: Iterable[Finding]
) -> Finding:
    """For a rank that ran out of memory, or was refused a GPU. `placements` may have the fix."""
    places = [
        found for rank in finding.ranks if (found := _at_failure(finding, facts, known, rank))
    ]
    if not places:
        return finding
    first, summary, fixes = places[0], finding.summary, finding.fixes
    crowded = [(p, h) for p in places for h in p.strangers if p.holds(h, _NOTABLE)]
    peers = [h for h in first.holders if h.rank not in (None, first.seat.rank)]
    if crowded:
        summary += f"; {crowded[0][0].share_of(crowded[0][1])}"
        fixes = (*_against_strangers(facts, known, crowded), *fixes)
    elif peers and first.holds(replace(peers[0], memory=_sum(peers)), _NOTABLE):
        others = name_ranks(h.rank for h in peers if h.rank is not None)
        summary += f"; {first.seat.where} also holds {others}"
        fixes = (*(fix for placement in placements for fix in placement.fixes), *fixes)
    shown = dict.fromkeys(item for found in places[:2] for item in found.evidence())
    return replace(
        finding,
        summary=summary,
        evidence=(*finding.evidence, *shown),
        fixes=tuple({fix.id: fix for fix in fixes}.values()),
    )


def _sum(holders: Sequence[Holder]) -> int | None:
    sizes = [holder.memory for holder in holders if holder.memory is not None]
    return sum(sizes) if sizes else None


def _at_failure(
    finding: Finding, facts: AttemptFacts, known: Whereabouts, rank: int
) -> _Occupancy | None:
    process = facts.ranks[rank]
    node = facts.nodes[process.host]
    said = [process.raised.message] if process.raised else []
    said += [item.text for item in finding.evidence if item.rank == rank and item.source == "log"]
    named = _NAMED_GPU.search("\n".join(said))
    seat = known.seats.get(rank)
    # torch names the GPU, which need not be the rank's own.
    by_name = seat_at(node, rank, known.use(rank), int(named[1])) if named else None
    if by_name and (not seat or by_name.gpu in seat.others):
        seat = by_name
    seat = seat or known.expected_seat(node, rank)
    if not seat:
        return None
    gpu = known.last_sight(seat) or {g.index: g for g in _gpus_now(node, known)}.get(seat.gpu)
    return _occupancy(node, seat, gpu, known) if gpu else None
