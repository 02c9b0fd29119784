"""Every rank as one cell, by node: its state, utilisation, memory or lag."""

from __future__ import annotations

import asyncio
from functools import lru_cache
from operator import attrgetter
from typing import ClassVar, NamedTuple

from textual import events
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.strip import Strip

from ...launchers._store import records
from ...launchers._store.state import AttemptState
from ...probes._text import count, visible
from .._dialogs.dialog import WAYS_OUT
from .._render import words
from .._render.outdated import old_readings
from .._widgets.cells import Cell, Cells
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
_ROWS_AT_ONCE = 6
_FRAME = 0.03
_UNKNOWN = ("·", MUTED)


class _Block(NamedTuple):
    """A node's ranks in one row."""

    x: int
    name: str
    host: str
    ranks: list[int]


class HeatMap(Page[int]):
    """Its result is the rank whose pane should open."""

    DEFAULT_CSS = """
    HeatMap #cells { height: 1fr; }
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
        self._cells = Cells(id="cells")
        super().__init__(state, self._cells)
        self._rank = rank
        self._pinned = pinned
        self._measure = 0
        self._laid_out: object = None
        self._rows: list[list[_Block]] = []
        self._places: dict[int, tuple[int, int]] = {}
        self._pitch = 1
        self._painted: dict[int, Strip] = {}  # By row of the map.
        self._most = 0  # Of all ranks, in the present measure.
        self._top = 0

    def on_cells_outdated(self) -> None:
        self._painted.clear()
        self._show()

    def _draw(self) -> None:
        self._show()
        self.workers.cancel_group(self, "cells")
        self.call_later(self.run_worker, self._catch_up, group="cells")

    async def _catch_up(self) -> None:
        """A few rows at a time, so that a key never waits for all of them."""
        self._find_most()
        in_view = range(self._top, self._top + self._cells.size.height)
        self._painted = {y: row for y, row in self._painted.items() if y in in_view}
        for y in in_view:
            self._painted.pop(y, None)
            if (y + 1 - in_view.start) % _ROWS_AT_ONCE == 0 or y == in_view[-1]:
                self._show_rows()
                await asyncio.sleep(_FRAME)

    def _show(self) -> None:
        shown = words.rank_states(self.state)
        if self._rank not in shown:
            self._rank = next(iter(shown), None)
        width = self.size.width - 2
        head = [tabs(_MEASURES, self._measure), text(_LEGENDS[self._measure], MUTED)]
        head.append(self._about(shown))
        self.status.show(Content("\n").join(line.truncate(width, ellipsis=True) for line in head))
        if self._laid_out != (wanted := (self.state.revision, self._cells.size)):
            self._laid_out = wanted
            self._lay_out(width)
        row = self._places[self._rank][1] if self._rank is not None else 0
        self._top = max(min(self._top, row), row - max(1, self._cells.size.height) + 1)
        self._show_rows()

    def _show_rows(self) -> None:
        for line in range(self._cells.size.height):
            if (y := self._top + line) not in self._painted:
                self._painted[y] = self._cells.row(self._row(y))
            self._cells.show(line, self._painted[y])

    def _lay_out(self, width: int) -> None:
        by_host = self.state.ranks_by_host()
        label = min(_LONGEST_NAME, max(map(len, by_host), default=0))
        most = max(map(len, by_host.values()), default=1)
        spaced_hosts = self._cells.size.height * (width // (label + 2 * most + 3))
        self._pitch = pitch = 2 if len(by_host) <= spaced_hosts else 1
        across = max(1, min(most, (width - label - 1) // pitch))
        size = label + 1 + across * pitch + 2
        per_row, deep = max(1, (width + 2) // size), -(-most // across)
        self._rows = [[] for _ in range(-(-len(by_host) // per_row) * deep)]
        self._places, self._painted = {}, {}
        for number, (host, ranks) in enumerate(by_host.items()):
            x, y = 1 + number % per_row * size + label + 1, number // per_row * deep
            for down, first in enumerate(range(0, len(ranks), across)):
                name = "" if down else visible(host)[-label:] + " "
                self._rows[y + down].append(_Block(x, name, host, ranks[first : first + across]))
            for i, rank in enumerate(ranks):
                self._places[rank] = (x + i % across * pitch, y + i // across)

    def _row(self, y: int) -> list[Cell]:
        shown, end = words.rank_states(self.state), 0
        row: list[Cell] = []
        marked = self._pinned | {self._rank or 0}
        for x, name, host, ranks in self._rows[y] if y < len(self._rows) else ():
            row.append((name.rjust(x - end), ""))
            cells = self._cells_of(host, ranks, shown)
            for rank in marked.intersection(ranks):
                glyph, style = cells[place := ranks.index(rank)]
                style += " underline" * (rank in self._pinned) + " reverse" * (rank == self._rank)
                cells[place] = glyph, style
            row += [c for cell in cells for c in (cell, (" ", ""))] if self._pitch > 1 else cells
            end = x + len(ranks) * self._pitch
        return row

    def _find_most(self) -> None:
        field = {"memory": "memory", "lag": "collectives"}.get(_MEASURES[self._measure])
        if field:
            values = map(attrgetter(field), self.state.last_loads())
            self._most = max(filter(None, values), default=0)

    def _host(self, rank: int) -> str:
        return known.host if (known := self.state.get(records.Rank, rank)) else ""

    def _cells_of(
        self, host: str, ranks: list[int], shown: dict[int, tuple[str, str]]
    ) -> list[Cell]:
        measure, states = _MEASURES[self._measure], [shown[rank][0] for rank in ranks]
        if measure == "state":
            return list(map(_of_state, states))
        if self.state.old_since(host):
            return [_UNKNOWN] * len(ranks)
        cell = {"lag": self._lag, "utilisation": self._utilisation}.get(measure, self._memory)
        loads = zip(map(self.state.last_load, ranks), states, strict=True)
        return [
            cell(host, load) if load and state != "unreachable" else _UNKNOWN
            for load, state in loads
        ]

    def _lag(self, _host: str, load: records.RankLoad) -> Cell:
        if load.collectives is None:
            return _UNKNOWN
        behind = self._most - load.collectives
        if behind <= 0 or (load.still_for or 0) < _STUCK_AFTER:
            return _BARS[0], _HEAT[1]
        return str(behind) if behind < 10 else "+", "bold $text-error"

    def _utilisation(self, host: str, load: records.RankLoad) -> Cell:
        gpu = self.state.get(records.Gpu, host, load.gpus[0]) if load.gpus else None
        return _bar(gpu.utilization if gpu else load.cpu, 100)

    def _memory(self, host: str, load: records.RankLoad) -> Cell:
        gpu = self.state.get(records.Gpu, host, load.gpus[0]) if load.gpus else None
        return _bar(gpu.memory_used, gpu.memory_total) if gpu else _bar(load.memory, self._most)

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
        self._find_most()
        self.on_cells_outdated()

    def action_move(self, right: int, down: int) -> None:
        if self._rank is not None:
            x, y = self._places[self._rank]
            if right:
                order = list(self._places)
                self._rank = order[max(0, min(len(order) - 1, order.index(self._rank) + right))]
            elif 0 <= y + down < len(self._rows) and (blocks := self._rows[y + down]):
                beside = (rank for block in blocks for rank in block.ranks)
                self._rank = min(beside, key=lambda rank: abs(self._places[rank][0] - x))
            self._repaint(y, self._places[self._rank][1])

    def _repaint(self, *rows: int) -> None:
        for y in rows:
            self._painted.pop(y, None)
        self._show()

    def action_open(self) -> None:
        self.dismiss(self._rank)

    def action_pin(self) -> None:
        if self._rank is not None:
            self._pinned.symmetric_difference_update({self._rank})
            self._repaint(self._places[self._rank][1])

    def on_click(self, click: events.Click) -> None:
        x, y = click.screen_offset - self._cells.content_region.offset
        rank = next((r for r, place in self._places.items() if place == (x, y + self._top)), None)
        if rank is not None and y >= 0:
            self.dismiss(rank)

    def on_mouse_scroll_up(self, _event: events.MouseScrollUp) -> None:
        self.action_move(0, -1)

    def on_mouse_scroll_down(self, _event: events.MouseScrollDown) -> None:
        self.action_move(0, 1)


@lru_cache(32)
def _of_state(state: str) -> Cell:
    return words.GLYPHS.get(state, "?"), style_of(state)


@lru_cache(1024)
def _bar(value: float | None, top: float | None) -> Cell:
    if value is None or not top:
        return _UNKNOWN
    share = value / top if value < top else 1
    return _BARS[round(7 * share)], _HEAT[(share > 0.3) + (share > 0.9)]
