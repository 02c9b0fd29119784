"""The agent's thread that restores a cleaned spool, and pumps for a pump that is dead or frozen."""

from __future__ import annotations

import os
import select
from collections import deque

from ..common import trim
from ..common.light import Any, signal, suppress
from ..common.output import Log, Pump, start_pump
from ..common.restore import GuardedSpool
from ..common.spool import EVENTS, HEARTBEATS, SPEC, VARIABLE, log_name, now
from ..system.processes import Process, ProcessTable
from .agent_host import lock_for_agent

_CHECK_EVERY = 0.5
_FULL_CHECK_EVERY = 5.0  # At every file, for a cleaner that takes only some.
_TOUCH_EVERY = 3600.0
# In checks. A keeper that ends may hand over by itself, and a start may meet a cleaner.
_REPLACE_AT = (2, 12, 60)


class Standby:
    def __init__(self, spool: GuardedSpool, ranks: int) -> None:
        self._announced: deque[tuple[dict[str, Any], Process | None]] = deque()
        self._spool = spool
        self._reserve = (ranks + 4) * (64 << 10)
        self._table = ProcessTable()
        # By the pipe's inode: our own pump, and the process that should be doing the work.
        self._pipes: dict[int, tuple[Pump, Process | None]] = {}
        self._logs: dict[str, Log] = {}
        self._lock = os.open(spool.root, os.O_RDONLY)
        self._full_check_at = now() + _FULL_CHECK_EVERY
        self._touch_at = now() + _TOUCH_EVERY
        self._wakeup, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self._unopened: dict[str, tuple[dict[str, Any], Process | None]] = {}
        self._unattended: list[Pump] = []
        self._pumpless_for: dict[int, int] = {}  # In checks, by the pipe's inode.
        self._is_last_round = False

    def run(self) -> None:
        """Returns after `finish`, when all that the pipes held is in the logs."""
        check_at = now() + _CHECK_EVERY
        while not self._is_last_round:
            with suppress(OSError):
                if now() >= check_at:
                    check_at = now() + _CHECK_EVERY
                    self.guard_spool()
                    self._check_pumps()
                self._pump_for(check_at - now())
        self._adopt(may_search=False)
        for pump, _ in self._pipes.values():
            pump.move_the_rest()
        self.guard_spool()

    def _pump_for(self, seconds: float) -> None:
        pumps = {pump.pipe: pump for pump in self._unattended}
        for ready in select.select([self._wakeup, *pumps], [], [], max(0, seconds))[0]:
            if ready == self._wakeup:
                os.read(ready, 4096)
                self._adopt(may_search=False)
            elif pumps[ready].is_finished():
                self._unattended.remove(pumps[ready])
            else:
                pumps[ready].move_and_rest()

    def add_pump(self, event: dict[str, Any], process: Process | None) -> None:
        self._announced.append((event, process))
        self._wake()

    def finish(self) -> None:
        self._is_last_round = True
        self._wake()

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._waker, b"!")

    def reserve_space(self) -> None:
        """The events go on being recorded when the disk is full."""
        with suppress(OSError):
            path = self._spool.path(EVENTS)
            trim.reserve(path, os.stat(path).st_size + self._reserve)

    def guard_spool(self) -> None:
        spool = self._spool
        spool.follow()
        is_whole = all(map(spool.has, (SPEC, EVENTS, HEARTBEATS)))
        if not is_whole or now() >= self._full_check_at:
            self._full_check_at = now() + _FULL_CHECK_EVERY
            spool.restore()
            self.reserve_space()
        with suppress(OSError):
            if not os.fstat(self._lock).st_nlink and (lock := lock_for_agent(spool)) is not None:
                os.close(self._lock)
                self._lock = lock
            for log in self._logs.values():
                if log.is_deleted():
                    spool.make_folders()
                    log.restore()
            for name in spool.logs():  # Those of an sbatch script's ranks have no pump event.
                self._hold(name)
            if now() >= self._touch_at:
                self._touch_at = now() + _TOUCH_EVERY
                self._touch()

    def _hold(self, name: str) -> None:
        if name not in self._logs:
            with suppress(OSError):
                self._logs[name] = Log(self._spool, name)

    def _touch(self) -> None:
        """So that a cleaner which goes by age has nothing to take."""
        for folder, _, names in os.walk(self._spool.root):
            for name in (".", *names):
                with suppress(OSError):
                    os.utime(os.path.join(folder, name), follow_symlinks=False)

    def _check_pumps(self) -> None:
        self._adopt(may_search=True)
        self._unattended = []
        for inode, (pump, process) in list(self._pipes.items()):
            pump.log.follow()  # Or a log that was replaced would keep its space.
            if present := self._table.current(process):
                if not present.stopped:
                    continue
                self._table.send(present, signal.SIGCONT)
            if pump.is_finished():
                pump.move_the_rest()
                os.close(pump.pipe)
                os.close(pump.log.descriptor)
                del self._pipes[inode]
                self._pumpless_for.pop(inode, None)
            else:
                self._unattended.append(pump)
                pump.move_and_rest()  # A silent rank's log may have to be mended too.
                if not present:
                    self._replace(inode, pump)

    def _replace(self, inode: int, pump: Pump) -> None:
        """Or after enough kills the agent alone would hold the spool, with nobody to restart it."""
        if pump.rank is None or not self._spool.has(SPEC):
            return
        self._pumpless_for[inode] = checks = self._pumpless_for.get(inode, 0) + 1
        if checks in _REPLACE_AT:
            with suppress(OSError):
                start_pump(self._spool, pump.rank, pump.pipe)

    def _adopt(self, may_search: bool) -> None:
        lost = self._unopened
        while self._announced:
            event, process = self._announced.popleft()
            name, inode = log_name(event["rank"]), event["inode"]
            self._hold(name)
            self._pumpless_for.pop(inode, None)
            lost.pop(f"pipe:[{inode}]", None)  # A new agent reads of the earlier pumps too.
            if inode in self._pipes:
                self._pipes[inode] = (self._pipes[inode][0], process)
            elif not self._open(f"/proc/{event['pid']}/fd/{event['descriptor']}", event, process):
                lost[f"pipe:[{inode}]"] = (event, process)
        if lost and may_search:  # Its pump ended before we came. The rank may still have the pipe.
            for process in self._table.marked_or_below(VARIABLE, self._spool.root, os.getpid()):
                for path, target in self._table.source.open_files(process.pid).items():
                    if target in lost and self._open(path, *lost[target]):
                        del lost[target]
            lost.clear()

    def _open(self, path: str, event: dict[str, Any], process: Process | None) -> bool:
        with suppress(OSError):
            if os.readlink(path) == f"pipe:[{event['inode']}]":
                pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                self._pipes[event["inode"]] = (Pump(self._spool, event["rank"], pipe), process)
                return True
        return False
