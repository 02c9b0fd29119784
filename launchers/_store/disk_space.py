"""This machine's disk. When it is full the run waits, and the nodes keep the output meanwhile."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from pathlib import Path

_RESERVE = 32 << 20
_PROBE = 256 << 10


def means_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def require(folder: Path, reserves: int = 1) -> None:
    """The last of the space is left, for ranks on this machine may be writing to the same disk."""
    disk = os.statvfs(folder)
    reserve = min(_RESERVE, disk.f_blocks * disk.f_frsize // 8)
    if disk.f_bavail * disk.f_frsize < reserves * reserve:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def is_back(folder: Path) -> bool:
    """Only a write shows a quota."""
    probe = folder / ".space-probe"
    try:
        require(folder, reserves=2)
        with open(probe, "wb") as file:
            file.write(os.urandom(_PROBE))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return not means_full(error)
    finally:
        with suppress(OSError):
            probe.unlink()
    return True
