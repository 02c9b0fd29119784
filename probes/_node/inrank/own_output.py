"""From inside a rank: gives it a log of its own, and empties its pipe if nothing else does."""

from __future__ import annotations

import atexit
import os
import sys

from ..common.light import suppress
from ..common.spool import Spool, log_name

_VARIABLE = "RANKTOP_OUTPUT"  # As in `output`, which a rank seldom has to load.
_PATIENCE = 2


def _held() -> tuple[int, int]:
    descriptor, inode = os.environ[_VARIABLE].split(":")
    return int(descriptor), int(inode)


def is_log(descriptor: int) -> bool:
    return os.fstat(descriptor).st_ino == _held()[1]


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


class _HeldLog:
    """The log then outlives a cleaner of /tmp, even if its keeper and agent are both killed."""

    def __init__(self) -> None:
        self._held: tuple[int, os.stat_result] | None = None
        os.register_at_fork(after_in_child=self._let_go)

    def follow(self, path: str) -> None:
        with suppress(OSError, AttributeError):  # Only Linux has O_PATH.
            if not (self._held and os.path.samestat(os.stat(path), self._held[1])):
                descriptor = os.open(path, os.O_PATH)
                self._let_go()
                self._held = descriptor, os.fstat(descriptor)

    def _let_go(self) -> None:
        """The job may have closed it, and have another file under its number."""
        held, self._held = self._held, None
        with suppress(OSError):
            if held and os.path.samestat(os.fstat(held[0]), held[1]):
                os.close(held[0])


class BackupPump:
    """With every process of ours gone from the node, the rank would block on its full pipe."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._unread = 0  # The checks in a row that found output waiting.
        self._rank: int | None = None
        self._pid = 0
        self._log = _HeldLog()
        atexit.register(self._on_exit)

    def _on_exit(self) -> None:
        """What is in the pipe goes with the last process that holds it."""
        with suppress(Exception):
            if self._rank is not None and self._pid == os.getpid():
                self._unread = _PATIENCE
                self.check(self._rank)

    def check(self, rank: int) -> None:
        import select

        self._rank, self._pid = rank, os.getpid()
        pipe, inode = _held()
        self._log.follow(self._spool.path(log_name(rank)))
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        is_waiting = os.fstat(pipe).st_ino == inode and poller.poll(0)
        self._unread = self._unread + 1 if is_waiting else 0
        # The import must not come from a folder that another user has made in the spool's place.
        if (
            self._unread > _PATIENCE
            and os.lstat(os.path.dirname(self._spool.root)).st_uid == os.getuid()
        ):
            from ..common.output import Pump

            pump = Pump(self._spool, rank, pipe)
            try:
                if not pump.awaits_its_log():  # Or else the process that holds it lives.
                    pump.move(may_drop=False)
            finally:
                os.close(pump.log.descriptor)
