"""Reads what a spool file has gained, from the offset that the supervisor asked for."""

from __future__ import annotations

import os
from typing import NamedTuple

from . import trim
from .spool import Spool

_CHUNK = 1 << 20
_OVERLAP = 64


class Chunk(NamedTuple):
    offset: int
    data: bytes


class Mirror:
    """A chunk that starts past the last one's end follows a cut; one before it, a truncation."""

    def __init__(self, spool: Spool, name: str, offset: int) -> None:
        self.name = name
        self._spool = spool
        self._offset = offset
        self._last_sent = b""
        self._changed = 0

    def read(self) -> Chunk | None:
        path = self._spool.path(self.name)
        try:
            info = os.stat(path)
        except FileNotFoundError:
            return None
        size = info.st_size
        if (size, info.st_mtime_ns) == (self._offset, self._changed):
            return None
        self._changed = info.st_mtime_ns
        overlap = len(self._last_sent)
        with open(path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), overlap + _CHUNK, self._offset - overlap)
        floor = trim.floor(self._spool, self.name)
        if self._offset - overlap < floor <= size:
            return self._restart(max(floor, self._offset))
        # `echo > /dev/stderr` opens the log anew and empties it.
        if size < self._offset or not data.startswith(self._last_sent):
            if floor:
                self._spool.write(f"{self.name}.floor", 0)
            return self._restart(0)
        chunk = Chunk(self._offset, data[overlap:])
        self._offset += len(chunk.data)
        self._last_sent = data[-_OVERLAP:]
        return chunk if chunk.data else None

    def release(self, stored: int) -> None:
        """Frees what the supervisor has safely stored."""
        trim.free_head(self._spool.path(self.name), min(stored, self._offset) - _OVERLAP)

    def _restart(self, offset: int) -> Chunk:
        self._offset = offset
        self._last_sent = b""
        return Chunk(offset, b"")
