"""Who waits for whom, and where the chains of waits end: at free ranks, or in a knot."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import cache
from typing import NamedTuple

from ..._observations import Group, RankReading
from .stack_groups import own_places
from .waits import Wait, Way, on_nccl

# For these, every rank must bring the same tensors.
_SAME_TENSORS = ("all_reduce", "broadcast", "reduce")


class Party(NamedTuple):
    """Ranks that wait in the same way. Working with these keeps a large job cheap."""

    ranks: frozenset[int]
    wait: Wait
    awaited: frozenset[int]
    is_vague: bool  # `awaited` is only everybody who might be meant.
    lacks_nobody: bool  # All whom its call needs have begun it.


def step_of(wait: Wait) -> Hashable:
    """Equal for ranks whose calls match each other, as far as can be told."""
    operation = next((group.unfinished for group in wait.groups if group.unfinished), None)
    if operation:
        return operation.name, operation.tensors if operation.name in _SAME_TENSORS else ""
    return wait.call or own_places(wait.stack)


class Chains:
    def __init__(
        self,
        everybody: frozenset[int],
        readings: Mapping[int, RankReading],
        waits: Mapping[int, Wait],
    ) -> None:
        self._everybody = everybody
        self._readings = readings
        self._waits = waits
        self._steps = {rank: step_of(wait) for rank, wait in waits.items()}
        self._holders: dict[tuple[str, tuple[int, ...]], dict[int, Group]] = {}
        for rank, reading in readings.items():
            for group in reading.progress.groups if reading.progress else ():
                self._holders.setdefault((group.name, group.ranks), {})[rank] = group
        alike: dict[Hashable, list[int]] = {}
        for rank, wait in sorted(waits.items()):
            key = (wait.way, self._steps[rank], wait.groups, wait.peer, own_places(wait.stack))
            alike.setdefault(key, []).append(rank)
        self._absent = cache(self._absent_from)
        self._level = cache(self._waiting_and_not_ahead)
        self.parties = [self._party(ranks) for ranks in alike.values()]

    def ends(self) -> frozenset[int]:
        """The ranks that are waited for, and wait for nobody."""
        free = self._everybody - self._waits.keys()
        named = frozenset().union(*(p.awaited for p in self.parties if not p.is_vague)) & free
        if named:
            return named
        meant = frozenset().union(*(party.awaited for party in self.parties)) & free
        # One that has finished its share of sends and receives is the least likely.
        return meant & self._readings.keys() or meant

    def knot(self) -> list[Party]:
        """Those that no free rank can release, without those that merely wait behind them."""
        tied, free = self.parties, self._everybody - self._waits.keys()
        while released := [party for party in tied if party.awaited & free]:
            free = frozenset().union(*(party.ranks for party in released))
            tied = [party for party in tied if not party.ranks & free]
        while True:
            awaited = frozenset().union(*(party.awaited for party in tied))
            inner = [party for party in tied if party.ranks & awaited]
            if len(inner) == len(tied):
                return tied
            tied = inner

    def _party(self, ranks: list[int]) -> Party:
        wait, own = self._waits[ranks[0]], frozenset(ranks)
        is_vague = wait.way is Way.UNKNOWN or (wait.way is Way.PAIRED and wait.peer is None)
        if is_vague:
            awaited = self._members(wait.groups[0], ranks[0]) if wait.groups else self._everybody
        elif wait.way is Way.PAIRED:
            awaited = self._everybody & {wait.peer}
        elif wait.way is Way.RENDEZVOUS:
            awaited = frozenset(filter(self._is_yet_to_arrive, self._everybody))
        elif wait.way is Way.MPI or not wait.groups:
            step = self._steps[ranks[0]]
            awaited = frozenset(r for r in self._everybody if self._steps.get(r) != step)
        else:
            awaited = self._missing_in_collective(ranks[0], wait)
        # Where all have begun it, one of them may be held up by an earlier one in another group.
        return Party(
            own, wait, awaited or self._fellows(ranks[0], wait) | own, is_vague, not awaited
        )

    def _is_yet_to_arrive(self, rank: int) -> bool:
        if rank in self._waits:
            return self._waits[rank].way is Way.MPI
        reading = self._readings.get(rank)
        return not (reading and reading.progress and reading.progress.groups)

    def _members(self, group: Group, rank: int) -> frozenset[int]:
        if rank in group.ranks:
            return self._everybody.intersection(group.ranks)
        holders = self._holders.get((group.name, group.ranks))
        if group.name == "0" or not holders:  # The default group has them all.
            return self._everybody
        return frozenset(holders).union(self._everybody - self._readings.keys())

    def _missing_in_collective(self, rank: int, wait: Wait) -> frozenset[int]:
        progress = self._readings[rank].progress
        # Only a recent NCCL's counts leave out sends and receives, and so agree across ranks.
        exact = bool(progress and on_nccl(progress) and progress.pending is not None)
        absent, behind = set[int](), set[int]()
        for group in wait.groups:
            members = self._members(group, rank)
            missing = self._absent(members, group, self._steps[rank], wait.peer, exact)
            absent |= missing
            behind |= {r for r in missing if self._lead(r, group) < 0 or r not in self._readings}
        if behind - self._waits.keys():
            return frozenset(behind | (absent & self._waits.keys()))
        return frozenset(absent)

    def _fellows(self, rank: int, wait: Wait) -> frozenset[int]:
        return frozenset().union(*(self._level(self._members(g, rank), g) for g in wait.groups))

    def _waiting_and_not_ahead(self, members: frozenset[int], group: Group) -> frozenset[int]:
        return frozenset(r for r in members if r in self._waits and self._lead(r, group) <= 0)

    def _lead(self, rank: int, group: Group) -> int:
        """By how much that rank is further in the group than the holder of `group`."""
        theirs = self._holders.get((group.name, group.ranks), {}).get(rank)
        if theirs and theirs.unfinished and group.unfinished:
            return theirs.unfinished.number - group.unfinished.number
        if theirs is None or theirs.count is None or group.count is None:
            return 0
        return theirs.count - group.count

    def _absent_from(
        self, members: frozenset[int], group: Group, step: Hashable, root: int | None, exact: bool
    ) -> frozenset[int]:
        holders = self._holders.get((group.name, group.ranks), {})

        def has_begun(rank: int) -> bool:
            reading, theirs, wait = (
                self._readings.get(rank),
                holders.get(rank),
                self._waits.get(rank),
            )
            if not reading or reading.suspended:
                return False
            lead = self._lead(rank, group)
            is_ordered = exact or bool(theirs and theirs.unfinished and group.unfinished)
            if is_ordered and lead:
                return lead > 0
            if wait and wait.way is Way.COLLECTIVE and any(_is_same(g, group) for g in wait.groups):
                return self._steps[rank] == step and wait.peer == root
            is_current = bool(reading.progress and not reading.progress.silent_for)
            return bool(
                theirs and is_current and lead >= 0 and (theirs.pending or (exact and not wait))
            )

        return frozenset(rank for rank in members if not has_begun(rank))


def _is_same(one: Group, other: Group) -> bool:
    return (one.name, one.ranks) == (other.name, other.ranks)
