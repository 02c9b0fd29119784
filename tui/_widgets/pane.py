"""One rank: its state, its gauge and its log, as rows in a frame."""

from __future__ import annotations

from typing import NamedTuple

from rich.segment import Segment
from textual.content import Content
from textual.geometry import Region, Size

from .gauge import Gauge
from .log_view import LogPosition, LogView
from .marks import MUTED, mark, text
from .pane_styles import PaneStyles, Row

_LIGHT, _HEAVY = "╭╮╰╯─│", "┏┓┗┛━┃"
_AROUND_A_LABEL = 6


class PaneContent(NamedTuple):
    name: str
    state: str
    state_words: str
    gauge: Gauge | None
    view: LogPosition
    blamed: bool


class Pane:
    def __init__(self, region: Region, styles: PaneStyles, content: PaneContent) -> None:
        self.region = region
        self.content = content
        self.rows: list[Row] = []
        self._styles = styles
        self._width = max(1, region.width - 2)
        height = max(0, region.height - 2 - (content.gauge is not None))
        self.log_view = LogView(content.view, Size(self._width, height), styles)
        self._gauge = content.gauge
        self._drawn: object = None

    def is_for(self, content: PaneContent) -> bool:
        return self.content.view is content.view and self.content.name == content.name

    def catch_up(self) -> None:
        self._gauge = self.content.gauge
        self.content.view.catch_up()

    def draw(self, is_selected: bool, wrap: bool) -> bool:
        """True if its rows have changed."""
        content, gauge, styles = self.content, self._gauge, self._styles
        now = (content._replace(gauge=gauge), content.view.top is None, is_selected)
        if not self.log_view.draw(wrap) and now == self._drawn:
            return False
        self._drawn = now
        lines = _HEAVY if is_selected else _LIGHT
        edge = "edge" + "-selected" * is_selected + "-blamed" * content.blamed
        state = mark(content.state, f" {content.state_words}")
        title = Content.assemble(text(content.name, "bold $text"), " ", state)
        note = text(gauge.note if gauge else "", MUTED)
        if content.view.top is not None:
            note = text("scrolled; G follows", "bold $text-warning")
        inside = self.log_view.rows()
        if gauge:
            shown = gauge.render(self._width).truncate(self._width, pad=True)
            inside.insert(0, styles.row(shown, "gauge"))
        side = Segment(lines[5], styles[edge])
        self.rows = [
            self._rule(lines[0], lines[4], lines[1], title, edge, at_left=True),
            *([side, *row, side] for row in inside),
            self._rule(lines[2], lines[4], lines[3], note, edge, at_left=False),
        ]
        return True

    def _rule(
        self, left: str, line: str, right: str, label: Content, edge: str, at_left: bool
    ) -> Row:
        style, room = self._styles[edge], self._width + 2 - _AROUND_A_LABEL
        if not label or room < 2:
            return [Segment(left + line * self._width + right, style)]
        label = label.truncate(room, ellipsis=True)
        rest = line * (room - label.cell_length)
        return [
            Segment(f"{left}{line}{'' if at_left else rest} ", style),
            *self._styles.row(label),
            Segment(f" {rest if at_left else ''}{line}{right}", style),
        ]
