"""A rank writes to a pipe, as under ssh, and a pump moves what it holds to the rank's log.

The rank holds the pipe's reading end too, so no death of ours breaks it. What is not in the log
is still in the pipe, and any of our processes can take over: `splice` moves it in one step.
The pipe also keeps the log's size, so a later pump can tell if a cleaner has taken a part of it.
"""

from __future__ import annotations

import errno
import fcntl
import os
import select
import sys
import time

from . import trim
from .light import suppress
from .restore import GrowingFile, copy_the_rest
from .spool import VARIABLE as SPOOL_VARIABLE
from .spool import Spool, log_name, now
from .unpack import is_private

VARIABLE = "RANKTOP_OUTPUT"  # The descriptor of a rank's reading end, and the pipe's inode.
_FIRST_DESCRIPTOR = 243  # Far from those that shell scripts choose.
_LARGEST = 1 << 20
_ALL_PIPES = 16 << 20  # Linux shrinks a user's new pipes once all of them come to 64 MiB.
_SMALLEST = 64 << 10
_SET_SIZE, _GET_SIZE = 1031, 1032  # Python names them only from 3.10.
_SPLICE_NONBLOCK = 2
_LONGEST_KEPT_LINE = 4096
_LAST_OUTPUT = 16 << 10
_REPORT_EVERY = 10.0
_SEARCH_EVERY = 0.2
_AWAIT_RESTORING = 5.0
_CREATING = os.O_RDWR | os.O_CREAT
_NAP = 0.004  # Without it the pump would wake for each line.


