"""Joins the processes that nodes have found into jobs, and gives each its rank."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import combinations, count
from typing import NamedTuple

from .._watched import Seen, Sighting

_LOOPBACK = ("localhost", "127.", "[::1]", "::1", "0.0.0.0")


class Member(NamedTuple):
    host: str
    seen: Seen

    @property
    def identity(self) -> tuple[str, int, float]:
        return self.host, self.seen.pid, self.seen.born


def jobs(sightings: Mapping[str, Sighting]) -> list[list[Member]]:
    """The oldest first. A shell may export RANK to any Python, so a job needs some torch."""
    machines: dict[str, str] = {}
    parts: dict[Hashable, list[Member]] = {}
    for host, sighting in sightings.items():
        if machines.setdefault(sighting.machine or host, host) == host:
            for seen in sighting.processes:
                parts.setdefault((host, seen.network, _name(seen)), []).append(Member(host, seen))
    # One that is whole needs no other: any number of nodes may each have a job on 127.0.0.1:29500.
    found = [part for part in parts.values() if _is_whole(part)]
    named: dict[Hashable, list[Member]] = {}
    for part in (part for part in parts.values() if not _is_whole(part)):
        host, seen = part[0]
        is_local = seen.master.startswith(_LOOPBACK) and not seen.job
        named.setdefault((_name(seen), host * is_local), []).extend(part)
    # Once there are ranks, a launcher without any has only finished early.
    groups = [[m for m in group if not m.seen.is_launcher] or group for group in named.values()]
    found += _merged(groups, sightings)
    found = [job for job in found if any(member.seen.has_torch for member in job)]
    return sorted(found, key=lambda job: -max(member.seen.age for member in job))


def _name(seen: Seen) -> Hashable:
    if seen.job or seen.master:
        return seen.job or seen.master
    return seen.script, seen.world_size


def _is_whole(members: Sequence[Member]) -> bool:
    size = max(member.seen.world_size for member in members)
    numbered = {member.seen.rank for member in members}
    return len(members) >= size if numbered == {None} else len(numbered) >= size


def _merged(groups: list[list[Member]], sightings: Mapping[str, Sighting]) -> list[list[Member]]:
    while pair := next(
        (pair for pair in combinations(groups, 2) if _belong_together(*pair, sightings)), None
    ):
        groups = [[*pair[0], *pair[1]], *(g for g in groups if all(g is not p for p in pair))]
    return groups


def _belong_together(
    one: list[Member], other: list[Member], sightings: Mapping[str, Sighting]
) -> bool:
    """They name their master differently."""
    a, b = one[0].seen, other[0].seen
    if _is_whole(one) or _is_whole(other) or a.world_size != b.world_size:
        return False
    if a.is_launcher != b.is_launcher or (a.job and b.job):
        return False
    if not any(member.seen.has_joined for member in (*one, *other)):
        return a.script == b.script  # Perhaps that is why they don't meet.
    if not (a.master and b.master) or a.master.rpartition(":")[2] != b.master.rpartition(":")[2]:
        return False
    if {member.seen.rank for member in one} & {member.seen.rank for member in other}:
        return False
    return _leads(one, b.master, sightings) or _leads(other, a.master, sightings)


def _leads(group: list[Member], master: str, sightings: Mapping[str, Sighting]) -> bool:
    """Whether its rank 0 can be what others call `master`."""
    first = next((member for member in group if member.seen.rank == 0), None)
    if not first or master.startswith(_LOOPBACK):
        return False
    address = master.rpartition(":")[0]
    names = {first.host.rpartition("@")[2], *sightings[first.host].names}
    is_named = bool(names & {address, address.partition(".")[0]})
    return is_named or first.seen.master.startswith(_LOOPBACK)


def seats(members: Iterable[Member]) -> dict[int, Member]:
    """By rank. Of two that claim one rank, the later gets a number that nobody claims."""
    seated: dict[int, Member] = {}
    namesakes = []
    for member in members:
        if member.seen.rank in seated:
            namesakes.append(member)
        elif member.seen.rank is not None:
            seated[member.seen.rank] = member
    free = (rank for rank in count() if rank not in seated)
    return dict(sorted({**seated, **dict(zip(free, namesakes, strict=False))}.items()))
