"""The folder that holds the runs. Whoever can write it can have ranktop run their commands."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from ...probes._node.common.unpack import exposure, make_private
from .._errors import UserError


def guarded(runs: Path) -> Path:
    """It is made even for reading, or another user could make it just after it was looked at."""
    problem = exposure(str(runs))
    if not problem:
        with suppress(OSError):  # Whoever needs to write there says so.
            make_private(str(runs))
        problem = exposure(str(runs), is_filled=True) or _foreign_owner(runs)
    if problem := problem or exposure(str(runs.parent), is_filled=True):
        raise UserError(f"runs can't be kept in {runs}: {problem}. Name another in RANKTOP_HOME")
    return runs


def _foreign_owner(runs: Path) -> str | None:
    with suppress(OSError):
        if runs.stat().st_uid != os.geteuid():
            return "it belongs to another user"
    return None


def open_private(path: str, flags: int) -> int:
    """An opener for a file outside the private folders, such as a report in /tmp."""
    with suppress(FileExistsError):
        return os.open(path, flags | os.O_EXCL, 0o600)
    if is_planted(Path(path)):
        raise PermissionError(errno.EACCES, "another user has put a file of that name there")
    return os.open(path, flags, 0o600)


def is_planted(path: Path) -> bool:
    """Whether it is another user's, in a folder that anybody can write."""
    is_shared = path.absolute().parent.stat().st_mode & stat.S_IWOTH
    return bool(is_shared) and path.lstat().st_uid not in (0, os.geteuid())
