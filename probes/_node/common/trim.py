"""Finds room for a log that a rank still appends to: on another disk, or by freeing its head.

Offsets stay as they were.
"""

from __future__ import annotations

import errno
import fcntl
import os
import time

from . import unpack
from .light import suppress
from .spool import Spool

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

CAP = 2 << 30
_MOST_IN_MEMORY = 256 << 20
_LEAST_ROOM = 4 << 20  # For which a move is worth while.
_ROOM_TO_RETURN = 32 << 20
_BLOCK = 64 << 10
_KEEP_SIZE = 0x01
_PUNCH_HOLE = 0x02
# Begins a file whose system doesn't say where its holes end. The offset follows, in 8 bytes.
_FREED = b"\0ranktop has freed this log up to\0"
_COPY_BLOCK = 1 << 20
_LOCK_TRIES = 500
_FASTEST_WRITING = 4 << 30  # Bytes a second, by all ranks into the page cache.


def free_head(path: str, length: int, may_replace: bool = True) -> None:
    """Whole blocks only: a part of one would be zeroed, and read as output."""
    with suppress(OSError), open(path, "r+b", buffering=0) as file:
        log, info = file.fileno(), os.fstat(file.fileno())
        length -= length % max(_BLOCK, info.st_blksize)
        gain = length - floor(log)
        if gain > 0 and _fallocate(path, _KEEP_SIZE | _PUNCH_HOLE, length):
            mark_floor(log, length)
        elif gain > 0 and may_replace and info.st_size - length <= 2 * gain:  # Worth the copying.
            _replace_by_its_end(path, log, length, _place(path))


def _replace_by_its_end(path: str, log: int, start: int, target: str) -> None:
    """Where no hole can be punched, a new file can still begin with one. The pumps follow it.

    If `target` is not the log's own path, the file is put there, and the log becomes a symlink.
    """
    old, ending = _place(path), f".{os.urandom(4).hex()}.draft"
    draft = os.open(target + ending, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.ftruncate(draft, start)
        mark_floor(draft, start)
        copy(log, draft, start, os.fstat(log).st_size)  # Most of it, while the pump goes on.
        for _ in range(_LOCK_TRIES):
            with suppress(BlockingIOError):
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(log), os.stat(path)):
                    copy(log, draft, os.fstat(draft).st_size, os.fstat(log).st_size)
                    _put_in_place(path, old, target, ending)
                return
            time.sleep(0.002)
    finally:
        os.close(draft)
        for name in (target, path):
            with suppress(OSError):
                os.unlink(name + ending)


def _put_in_place(path: str, old: str, target: str, ending: str) -> None:
    is_new_link = target not in (path, old)
    if is_new_link:
        os.symlink(target, path + ending)  # It is short enough to take no block.
    os.replace(target + ending, target)
    if is_new_link:
        os.replace(path + ending, path)
    if old not in (path, target):
        os.unlink(old)


def _place(path: str) -> str:
    return os.readlink(path) if os.path.islink(path) else path


def other_places(spool: Spool, name: str) -> list[str]:
    """Where a log is kept while the spool's disk has no room."""
    from zlib import crc32

    own = f"log-{crc32(os.fsencode(spool.root)):08x}-{name}"
    return [f"{base}/ranktop-{os.getuid()}/{own}" for base in unpack.BASES]


def copy(source: int, target: int, start: int, end: int) -> None:
    """To the same offsets."""
    while start < end and (block := os.pread(source, min(_COPY_BLOCK, end - start), start)):
        start += os.pwrite(target, block, start)


def reserve(path: str, length: int) -> None:
    """Sets space aside, so that appending still works when the job has filled the disk."""
    _fallocate(path, _KEEP_SIZE, length)


def _fallocate(path: str, mode: int, length: int) -> bool:
    """False where the system or the file system can't."""
    import ctypes

    libc = ctypes.CDLL(None)
    fallocate = getattr(libc, "fallocate64", None) or getattr(libc, "fallocate", None)
    if fallocate and length > 0:
        fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
        with suppress(OSError), open(path, "r+b") as file:
            return not fallocate(file.fileno(), mode, 0, length)
    return False


def skip_to(log: int, offset: int) -> None:
    """The log goes on there, and all before counts as freed."""
    offset = max(offset, len(_FREED) + 8)
    _write_mark(log, offset)
    os.ftruncate(log, offset)


def mark_floor(log: int, offset: int) -> None:
    if floor(log) < offset:
        _write_mark(log, offset)


def _write_mark(log: int, offset: int) -> None:
    os.pwrite(log, _FREED + offset.to_bytes(8, "big"), 0)


