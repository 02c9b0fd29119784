"""Turns one node's events and readings into the journal's records, for runs and for `watch`."""

from __future__ import annotations

import time
from collections.abc import Callable

from msgspec.structs import replace

from ...probes._devices import GpuReading
from ...probes._observations import (
    Dropped,
    Edited,
    Exited,
    Killed,
    NodeEvent,
    RankReading,
    Readings,
    Saving,
    Started,
)
from ...probes._text import visible
from .journal import Journal
from .records import Backlog, Code, Drops, FirstStep, Gap, Gpu, Load, Rank, RankLoad, Stale

_MOST_EDITED = 100
_STALE_AFTER = 6.0
_BEHIND, _CAUGHT_UP = 5.0, 2.5
_LATE_FOR = 2.0


class Recorder:
    def __init__(self, journal: Journal, host: str, has_restarts: bool = False) -> None:
        self.ranks: dict[int, Rank] = {}  # As `report_ranks` will write them.
        self._journal = journal
        self._host = host
        self._has_restarts = has_restarts
        self._drops = 0
        self._late_since: float | None = None
        self._last_read: tuple[float, float] | None = None  # By the wall and monotonic clocks.
        if load := journal.state.get(Load, host):  # An earlier supervisor wrote it.
            self._last_read = (load.time, time.monotonic() - (time.time() - load.time))

    def expect(self, rank: int) -> None:
        self.ranks.setdefault(rank, Rank(rank, self._host, "starting", None, None, None))

    def add_event(self, event: NodeEvent) -> None:
        ranks = self.ranks
        match event:
            case Started(rank=int(rank)):
                restart = event.restart if self._has_restarts else None
                ranks[rank] = Rank(rank, self._host, "running", event.pid, None, None, restart)
            case Exited(rank=int(rank)):
                ended = replace(ranks[rank], exit_code=event.exit_code, signal=event.signal)
                ranks[rank] = replace(ended, saving=False) if ended.saving else ended
            case Saving(rank=int(rank)):
                ranks[rank] = replace(ranks[rank], saving=event.is_writing and (event.file or True))
            case Killed(rank=int(rank)):
                ranks[rank] = replace(ranks[rank], killed=True, saving=False)
            case Edited():
                self._add_edits(event.paths)
            case Dropped():  # Counted, so that a new supervisor doesn't report it again.
                self._drops += 1
                known = self._journal.state.get(Drops, self._host)
                if not known or self._drops > known.count:
                    gap = Gap(event.rank, self._host, event.bytes)
                    self._journal.add(gap, Drops(self._host, self._drops))

    def _add_edits(self, paths: tuple[str, ...]) -> None:
        """The job may have loaded them, so it can no longer be said to have run just its commit."""
        if start := self._journal.state.start:
            new = [path for path in dict.fromkeys(map(visible, paths)) if path not in start.edited]
            if new := new[: _MOST_EDITED - len(start.edited)]:
                git = start.git and replace(start.git, dirty=True)
                self._journal.add(Code(git, edited=tuple(new)))

    def add_readings(self, readings: Readings) -> None:
        self._last_read = (round(time.time(), 3), time.monotonic())
        if self._is_stale():
            self._journal.add(Stale(self._host, None))
        if not self._journal.state.get(FirstStep):
            self._note_first_step(readings)
        loads = tuple(map(_load, readings.ranks))
        of_ranks = [Load(self._host, readings.no_gpu, loads)] if loads else []
        self._journal.add(*map(self._gpu, readings.gpus), *of_ranks)

    def _note_first_step(self, readings: Readings) -> None:
        timings = (rank.progress.timing for rank in readings.ranks if rank.progress)
        if trained_for := [timing.seconds for timing in timings if timing]:
            self._journal.add(FirstStep(time=round(time.time() - max(trained_for), 3)))

    def add_delay(self, seconds: float, unsent: int) -> bool:
        """True while the logs are late. Once is not enough: either end may have been asleep."""
        known, now = self._journal.state.get(Backlog, self._host), time.monotonic()
        before = known.seconds if known else 0
        if seconds < (_CAUGHT_UP if before else _BEHIND):
            self._late_since = None
            if before:
                self._journal.add(Backlog(self._host, 0, 0))
            return False
        self._late_since = self._late_since or now
        if now >= self._late_since + _LATE_FOR and abs(seconds - before) >= max(2, before / 10):
            self._journal.add(Backlog(self._host, round(seconds, 1), unsent))
        return True

    def report_ranks(self, state_of: Callable[[int], str | None]) -> None:
        """`state_of` gives None for a rank that belongs to another node."""
        for number, rank in self.ranks.items():
            if state := state_of(number):
                self._journal.update(replace(rank, state=state))

    def check_readings(self, only_if_alive: bool = False) -> None:
        last = self._last_read
        if last and time.monotonic() >= last[1] + _STALE_AFTER and not self._is_stale():
            is_alive = not self._journal.state.end and any(map(_is_alive, self.ranks.values()))
            if is_alive or not only_if_alive:
                self._journal.add(Stale(self._host, last[0]))

    def _is_stale(self) -> bool:
        return bool((stale := self._journal.state.get(Stale, self._host)) and stale.since)

    def _gpu(self, gpu: GpuReading) -> Gpu:
        return Gpu(
            self._host, gpu.index, gpu.uuid, gpu.name, gpu.utilization, gpu.memory_used,
            gpu.memory_total, gpu.ranks, gpu.power, gpu.temperature, gpu.throttled,
            gpu.ecc_errors, gpu.unknown, gpu.lost, gpu.instances, gpu.host_memory_used,
        )  # fmt: skip


def _is_alive(rank: Rank) -> bool:
    return bool(rank.pid and rank.exit_code is None and rank.signal is None)


def _load(reading: RankReading) -> RankLoad:
    progress = reading.progress
    # The first group is that of all ranks.
    count = progress.groups[0].count if progress and progress.groups else None
    still_for = progress.counters_still_for if progress and count is not None else None
    step = progress.timing.step_seconds if progress and progress.timing else None
    return RankLoad(reading.rank, reading.cpu, reading.memory, reading.gpus, count, still_for, step)
