"""Puts a file where the job will not destroy it: in `.ranktop-kept`, on any disk that has room.

Several ranks and nodes may do so at once with one file. A hard link is made only once, and the
original goes only after that, so they need no lock.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from itertools import count

from ..common.light import Any, Callable, Iterator, suppress
from ..common.unpack import claim

TYPE_CHECKING = False
if TYPE_CHECKING:
    Way = Callable[[str, os.stat_result, str], None]

FOLDER = ".ranktop-kept"
_NODES_DISKS = ("/var/tmp", "/tmp")
_FICLONE = 0x40049409
_CHUNK = 4 << 20


def is_kept(path: str) -> bool:
    return f"{os.sep}{FOLDER}" in path


def keep(
    path: str, info: os.stat_result, how: Way, folder: str, doomed: str = "", source: str = ""
) -> str | None:
    """Gives its new path, or None if it has changed meanwhile. Raises OSError if nothing has room.

    `doomed` is a folder that is about to be removed. `source` has what `path` no longer does.
    """
    source = source or path

    def under_a_free_name(target: str) -> str | None:
        """A rotation can bring several old files to one name."""
        names = (target if number == 1 else f"{target}.{number}" for number in count(1))
        name = next(n for n in names if not os.path.lexists(n) or is_unchanged(n, info))
        how(source, info, name)
        return name if is_unchanged(name, info) else None

    try:
        return put(under_a_free_name, places(path, info.st_dev, folder, doomed=doomed))
    except OSError:
        if is_unchanged(source, info):
            raise
        return None


def put(store: Callable[[str], str | None], targets: Iterator[str]) -> str | None:
    """Calls `store` with each target until one takes the file."""
    problems = []
    for target in targets:
        try:
            _make_folder(os.path.dirname(target))
            return store(target)
        except OSError as error:
            problems.append(error)
    raise problems[0] if problems else OSError(errno.EACCES, "no folder can be written")


def places(
    path: str, device: int, folder: str, name: str = "", doomed: str = "", elsewhere: bool = True
) -> Iterator[str]:
    """Where it can go, best first. Without a `name`, its own path is repeated in the folder."""

    def under(base: str) -> str:
        is_inside = path.startswith(os.path.join(base, ""))
        inner = name or os.path.relpath(path, base if is_inside else os.sep)
        return os.path.join(base, FOLDER, folder, inner)

    doomed, job = doomed or path, os.path.realpath(os.environ.get("PWD", os.sep))
    near = list(dict.fromkeys(_usable(_from_the_top(job, doomed), doomed, lambda d: d == device)))
    yield from map(under, near[:2])
    # A full disk has no block for a new folder, but one that exists usually takes another name.
    flat = "-".join((FOLDER, *folder.split(os.sep), name or os.path.basename(path)))
    yield from (os.path.join(base, flat) for base in near)
    if elsewhere:
        yield from map(under, _usable(_other_disks(job), doomed, lambda d: d != device or not near))


def on_nodes_disk(folder: str, name: str) -> Iterator[str]:
    """For copies that may be huge, and so must not go to a home or a /tmp in memory."""
    with suppress(OSError):
        claim(base := os.path.join(_NODES_DISKS[0], f"ranktop-kept-{os.getuid()}"))
        yield os.path.join(base, FOLDER, folder, name)


def link(path: str, info: os.stat_result, target: str) -> None:
    """For a file that is about to be removed, or renamed over."""
    try:
        os.link(path, target)
    except FileExistsError:
        pass
    except OSError:  # Its file system has no hard links, or is not the target's.
        copy(path, info, target)


def restore(path: str, info: os.stat_result, target: str) -> None:
    """Of a kept file that the job has deleted."""
    if is_unchanged(path, info):
        _make_folder(os.path.dirname(target))
        link(path, info, target)


def move(path: str, info: os.stat_result, target: str) -> None:
    """For one that is about to be emptied. An empty file with its permissions takes its place."""
    link(path, info, target)
    with suppress(FileNotFoundError):
        if os.path.samestat(os.lstat(path), os.lstat(target)) and is_unchanged(path, info):
            try:
                os.unlink(path)
            except PermissionError:  # The job may write the file, but not its folder.
                os.unlink(target)
                copy(path, info, target)
            else:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(info.st_mode)))
    # It was another rank's new file that we linked, in the folder of a node of our own.
    if os.path.exists(target) and not is_unchanged(target, info):
        os.unlink(target)


def copy(
    path: str,
    info: os.stat_result,
    target: str,
    spare: float = 0,
    goes_on: Callable[[int], bool] = lambda _: True,
) -> None:
    """For one that is about to be changed in place. It leaves `spare` bytes of the disk free."""
    with suppress(FileNotFoundError):
        if not os.path.samestat(os.lstat(target), info):
            return
    draft = f"{target}.{os.urandom(4).hex()}.draft"
    try:
        with open(path, "rb") as source, open(draft, "wb") as file:
            os.fchmod(file.fileno(), stat.S_IMODE(info.st_mode))
            if not _clone(source, file):
                disk = os.fstatvfs(file.fileno())
                free = disk.f_bavail * disk.f_frsize if disk.f_blocks else sys.maxsize
                if free < info.st_size + spare:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                while goes_on(file.tell()) and (chunk := source.read(_CHUNK)):
                    file.write(chunk)
        os.utime(draft, ns=(info.st_mtime_ns, info.st_mtime_ns))
        if is_unchanged(path, info) and is_unchanged(draft, info):
            os.replace(draft, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _clone(source: Any, target: Any) -> bool:
    """A reflink, as XFS, Btrfs and ZFS make them, takes neither time nor space."""
    import fcntl

    with suppress(OSError):
        return sys.platform == "linux" and not fcntl.ioctl(target, _FICLONE, source.fileno())
    return False


def is_unchanged(path: str, info: os.stat_result) -> bool:
    with suppress(OSError):
        now = os.stat(path)
        return now.st_size == info.st_size and abs(now.st_mtime - info.st_mtime) < 1e-4
    return False


def _from_the_top(job: str, doomed: str) -> Iterator[str]:
    """The job's folder, else one of the user's that is as far as can be from the job's listings."""
    parents = [os.path.dirname(doomed)]
    while parents[-1] != os.sep:
        parents.append(os.path.dirname(parents[-1]))
    yield job
    for parent in reversed(parents[:-1]):
        with suppress(OSError):
            if os.stat(parent).st_uid == os.geteuid():
                yield parent
    yield from parents[:-1]


def _other_disks(job: str) -> Iterator[str]:
    yield from (job, os.path.expanduser("~"))
    for disk in _NODES_DISKS:
        with suppress(OSError):
            claim(folder := os.path.join(disk, f"ranktop-kept-{os.getuid()}"))
            yield folder


def _usable(bases: Iterator[str], doomed: str, on_device: Callable[[int], bool]) -> Iterator[str]:
    for base in bases:
        with suppress(OSError):
            is_safe = not os.path.join(base, FOLDER, "").startswith(os.path.join(doomed, ""))
            if is_safe and on_device(os.stat(base).st_dev) and os.access(base, os.W_OK):
                yield base


def _make_folder(folder: str) -> None:
    base, is_inside, _ = folder.partition(f"{os.sep}{FOLDER}{os.sep}")
    if is_inside and not os.path.isdir(folder):
        with suppress(FileExistsError):
            os.mkdir(os.path.join(base, FOLDER), 0o700)
            with suppress(OSError), open(os.path.join(base, FOLDER, ".gitignore"), "w") as file:
                file.write("*\n")
        os.makedirs(folder, exist_ok=True)
