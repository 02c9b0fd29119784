"""As many panes as fit, turning the page to keep the selected one in view.

They are one widget. Textual visits every widget for each frame, and with three for each pane
that took longer than a key may wait.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import groupby
from math import ceil
from typing import ClassVar

from rich.segment import Segment
from textual import events
from textual.geometry import Offset, Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from .log_view import LogPosition
from .pane import Pane, PaneContent
from .pane_styles import PARTS, PaneStyles

_MOST_PANES = 16
_NARROWEST = 40
_LOWEST = 7
_WHEEL = 3


def arrange(panes: int, width: int, height: int) -> tuple[int, int]:
    """Columns and rows: as many panes as can be read, then as wide as log lines like them."""
    choices = [
        (columns, min(ceil(panes / columns), max(1, height // _LOWEST), _MOST_PANES // columns))
        for columns in range(1, max(1, min(panes, width // _NARROWEST, 4)) + 1)
    ]

    def score(choice: tuple[int, int]) -> tuple[int, float]:
        columns, rows = choice
        return min(panes, columns * rows), min(width / columns / 5.5, height / rows)

    return max(choices, key=score)


class PaneGrid(Widget):
    COMPONENT_CLASSES: ClassVar[set[str]] = {f"pane--{part}" for part in PARTS}
    ALLOW_SELECT = False

    class Touched(Message):
        """The mouse has chosen or scrolled a pane."""

    class Outdated(Message):
        """Its size or its theme has changed, so it has to be shown anew."""

    def __init__(self) -> None:
        super().__init__()
        self.selected = 0
        self.zoomed = False
        self.wrap = True
        self.page = range(0)
        self._panes: list[Pane] = []
        self._pane_styles: PaneStyles | None = None
        self._lines: dict[int, Strip] = {}

    @property
    def selected_pane(self) -> Pane | None:
        return self._panes[self.selected - self.page.start] if self.selected in self.page else None

    def room(self, count: int) -> int:
        columns, rows = arrange(max(1, count), *self.size)
        return columns * rows

    def shows(self, view: LogPosition) -> bool:
        return any(pane.content.view is view for pane in self._panes)

    def show(self, count: int, content_of: Callable[[int], PaneContent]) -> None:
        """A pane that stays with its rank keeps its gauge and its lines, until `catching_up`."""
        width, height = self.size
        columns, rows = (1, 1) if self.zoomed else arrange(max(1, count), width, height)
        self.selected %= max(1, count)
        first = self.selected - self.selected % (columns * rows)
        self.page = range(first, min(first + columns * rows, count))
        before = {pane.region: pane for pane in self._panes} if self._pane_styles else {}
        self._pane_styles, self._panes = self._pane_styles or PaneStyles(self), []
        for place, content in enumerate(map(content_of, self.page)):
            row, column = divmod(place, columns)
            left, right = (width * edge // columns for edge in (column, column + 1))
            top, bottom = (height * edge // rows for edge in (row, row + 1))
            region = Region.from_corners(left, top, right, bottom)
            pane = before.pop(region, None)
            if not pane or not pane.is_for(content):
                content.view.catch_up()
                pane = Pane(region, self._pane_styles, content)
            pane.content = content
            self._panes.append(pane)
            self._draw(pane)
        for region in before:
            self._repaint(region)

    def catching_up(self) -> Iterator[None]:
        """Brings the panes up to date, and yields after each row of them that has changed."""
        panes = self._panes
        for _, row in groupby(panes, lambda pane: pane.region.y):
            has_changed = False
            for pane in (pane for pane in row if pane in self._panes):
                pane.catch_up()
                has_changed |= self._draw(pane)
            if has_changed and pane is not panes[-1]:
                yield

    def _draw(self, pane: Pane) -> bool:
        before = pane.rows
        is_selected = self.page.start + self._panes.index(pane) == self.selected
        if not pane.draw(is_selected, self.wrap):
            return False
        # A progress bar changes one row, many times a second.
        rows = [y for y, row in enumerate(pane.rows) if y >= len(before) or row != before[y]]
        if rows:
            x, y, width, _ = pane.region
            self._repaint(Region(x, y + rows[0], width, rows[-1] - rows[0] + 1))
        return bool(rows)

    def _repaint(self, region: Region) -> None:
        for y in region.line_range:
            self._lines.pop(y, None)
        self.refresh(region)

    def render_lines(self, crop: Region) -> list[Strip]:
        width, lines = self.size.width, self._lines
        if missing := [y for y in crop.line_range if y not in lines]:
            filters, background = self.get_line_filters(), self.background_colors[1]
            blank = self.rich_style
            for y in missing:
                crossed = [pane for pane in self._panes if pane.region.y <= y < pane.region.bottom]
                row = [part for pane in crossed for part in pane.rows[y - pane.region.y]]
                if (rest := width - (crossed[-1].region.right if crossed else 0)) > 0:
                    row.append(Segment(" " * rest, blank))
                for each in filters:
                    row = each.apply(row, background)
                lines[y] = Strip(row, width if rest >= 0 else None)
        return [lines[y].crop(*crop.column_span) for y in crop.line_range]

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._pane_styles = None
        self.on_resize()

    def on_resize(self) -> None:
        self._lines.clear()
        self.post_message(self.Outdated())

    def _pane_at(self, offset: Offset) -> Pane | None:
        return next((pane for pane in self._panes if pane.region.contains_point(offset)), None)

    def on_click(self, click: events.Click) -> None:
        if pane := self._pane_at(click.offset):
            self.selected = self.page.start + self._panes.index(pane)
            self.zoomed ^= click.chain == 2
            self.post_message(self.Touched())

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._scroll(event.offset, -_WHEEL)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._scroll(event.offset, _WHEEL)

    def _scroll(self, offset: Offset, rows: int) -> None:
        if pane := self._pane_at(offset):
            pane.log_view.move(rows)
            self.selected = self.page.start + self._panes.index(pane)
            self.post_message(self.Touched())
