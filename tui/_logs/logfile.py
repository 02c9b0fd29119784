"""Reads the lines near an offset of a growing log. With no index, any size opens at once."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ...launchers._store import secrets
from ...launchers._store.logs.cuts import Cut, cut_of
from ...launchers._store.state import size_of
from ...probes._bars import CURSOR_UP, FRAME_OPEN, last_frame, without_cut_frames
from ...probes._masking import Secrets
from .rows import Rows

_SHOWN = 8 << 10  # Of one line.
# A line that fills a whole piece of the file is cut at its end, from whichever side it is read.
_PIECE = 2 << 20
# The cursor is followed within each stretch, so a long nested bar leaves a row or two in each.
_STRETCH = 1 << 20
_KEPT_STRETCHES = 64
_FRAME_REACH = 16 << 10


class Line(NamedTuple):
    start: int
    text: str  # The last line also has the rows of rich's display, each after a newline.


class _Stretch:
    """The lines that start in one part of a log."""

    def __init__(self, log: int, number: int) -> None:
        self._limit = (number + 1) * _STRETCH
        self._begin = self._end = _next_line(log, number * _STRETCH)
        self._is_whole = False
        self.rows: Rows | None = None  # Only if the cursor climbs in it.

    def catch_up(self, log: int, size: int) -> None:
        if self._is_whole or size <= self._end:
            return
        end = _next_line(log, self._limit) if size > self._limit else size
        if not self.rows:
            start = max(self._begin, self._end - len(b"\x1b[123"))
            if CURSOR_UP.search(os.pread(log, end - start, start)):
                self.rows = Rows(self._begin)
        if rows := self.rows:
            rows.take(os.pread(log, end - rows.resume_at, rows.resume_at))
        self._end, self._is_whole = end, end < size


class LogFile:
    def __init__(self, path: Path, known: Secrets | None = None) -> None:
        self._known = known
        self._path = path
        self._stretches: dict[int, _Stretch] = {}
        self._size = 0
        self.cut = Cut()  # As of the last `size`.

    @cached_property
    def _secrets(self) -> Secrets:
        return secrets.of_log(self._path) if self._known is None else self._known

    def size(self) -> int:
        size = size_of(self._path)
        cut = self.cut if size == self._size else cut_of(self._path)
        if size < self._size or cut != self.cut:  # It was emptied or trimmed.
            self._stretches.clear()
            size = size_of(self._path)  # The trim may have come after the first look.
        self._size, self.cut = size, cut
        return size

    def before(self, end: int) -> Iterator[Line]:
        """From the line that ends at `end`, backwards."""
        with suppress(OSError), open(self._path, "rb", buffering=0) as file:
            log, size = file.fileno(), self.size()
            end = min(end, size)
            while end > 0:
                start = _line_start(log, end)
                if rows := self._rows_at(log, start):
                    for row in reversed(range(bisect_left(rows.starts, end))):
                        yield self._row(log, rows, row)
                    start = rows.begin
                else:
                    yield self._line(log, start, (start, end), end >= size)
                end = start

    def after(self, start: int) -> Iterator[Line]:
        """From the line that begins at `start`, forwards."""
        with suppress(OSError), open(self._path, "rb", buffering=0) as file:
            log, size = file.fileno(), self.size()
            while start < size and (end := _line_end(log, start)) > start:
                if rows := self._rows_at(log, start):
                    for row in range(bisect_left(rows.starts, start), len(rows.starts)):
                        yield self._row(log, rows, row)
                    end = max(end, rows.end)
                else:
                    yield self._line(log, start, (start, end), end >= size)
                start = end

    def start_of(self, line: int) -> int:
        """Where a line of the file is shown: it may have been drawn over an earlier row."""
        with suppress(OSError), open(self._path, "rb", buffering=0) as file:
            if line < self.size() and (rows := self._rows_at(file.fileno(), line)):
                return rows.showing(line, _line_end(file.fileno(), line))
        return line

    def _rows_at(self, log: int, line: int) -> Rows | None:
        number = line // _STRETCH
        stretch = self._stretches.pop(number, None) or _Stretch(log, number)
        self._stretches[number] = stretch
        if len(self._stretches) > _KEPT_STRETCHES:
            del self._stretches[next(iter(self._stretches))]
        stretch.catch_up(log, self._size)
        return stretch.rows

    def _row(self, log: int, rows: Rows, row: int) -> Line:
        is_last = row == len(rows.starts) - 1 and rows.end >= self._size
        place = (rows.text_starts[row], rows.text_ends[row])
        return self._line(log, rows.starts[row], place, is_last)

    def _line(self, log: int, start: int, place: tuple[int, int], is_last: bool) -> Line:
        text = _text(log, *place, self._secrets)
        reach = min(self._size, _FRAME_REACH)
        if is_last and (frame := last_frame(os.pread(log, reach, self._size - reach))):
            shown = self._secrets.mask_bytes(b"\n".join(frame)).decode("utf-8", "replace")
            text = f"{text}\n{shown}" if text else shown
        return Line(start, text)


def _next_line(log: int, offset: int) -> int:
    """The start of the first line at or after the offset."""
    return _line_end(log, _line_start(log, offset)) if offset else 0


def _line_start(log: int, end: int) -> int:
    position, step = end - 1, 512  # The last byte may be the line's own newline.
    cut = position // _PIECE * _PIECE
    floor = max(0, cut - _PIECE)
    while position > floor:
        start = max(floor, position - step)
        found = os.pread(log, position - start, start).rfind(b"\n")
        if found >= 0:
            return start + found + 1
        position, step = start, step * 2
    return cut


def _line_end(log: int, start: int) -> int:
    position, step = start, 512
    cut = start + -start % _PIECE + _PIECE
    while position < cut and (block := os.pread(log, min(step, cut - position), position)):
        found = block.find(b"\n")
        if found >= 0:
            return position + found + 1
        position, step = position + len(block), step * 2
    return position


def _text(log: int, start: int, end: int, known: Secrets) -> str:
    data = os.pread(log, min(end - start, _SHOWN), max(start, end - _SHOWN))
    if FRAME_OPEN in data:  # What the job wrote may stand before any number of frames.
        head = os.pread(log, max(0, min(_SHOWN, end - _SHOWN - start)), start)
        pieces = [head + data] if end - start <= 2 * _SHOWN else [head, data]
        data = b"".join(map(without_cut_frames, pieces))
    # Of a long progress bar the end is what shows; of any other long line, the beginning.
    elif end - start > _SHOWN and b"\r" not in data.rstrip(b"\r\n"):
        return known.mask_bytes(os.pread(log, _SHOWN, start)).decode("utf-8", "replace") + "…"
    return known.mask_bytes(data.removesuffix(b"\n")).decode("utf-8", "replace")
