"""Searches a log for the lines that matter, and parses only the lines around them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from .._diagnosis.rules import LogRule
from .._diagnosis.rules.scan import REACH, Place, around, scanner
from .._text import visible
from . import prefixes, tracebacks
from .line_parser import LineParser
from .own_output import OwnVerdict
from .segment import Segment

# Other processes may print this many lines between two lines of a traceback.
_LINES_TO_PARSE = 40


class Reader:
    def __init__(
        self, name: str, order: Iterator[int], site_rules: tuple[LogRule, ...] = ()
    ) -> None:
        self._scanner = scanner(site_rules, tracebacks.NEEDLES)
        self.lines = 0
        self._name = name
        self._default = prefixes.of_file(name)
        self._parser = LineParser(name, order, self._scanner)
        self._own_verdict = OwnVerdict(name)
        self._to_read = 0
        self._is_mid_line = False

    def feed(self, chunk: bytes) -> None:
        if not self.lines and not self._is_mid_line:
            self._parser.segment.note_time(chunk[:8192].decode("utf-8", "replace"))
        self._own_verdict.feed(chunk, self.lines)
        offsets, position = iter(self._scanner.offsets(chunk)), 0
        while position < len(chunk):
            if not self._to_read:
                hit = next((offset for offset in offsets if offset >= position), None)
                start = len(chunk) if hit is None else chunk.rfind(b"\n", 0, hit) + 1
                self._parser.progress.count(chunk, position, start)
                self.lines += chunk.count(b"\n", position, start)
                position = start
                if hit is None:
                    break
            end = chunk.find(b"\n", position)
            self._read(chunk[position:] if end < 0 else chunk[position:end])
            self.lines += end >= 0
            position = len(chunk) if end < 0 else end + 1
        self._is_mid_line = not chunk.endswith(b"\n") if chunk else self._is_mid_line

    def finish(self) -> list[Segment]:
        self.lines += self._is_mid_line
        self._parser.segment.verdict = self._own_verdict.latest
        return self._parser.finish()

    def _read(self, line: bytes) -> None:
        self._to_read = max(0, self._to_read - 1)
        spans, position = [(0, len(line))], 0
        if len(line) > 2 * REACH:  # A progress bar's states, as a rule.
            spans = list(around(line, itertools.chain([0], self._scanner.offsets(line))))
        source, place = self._default, Place(self._name, self.lines + 1)
        for start, end in spans:
            self._parser.progress.count(line, position, start)
            position = end
            text = line[start:end].replace(b"\0", b"").decode("utf-8", "replace")
            for number, state in enumerate(text.rstrip("\r").split("\r")):
                parts = list(prefixes.split(visible(state), source))
                if not start and not number:  # A launcher tags a line once, whatever it holds.
                    source = parts[0][0]._replace(rank=self._default.rank)
                if any([self._parser.parse(*part, place) for part in parts]):  # noqa: C419
                    self._to_read = _LINES_TO_PARSE
        self._parser.progress.count(line, position)
