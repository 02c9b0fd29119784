"""Who waits for whom. Each chain of waits ends at a blocking rank, or in a deadlock."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

from ..._observations import Group
from ..facts.attempt import group_by
from .stack_groups import user_code_lines
from .waits import RankReadings, Wait, Waits, WaitType, group_key, on_nccl

# For these, every rank must bring the same tensors.
_SAME_TENSORS = ("all_reduce", "broadcast", "reduce")


class WaitGroup(NamedTuple):
    """Ranks that wait in the same way. Working with these keeps a large job cheap."""

    ranks: frozenset[int]
    wait: Wait
    awaited: frozenset[int]
    is_guessed: bool  # `awaited` is only every rank that might be meant.
    all_have_begun: bool  # Every rank that its call needs has begun that call.


def call_key(wait: Wait) -> Hashable:
    """Equal for ranks whose calls match each other, as far as can be told."""
    operation = next((group.unfinished for group in wait.groups if group.unfinished), None)
    if operation:
        return operation.name, operation.tensors if operation.name in _SAME_TENSORS else ""
    return wait.call or user_code_lines(wait.stack)


class WaitGraph:
    def __init__(self, all_ranks: frozenset[int], readings: RankReadings, waits: Waits) -> None:
        self._all_ranks = all_ranks
        self._readings = readings
        self._waits = waits
        self._call_keys = {rank: call_key(wait) for rank, wait in waits.items()}
        self._group_views: dict[Hashable, dict[int, Group]] = {}
        for rank, reading in readings.items():
            for group in reading.progress.groups if reading.progress else ():
                self._group_views.setdefault(group_key(group), {})[rank] = group
        self._absent = cache(self._absent_from)
        self._waiting_not_ahead = cache(self._waiting_and_not_ahead)
        self.wait_groups = [self._wait_group(same) for same in group_by(sorted(waits), self._way)]

    def _way(self, rank: int) -> Hashable:
        """Equal for ranks that wait in the same way."""
        wait = self._waits[rank]
        return wait.type, self._call_keys[rank], wait.groups, wait.peer, user_code_lines(wait.stack)

    def blockers(self) -> frozenset[int]:
        """The ranks that are waited for, and wait for nobody."""
        free = self._all_ranks - self._waits.keys()
        named = frozenset().union(*(p.awaited for p in self.wait_groups if not p.is_guessed)) & free
        if named:
            return named
        possibly_awaited = frozenset().union(*(w.awaited for w in self.wait_groups)) & free
        # A rank that has exited may have finished its sends and receives, so it comes last.
        return possibly_awaited & self._readings.keys() or possibly_awaited

    def deadlock(self) -> list[WaitGroup]:
        """The groups that no free rank can release, without those that only wait behind them."""
        stuck, free = self.wait_groups, self._all_ranks - self._waits.keys()
        while released := [w for w in stuck if w.awaited & free]:
            free = frozenset().union(*(w.ranks for w in released))
            stuck = [w for w in stuck if not w.ranks & free]
        while True:
            awaited = frozenset().union(*(w.awaited for w in stuck))
            inner = [w for w in stuck if w.ranks & awaited]
            if len(inner) == len(stuck):
                return stuck
            stuck = inner

    def _wait_group(self, ranks: list[int]) -> WaitGroup:
        wait, own = self._waits[ranks[0]], frozenset(ranks)
        is_guessed = wait.type is WaitType.UNKNOWN or (
            wait.type is WaitType.SEND_RECV and wait.peer is None
        )
        if is_guessed:
            awaited = self._members(wait.groups[0], ranks[0]) if wait.groups else self._all_ranks
        elif wait.type is WaitType.SEND_RECV:
            awaited = self._all_ranks & {wait.peer}
        elif wait.type is WaitType.RENDEZVOUS:
            awaited = frozenset(filter(self._is_yet_to_arrive, self._all_ranks))
        elif wait.type is WaitType.MPI or not wait.groups:
            call_key = self._call_keys[ranks[0]]
            awaited = frozenset(r for r in self._all_ranks if self._call_keys.get(r) != call_key)
        else:
            awaited = self._missing_in_collective(ranks[0], wait)
        # Where all have begun it, one of them may be blocked by an earlier one in another group.
        return WaitGroup(
            own, wait, awaited or self._waiting_peers(ranks[0], wait) | own, is_guessed, not awaited
        )

    def _is_yet_to_arrive(self, rank: int) -> bool:
        if rank in self._waits:
            return self._waits[rank].type is WaitType.MPI
        reading = self._readings.get(rank)
        return not (reading and reading.progress and reading.progress.groups)

    def _members(self, group: Group, rank: int) -> frozenset[int]:
        if rank in group.ranks:
            return self._all_ranks.intersection(group.ranks)
        views = self._group_views.get(group_key(group))
        if group.name == "0" or not views:  # The default group has them all.
            return self._all_ranks
        return frozenset(views).union(self._all_ranks - self._readings.keys())

    def _missing_in_collective(self, rank: int, wait: Wait) -> frozenset[int]:
        progress = self._readings[rank].progress
        # Only a recent NCCL's counts leave out sends and receives, and so agree across ranks.
        exact = bool(progress and on_nccl(progress) and progress.pending is not None)
        absent, behind = set[int](), set[int]()
        for group in wait.groups:
            members = self._members(group, rank)
            missing = self._absent(members, group, self._call_keys[rank], wait.peer, exact)
            absent |= missing
            behind |= {r for r in missing if self._lead(r, group) < 0 or r not in self._readings}
        if behind - self._waits.keys():
            return frozenset(behind | (absent & self._waits.keys()))
        return frozenset(absent)

    def _waiting_peers(self, rank: int, wait: Wait) -> frozenset[int]:
        return frozenset().union(
            *(self._waiting_not_ahead(self._members(g, rank), g) for g in wait.groups)
        )

    def _waiting_and_not_ahead(self, members: frozenset[int], group: Group) -> frozenset[int]:
        return frozenset(r for r in members if r in self._waits and self._lead(r, group) <= 0)

    def _lead(self, rank: int, group: Group) -> int:
        """How many collectives that rank is ahead of the rank that reported `group`."""
        theirs = self._group_views.get(group_key(group), {}).get(rank)
        if theirs and theirs.unfinished and group.unfinished:
            return theirs.unfinished.number - group.unfinished.number
        if theirs is None or theirs.count is None or group.count is None:
            return 0
        return theirs.count - group.count

    def _absent_from(
        self,
        members: frozenset[int],
        group: Group,
        call_key: Hashable,
        root: int | None,
        exact: bool,
    ) -> frozenset[int]:
        key = group_key(group)
        views = self._group_views.get(key, {})

        def has_begun(rank: int) -> bool:
            reading = self._readings.get(rank)
            if not reading or reading.suspended:
                return False
            theirs, wait = views.get(rank), self._waits.get(rank)
            lead = self._lead(rank, group)
            is_ordered = exact or bool(theirs and theirs.unfinished and group.unfinished)
            if is_ordered and lead:
                return lead > 0
            in_group = wait and any(group_key(g) == key for g in wait.groups)
            if wait and wait.type is WaitType.COLLECTIVE and in_group:
                return self._call_keys[rank] == call_key and wait.peer == root
            is_current = bool(reading.progress and not reading.progress.silent_for)
            return bool(
                theirs and is_current and lead >= 0 and (theirs.pending or (exact and not wait))
            )

        return frozenset(rank for rank in members if not has_begun(rank))
