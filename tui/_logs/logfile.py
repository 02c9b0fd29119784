"""Reads the lines near an offset of a growing log. With no index, any size opens at once."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ...launchers._store import secrets
from ...launchers._store.state import size_of
from ...probes._masking import Secrets

_SHOWN = 8 << 10  # Of one line.
# A line that fills a whole piece of the file is cut at its end, from whichever side it is read.
_PIECE = 2 << 20


class Line(NamedTuple):
    start: int
    text: str


class LogFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _secrets(self) -> Secrets:
        return secrets.of_log(self._path)

    def size(self) -> int:
        return size_of(self._path)

    def before(self, end: int) -> Iterator[Line]:
        """From the line that ends at `end`, backwards."""
        with suppress(OSError), open(self._path, "rb", buffering=0) as file:
            end = min(end, os.fstat(file.fileno()).st_size)  # The user may have emptied it.
            while end > 0:
                start = _line_start(file.fileno(), end)
                yield Line(start, _text(file.fileno(), start, end, self._secrets))
                end = start

    def after(self, start: int) -> Iterator[Line]:
        """From the line that begins at `start`, forwards."""
        with suppress(OSError), open(self._path, "rb", buffering=0) as file:
            while (end := _line_end(file.fileno(), start)) > start:
                yield Line(start, _text(file.fileno(), start, end, self._secrets))
                start = end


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
    # Of a long progress bar the end is what shows; of any other long line, the beginning.
    if end - start > _SHOWN and b"\r" not in data.rstrip(b"\r\n"):
        return known.mask_bytes(os.pread(log, _SHOWN, start)).decode("utf-8", "replace") + "…"
    return known.mask_bytes(data.removesuffix(b"\n")).decode("utf-8", "replace")
