"""Skims a log for the lines that matter, and reads closely only around those."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cache

from .._diagnosis.rules.scan import REACH, Place, Sieve, around
from .._text import visible
from . import prefixes, tracebacks
from .line_parser import Listener
from .own_output import Verdicts
from .segment import Stretch

# After a traceback's line, so many of other processes' may come before its next.
_CLOSE_READING = 40


@cache
def _sieve() -> Sieve:
    return Sieve(tracebacks.NEEDLES)


class Reader:
    def __init__(self, name: str, order: Iterator[int]) -> None:
        self.lines = 0
        self._name = name
        self._default = prefixes.of_file(name)
        self._listener = Listener(name, order)
        self._verdicts = Verdicts(name)
        self._to_read = 0
        self._is_mid_line = False

    def feed(self, chunk: bytes) -> None:
        if not self.lines and not self._is_mid_line:
            self._listener.note_time(chunk[:8192].decode("utf-8", "replace"))
        self._verdicts.feed(chunk, self.lines)
        offsets, position = iter(_sieve().offsets(chunk)), 0
        while position < len(chunk):
            if not self._to_read:
                hit = next((offset for offset in offsets if offset >= position), None)
                start = len(chunk) if hit is None else chunk.rfind(b"\n", 0, hit) + 1
                self._listener.progress.count(chunk, position, start)
                self.lines += chunk.count(b"\n", position, start)
                position = start
                if hit is None:
                    break
            end = chunk.find(b"\n", position)
            self._read(chunk[position:] if end < 0 else chunk[position:end])
            self.lines += end >= 0
            position = len(chunk) if end < 0 else end + 1
        self._is_mid_line = not chunk.endswith(b"\n") if chunk else self._is_mid_line

    def finish(self) -> list[Stretch]:
        self.lines += self._is_mid_line
        stretches = self._listener.finish()
        stretches[-1].verdict = self._verdicts.latest
        return stretches

    def _read(self, line: bytes) -> None:
        self._to_read = max(0, self._to_read - 1)
        spans, position = [(0, len(line))], 0
        if len(line) > 2 * REACH:  # A progress bar's states, as a rule.
            spans = list(around(line, itertools.chain([0], _sieve().offsets(line))))
        speaker, place = self._default, Place(self._name, self.lines + 1)
        for start, end in spans:
            self._listener.progress.count(line, position, start)
            position = end
            text = line[start:end].replace(b"\0", b"").decode("utf-8", "replace")
            for number, state in enumerate(text.rstrip("\r").split("\r")):
                parts = list(prefixes.split(visible(state), speaker))
                if not start and not number:  # A launcher tags a line once, whatever it holds.
                    speaker = parts[0][0]._replace(rank=self._default.rank)
                if any([self._listener.hear(*part, place) for part in parts]):  # noqa: C419
                    self._to_read = _CLOSE_READING
        self._listener.progress.count(line, position)
