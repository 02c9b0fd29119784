"""Notices that a job's steps have become slower, and says what changed then."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import median, median_low
from typing import NamedTuple

from ..._findings import Evidence, Finding, manual_fix
from ..._text import name_ranks, name_some
from . import wording
from .pace import LEAST_INTERVALS, Interval, Pace, total

_FACTOR, _TO_KEEP = 1.3, 1.15
_MOST_POINTS = 512
_LEAST_BEFORE = 4
_EXPLAINS = 0.4  # Of the added time.
# A want of cores comes first, because it lengthens all the others.
_PARTS = ("cpu", "input", "checkpoint", "gc")
_GENERAL = {
    "communication": "in collectives",
    "compute": "in the model, which includes DDP's averaging and waits for the GPU",
    "other": "in the script's other lines, such as its logging",
}
_LOOK = manual_fix(
    "profile",
    "See which lines hold the time",
    "`ranktop profile` shows them. Look for what changed at that step: the size of the batches, "
    "the layers that learn, a list that grows, or another job on the node.",
)


class Point(NamedTuple):
    """The job in one interval. Times are for a backward pass, so a larger step is no slower."""

    step: int  # At its start, as is the next.
    trained_for: float
    time: float
    parts: Mapping[str, float]
    throttled: frozenset[int]  # The ranks whose GPU is.


class Slowdown:
    def __init__(self) -> None:
        self._points: list[Point] = []
        self._since: int | None = None  # The first slow point.
        self._begins = (0, 0.0)

    def add(self, paces: Sequence[Pace], throttled: frozenset[int]) -> None:
        """Takes the ranks that have a new interval."""
        latest = [pace.intervals[-1] for pace in paces if pace.intervals]
        if latest := [each for each in latest if each.passes > 0 and each.in_steps > 0]:
            parts = {part: max(_of(each, part) for each in latest) for part in _PARTS}
            # Every rank but the slowest waits for the others somewhere in these.
            parts |= {part: min(_of(each, part) for each in latest) for part in _GENERAL}
            time = median(each.in_steps / each.passes for each in latest)
            self._points.append(Point(*self._begins, time, parts, throttled))
            self._judge()
        self._begins = (paces[0].timing.steps, paces[0].timing.seconds)

    def _judge(self) -> None:
        points, since = self._points, self._since
        if len(points) > _MOST_POINTS and since is None:
            del points[: _MOST_POINTS // 2 : 2]
        if since is not None:
            del points[since + 1 : -2 * LEAST_INTERVALS]
            if _time(points[-LEAST_INTERVALS:]) < _TO_KEEP * _time(points[:since]):
                self._since = None
        elif len(points) >= _LEAST_BEFORE + LEAST_INTERVALS:
            self._since = self._onset()

    def _onset(self) -> int | None:
        times = [point.time for point in self._points]
        level, usual = min(times[-LEAST_INTERVALS:]), median(times[:-LEAST_INTERVALS])
        if level < _FACTOR * usual:
            return None
        at = len(times) - LEAST_INTERVALS
        while at > _LEAST_BEFORE and times[at - 1] > usual + (level - usual) / 3:
            at -= 1
        # A job that has often been this slow has phases.
        return at if level > sorted(times[:at])[at * 7 // 8 - 1] * _TO_KEEP else None

    def finding(self, paces: Mapping[int, Pace], hosts: Mapping[int, str]) -> Finding | None:
        if self._since is None or not paces:
            return None
        before, first = self._points[: self._since], self._points[self._since]
        after = self._points[-LEAST_INTERVALS:]
        passes = median_low(pace.timing.passes_a_step for pace in paces.values())
        then, now = _time(before), _time(after)
        added = {p: _part(after, p) - _part(before, p) for p in (*_PARTS, *_GENERAL)}
        part = next((p for p in _PARTS if added[p] >= _EXPLAINS * (now - then)), None)
        ranks = tuple(sorted(after[-1].throttled - before[0].throttled))
        is_by_others = False
        if part:
            least = _part(before, part) + added[part] / 2
            ranks = tuple(r for r, pace in sorted(paces.items()) if _lately(pace, part) >= least)
            some = f" in {name_ranks(ranks)}" if 0 < len(ranks) < len(hosts) else ""
            change = f"Each step now spends {_duration(added[part] * passes)} more "
            change += wording.ACTIVITY[part] + some
            fixes = wording.advice(part, 1 - then / now)
            is_by_others = part == "cpu" and not any(paces[r].intervals[-1].full for r in ranks)
            if is_by_others:
                change, fixes = (
                    f"{change}, because other processes have taken the cores",
                    (wording.NEIGHBOURS,),
                )
        elif ranks:
            where = name_some(hosts[rank] for rank in ranks)
            change, fixes = (
                f"The GPU of {name_ranks(ranks)} on {where} is throttled",
                (wording.COOLING,),
            )
        else:
            change = f"Most of the added time is {_GENERAL[max(_GENERAL, key=added.__getitem__)]}"
            fixes = (_LOOK,)
        minutes, seconds = divmod(round(first.trained_for), 60)
        measured = f"it began {minutes}:{seconds:02} after the attempt's first step"
        return Finding(
            id="slowdown",
            kind="slowdown",
            severity="info" if is_by_others else "warning",
            confidence="likely",
            ranks=ranks,
            hosts=tuple(dict.fromkeys(hosts[rank] for rank in ranks)),
            summary=f"Since about step {first.step} of this attempt, steps take {now / then:.1f} "
            f"times as long: {_duration(now * passes)}, and {_duration(then * passes)} before. "
            f"{change}",
            evidence=(Evidence("pace", None, None, measured),),
            fixes=fixes,
        )

    @property
    def level(self) -> float:
        return _time(self._points[-LEAST_INTERVALS:])


def _of(interval: Interval, part: str) -> float:
    seconds: float = getattr(interval, part)
    return (min(seconds, interval.gpu_idle) if part in _PARTS else seconds) / interval.passes


def _lately(pace: Pace, part: str) -> float:
    own = total(list(pace.intervals)[-LEAST_INTERVALS:]) if pace.intervals else None
    return _of(own, part) if own and own.passes > 0 else 0


def _time(points: Sequence[Point]) -> float:
    return median(point.time for point in points)


def _part(points: Sequence[Point], part: str) -> float:
    return median(point.parts[part] for point in points)


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.{int(seconds < 0.01)}f} ms"
