"""Line graphs with labelled axes, in Braille dots. A line breaks where a value is unknown."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

from plotille import Canvas

Line = Sequence[tuple[float, float | None]]
_TICK_EVERY = 24
_BLANK = "\u2800"


class Axis(NamedTuple):
    low: float
    high: float
    label: Callable[[float], str]
    is_log: bool = False

    @classmethod
    def over(cls, values: Iterable[float | None], label: Callable[[float], str]) -> Axis:
        known = [value for value in values if value is not None and math.isfinite(value)] or [0]
        return cls(min(known), max(known), label)

    @classmethod
    def of_time(cls, times: Sequence[float]) -> Axis:
        span = max(times) - min(times)
        form = "%H:%M:%S" if span < 1800 else "%H:%M" if span < 86400 else "%b %d %H:%M"
        return cls.over(times, lambda at: time.strftime(form, time.localtime(at)))

    def _scaled(self, value: float) -> float:
        """Halved, because the span between two huge values could overflow."""
        return (math.log(value) if self.is_log else value) / 2

    def place(self, value: float, places: int) -> int:
        low, high = self._scaled(self.low), self._scaled(self.high)
        return round((self._scaled(value) - low) / ((high - low) or 1) * (places - 1))

    def label_at(self, share: float) -> str:
        value = 2 * ((1 - share) * self._scaled(self.low) + share * self._scaled(self.high))
        return self.label(math.exp(value) if self.is_log else value)


def graph(line: Line, x: Axis, y: Axis, size: tuple[int, int]) -> list[tuple[str, str]]:
    """Each row as its axis and its dots."""
    rows = max(1, size[1] - 2)
    rows -= rows > 4 and not rows % 2  # So that one is in the middle.
    labelled = (0, rows - 1, rows // 2) if rows > 4 and y.low < y.high else (0, rows - 1)
    labels = {row: y.label_at(1 - row / max(1, rows - 1)) for row in labelled}
    margin = max(4, *map(len, labels.values()))
    columns = max(1, size[0] - margin - 1)
    canvas = Canvas(columns, rows, xmax=2 * columns, ymax=4 * rows)
    for before, dot in pairwise((None, *_dots(line, x, y, 2 * columns, 4 * rows))):
        if dot:
            canvas.line(*(before or dot), *dot)
    drawn = [
        (f"{labels.get(row, ''):>{margin}}{'┤' if row in labels else '│'}", cells)
        for row, cells in enumerate(canvas.plot("\n").replace(_BLANK, " ").split("\n"))
    ]
    return drawn + [(" " * margin + row, "") for row in _x_axis(x, columns)]


def _dots(
    line: Line, x: Axis, y: Axis, width: int, height: int
) -> Iterable[tuple[int, int] | None]:
    """The values that share a column are drawn as their mean."""

    def column(point: tuple[float, float | None]) -> int | None:
        is_known = point[1] is not None and math.isfinite(point[1])
        return x.place(point[0], width) if is_known else None

    for at, points in groupby(line, column):
        heights = (y.place(value or 0, height) for _, value in points)
        yield None if at is None else (at, round(fmean(heights)))


def _x_axis(x: Axis, columns: int) -> list[str]:
    parts = max(1, columns // _TICK_EVERY)
    rule, labels, last = ["─"] * columns, "", None
    for tick in range(parts + 1):
        column, label = tick * (columns - 1) // parts, x.label_at(tick / parts)
        start = min(max(0, column - len(label) // 2), columns - len(label))
        if label != last and start >= len(labels) + bool(labels):
            rule[column], labels, last = "┬", labels.ljust(start) + label, label
    return ["└" + "".join(rule), " " + labels.ljust(columns)]
