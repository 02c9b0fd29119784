"""Asks a job's ranks again and again during a profile, and keeps the reply up to date.

Each question carries the whole order and each answer all that was measured, so a lost one does no
harm. A run and a job that `watch` follows differ only in how a node is asked.
"""

from __future__ import annotations

import asyncio
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, Protocol

from msgspec.structs import replace

from ...probes._diagnosis.profile import folding
from ...probes._diagnosis.profile.measured import Measured, Profile, RankProfile, RankTrace
from ...probes._masking import mask_source
from ...probes._node.inrank.profiling.trace_file import MOST_BYTES, PART_BYTES
from .._store import requests, secrets
from .._store.folder import AttemptFolder
from .._store.requests import Reply, TakeProfile

_ASK_EVERY = 0.5
_PATIENCE = 6.0  # A rank that has been silent for this long after the profile's end is given up.
_LEAD = 3.0  # Seconds in which an order reaches every rank.
_VIEWERS_SILENCE = 15.0
_TRACED_STEPS = 3
_LONGEST_TRACE = 240.0
_MOST_TRACED = 8  # Unless the user names more.


class Ranks(Protocol):
    """The way to a job's ranks."""

    def hosts(self) -> Mapping[int, str]:
        """Of every rank."""

    def has_ended(self, rank: int) -> bool: ...

    async def ask(self, ranks: Sequence[int], order: Mapping[str, Any]) -> dict[int, Measured]:
        """The answers that came within a few seconds."""

    async def trace_part(self, rank: int, offset: int) -> bytes | None:
        """Compressed. None if the node can't be reached."""

    def clock_offset(self, rank: int) -> float | None: ...


