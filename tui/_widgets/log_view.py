"""A window on a log file. Only the rows in view are read and drawn."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from rich.segment import Segment
from rich.text import Text
from textual.cache import LRUCache
from textual.geometry import Size
from textual.strip import Strip

from ...launchers._store.logs.cuts import Cut
from ...probes._bars import BAR, GAUGE
from ...probes._text import visible
from .._logs.logfile import LogFile
from .._logs.search import highlight_of
from .pane_styles import PaneStyles, Row

_WRAPPED_GAUGE = 5
_PADDING = re.compile(r"(?<= ) +")
_CACHED = 120  # Lines. A row is several objects, which the garbage collector must walk.


class Place(NamedTuple):
    line: int  # Its offset in the file.
    row: int  # Within the wrapped line.


@dataclass
class LogPosition:
    """Where a log is scrolled to. It is kept when its pane shows another rank."""

    file: LogFile
    top: Place | None = None  # None follows the end.
    left: int = 0
    limit: int | None = None  # While paused, where the log is taken to end, as in the journal.
    mark: int | None = None  # The line that a search found.
    shown_mark: int | None = None  # The start of the row that shows it.
    end: int = 0  # As last looked up, so that a key repaints no pane only because its log grew.
    cut: Cut = field(default_factory=Cut)  # What had been trimmed then.

    def catch_up(self) -> None:
        size, old, self.cut = self.file.size(), self.cut, self.file.cut
        if self.cut.offset(size) < old.offset(self.end):  # No place in it means what it did.
            self.top = self.mark = self.shown_mark = None
        elif self.cut != old:
            self.top = self.top and Place(self.cut.place(old.offset(self.top.line)), self.top.row)
            self.mark, self.shown_mark = (
                None if line is None else self.cut.place(old.offset(line))
                for line in (self.mark, self.shown_mark)
            )
        self.end = size if self.limit is None else min(size, self.cut.place(self.limit))


class LogView:
    def __init__(self, view: LogPosition, size: Size, styles: PaneStyles) -> None:
        self.size = size
        self._view = view
        self._styles = styles
        self._wrap = True
        self._drawn: object = None
        self._rows: list[tuple[Place, Row]] = []
        self._cache: LRUCache[tuple[str, bool, int, bool], list[Row]] = LRUCache(_CACHED)

    def draw(self, wrap: bool) -> bool:
        """True if it may have changed."""
        view, self._wrap = self._view, wrap
        now = (view.end, view.cut, view.top, view.mark, view.left, wrap)
        if now == self._drawn:
            return False
        self._drawn = now
        self._rows = list(islice(self._rows_from(view.top or self._last_page()), self.size.height))
        return True

    def rows(self) -> list[Row]:
        blank = [Segment(" " * self.size.width, self._styles["plain"])]
        return [row for _, row in self._rows] + [blank] * (self.size.height - len(self._rows))

    def _last_page(self) -> Place:
        return self._back(Place(self._view.end, 0), self.size.height)

    def _back(self, place: Place, rows: int) -> Place:
        row = place.row - rows
        lines = self._view.file.before(place.line)
        while row < 0 and (line := next(lines, None)):
            place = Place(line.start, 0)
            row += len(self._rows_of(line.text))
        return Place(place.line, max(0, row))

    def _rows_from(self, top: Place) -> Iterator[tuple[Place, Row]]:
        view = self._view
        for line in view.file.after(top.line):
            if view.limit is not None and line.start >= view.end:
                return
            rows = self._rows_of(line.text, is_found=line.start == view.shown_mark)
            first = min(top.row, len(rows) - 1) if line.start == top.line else 0
            yield from ((Place(line.start, row), rows[row]) for row in range(first, len(rows)))

    def _rows_of(self, raw: str, is_found: bool = False) -> list[Row]:
        if "\n" in raw:
            first, *others = raw.split("\n")
            rest = (row for other in others for row in self._rows_of(other))
            return [*self._rows_of(first, is_found), *rest]
        left = 0 if self._wrap else self._view.left
        width, plain = self.size.width, self._styles["plain"]
        key = (raw, self._wrap, left, is_found)
        if (rows := self._cache.get(key)) is not None:
            return rows
        is_plain = raw.isascii() and raw.isprintable() and "%|" not in raw
        if is_plain and not is_found and not highlight_of(raw):
            # Most lines. Rich's wrapping would take many times as long.
            parts = wrapped(raw, width) if self._wrap else [raw[left : left + width]]
            rows = [[Segment(part.ljust(width), plain)] for part in parts]
        else:
            line, console = self._styled(raw, is_found), self._styles.console
            strips = (
                Strip(list(row.render(console))).apply_style(plain)
                for row in (line.wrap(console, width) if self._wrap else [line])
            )
            rows = [list(strip.crop_extend(left, left + width, plain)) for strip in strips]
        self._cache[key] = rows
        return rows

    def _styled(self, raw: str, is_found: bool) -> Text:
        line = Text.from_ansi(visible(raw, keep_colour=True), end="")
        line.expand_tabs(8)
        line = _fitted(line, self.size.width)
        if look := "found" if is_found else highlight_of(line.plain):
            line = Text(("▶" if is_found else "▌") + line.plain, end="")
            line.stylize(self._styles[look])
        return line

    def lines_in_view(self) -> list[str]:
        starts = dict.fromkeys(place.line for place, _ in self._rows)
        lines = self._view.file.after(next(iter(starts))) if starts else iter(())
        return [row for line in islice(lines, len(starts)) for row in line.text.split("\n")]

    def move(self, rows: int) -> None:
        """Going up stops following; reaching the end follows again."""
        if not self._rows:
            return
        top = self._rows[0][0]
        if rows < 0:
            top = self._back(top, -rows)
        else:
            top = max((place for place, _ in islice(self._rows_from(top), rows + 1)), default=top)
        self._view.top = top if top < self._last_page() else None
        self.draw(self._wrap)
        self._drawn = None  # Its pane still has to be drawn.


def _fitted(line: Text, width: int) -> Text:
    """A progress bar gives up its padding and then its length, so that its numbers stay in view."""
    if line.cell_len <= width or not BAR.search(line.plain):
        return line
    if not (gauge := GAUGE.search(line.plain)):  # Without colours, an empty one is only blanks.
        return _unpadded(line)
    head, tail = _unpadded(line[: gauge.start()]), _unpadded(line[gauge.end() :])
    tail.rstrip()
    length = len(gauge[0])
    room = width - head.cell_len - tail.cell_len
    kept = min(length, room if room > 0 else _WRAPPED_GAUGE)
    cells = (gauge.start() + n * (length - 1) // max(1, kept - 1) for n in range(kept))
    return Text("", end="").join((head, *(line[at : at + 1] for at in cells), tail))


def _unpadded(part: Text) -> Text:
    edges = [edge for gap in _PADDING.finditer(part.plain) for edge in gap.span()]
    return Text().join(part.divide(edges)[::2])


def wrapped(line: str, width: int) -> list[str]:
    """At blanks, but a word that no row could hold is cut where it stands."""
    rows = []
    while len(line) > width:
        blank = line.rfind(" ", 0, width + 1)
        word_end = line.find(" ", width)
        is_long = (len(line) if word_end < 0 else word_end) - blank - 1 > width
        end = width if is_long or blank <= 0 else blank
        rows.append(line[:end])
        line = line[end:].lstrip(" ")
    return [*rows, line] if line or not rows else rows
