"""The plots of the full screen."""

from __future__ import annotations

import math
from collections.abc import Sequence

from textual.content import Content

from ...launchers._progress.attempts import Curve
from ...launchers._progress.words import number, seconds, steps, time_left
from .._render.graph import Axis, Line, graph
from .gauge import sparkline
from .marks import MUTED, text


def _known(values: Sequence[float | None]) -> list[float | None]:
    return [value if value is not None and math.isfinite(value) else None for value in values]


def thinned(values: Sequence[float | None], length: int) -> list[float | None]:
    """Each point is the mean of those that it stands for."""
    size, known = math.ceil(len(values) / max(1, length)) or 1, _known(values)
    groups = ([v for v in known[i : i + size] if v is not None] for i in range(0, len(known), size))
    return [sum(group) / len(group) if group else None for group in groups]


def plot(title: str, line: Line, x: Axis, y: Axis, size: tuple[int, int]) -> list[Content]:
    """Its rows all have the same width."""
    width, height = size
    rows = graph(line, x, y, (width, height - 1))
    drawn = (
        Content.assemble(text(axis, MUTED), text(dots, "$text-primary")) for axis, dots in rows
    )
    return [text(title[:width].ljust(width)), *drawn]


def beside(plots: Sequence[list[Content]]) -> list[Content]:
    return [Content("  ").join(parts) for parts in zip(*plots, strict=True)]


def training_plots(curve: Curve, by_time: bool, size: tuple[int, int]) -> list[Content]:
    """The loss beside the step time, through all attempts."""
    timed = [point.time for point in (*curve.points, *curve.step_times) if point.time]
    by_time &= len(set(timed)) > 1
    steps = (point.step for point in (*curve.points, *curve.step_times))
    x = Axis.of_time(timed) if by_time else Axis.over(steps, "{:,.0f}".format)
    known = (
        (curve.progress.metric, curve.points, number),
        ("step time", curve.step_times, seconds),
    )
    shown = [each for each in known if each[1]]
    size, plots = ((size[0] + 2) // len(shown) - 2, size[1] - 1), []
    for name, points, label in shown:
        line: list[tuple[float, float | None]] = []
        starts: dict[int, float] = {}
        for point in (point for point in points if point.time or not by_time):
            at = point.time if by_time else point.step
            line += [(at, None)] * (point.attempt not in starts) + [(at, point.value)]
            starts.setdefault(point.attempt, at)
        y = Axis.over((value for _, value in line), label)
        y = y._replace(low=0) if label is seconds else y  # Or noise would look like a slowdown.
        rows = plot(f"{name} by {'time' if by_time else 'step'}", line, x, y, size)
        plots.append([*rows, _attempt_marks(starts, x, rows[-2].plain.index("└") + 1, size[0])])
    return beside(plots)


def _attempt_marks(starts: dict[int, float], x: Axis, margin: int, width: int) -> Content:
    """For below a plot: where each later attempt begins."""
    line = ""
    for attempt, at in list(starts.items())[1:]:
        if (column := margin + x.place(at, width - margin)) >= len(line):
            line = line.ljust(column) + f"↑ attempt {attempt} "
    return text(line[:width].ljust(width), MUTED)


def training_line(curve: Curve, width: int) -> Content:
    progress = curve.progress
    parts = [text(steps(progress, "step"), "bold"), text(time_left(progress))]
    if curve.points:
        points = thinned([point.value for point in curve.points], min(40, width // 5))
        known = [value for value in points if value is not None] or [0]
        above = [None if value is None else value - min(known) for value in points]
        bars = sparkline(above, (max(known) - min(known)) or 1, len(points))
        value = text("" if progress.loss is None else f" {number(progress.loss)}", "bold")
        name = text(f"{progress.metric} ", MUTED)
        parts.append(Content.assemble(name, text(bars, "$text-primary"), value))
    if progress.eval_loss is not None:
        parts.append(Content.assemble(text("eval loss ", MUTED), text(number(progress.eval_loss))))
    parts.append(text(progress.speed or ""))
    return Content("   ").join(filter(None, parts)).truncate(width, ellipsis=True)