class Taking:
    def __init__(self, folder: AttemptFolder, request: TakeProfile, ranks: Ranks) -> None:
        self._folder, self._request, self._ranks = folder, request, ranks
        self._hosts = dict(sorted(ranks.hosts().items()))
        self._order: dict[str, Any] = {"id": request.id, "seconds": request.seconds}
        self._answers: dict[int, Measured] = {}
        self._heard_at: dict[int, float] = {}
        self._traces: dict[int, RankTrace] = {}
        known = secrets.of_attempt(folder)
        self._mask = cache(lambda text: mask_source(known.mask(text), is_python=True))
        self._sign: float | None = None
        self._signed_at = time.monotonic()

    async def run(self) -> None:
        """If the job's end cancels it, what has come so far is left as the reply."""
        with suppress(OSError):
            requests.reply(self._folder, self._request, self._reply("sampling"))
        try:
            await self._ask_until(list(self._hosts), "sampling", lambda answer: answer.is_done)
            if self._request.wants_trace:
                await self._trace()
        finally:
            self._leave("done")

    @property
    def _is_awaited(self) -> bool:
        """Profiles come one at a time, so that of a killed command must not hold up the next."""
        sign, now = requests.last_awaited(self._folder, self._request), time.monotonic()
        if sign != self._sign:
            self._sign, self._signed_at = sign, now
        elif now > self._signed_at + _VIEWERS_SILENCE:
            with suppress(OSError):
                requests.remove_profile(self._folder, self._request)
        return requests.is_awaited(self._folder, self._request)

    async def _ask_until(
        self,
        ranks: list[int],
        state: Literal["sampling", "tracing"],
        is_done: Callable[[Measured], bool],
    ) -> None:
        began = time.monotonic()
        length = self._request.seconds if state == "sampling" else self._limit()
        # A rank samples anew if its training begins meanwhile.
        limit = length * (2 if state == "sampling" else 1) + _LEAD + _PATIENCE

        def is_awaited(rank: int) -> bool:
            answer, now = self._answers.get(rank), time.monotonic()
            if self._ranks.has_ended(rank) or (answer and (answer.problem or is_done(answer))):
                return False
            heard_at = self._heard_at.get(rank, began)
            return now < began + limit and (now < began + length or now < heard_at + _PATIENCE)

        while (ranks := list(filter(is_awaited, ranks))) and self._is_awaited:
            self._leave(state)
            asked_at = time.monotonic()
            for rank, answer in (await self._ranks.ask(ranks, self._order)).items():
                if answer.id == self._request.id and answer != self._answers.get(rank):
                    self._answers[rank], self._heard_at[rank] = answer, time.monotonic()
            if any(map(is_awaited, ranks)):
                await asyncio.sleep(asked_at + _ASK_EVERY - time.monotonic())

    def _step(self) -> float:
        return folding.step_seconds(self._answers.values()) or self._request.seconds

    def _limit(self) -> float:
        """Loading CUDA's tracing library and writing the file can each take many seconds."""
        return min(_LONGEST_TRACE, 60 + 2 * (_TRACED_STEPS + 2) * self._step())

    async def _trace(self) -> None:
        profiles = {each.rank: each for each in self._profiles(is_final=True)}
        groups = folding.folded(folding.sampled(r for r in profiles.values() if not r.cut_short))
        chosen = self._request.traced or (
            list(profiles) if len(profiles) <= _MOST_TRACED else [g.ranks[0] for g in groups]
        )
        ready = []
        for rank in filter(profiles.__contains__, chosen):
            problem = _why_no_trace(profiles[rank])
            self._traces[rank] = RankTrace(rank, self._hosts[rank], 0, problem or _UNFINISHED)
            ready += [] if problem else [rank]
        if not ready:
            return
        answers = [self._answers[rank] for rank in ready]
        per_step = max(1, *(round(answer.passes_per_step) for answer in answers))
        lead = int(_LEAD / max(1e-4, self._step()) * per_step) + 1
        # Ranks that count alike trace the same steps. Others begin as soon as they hear of it.
        counts = [answer.passes for answer in answers]
        first = max(counts) + lead if max(counts) - min(counts) <= lead else 0
        self._order["trace"] = [first, _TRACED_STEPS * per_step, self._limit()]
        await self._ask_until(ready, "tracing", _has_traced)
        if self._is_awaited:
            await asyncio.gather(*map(self._fetch, ready))

    async def _fetch(self, rank: int) -> None:
        traced, known = self._answers[rank].trace, self._traces[rank]
        if not traced or traced.state != "done":
            reason = self._mask(traced.reason) if traced else ""
            self._traces[rank] = replace(known, problem=reason or known.problem)
            return
        path, problem = requests.trace_path(self._folder, self._request, rank), ""
        offset = self._ranks.clock_offset(rank)
        try:
            with path.open("wb") as file:
                while True:
                    packed = await self._ranks.trace_part(rank, file.tell())
                    part = zlib.decompressobj().decompress(packed or b"", PART_BYTES)
                    file.write(part)
                    if not packed or file.tell() > MOST_BYTES:
                        problem = "its trace could not be fetched from the node"
                    if problem or len(part) < PART_BYTES:
                        break
        except (OSError, zlib.error) as error:
            problem = f"its trace could not be stored: {error}"
        marked_at = traced.marked_at + (offset or 0)
        self._traces[rank] = replace(known, marked_at=marked_at, problem=problem)
        if not self._is_awaited:
            path.unlink(missing_ok=True)

    def _profiles(self, is_final: bool) -> list[RankProfile]:
        profiles = []
        for rank, host in self._hosts.items():
            each = RankProfile(rank, host, answer := self._answers.get(rank))
            if answer and answer.is_done:
                each = replace(each, cut_short="stands" if answer.stands_for else None)
            elif self._ranks.has_ended(rank):
                each = replace(each, cut_short="ended")
            elif is_final:
                each = replace(each, cut_short="silent")
            profiles.append(each)
        return profiles

    def _reply(self, state: Literal["sampling", "tracing", "done"]) -> Reply:
        ranks = tuple(map(self._masked, self._profiles(is_final=state != "sampling")))
        return Reply(profile=Profile(state, ranks, tuple(self._traces.values())))

    def _masked(self, rank: RankProfile) -> RankProfile:
        """A line of the script may hold a key."""
        if not (answer := rank.measured):
            return rank
        lines = tuple(replace(line, source=self._mask(line.source)) for line in answer.lines)
        return replace(rank, measured=replace(answer, lines=lines))

    def _leave(self, state: Literal["sampling", "tracing", "done"]) -> None:
        with suppress(OSError):
            if self._is_awaited:
                requests.reply(self._folder, self._request, self._reply(state))


_UNFINISHED = "it did not finish the steps in time"


def _has_traced(answer: Measured) -> bool:
    return bool(answer.trace and answer.trace.state in ("done", "refused"))


def _why_no_trace(rank: RankProfile) -> str:
    if not rank.measured or rank.cut_short:
        return "it did not finish the profile"
    if rank.measured.seen_by == "py-spy":
        return "a trace needs the hook, which `ranktop hook install` puts into the job's Python"
    return "" if rank.measured.passes else "it makes no backward pass, by which steps are counted"