def floor(log: int) -> int:
    """The offset below which an open log has been freed."""
    try:
        head = os.pread(log, len(_FREED) + 8, 0)
        if head.startswith(_FREED):
            return min(int.from_bytes(head[len(_FREED) :], "big"), os.fstat(log).st_size)
        return os.lseek(log, 0, os.SEEK_DATA)
    except OSError as error:
        return os.fstat(log).st_size if error.errno == errno.ENXIO else 0


def enforce_cap(spool: Spool, names: list[str], cap: int = CAP) -> int:
    """Moves logs to a disk with more room. Failing that, it cuts the oldest output of the largest,
    sent or not. Returns the space that is left.
    """
    by_folder: dict[str, list[str]] = {}
    for name in (name for name in names if os.path.exists(spool.path(name))):
        by_folder.setdefault(os.path.dirname(_place(spool.path(name))), []).append(name)
    return min((_enforce_in(f, spool, own, cap) for f, own in by_folder.items()), default=0)


def _enforce_in(folder: str, spool: Spool, names: list[str], cap: int) -> int:
    logs = {name: _extent(spool.path(name)) for name in names}
    used = sum(end - start for start, end in logs.values())
    limit = _limit(spool, folder, used, cap)
    if folder != spool.root and _limit(spool, spool.root, 0, cap) >= max(4 * used, _ROOM_TO_RETURN):
        for name in names:
            _move(spool, name, spool.path(name), cap)
    if used <= limit * 3 // 4:
        return limit - used
    share = limit // (2 * len(logs))
    for name, (start, end) in logs.items():
        if not (end > start and find_room(spool, name, 2 * limit, cap)) and end - start > share:
            free_head(spool.path(name), end - share)
    return limit // 4


def _limit(spool: Spool, folder: str, used: int, cap: int) -> int:
    disk = os.statvfs(folder)
    if _is_memory(spool, folder):
        cap = min(cap, _MOST_IN_MEMORY, disk.f_blocks * disk.f_frsize // 8)
    return min(cap, (used + disk.f_bavail * disk.f_frsize) // 2) if disk.f_blocks else cap


def _is_memory(spool: Spool, folder: str) -> bool:
    return folder != spool.root and os.path.dirname(folder) == unpack.BASES[-1]


def _lacks_memory(spool: Spool, folder: str) -> bool:
    """The job's DataLoader and NCCL come first."""
    disk = os.statvfs(folder) if _is_memory(spool, folder) else None
    return bool(disk and disk.f_bavail < disk.f_blocks // 2)


def may_grow(spool: Spool, path: str, log: int) -> bool:
    """It holds even with no agent to keep the cap."""
    folder = os.path.dirname(_place(path))
    is_large = _is_memory(spool, folder) and os.fstat(log).st_blocks * 512 > _MOST_IN_MEMORY
    return not is_large and not _lacks_memory(spool, folder)


def find_room(spool: Spool, name: str, least: int = 0, cap: int = CAP) -> bool:
    """Moves a log to the first other place that allows so many bytes."""
    return any(_move(spool, name, *found) for found in places_with_room(spool, name, least, cap))


def places_with_room(
    spool: Spool, name: str, least: int, cap: int = CAP
) -> Iterator[tuple[str, int]]:
    """Each with the bytes that it allows."""
    path = spool.path(name)
    for target in (path, *other_places(spool, name)) if least <= cap else ():
        folder, room = os.path.dirname(target), 0
        with suppress(OSError):
            if target != path:
                unpack.claim(folder)
            if target != _place(path) and not _lacks_memory(spool, folder):
                room = _limit(spool, folder, 0, cap)
        if room >= max(least, _LEAST_ROOM):
            yield target, room


def _move(spool: Spool, name: str, target: str, most: int) -> bool:
    path = spool.path(name)
    with suppress(OSError), open(path, "r+b", buffering=0) as file:
        cut = os.fstat(file.fileno()).st_size - most
        start = max(floor(file.fileno()), cut - cut % _BLOCK)
        _replace_by_its_end(path, file.fileno(), start, target)
    return _place(path) == target


def _extent(path: str) -> tuple[int, int]:
    with open(path, "rb", buffering=0) as log:
        return floor(log.fileno()), os.fstat(log.fileno()).st_size


def keep_cap(spool: Spool, names: Callable[[], list[str]]) -> None:
    """Looks again before the ranks can have filled the space that is left."""
    while True:
        space_left = 0
        with suppress(OSError):
            space_left = enforce_cap(spool, names())
        time.sleep(min(0.5, space_left / _FASTEST_WRITING) if space_left >= 1 << 20 else 0.1)
