"""Searches a log for the lines that matter, and parses only the lines around them."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from typing import cast

from .._diagnosis.losses.streaks import LossWatch, Streak
from .._diagnosis.network.logged import NetworkLog
from .._diagnosis.rules import LogRule
from .._diagnosis.rules.scan import REACH, Place, around, scanner
from .._text import visible
from . import endings, prefixes, progress, tracebacks
from .line_parser import LineParser
from .own_output import OwnVerdict
from .prefixes import Source
from .repeats import Repeats
from .segment import Segment

# Other processes may print this many lines between two lines of a traceback.
_LINES_TO_PARSE = 40
# Tracebacks that repeat are left out only after this many lines, and never near the log's end.
_LINES_READ_WHOLE = 10_000
_END_READ_WHOLE = 256 << 10
_LOSSES_READ = 600  # Lines of a chunk, from the first loss that is not finite.
_SAMPLE = 4096  # The bytes of a part that is left out in which steps are still counted.
# What a web page or a word processor makes of spaces and quotation marks.
_PASTED = tuple(
    (pasted.encode(), typed)
    for pasted, typed in (("\xa0", b" "), ("File “", b'File "'), ("”, line ", b'", line '))
)


class Reader:
    def __init__(
        self, name: str, order: Iterator[int], site_rules: tuple[LogRule, ...] = ()
    ) -> None:
        self._scanner = scanner(site_rules, tracebacks.NEEDLES)
        self._repeats = Repeats(scanner(site_rules, tracebacks.OF_EXCEPTIONS))
        self.lines = 0
        self._name = name
        self._default = prefixes.of_file(name)
        self._parser = LineParser(name, order, self._scanner)
        self._own_verdict = OwnVerdict(name)
        self._losses = LossWatch(self._printer_of, _LOSSES_READ)
        self._network = NetworkLog()
        self._held = b""  # It may be the log's end.
        self._last_epoch = b""
        self._to_read = self._lines_read = 0
        self._is_mid_line = False

    def feed(self, chunk: bytes) -> None:
        for pasted, typed in () if chunk.isascii() else _PASTED:
            chunk = chunk.replace(pasted, typed)
        if len(chunk) >= _END_READ_WHOLE or len(self._held) > 8 * _END_READ_WHOLE:
            self._feed(self._held, is_end=False)
            self._held = b""
        self._held += chunk

    def finish(self, reads_ending: bool = True) -> list[Segment]:
        held = self._held
        cut = held.rfind(b"\n", 0, max(0, len(held) - _END_READ_WHOLE)) + 1
        self._feed(held[:cut], is_end=False)
        self._feed(held[cut:], is_end=True)
        tail = held[-endings.TAIL :]
        first_number = self.lines + 1 - tail.count(b"\n")
        self.lines += self._is_mid_line
        segments = self._parser.finish(tail[-8192:].decode("utf-8", "replace"))
        segments[-1].verdict = self._own_verdict.latest
        segments[-1].losses = cast("dict[Source, Streak]", self._losses.streaks)
        segments[-1].network = self._network.signs
        if reads_ending:
            segments[-1].ending = endings.of_tail(
                self._name, tail, first_number, self._scanner, self._last_epoch
            )
        # Many ranks' errors may fill the shorter tail. It is rarely needed, so it is kept packed.
        tail = held[-_END_READ_WHOLE:] if segments[-1].has_errors else tail
        packed, first = (
            zlib.compress(tail, 1),
            self.lines + 1 - self._is_mid_line - tail.count(b"\n"),
        )
        name, rules, epoch = self._name, self._scanner, self._last_epoch
        segments[-1].training = lambda: endings.of_training(
            name, zlib.decompress(packed), first, rules, epoch
        )
        return segments

    def _feed(self, chunk: bytes, is_end: bool) -> None:
        if not chunk:
            return
        if not self.lines and not self._is_mid_line:
            self._parser.segment.note_time(chunk[:8192].decode("utf-8", "replace"))
        self._own_verdict.feed(chunk, self.lines)
        self._losses.feed(chunk, Place(self._name, self.lines + 1))
        self._network.feed(chunk, Place(self._name, self.lines + 1))
        self._last_epoch = progress.last_epoch_in(chunk) or self._last_epoch
        is_flood = not is_end and self._lines_read > _LINES_READ_WHOLE
        position = 0
        for start, end in self._repeats.worth_reading(chunk) if is_flood else [(0, len(chunk))]:
            if start > position:
                self._parser.leave_out()
                self._parser.progress.count(chunk, position, min(start, position + _SAMPLE))
                self.lines += chunk.count(b"\n", position, start)
            self._search(chunk[start:end])
            position = end
        self._is_mid_line = not chunk.endswith(b"\n")

    def _printer_of(self, line: str) -> Source:
        source, _, text = prefixes.peel(line, self._default)
        named = prefixes.rank_before(text) if source.rank is None else None
        return source if named is None else source._replace(rank=named)

    def _search(self, chunk: bytes) -> None:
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

    def _read(self, line: bytes) -> None:
        self._to_read = max(0, self._to_read - 1)
        self._lines_read += 1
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
