"""Puts a file where the job will not destroy it: in `.ranktop-kept/RUN/before-attempt-N`.

Several ranks and nodes may do so at once with one file. A hard link is made only once, and the
original goes only after that, so they need no lock.
"""

from __future__ import annotations

import errno
import os
import stat
from itertools import count

from ..common.light import Callable, Iterator, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    Way = Callable[[str, os.stat_result, str], None]

FOLDER = ".ranktop-kept"


def is_kept(path: str) -> bool:
    return f"{os.sep}{FOLDER}{os.sep}" in path


def keep(path: str, info: os.stat_result, how: Way, doomed: str) -> str | None:
    """Gives its new path, or None if it has changed meanwhile. `doomed` is about to be removed."""
    attempt = f"before-attempt-{os.environ['RANKTOP_ATTEMPT']}"
    problem = OSError(errno.EACCES, "no folder on its file system can be written")
    for base in _bases(doomed, info.st_dev):
        try:
            folder = os.path.join(_made(base), os.environ["RANKTOP_RUN"], attempt)
            is_inside = path.startswith(os.path.join(base, ""))
            target = os.path.join(folder, os.path.relpath(path, base if is_inside else os.sep))
            os.makedirs(os.path.dirname(target), exist_ok=True)
            return _under_a_free_name(path, info, how, target)
        except OSError as error:
            problem = error
    if _is_unchanged(path, info):
        raise problem
    return None


def link(path: str, info: os.stat_result, target: str) -> None:
    """For a file that is about to be removed, or renamed over."""
    try:
        os.link(path, target)
    except FileExistsError:
        pass
    except OSError:  # Its file system has no hard links.
        copy(path, info, target)


def move(path: str, info: os.stat_result, target: str) -> None:
    """For one that is about to be emptied. An empty file with its permissions takes its place."""
    link(path, info, target)
    with suppress(FileNotFoundError):
        if os.path.samestat(os.lstat(path), os.lstat(target)) and _is_unchanged(path, info):
            try:
                os.unlink(path)
            except PermissionError:  # The job may write the file, but not its folder.
                os.unlink(target)
                copy(path, info, target)
            else:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(info.st_mode)))
    # It was another rank's new file that we linked, in the folder of a node of our own.
    if os.path.exists(target) and not _is_unchanged(target, info):
        os.unlink(target)


def copy(path: str, info: os.stat_result, target: str) -> None:
    """For one that is about to be changed in place."""
    with suppress(FileNotFoundError):
        if not os.path.samestat(os.lstat(target), info):
            return
    draft = f"{target}.{os.urandom(4).hex()}.draft"
    try:
        with open(path, "rb") as source, open(draft, "wb") as file:
            file.writelines(iter(lambda: source.read(1 << 20), b""))
        os.utime(draft, ns=(info.st_atime_ns, info.st_mtime_ns))
        if _is_unchanged(path, info):
            os.replace(draft, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _under_a_free_name(path: str, info: os.stat_result, how: Way, target: str) -> str | None:
    """A rotation can bring several old files to one name."""
    names = (target if number == 1 else f"{target}.{number}" for number in count(1))
    name = next(n for n in names if not os.path.lexists(n) or _is_unchanged(n, info))
    how(path, info, name)
    return name if _is_unchanged(name, info) else None


def _is_unchanged(path: str, info: os.stat_result) -> bool:
    with suppress(FileNotFoundError):
        now = os.lstat(path)
        return now.st_size == info.st_size and abs(now.st_mtime - info.st_mtime) < 1e-4
    return False


def _bases(doomed: str, device: int) -> Iterator[str]:
    """The job's folder, else one of the user's that is as far as can be from the job's listings."""
    parents = [os.path.dirname(doomed)]
    while parents[-1] != os.sep:
        parents.append(os.path.dirname(parents[-1]))
    own = [p for p in reversed(parents[:-1]) if os.stat(p).st_uid == os.geteuid()]
    for base in (os.path.realpath(os.environ.get("PWD", os.sep)), *own, *parents[:-1]):
        with suppress(OSError):
            is_safe = not os.path.join(base, FOLDER, "").startswith(os.path.join(doomed, ""))
            if is_safe and os.stat(base).st_dev == device and os.access(base, os.W_OK):
                yield base


def _made(base: str) -> str:
    folder = os.path.join(base, FOLDER)
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
        with open(os.path.join(folder, ".gitignore"), "w") as file:
            file.write("*\n")
    return folder
