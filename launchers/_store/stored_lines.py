"""Reads what the journal says that a log holds. The user may have emptied the log since."""

from __future__ import annotations

import os
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from . import records
from .folder import AttemptFolder
from .state import AttemptState

_CHECKED = 256


def checksum(lines: bytes) -> int:
    """Of both ends, which is enough to tell that other lines have taken their place."""
    return zlib.crc32(lines[:_CHECKED] + lines[-_CHECKED:])


def _read(path: str, start: int, end: int, crc: int | None) -> bytes | None:
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as log:
        lines = os.pread(log.fileno(), end - start, start)
        if len(lines) == end - start and crc in (None, checksum(lines)):
            return lines
    return None


class StoredLines:
    def __init__(self, folder: AttemptFolder) -> None:
        self._folder = folder

    def read(self, output: records.Output) -> bytes | None:
        """None if they are no longer there."""
        if output.crc is None and _known_removed(self._state, output.file):
            return None  # Without a checksum, later lines in their place would pass for them.
        return _read(f"{self._folder.path}/{output.file}", output.start, output.end, output.crc)

    @cached_property
    def _state(self) -> AttemptState:
        return AttemptState.load(self._folder)


def size_of(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def _known_removed(state: AttemptState, file: str) -> int:
    return shift.removed if (shift := state.get(records.Shift, file)) else 0


def removed_bytes(state: AttemptState, file: str) -> int:
    """Also those that no supervisor has missed yet."""
    return _known_removed(state, file) + max(
        0, state.log_end(file) - size_of(state.folder.path / file)
    )


def missing_bytes(state: AttemptState, rank: int) -> int:
    """Of a rank's log, whether they were cut on its node or removed here."""
    cut = gap.bytes if (gap := state.get(records.Gap, rank)) else 0
    return cut + removed_bytes(state, state.folder.log(rank, 0).name)
