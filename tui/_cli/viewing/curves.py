"""Several runs' loss curves in one plot. Each has its own mark, so colour is optional."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import starmap

from ....launchers._progress.values import Point
from ....launchers._progress.words import number
from ..._render.graph import Axis, graph

_MARKS = "●○×+■△*#"
_COLOURS = (36, 33, 35, 32, 34, 31, 37, 90)
MOST_CURVES = len(_MARKS)
_HEIGHT = 19
_MARK_EVERY = 6
_LOG_SCALE_FROM = 30  # The ratio of the highest loss to the lowest.


def drawable(curve: Sequence[Point]) -> list[Point]:
    """Its finite losses, since the training last started from scratch."""
    restarts = (at for at in range(1, len(curve)) if curve[at].step < curve[at - 1].step)
    return [point for point in curve[max(restarts, default=0) :] if math.isfinite(point.value)]


def plot(curves: Mapping[str, Sequence[Point]], metric: str, width: int, colour: bool) -> list[str]:
    points = [point for curve in curves.values() for point in curve]
    steps = Axis.over((point.step for point in points), "{:,.0f}".format)
    losses = Axis.over((point.value for point in points), number)
    losses = losses._replace(is_log=0 < losses.low * _LOG_SCALE_FROM < losses.high)
    size = (max(20, width - 1), _HEIGHT)
    graphs = [graph([(p.step, p.value) for p in c], steps, losses, size) for c in curves.values()]

    def painted(curve: int, text: str) -> str:
        return f"\x1b[{_COLOURS[curve]}m{text}\x1b[0m" if colour else text

    def cell(column: int, dots: Sequence[str]) -> str:
        if not (here := [curve for curve, dot in enumerate(dots) if dot != " "]):
            return " "
        curve = here[column // _MARK_EVERY % len(here)]  # They take turns.
        return painted(curve, dots[curve] if column % _MARK_EVERY else _MARKS[curve])

    lines = [f"{metric} by step" + ", on a log scale" * losses.is_log]
    for rows in zip(*graphs, strict=True):
        columns = enumerate(zip(*(dots for _, dots in rows), strict=True))
        lines.append((rows[0][0] + "".join(starmap(cell, columns))).rstrip())
    legend = (f"{painted(curve, _MARKS[curve])} {name}" for curve, name in enumerate(curves))
    return [*lines, " " * len(graphs[0][0][0]) + "   ".join(legend)]
