"""Local copies of a node's files. Their sizes are the offsets from which a reconnect resumes."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .journal import Journal

_LONGEST_LINE = 1 << 20
_PROGRESS_EVERY = 5.0
_RELEASE_EVERY = 64 << 20
_BLOCK = 4 << 20


def _append(path: Path, data: bytes) -> None:
    # Opened each time: a thousand ranks would exhaust the usual limit on open files.
    with open(path, "ab") as file:
        file.write(data)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


class EventStream:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._partial = b""
        self.offset = _size(path)

    def stored(self) -> list[bytes]:
        return self._lines(self._path.read_bytes() if self.offset else b"")

    def receive(self, data: bytes) -> list[bytes]:
        _append(self._path, data)
        self.offset += len(data)
        return self._lines(data)

    def _lines(self, data: bytes) -> list[bytes]:
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[-_LONGEST_LINE:]
        return [line for line in lines if line]


class LogStream:
    """Bytes are stored as they come. The journal and the diagnosis hear of whole lines."""

    def __init__(
        self,
        path: Path,
        host: str,
        rank: int | None,
        journal: Journal,
        on_lines: Callable[[bytes], None],
    ) -> None:
        self._path = path
        self._who = {"rank": rank, "host": host}
        self._journal = journal
        self._on_lines = on_lines
        self._size = _size(path)
        self._published: int = (journal.state.get("output", path.name) or {}).get("end", 0)
        self._shift: int = (journal.state.get("shift", path.name) or {}).get("bytes", 0)
        self._pending = b""
        self._published_at = time.monotonic()
        self._released = self._size

    @property
    def offset(self) -> int:
        """On the node."""
        return self._size + self._shift

    def replay(self) -> None:
        """Takes up what an earlier supervisor stored."""
        self._published = min(self._published, self._size)
        for block in self._blocks(0, self._published):
            self._on_lines(block)
        for block in self._blocks(self._published, self._size):
            self._take(block)

    def _blocks(self, start: int, end: int) -> Iterator[bytes]:
        if start < end:
            with open(self._path, "rb") as file:
                file.seek(start)
                while block := file.read(min(_BLOCK, end - file.tell())):
                    yield block + file.readline(min(_LONGEST_LINE, end - file.tell()))

    def receive(self, offset: int, data: bytes) -> None:
        if offset != self.offset:
            self.flush()
            if offset > self.offset:
                self._journal.add("gap", **self._who, bytes=offset - self.offset)
            self._shift = offset - self._size
            self._journal.add("shift", file=self._path.name, bytes=self._shift)
        _append(self._path, data)
        self._size += len(data)
        self._take(data)

    def _take(self, data: bytes) -> None:
        self._pending += data
        whole = self._pending.rfind(b"\n") + 1
        self._publish(len(self._pending) if len(self._pending) - whole > _LONGEST_LINE else whole)
        self.show_progress()

    def show_progress(self) -> None:
        """A progress bar may never end its line, so now and then its state counts as one."""
        if time.monotonic() >= self._published_at + _PROGRESS_EVERY:
            self._publish(max(0, self._pending.rfind(b"\r")))

    def flush(self) -> None:
        self._publish(len(self._pending))

    def _publish(self, length: int) -> None:
        if not length:
            return
        lines, self._pending = self._pending[:length], self._pending[length:]
        start, self._published = self._published, self._published + length
        self._published_at = time.monotonic()
        count = lines.count(b"\n") + (not lines.endswith(b"\n"))
        place = {"file": self._path.name, "start": start, "end": self._published}
        self._journal.add("output", **self._who, **place, lines=count)
        self._on_lines(lines)

    def secure(self) -> bool:
        """Every so many bytes, puts the log on disk. True if the node may now free its copy."""
        if self._size - self._released < _RELEASE_EVERY:
            return False
        with open(self._path, "ab") as file:
            os.fsync(file.fileno())
        self._released = self._size
        return True
