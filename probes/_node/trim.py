"""Frees the head of a log that a rank still appends to. Offsets stay as they were."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress

from .spool import Spool

CAP = 2 << 30
_KEEP_SIZE = 0x01
_PUNCH_HOLE = 0x02


def free_head(path: str, length: int) -> None:
    _fallocate(path, _KEEP_SIZE | _PUNCH_HOLE, length)


def reserve(path: str, length: int) -> None:
    """Sets space aside, so that appending still works when the job has filled the disk."""
    _fallocate(path, _KEEP_SIZE, length)


def _fallocate(path: str, mode: int, length: int) -> None:
    """Does nothing where the system or the file system can't."""
    libc = ctypes.CDLL(None)
    fallocate = getattr(libc, "fallocate64", None) or getattr(libc, "fallocate", None)
    if fallocate and length > 0:
        fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
        with suppress(OSError), open(path, "r+b") as file:
            fallocate(file.fileno(), mode, 0, length)


def floor(spool: Spool, name: str) -> int:
    """The offset below which a log may have been cut."""
    return int(spool.read(f"{name}.floor") or 0)


def enforce_cap(spool: Spool, names: list[str], cap: int = CAP) -> None:
    """Cuts the oldest output of the logs that are over their share, whether sent or not."""
    logs = {name: os.stat(spool.path(name)) for name in names if spool.has(name)}
    used = sum(info.st_blocks * 512 for info in logs.values())
    disk = os.statvfs(spool.root)
    limit = min(cap, (used + disk.f_bavail * disk.f_frsize) // 2)
    if used <= limit:
        return
    share = limit // (2 * len(logs))
    for name, info in logs.items():
        if info.st_blocks * 512 > share and info.st_size > share:
            cut = info.st_size - share
            # Written first, so that the link never takes a hole for output.
            with suppress(OSError):
                spool.write(f"{name}.floor", cut)
            free_head(spool.path(name), cut)
