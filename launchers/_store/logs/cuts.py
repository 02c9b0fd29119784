"""Reads a log by the offsets that it had before it was trimmed, which the journal has.

A trimmed log is still plain text: a line that says what is missing, the log's start, a line that
marks the gap, and its end. It describes itself, so one rename trims it for all readers.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

LEAST = 64 << 10  # Is kept of a log. The supervisor may yet overwrite a secret in its last lines.
HEADING = b"ranktop: this log was trimmed:"
_HEADING = re.compile(HEADING + rb" (\d{1,18}) bytes are missing after the first (\d{1,18})\n")
_LONGEST_LINE = 1 << 20


class Cut(NamedTuple):
    """The bytes that are missing. An offset counts them, and a place in the file doesn't."""

    start: int = 0
    end: int = 0

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def heading(self) -> bytes:
        text = b" %d bytes are missing after the first %d\n" % (self.size, self.start)
        return HEADING + text if self.end else b""

    @property
    def mark(self) -> bytes:
        return b"\nranktop: a gap: %d bytes were trimmed here\n" % self.size if self.end else b""

    def place(self, offset: int) -> int:
        """What is missing has the place of the mark."""
        if offset < self.end:
            return len(self.heading) + min(offset, self.start)
        return len(self.heading) + len(self.mark) + offset - self.size

    def offset(self, place: int) -> int:
        if (beyond := place - self.place(self.end)) >= 0:
            return self.end + beyond
        return max(0, min(place - len(self.heading), self.start))


class Log:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.cut = Cut()
        if found := _HEADING.match(os.pread(descriptor, 128, 0)):
            cut = Cut(int(found[2]), int(found[2]) + int(found[1]))
            if os.pread(descriptor, len(cut.mark), cut.place(cut.start)) == cut.mark:
                self.cut = cut

    def size(self) -> int:
        return self.cut.offset(os.fstat(self.descriptor).st_size)

    def read(self, start: int, end: int) -> bytes:
        """As far as the cut, if that is in the way."""
        end = min(end, self.cut.start) if start < self.cut.end else end
        return os.pread(self.descriptor, max(0, end - start), self.cut.place(start))

    def kept(self, start: int, end: int) -> list[tuple[int, int]]:
        """The parts of a range that are left."""
        parts = ((start, min(end, self.cut.start)), (max(start, self.cut.end), end))
        return [(first, last) for first, last in parts if first < last]

    def blocks(self, start: int, end: int, size: int) -> Iterator[tuple[int, bytes]]:
        """With their offsets. Each ends with a line, unless that is very long."""
        for at, last in self.kept(start, end):
            while block := self.read(at, min(last, at + size)):
                rest = self.read(at + len(block), min(last, at + size + _LONGEST_LINE))
                block += rest[: rest.find(b"\n") + 1 or None]
                yield at, block
                at += len(block)


@contextmanager
def opened(path: Path | str) -> Iterator[Log]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield Log(descriptor)
    finally:
        os.close(descriptor)


def cut_of(path: Path) -> Cut:
    with suppress(OSError), opened(path) as log:
        return log.cut
    return Cut()


def written_size(path: Path) -> int:
    """With what has been trimmed."""
    with suppress(FileNotFoundError), opened(path) as log:
        return log.size()
    return 0
