"""Whether a run's supervisor is still at work, and the end of one that is frozen."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from .folder import RunFolder

if TYPE_CHECKING:
    import psutil

_LASTS_HERE = 10
_LASTS_ELSEWHERE = 20  # That machine's clock may differ, and the file system may lag.
_STILL_FOR = 4.0  # Longer than a supervisor rests between two beats.
_SLOWEST_DISK = 60  # One write to a busy disk can take many seconds.
_SEARCH_EVERY = 5.0
_IN_COMMAND = "ranktop.launchers._runs.supervisor"  # The same in every version.


class Beat(NamedTuple):
    time: float
    is_here: bool

    @property
    def is_old(self) -> bool:
        return abs(time.time() - self.time) >= (_LASTS_HERE if self.is_here else _LASTS_ELSEWHERE)


def last_beat(run: RunFolder) -> Beat | None:
    with suppress(OSError, ValueError), open(run.heartbeat) as file:
        return Beat(os.fstat(file.fileno()).st_mtime, json.load(file) == os.uname().nodename)
    return None


def unattended_since(run: RunFolder) -> float | None:
    """Since when the run is out of date, because its supervisor is gone or can't write."""
    with suppress(OSError):
        return run.disk_full_mark.stat().st_mtime
    beat = last_beat(run)
    return beat.time if beat and beat.is_old else None


class FreezeWatch:
    """An old heartbeat proves nothing: the machine may have slept, or the supervisor be busy.

    One is frozen only if it also gets no turn on a CPU while it is watched.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._suspect: psutil.Process | None = None
        self._activity: object = None
        self._has_killed = False
        self._since = 0.0
        self._search_at = 0.0

    def end_if_frozen(self) -> bool:
        """Never waits. True while it can't tell yet, or while the one that it ended may live."""
        beat = last_beat(self._run)
        if not beat or not beat.is_here or not beat.is_old:
            self._suspect = None
            return False
        import psutil

        with suppress(psutil.Error):
            if self._is_under_suspicion(beat):
                return True
        self._suspect = None
        return False

    def _is_under_suspicion(self, beat: Beat) -> bool:
        now = time.monotonic()
        if not self._suspect and now >= self._search_at:
            self._search_at = now + _SEARCH_EVERY
            self._suspect, self._has_killed = _supervisor_of(self._run), False
            self._activity, self._since = self._suspect and _activity(self._suspect), now
        suspect = self._suspect
        if suspect and self._has_killed:
            return suspect.is_running() and (
                suspect.status() != "zombie" or suspect.num_threads() > 1
            )
        if not suspect or suspect.status() == "running" or _activity(suspect) != self._activity:
            return False
        if suspect.status() == "disk-sleep" and abs(time.time() - beat.time) < _SLOWEST_DISK:
            return False
        if now - self._since < _STILL_FOR:
            return True
        suspect.kill()  # psutil checks its start time first.
        self._has_killed = True
        return True


def kill_supervisor(run: RunFolder) -> None:
    """Only if it runs on this machine."""
    import psutil

    with suppress(psutil.Error):
        if supervisor := _supervisor_of(run):
            supervisor.kill()


def _activity(process: psutil.Process) -> object:
    return process.cpu_times(), process.num_ctx_switches()


def _supervisor_of(run: RunFolder) -> psutil.Process | None:
    """By the lock that it has open. The lock itself knows only the command that first took it."""
    import psutil

    from ...probes._node.common.bounded import of_each_process

    lock = os.path.realpath(run.lock)

    def supervisor(pid: int) -> psutil.Process | None:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.uids().real == os.getuid() and _IN_COMMAND in " ".join(process.cmdline()):
                return process if lock in (file.path for file in process.open_files()) else None
        return None

    return next(filter(None, of_each_process(psutil.pids(), supervisor).values()), None)
