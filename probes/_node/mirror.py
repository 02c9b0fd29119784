"""Reads what a spool file has gained, from the offset that the supervisor asked for."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from .common import trim, wire
from .common.spool import EVENTS, Spool, now

_CHUNK = 1 << 20
_COMPARED = 256
_MOST_SIZES = 200
_CATCH_UP = 10.0


class Chunk(NamedTuple):
    offset: int
    data: bytes


class Mirror:
    """A chunk that starts past the last one's end follows a cut; one before it, a new file."""

    def __init__(self, spool: Spool, name: str, offset: int, last_sent: bytes = b"") -> None:
        self.name = name
        self._spool = spool
        self._offset = offset
        self._last_sent = last_sent
        self._has_many_writers = name == EVENTS  # So none knows what an older copy lacks.
        self._short_since: float | None = None
        self._sizes: list[tuple[float, int]] = []  # When it had a size that is not yet sent.

    def unsent(self) -> int:
        with suppress(OSError):
            return max(0, os.stat(self._spool.path(self.name)).st_size - self._offset)
        return 0

    def waited(self, unsent: int) -> float:
        """For how long the oldest unsent byte has been seen waiting by these calls."""
        self._sizes = [each for each in self._sizes if unsent and each[1] > self._offset]
        if len(self._sizes) > _MOST_SIZES:
            del self._sizes[1::2]
        self._sizes += [(now(), self._offset + unsent)] * bool(unsent)
        return now() - self._sizes[0][0] if self._sizes else 0

    def has_news(self) -> bool:
        with suppress(FileNotFoundError):
            return os.stat(self._spool.path(self.name)).st_size != self._offset
        return False

    def read(self, is_final: bool = False) -> Chunk | None:
        path = self._spool.path(self.name)
        try:
            size = os.stat(path).st_size
            if size == self._offset and self._short_since is None:
                return None
            with open(path, "rb", buffering=0) as file:
                if size < self._offset and not is_final and self._may_catch_up():
                    return None
                is_new = size < self._offset or self._has_other_bytes(file.fileno())
                data = os.pread(file.fileno(), _CHUNK, self._offset)
                floor = trim.floor(file.fileno())  # Afterwards, for a cut may have come meanwhile.
        except FileNotFoundError:
            return None
        # The first release cut logs inside a block, and wrote down where.
        noted = self._spool.read(f"{self.name}.floor") or 0
        floor = max(floor, noted) if noted <= size else floor
        if is_new or floor > self._offset:
            self._offset, data = floor, b""
            self._sizes = [] if is_new else self._sizes
        wire.expect_more(len(data))
        self._offset += len(data)
        self._last_sent, self._short_since = data[-_COMPARED:], None
        return Chunk(self._offset - len(data), data)

    def _may_catch_up(self) -> bool:
        """After a cleaner it may be put back from an older copy, which its writer then fills up."""
        self._short_since = self._short_since or now()
        return now() < self._short_since + _CATCH_UP and not self._has_many_writers

    def _has_other_bytes(self, log: int) -> bool:
        """Whether a file that was short has grown past our place with other output."""
        start = self._offset - len(self._last_sent)
        if not (self._short_since or self._has_many_writers) or start < trim.floor(log):
            return False
        return os.pread(log, len(self._last_sent), start) != self._last_sent

    def release(self, stored: int, may_replace: bool = True) -> None:
        """Frees what the supervisor has safely stored."""
        trim.free_head(self._spool.path(self.name), min(stored, self._offset), may_replace)
