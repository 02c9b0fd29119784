"""Rows of coloured glyphs. Only those that change are drawn again, for there may be thousands."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

from rich.segment import Segment
from rich.style import Style
from textual.content import Content
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

Cell = tuple[str, str]  # Text and its style.
_TEXT = itemgetter(0)


class Cells(Widget):
    ALLOW_SELECT = False

    class Outdated(Message):
        """Its size or its theme has changed, so its rows have to be made anew."""

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._looks: dict[str, Style | None] = {}
        self._lines: dict[int, Strip] = {}

    def _look(self, style: str) -> Style | None:
        if style not in self._looks:
            sample = Content.styled("x", style) if style else Content("x")
            row = sample.render_segments(self.visual_style)
            for each in self.get_line_filters():
                row = each.apply(row, self.background_colors[1])
            self._looks[style] = row[0].style
        return self._looks[style]

    def row(self, cells: Iterable[Cell]) -> Strip:
        runs = groupby(cells, itemgetter(1))
        row = [Segment("".join(map(_TEXT, run)), self._look(style)) for style, run in runs]
        return Strip(row).adjust_cell_length(self.size.width, self._look(""))

    def show(self, y: int, row: Strip) -> None:
        if row != self._lines.get(y):
            self._lines[y] = row
            self.refresh(Region(0, y, self.size.width, 1))

    def render_lines(self, crop: Region) -> list[Strip]:
        rows = (self._lines.get(y) or self.row(()) for y in crop.line_range)
        return [row.crop(*crop.column_span) for row in rows]

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._looks.clear()
        self.post_message(self.Outdated())

    def on_resize(self) -> None:
        self._lines.clear()
        self.post_message(self.Outdated())
