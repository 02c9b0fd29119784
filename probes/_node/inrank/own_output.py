"""From inside a rank: gives it a log of its own, and empties its pipe if nothing else does."""

from __future__ import annotations

import atexit
import os
import sys

from ..common.light import suppress
from ..common.spool import BACKUP, EVENTS, SPEC, Spool, log_name

_VARIABLE = "RANKTOP_OUTPUT"  # As in `output`, which a rank seldom has to load.
_PATIENCE = 2
_MOST_HELD = 19  # With the launcher's log and those of 16 ranks.


def _held() -> tuple[int, int]:
    descriptor, inode = os.environ[_VARIABLE].split(":")
    return int(descriptor), int(inode)


def is_log(descriptor: int) -> bool:
    return os.fstat(descriptor).st_ino == _held()[1]


def _is_output_waiting() -> bool:
    import select

    with suppress(KeyError, OSError):  # It has no pipe of ours, or has closed it.
        pipe, inode = _held()
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        return os.fstat(pipe).st_ino == inode and bool(poller.poll(0))
    return False


def redirect(spool: Spool, rank: int, ranks: int) -> None:
    """Only the streams that still go where the command's do: the job may have chosen otherwise."""
    if _VARIABLE not in os.environ:  # No keeper takes the command's output.
        return
    from ..common import output

    readable, writable = output.new_pipe(ranks)
    try:
        try:
            failed = os.waitpid(output.start_pump(spool, rank, readable), 0)[1]
        except ChildProcessError:  # The job ignores SIGCHLD.
            failed = 0
        if not failed:
            for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
                if is_log(descriptor):
                    stream.flush()
                    os.dup2(writable, descriptor)
            os.environ[_VARIABLE] = output.hold_open(readable)
    finally:
        os.close(readable)
        os.close(writable)


class _HeldFiles:
    """The spool then outlives a cleaner of /tmp, even if all our own processes are killed."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._held: dict[str, tuple[int, os.stat_result]] = {}
        os.register_at_fork(after_in_child=self._let_all_go)

    @property
    def logs(self) -> list[str]:
        return [name for name in self._held if name.endswith(".log")]

    def follow(self, own_log: str) -> bool:
        """False if one is deleted. The logs of the other ranks count too, for those may end."""
        names = list(dict.fromkeys((own_log, EVENTS, BACKUP, *self._held, *self._spool.logs())))
        deleted = [name for name in names[:_MOST_HELD] if not self._follow(name)]
        return not deleted

    def _follow(self, name: str) -> bool:
        path, held = self._spool.path(name), self._held.get(name)
        with suppress(OSError, AttributeError):  # Only Linux has O_PATH.
            if not (held and os.path.samestat(os.stat(path), held[1])):
                descriptor = os.open(path, os.O_PATH)
                self._let_go(name)
                self._held[name] = descriptor, os.fstat(descriptor)
            return True
        return not held

    def _let_go(self, name: str) -> None:
        """The job may have closed it, and have another file under its number."""
        held = self._held.pop(name, None)
        with suppress(OSError):
            if held and os.path.samestat(os.fstat(held[0]), held[1]):
                os.close(held[0])

    def _let_all_go(self) -> None:
        for name in list(self._held):
            self._let_go(name)


class BackupPump:
    """With every process of ours gone from the node, the rank would block on its full pipe.

    Nothing else would restore a cleaned spool then, either.
    """

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._checks = 0
        self._is_loaded = False
        # The checks in a row that found output waiting, and that found a file deleted.
        self._unread = self._unrestored = 0
        self._rank: int | None = None
        self._pid = 0
        self._files = _HeldFiles(spool)
        atexit.register(self._on_exit)

    def _on_exit(self) -> None:
        """What is in the pipe or in a deleted file goes with the last process that holds it."""
        with suppress(Exception):
            if self._rank is not None and self._pid == os.getpid():
                self._unread = self._unrestored = _PATIENCE
                self.check(self._rank)

    def check(self, rank: int) -> None:
        self._rank, self._pid, self._checks = rank, os.getpid(), self._checks + 1
        self._unrestored = 0 if self._files.follow(log_name(rank)) else self._unrestored + 1
        self._unread = self._unread + 1 if _is_output_waiting() else 0
        is_needed = max(self._unread, self._unrestored) > _PATIENCE
        # After the rank's start, and before a cleaner can take the code.
        if not self._is_loaded and (is_needed or self._checks > 1) and self._is_ours():
            from ..common import output  # noqa: F401

            self._is_loaded = True
        if self._is_loaded and self._unrestored > _PATIENCE:
            with suppress(OSError):
                self._restore()
        if self._unread > _PATIENCE and self._is_ours():
            self._move(rank)

    def _is_ours(self) -> bool:
        """Another user may make a folder in the place of a deleted one, with code in it."""
        return os.lstat(os.path.dirname(self._spool.root)).st_uid == os.getuid()

    def _move(self, rank: int) -> None:
        from ..common.output import Pump

        pump = Pump(self._spool, rank, _held()[0], is_intact=not self._unrestored)
        try:
            if not pump.awaits_its_log():  # Or else the process that holds it lives.
                pump.move(may_drop=False)
        finally:
            os.close(pump.log.descriptor)

    def _restore(self) -> None:
        from ..common.output import Log
        from ..common.restore import GuardedSpool

        spool = GuardedSpool(self._spool.root)
        try:
            spool.restore()
            for name in self._files.logs if spool.is_ours() and spool.has(SPEC) else ():
                log = Log(spool, name)
                try:
                    log.restore()
                finally:
                    os.close(log.descriptor)
        finally:
            spool.close()
