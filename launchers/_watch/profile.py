"""The way to the ranks of a job that `watch` follows, for a profile."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from ...probes._bounds import Items
from ...probes._diagnosis.facts.attempt import group_by
from ...probes._diagnosis.profile.measured import Measured
from .._errors import NodeError
from .._transports.channel import Channel
from .watched import WatchedJob

_SILENCE_LIMIT = 30
_ROUND = 3.0


class Line:
    """A node's connection, on which the scans and a profile take turns."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._turn = asyncio.Lock()

    async def ask(self, kind: str, **fields: Any) -> tuple[dict[str, Any], bytes]:
        async with self._turn:
            self.channel.send(kind, **fields)
            try:
                answer = self.channel.receive(_SILENCE_LIMIT)
                return await asyncio.wait_for(answer, _SILENCE_LIMIT)
            except asyncio.TimeoutError:
                problem = f"it has been silent for {_SILENCE_LIMIT} s"
                raise NodeError(self.channel.host, problem) from None


class _Answers(Struct):
    answers: Items[Measured | None]
    has_ended: Items[bool]


class WatchedRanks:
    def __init__(self, job: WatchedJob, lines: Mapping[str, Line]) -> None:
        self._lines = lines
        self._ranks = {rank: (host, p.pid) for rank, (host, p) in job.members.ranks.items()}
        self._ended: set[int] = set()
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._answers: dict[int, Measured] = {}

    def hosts(self) -> Mapping[int, str]:
        return {rank: host for rank, (host, _) in self._ranks.items()}

    def has_ended(self, rank: int) -> bool:
        return rank in self._ended

    async def ask(self, ranks: Sequence[int], order: Mapping[str, Any]) -> dict[int, Measured]:
        """A slow node's question stays open, or its answer would be taken for a scan's."""
        for here in group_by(ranks, lambda rank: self._ranks[rank][0]):
            host = self._ranks[here[0]][0]
            if host not in self._asking or self._asking[host].done():
                self._asking[host] = asyncio.create_task(self._ask(host, here, order))
        await asyncio.wait(self._asking.values(), timeout=_ROUND)
        return dict(self._answers)

    async def _ask(self, host: str, ranks: list[int], order: Mapping[str, Any]) -> None:
        with suppress(NodeError, KeyError):
            line, pids = self._lines[host], [self._ranks[rank][1] for rank in ranks]
            said = line.channel.check(
                (await line.ask("profile", pids=pids, order=order))[0], _Answers
            )
            for rank, answer, has_ended in zip(ranks, said.answers, said.has_ended, strict=False):
                self._answers |= {rank: answer} if answer else {}
                self._ended |= {rank} if has_ended else set()

    async def trace_part(self, rank: int, offset: int) -> bytes | None:
        host, pid = self._ranks[rank]
        with suppress(NodeError, KeyError):
            return (await self._lines[host].ask("trace", pid=pid, offset=offset))[1]
        return None

    def clock_offset(self, rank: int) -> float | None:
        line = self._lines.get(self._ranks[rank][0])
        return line.channel.clock_offset if line else None