def new_pipe(ranks: int) -> tuple[int, int]:
    """The reading and the writing end."""
    readable, writable = os.pipe()
    os.set_blocking(readable, False)
    share = 1 << (max(_SMALLEST, min(_LARGEST, _ALL_PIPES // max(1, ranks))).bit_length() - 1)
    with suppress(OSError):
        fcntl.fcntl(readable, _SET_SIZE, share)
    return readable, writable


def hold_open(readable: int) -> str:
    """In the rank. Returns the value for VARIABLE."""
    try:
        held = fcntl.fcntl(readable, fcntl.F_DUPFD, _FIRST_DESCRIPTOR)
    except OSError:  # Its limit on open files is lower.
        held = fcntl.fcntl(readable, fcntl.F_DUPFD, 10)
    return f"{held}:{os.fstat(held).st_ino}"


def start_pump(spool: Spool, rank: int, pipe: int) -> int:
    """Returns the pid of a process that ends once it has started the pump."""
    command = [*spool.command("pumping"), str(rank)]
    nowhere = [(os.POSIX_SPAWN_OPEN, n, os.devnull, os.O_WRONLY, 0) for n in (1, 2)]
    actions = [(os.POSIX_SPAWN_DUP2, pipe, 0), *nowhere]
    environment = {**os.environ, SPOOL_VARIABLE: spool.root}
    return os.posix_spawn(command[0], command, environment, file_actions=actions)


def backlog(pipe: int) -> int:
    from termios import FIONREAD

    return int.from_bytes(fcntl.ioctl(pipe, FIONREAD, bytes(4)), sys.byteorder)


class Log(GrowingFile):
    """Its name may be a symlink to another disk, and a cleaner may take either."""

    def _places(self) -> list[str]:
        return [self._path, *trim.other_places(self._spool, self.name)]

    def is_deleted(self) -> bool:
        return super().is_deleted() or not os.path.exists(self._path)

    def _is_astray(self) -> bool:
        with suppress(OSError):
            target = os.readlink(self._path)
            return not (is_private(os.path.dirname(target)) and os.path.exists(target))
        return False

    def follow(self) -> None:
        if not self.is_deleted():
            return
        if not self._is_astray():
            super().follow()
        if self.is_deleted() and (place := self._moved_to()):  # Or two writers would part ways.
            with suppress(OSError), open(place, "r+b", buffering=0) as moved:
                if not os.path.sameopenfile(moved.fileno(), self.descriptor):
                    self._take_up(moved.fileno())

    def _moved_to(self) -> str | None:
        """Not only our own file: the log may have moved just before a cleaner took its name."""
        for place in trim.other_places(self._spool, self.name):
            with suppress(OSError):
                is_current = os.lstat(place).st_size >= os.fstat(self.descriptor).st_size
                if is_current and is_private(os.path.dirname(place)):
                    return place
        return None

    def may_grow(self) -> bool:
        place = self.is_deleted() and self._moved_to()
        return trim.may_grow(self._spool, place or self._path, self.descriptor)

    def find_room(self) -> bool:
        """On another disk. A deleted log goes there too, and gets its name back later."""
        if not self.is_deleted():
            return trim.find_room(self._spool, self.name)
        if os.path.exists(self._path):  # Another process has just moved or restored it.
            return True
        size = os.fstat(self.descriptor).st_size - trim.floor(self.descriptor)
        found, old = trim.places_with_room(self._spool, self.name, size), self._moved_to()
        for place in (place for place, _ in found if place not in (self._path, old)):
            with suppress(OSError), open(os.open(place, _CREATING, 0o600), "rb") as moved:
                copy_the_rest(self.descriptor, moved.fileno())
                self._take_up(moved.fileno())
                if old:
                    os.unlink(old)
                return True
        return False

    def restore(self) -> None:
        if self._is_astray():
            self._spool.remove(self.name)
        with suppress(OSError):
            if place := self._moved_to():
                os.symlink(place, self._path)
        super().restore()


class Pump:
    def __init__(self, spool: Spool, rank: int | None, pipe: int, is_intact: bool = False) -> None:
        self.pipe = pipe
        self.last_dropped = b""
        self._spool = spool
        self.rank = rank
        self.log = Log(spool, log_name(rank), is_writer=True, is_intact=is_intact)
        self._capacity = _SMALLEST
        with suppress(OSError):
            self._capacity = fcntl.fcntl(pipe, _GET_SIZE)
        self._seam = b""  # The ends of the two lines that a gap has cut.
        self._unreported = 0
        self._reported_at = self._search_at = 0.0
        self._restored_by: float | None = None

    def announce(self, pid: int) -> None:
        """So that the agent holds the pipe too, and takes over if that process fails."""
        inode = os.fstat(self.pipe).st_ino
        self._spool.emit("pump", rank=self.rank, pid=pid, descriptor=self.pipe, inode=inode)

    def is_finished(self) -> bool:
        """No writer is left, and nothing that they wrote."""
        return self.has_no_writer() and not backlog(self.pipe)

    def has_no_writer(self) -> bool:
        poller = select.poll()
        poller.register(self.pipe, select.POLLIN)
        return any(flags & select.POLLHUP for _, flags in poller.poll(0))

    def move_and_rest(self) -> None:
        if self.awaits_its_log() or self.move() < self._capacity // 4:
            time.sleep(_NAP)

    def awaits_its_log(self) -> bool:
        """Two pumps may hold different copies of a deleted log, and would each get some lines."""
        if is_deleted := self.log.is_deleted():
            self.log.follow()
        if not (is_deleted and self.log.is_deleted()):
            self._restored_by = None
            return False
        self._restored_by = self._restored_by or now() + _AWAIT_RESTORING
        return now() < self._restored_by and backlog(self.pipe) < self._capacity // 4

    def move(self, may_drop: bool = True) -> int:
        """Returns how much left the pipe."""
        self.log.follow()
        waiting = backlog(self.pipe)
        if not (waiting or self._is_log_short()):
            return 0
        self.log.older_copies()  # The search is too slow to be made under the lock.
        if not self.log.lock():
            return 0
        try:
            self.log.follow()
            return self._store(waiting) if self.log.lock() else 0
        except BlockingIOError:  # Another pump was quicker.
            return 0
        except OSError:  # The disk is full. The pipe bridges that as far as no write has to wait.
            is_due = waiting >= self._capacity // 4 or self.has_no_writer()
            return self._drop() if is_due and may_drop and not self._find_room() else 0
        finally:
            self.log.unlock()

    def _noted_size(self) -> int:
        return max(0, -os.fstat(self.pipe).st_atime_ns)

    def _note_size(self, size: int) -> None:
        """As the pipe's access time, and negative, so that no real time passes for it."""
        with suppress(OSError):
            os.utime(self.pipe, ns=(-size, time.time_ns()))

    def _is_log_short(self) -> bool:
        return self._noted_size() > os.fstat(self.log.descriptor).st_size

    def _mend_log(self) -> None:
        """What no process holds any more is skipped, which the supervisor reports as a gap."""
        size = self._noted_size()
        self.log.catch_up()
        if os.fstat(self.log.descriptor).st_size < size:
            trim.skip_to(self.log.descriptor, size)

    def _find_room(self) -> bool:
        if now() < self._search_at:
            return False
        self.log.unlock()
        self._search_at = now() + _SEARCH_EVERY
        # The agent may have moved it just now.
        return self.log.find_room() or self._has_moved() or not self.log.lock()

    def _has_moved(self) -> bool:
        return self.log.is_deleted() and self._spool.has(self.log.name)

    def move_the_rest(self) -> None:
        """At a rank's end, so that its last output comes before the record of its exit."""
        for _ in range(50):
            if self.move() or not backlog(self.pipe):
                break
            time.sleep(_NAP)
        for _ in range(2 * self.has_no_writer()):
            self.move()  # A disk with little space takes only a part, and the log may have to move.
        self._report()

    def _store(self, waiting: int) -> int:
        log = self.log.descriptor
        if not self.log.may_grow():
            raise OSError(errno.ENOSPC, "the job needs the shared memory")
        if self._is_log_short():
            self._mend_log()
        end = os.lseek(log, 0, os.SEEK_END)
        while self._seam:
            self._report()
            written = os.pwrite(log, self._seam, end)
            self._seam, end = self._seam[written:], end + written
        moved = _splice(self.pipe, log, waiting, end)
        self._note_size(end + moved)
        self.log.fill_older_copies(end + moved)
        self.last_dropped = b""
        self._report()
        return moved

    def _drop(self) -> int:
        """Whole lines only, where they are short."""
        noted = self._noted_size()
        try:
            data = os.read(self.pipe, self._capacity)
        except BlockingIOError:
            return 0
        self._note_size(noted)  # A read may have changed it.
        self.last_dropped = (self.last_dropped + data)[-_LAST_OUTPUT:]
        log, text = self.log.descriptor, self._seam + data
        size = os.fstat(log).st_size
        is_cut = size and os.pread(log, 1, size - 1) != b"\n"
        head = text[: text.find(b"\n", 0, _LONGEST_KEPT_LINE) + 1] if is_cut else b""
        tail = text[max(len(head), text.rfind(b"\n") + 1) :]
        is_kept = len(tail) <= _LONGEST_KEPT_LINE
        self._seam = head + tail * is_kept
        self._unreported += len(text) - len(self._seam)
        if now() >= self._reported_at + _REPORT_EVERY:
            self._report()
        return len(data)

    def _report(self) -> None:
        if self._seam and self.has_no_writer() and not backlog(self.pipe):
            self._unreported += len(self._seam)
            self._seam = b""
        if self._unreported and self._spool.emit("dropped", rank=self.rank, bytes=self._unreported):
            self._unreported, self._reported_at = 0, now()


def _splice(pipe: int, file: int, count: int, offset: int) -> int:
    try:
        if sys.version_info >= (3, 10) and hasattr(os, "splice"):
            return os.splice(pipe, file, count, offset_dst=offset, flags=_SPLICE_NONBLOCK)
        return _splice_by_libc(pipe, file, count, offset)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS):
            raise
    return os.pwrite(file, os.read(pipe, count), offset)


def _splice_by_libc(pipe: int, file: int, count: int, offset: int) -> int:
    try:
        import ctypes

        splice = ctypes.CDLL(None, use_errno=True).splice
    except (ImportError, AttributeError):
        raise OSError(errno.ENOSYS, "no splice") from None
    place = ctypes.byref(ctypes.c_int64(offset))
    moved = int(splice(pipe, None, file, place, ctypes.c_size_t(count), _SPLICE_NONBLOCK))
    if moved < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return moved
