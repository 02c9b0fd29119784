"""Turns a rank's counters into intervals of a few seconds, and those into shares of its time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ..._timing import Cores, Timing

WINDOW, LEAST_INTERVALS = 12, 6
_SHORTEST = 3.0
_FULL = 0.75  # Of the cores that it may use. With less, the rest go to other jobs or to nobody.
_FULL_IF_CROWDED = 0.4  # Threads that wait for each other leave cores unused.
_THROTTLED = 0.3  # Of a quota's periods.


class Interval(NamedTuple):
    """All but `passes` are seconds."""

    seconds: float
    passes: float
    input: float
    compute: float
    communication: float
    checkpoint: float
    gc: float
    other: float
    cpu: float  # Lost to the want of a core, whoever had it.
    full: float  # The job itself used up its cores or its quota.
    gpu_idle: float  # All of the time, for a rank without a GPU.

    @property
    def in_steps(self) -> float:
        return sum(self[2:8])


def total(intervals: Iterable[Interval]) -> Interval:
    return Interval(*map(sum, zip(*intervals, strict=True)))


class Use(NamedTuple):
    """Of the cores, by a node's ranks and their children."""

    ranks: int  # Those that may use the same cores as a rank.
    by_those: float
    ranks_on_node: int
    on_node: float


class Pace:
    def __init__(self, timing: Timing) -> None:
        self.timing = timing  # At the end of the last interval.
        self.intervals: deque[Interval] = deque(maxlen=WINDOW)
        self.use = Use(1, 0, 1, 0)
        self.has_gpu = self.is_throttled = False
        self._cores, self._waiting = timing.cores, 0.0
        self._is_warm = False

    def is_due(self, timing: Timing) -> bool:
        return timing.seconds - self.timing.seconds >= _SHORTEST

    def add(self, new: Timing, use: Use, gpu_idle: float | None) -> None:
        """`gpu_idle` is a share, and None for a rank without a GPU."""
        old, self.timing, self.use, self.has_gpu = self.timing, new, use, gpu_idle is not None
        is_full = self._take_cores(new.cores)
        seconds, input = new.seconds - old.seconds, new.input - old.input
        of_workers = input * new.cores.workers_waiting if new.cores and new.has_workers else 0
        interval = Interval(
            seconds,
            new.passes - old.passes,
            input,
            new.compute - old.compute,
            new.communication - old.communication,
            new.checkpoint - old.checkpoint,
            new.gc - old.gc,
            new.other - old.other,
            min(seconds, self._waiting * seconds + of_workers),
            seconds * is_full,
            seconds * (1 if gpu_idle is None else gpu_idle),
        )
        if self._is_warm:  # The first steps compile, tune and fill caches.
            self.intervals.append(interval)
        self._is_warm = True

    def _take_cores(self, new: Cores | None) -> bool:
        old, self._cores = self._cores, new
        if not new:
            return False
        if old and new.at > old.at:
            self._waiting = max(0, new.waited - old.waited) / (new.at - old.at)
            periods = new.periods - old.periods
            self.is_throttled = new.throttled - old.throttled > _THROTTLED * max(1, periods)
        if self.is_throttled and new.quota:
            return self.use.on_node >= _FULL * new.quota
        is_crowded = new.threads > 1 and new.threads * self.use.ranks > new.allowed
        return self.use.by_those >= (_FULL_IF_CROWDED if is_crowded else _FULL) * new.allowed


def lasting(seconds: Iterable[tuple[float, float]]) -> float:
    """The share of a part in these intervals, given as its seconds and theirs.

    One long wait, as for a shuffle buffer to fill, is no rule, and is left out.
    """
    *rest, (most, its) = sorted(seconds)
    part, whole = map(sum, zip(*rest, strict=True))
    without, with_it = part / whole, (part + most) / (whole + its)
    return with_it if with_it <= 1.5 * without else without
