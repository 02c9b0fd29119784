"""Every rank as one cell, by node: its state, utilisation, memory or lag."""

from __future__ import annotations

from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.content import Content, Span
from textual.widgets import Static

from ...launchers._store import records
from ...launchers._store.state import AttemptState
from ...probes._text import count, visible
from .._dialogs.dialog import WAYS_OUT
from .._render import words
from .._render.outdated import old_readings
from .._widgets.marks import MUTED, style_of, text
from .page import Page, tabs

_MEASURES = ("state", "utilisation", "memory", "lag")
_LEGENDS = (
    "● running  ◐ waiting  ▲ stalled  ✗ failed  ■ stopped  ✓ succeeded  ? unknown",
    "▁ idle … █ 100% of its GPU, or of a CPU core if it has none; · unknown",
    "▁ empty … █ a full GPU, or the largest rank if it has none; · unknown",
    "▁ keeps up; 1-9, + is stuck that many collectives behind; · unknown",
)
_BARS = "▁▂▃▄▅▆▇█"
_HEAT = ("$text-primary", "$text-success", "$text-warning")
_STUCK_AFTER = 2.0
_LONGEST_NAME = 14
_Cell = tuple[str, str]  # A glyph and its style.
_UNKNOWN = ("·", MUTED)


class HeatMap(Page[int]):
    """Its result is the rank whose pane should open."""

    DEFAULT_CSS = """
    HeatMap #cells { height: 1fr; padding: 0 1; text-wrap: nowrap; text-overflow: clip; }
    """
    NAME = "heat map"
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "measure(1)", "measure", priority=True),
        Binding("shift+tab", "measure(-1)", show=False, priority=True),
        Binding("left", "move(-1, 0)", "move", key_display="←↑↓→"),
        Binding("right,l", "move(1, 0)", show=False),
        Binding("up,k", "move(0, -1)", show=False),
        Binding("down,j", "move(0, 1)", show=False),
        Binding("enter", "open", "pane"),
        Binding("P", "pin", "pin", key_display="P"),
        Binding("h", "dismiss", show=False),
        *WAYS_OUT,
    ]

    def __init__(self, state: AttemptState, rank: int | None, pinned: set[int]) -> None:
        self._cells = Static(id="cells")
        super().__init__(state, self._cells)
        self._rank = rank
        self._pinned = pinned
        self._measure = 0
        self._places: dict[int, tuple[int, int]] = {}
        self._top = 0

    def on_resize(self) -> None:
        self.call_after_refresh(self.tick)

    def _draw(self) -> None:
        shown = words.rank_states(self.state)
        if self._rank not in shown:
            self._rank = next(iter(shown), None)
        width = self.size.width - 2
        head = [tabs(_MEASURES, self._measure), text(_LEGENDS[self._measure], MUTED)]
        head.append(self._about(shown))
        self.status.show(Content("\n").join(line.truncate(width, ellipsis=True) for line in head))
        rows = self._layout(width)
        height = max(1, self._cells.size.height)
        row = self._places[self._rank][1] if self._rank is not None else 0
        self._top = max(min(self._top, row), row - height + 1)
        self._cells.update(self._painted(rows, shown, height), layout=False)

    def _layout(self, width: int) -> list[list[str]]:
        """The nodes' names on rows of blanks, and each rank's place among those."""
        by_host = self.state.ranks_by_host()
        label = min(_LONGEST_NAME, max(map(len, by_host), default=0))
        most = max(map(len, by_host.values()), default=1)
        spaced_hosts = self._cells.size.height * (width // (label + 2 * most + 3))
        pitch = 2 if len(by_host) <= spaced_hosts else 1
        across = max(1, min(most, (width - label - 1) // pitch))
        size = label + 1 + across * pitch + 2
        per_row, deep = max(1, (width + 2) // size), -(-most // across)
        rows = [[" "] * (per_row * size) for _ in range(-(-len(by_host) // per_row) * deep)]
        self._places = {}
        for number, (host, ranks) in enumerate(by_host.items()):
            x, y = number % per_row * size, number // per_row * deep
            rows[y][x : x + label] = visible(host)[-label:].rjust(label)
            for i, rank in enumerate(ranks):
                self._places[rank] = (x + label + 1 + i % across * pitch, y + i // across)
        return rows

    def _painted(
        self, rows: list[list[str]], shown: dict[int, tuple[str, str]], height: int
    ) -> Content:
        rows = rows[self._top : self._top + height]
        spans: list[Span] = []
        loads = [load for rank in shown if (load := self.state.last_load(rank))]
        tops = {
            "memory": max((load.memory or 0 for load in loads), default=0),
            "collectives": max((load.collectives or 0 for load in loads), default=0),
        }
        for rank, (x, y) in self._places.items():
            if 0 <= y - self._top < len(rows):
                glyph, style = self._cell(rank, shown[rank][0], tops)
                style += " underline" * (rank in self._pinned) + " reverse" * (rank == self._rank)
                rows[y - self._top][x] = glyph
                at = (y - self._top) * (len(rows[0]) + 1) + x
                if spans and spans[-1].end == at and spans[-1].style == style:
                    spans[-1] = spans[-1].extend(1)
                else:
                    spans.append(Span(at, at + 1, style))
        return Content("\n".join(map("".join, rows)), spans)

    def _host(self, rank: int) -> str:
        return known.host if (known := self.state.get(records.Rank, rank)) else ""

    def _cell(self, rank: int, state: str, tops: dict[str, int]) -> _Cell:
        measure, load = _MEASURES[self._measure], self.state.last_load(rank)
        if measure == "state":
            return words.GLYPHS.get(state, "?"), style_of(state)
        if not load or state == "unreachable" or self.state.old_since(self._host(rank)):
            return _UNKNOWN
        if measure == "lag":
            if load.collectives is None:
                return _UNKNOWN
            behind = tops["collectives"] - load.collectives
            if not behind or (load.still_for or 0) < _STUCK_AFTER:
                return _BARS[0], _HEAT[1]
            return str(behind) if behind < 10 else "+", "bold $text-error"
        gpu = self.state.gpu_of(rank)
        if measure == "utilisation":
            return _bar(gpu.utilization if gpu else load.cpu, 100)
        return _bar(gpu.memory_used, gpu.memory_total) if gpu else _bar(load.memory, tops["memory"])

    def _about(self, shown: dict[int, tuple[str, str]]) -> Content:
        if self._rank is None:
            return text("No rank has started yet.", MUTED)
        host, load = self._host(self._rank), self.state.last_load(self._rank)
        parts = [f"rank {self._rank} on {host}", shown[self._rank][1]]
        if old := old_readings(self.state, host):
            parts, load = [*parts, old], None
        if load and (gpu := self.state.gpu_of(self._rank)):
            parts.append(f"GPU {gpu.index} {words.gpu_use(gpu)}")
        if load and load.collectives is not None:
            parts.append(count(load.collectives, "collective"))
        return text(" · ".join(parts + ["pinned"] * (self._rank in self._pinned)), "bold")

    def action_measure(self, step: int) -> None:
        self._measure = (self._measure + step) % len(_MEASURES)
        self._draw()

    def action_move(self, right: int, down: int) -> None:
        if self._rank is not None:
            order, (x, y) = list(self._places), self._places[self._rank]
            if right:
                self._rank = order[max(0, min(len(order) - 1, order.index(self._rank) + right))]
            elif beside := [r for r, place in self._places.items() if place[1] == y + down]:
                self._rank = min(beside, key=lambda rank: abs(self._places[rank][0] - x))
            self._draw()

    def action_open(self) -> None:
        self.dismiss(self._rank)

    def action_pin(self) -> None:
        if self._rank is not None:
            self._pinned.symmetric_difference_update({self._rank})
            self._draw()

    def on_click(self, click: events.Click) -> None:
        x, y = click.screen_offset - self._cells.content_region.offset
        rank = next((r for r, place in self._places.items() if place == (x, y + self._top)), None)
        if rank is not None and y >= 0:
            self.dismiss(rank)

    def on_mouse_scroll_up(self, _event: events.MouseScrollUp) -> None:
        self.action_move(0, -1)

    def on_mouse_scroll_down(self, _event: events.MouseScrollDown) -> None:
        self.action_move(0, 1)


def _bar(value: float | None, top: float | None) -> _Cell:
    if value is None or not top:
        return _UNKNOWN
    share = min(1.0, value / top)
    return _BARS[round(7 * share)], _HEAT[(share > 0.3) + (share > 0.9)]
