"""Frees the head of a log that a rank still appends to. Offsets stay as they were."""

from __future__ import annotations

import errno
import os
import time

from .light import suppress
from .spool import Spool

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

CAP = 2 << 30
_BLOCK = 64 << 10
_KEEP_SIZE = 0x01
_PUNCH_HOLE = 0x02
_FASTEST_WRITING = 4 << 30  # Bytes a second, by all ranks into the page cache.


def free_head(path: str, length: int) -> None:
    """Whole blocks only: a part of one would be zeroed, and read as output."""
    block = max(_BLOCK, os.stat(path).st_blksize)
    _fallocate(path, _KEEP_SIZE | _PUNCH_HOLE, length - length % block)


def reserve(path: str, length: int) -> None:
    """Sets space aside, so that appending still works when the job has filled the disk."""
    _fallocate(path, _KEEP_SIZE, length)


def _fallocate(path: str, mode: int, length: int) -> None:
    """Does nothing where the system or the file system can't."""
    import ctypes

    libc = ctypes.CDLL(None)
    fallocate = getattr(libc, "fallocate64", None) or getattr(libc, "fallocate", None)
    if fallocate and length > 0:
        fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
        with suppress(OSError), open(path, "r+b") as file:
            fallocate(file.fileno(), mode, 0, length)


def floor(log: int) -> int:
    """The offset below which an open log has been freed."""
    try:
        return os.lseek(log, 0, os.SEEK_DATA)
    except OSError as error:
        return os.fstat(log).st_size if error.errno == errno.ENXIO else 0


def enforce_cap(spool: Spool, names: list[str], cap: int = CAP) -> int:
    """Cuts the oldest output of the largest logs, sent or not. Returns the space that is left."""
    logs = {name: os.stat(spool.path(name)) for name in names if spool.has(name)}
    used = sum(info.st_blocks * 512 for info in logs.values())
    disk = os.statvfs(spool.root)
    limit = min(cap, (used + disk.f_bavail * disk.f_frsize) // 2)
    if used <= limit * 3 // 4:
        return limit - used
    share = limit // (2 * len(logs))
    for name, info in logs.items():
        if info.st_blocks * 512 > share and info.st_size > share:
            free_head(spool.path(name), info.st_size - share)
    return limit // 4


def keep_cap(spool: Spool, names: Callable[[], list[str]]) -> None:
    """Looks again before the ranks can have filled the space that is left."""
    while True:
        space_left = 0
        with suppress(OSError):
            space_left = enforce_cap(spool, names())
        time.sleep(min(0.5, space_left / _FASTEST_WRITING) if space_left >= 1 << 20 else 0.1)
