"""All that is known of an attempt, as the detectors read it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from .._findings import Evidence
from .._observations import Exited, NodeSetting, Raised, RankReading, Readings, Started
from .rules import Role
from .scan import Clue

_CLUES_PER_RULE = 3


@dataclass
class Actor:
    """A rank, or with `rank` None a node's launcher."""

    rank: int | None
    host: str
    started: Started | None = None
    raised: Raised | None = None
    exited: Exited | None = None
    reading: RankReading | None = None
    readings_without_hook: int = 0
    hook_seen: bool = False
    clues: list[Clue] = field(default_factory=list)

    @property
    def is_running(self) -> bool:
        return self.started is not None and self.exited is None

    def note(self, clue: Clue) -> None:
        """Keeps the first clues of each rule, and the latest."""
        alike = [known for known in self.clues if known.rule is clue.rule]
        if clue not in alike:
            if len(alike) >= _CLUES_PER_RULE:
                self.clues.remove(alike[-1])
            self.clues.append(clue)

    def evidence(self, source: str, text: str) -> Evidence:
        return Evidence(source, self.rank, self.host, text)


class Scene:
    def __init__(self, nodes: Sequence[NodeSetting]) -> None:
        self.nodes = {node.host: node for node in nodes}
        self.ranks = {rank: Actor(rank, node.host) for node in nodes for rank in node.ranks}
        self.launchers = {node.host: Actor(None, node.host) for node in nodes}
        self.readings: dict[str, Readings] = {}
        self.stopping_at: dict[str, float] = {}
        self.lost: dict[str, str] = {}  # Why each node that is gone for good is known to be.
        self.allocation_end: str | None = None
        self.stopped_by_user = False
        self.ended = False

    def actor(self, host: str, rank: int | None) -> Actor:
        return self.launchers[host] if rank is None else self.ranks[rank]

    def seat(self, host: str, rank: int) -> bool:
        known = self.ranks.get(rank)
        if known and known.started:
            return known.host == host
        self.ranks[rank] = Actor(rank, host)
        for name, node in self.nodes.items():
            ranks = tuple(r for r, actor in sorted(self.ranks.items()) if actor.host == name)
            self.nodes[name] = replace(node, ranks=ranks)
        return True

    def hosts_of(self, ranks: Iterable[int]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.ranks[rank].host for rank in sorted(ranks)))

    def clues(self, kind: str, *roles: Role) -> list[tuple[Actor, Clue]]:
        return [
            (actor, clue)
            for actor in (*self.ranks.values(), *self.launchers.values())
            for clue in actor.clues
            if clue.rule.kind == kind and clue.rule.role in roles
        ]


def quote(clues: Iterable[tuple[Actor, Clue]], most: int = 3) -> tuple[Evidence, ...]:
    """Log lines as evidence, one for each thing that was said."""
    distinct: dict[str, Evidence] = {}
    for actor, clue in clues:
        said = "".join(c for c in clue.line.rpartition("NCCL WARN")[2] if not c.isdigit())
        distinct.setdefault(said, actor.evidence("log", clue.line))
    return tuple(distinct.values())[:most]


def ranks_of(actors: Iterable[Actor]) -> tuple[int, ...]:
    return tuple(sorted({actor.rank for actor in actors if actor.rank is not None}))
