"""The way to a run's ranks, for a profile."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ....probes._diagnosis.facts.attempt import AttemptFacts, group_by
from ....probes._diagnosis.profile.measured import Measured
from .nodes import NodeRequests, Result, Target

_HOOK_TIMEOUT = 3.5  # A hook looks once a second, and a large job's link sends as seldom.


class RunRanks:
    def __init__(self, facts: AttemptFacts, nodes: Callable[[], list[NodeRequests]]) -> None:
        self._facts = facts
        self._nodes = {node.host: node for node in nodes()}
        self._pids: dict[int, int] = {}  # Of those that have answered.

    def hosts(self) -> Mapping[int, str]:
        return {rank: process.host for rank, process in self._facts.ranks.items()}

    def has_ended(self, rank: int) -> bool:
        return self._facts.ranks[rank].exited is not None

    async def ask(self, ranks: Sequence[int], order: Mapping[str, Any]) -> dict[int, Measured]:
        answers: dict[int, Measured] = {}

        async def ask(here: list[int]) -> None:
            node = self._node(here[0])
            pids: dict[Target, int] = {pid: rank for rank in here if (pid := self._pid(rank))}
            asked = node and node.ask(pids, "profile", [order], Result[Measured], _HOOK_TIMEOUT)
            for target, answer in (await asked if asked else {}).items():
                answers[pids[target]], self._pids[pids[target]] = answer, int(target)

        await asyncio.gather(*map(ask, group_by(ranks, lambda rank: self._facts.ranks[rank].host)))
        return answers

    def _pid(self, rank: int) -> int | None:
        reading = self._facts.ranks[rank].reading
        return self._pids.get(rank) or (reading.pid if reading and reading.progress else None)

    def _node(self, rank: int) -> NodeRequests | None:
        return self._nodes.get(self._facts.ranks[rank].host)

    async def trace_part(self, rank: int, offset: int) -> bytes | None:
        node = self._node(rank)
        return await node.trace_part(self._pids[rank], offset) if node else None

    def clock_offset(self, rank: int) -> float | None:
        node = self._node(rank)
        return node.channel.clock_offset if node and node.channel else None
