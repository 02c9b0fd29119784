"""The loop of a process that pumps a rank's output: its keeper, or one that does nothing else."""

from __future__ import annotations

import os
import select
import sys
import time

from ..common.light import Callable, NoReturn, suppress
from ..common.output import Pump
from ..common.restore import GuardedSpool
from ..common.spool import DONE, guessed_status_note, now
from .agent_host import AgentHost, ignore_ending_signals
from .titles import show_as_keeper

_CHECK_EVERY = 2.0


def pump_until(
    is_done: Callable[[], bool],
    spool: GuardedSpool,
    pump: Pump,
    wakeups: tuple[int, ...] = (),
    patience: float = _CHECK_EVERY,
) -> None:
    """Meanwhile it stands in for the link, which looks after the agent only while connected."""
    host, check_at = AgentHost(spool), now() + _CHECK_EVERY
    watched = [pump.pipe, *wakeups]
    while not is_done():
        for ready in select.select(watched, [], [], min(patience, max(0, check_at - now())))[0]:
            if ready != pump.pipe:
                os.read(ready, 4096)
            elif pump.is_finished():
                watched.remove(ready)
            else:
                pump.move_and_rest()
        if now() >= check_at:
            check_at = now() + _CHECK_EVERY
            with suppress(Exception):  # Even a module may be missing just now.
                spool.follow()
                host.keep_agent()
                host.allow_tracing()
                if pump.log.is_deleted():
                    spool.restore()
                    pump.log.restore()


def pump_to_the_end(
    spool: GuardedSpool, pump: Pump, at_end: Callable[[], None] = lambda: None
) -> NoReturn:
    """It outlasts the signals that end the job, whose last words are yet to come."""
    try:
        ignore_ending_signals()
        os.setsid()
        pump_until(pump.is_finished, spool, pump)
        pump.move_the_rest()
        at_end()
    finally:
        os._exit(0)


class RankEnd:
    """A rank may end between the death of one agent and the start of the next."""

    def __init__(self, spool: GuardedSpool, rank: int) -> None:
        from ..system.processes import ExitStatuses

        self._spool, self._statuses = spool, ExitStatuses()
        self._pid = (spool.started_as(rank) or [0])[-1]
        self._statuses.watch(self._pid)

    def note(self) -> None:
        """Its pipe closes a moment before its parent learns of its end."""
        until = now() + _CHECK_EVERY
        while now() < until and not self._spool.has(DONE) and os.path.exists(f"/proc/{self._pid}"):
            time.sleep(0.01)
        if (status := self._statuses.take(self._pid)) is not None:
            self._spool.restore()
            self._spool.renew_note(guessed_status_note(self._pid), status)


def close_inherited() -> None:
    """mpirun and `multiprocessing` wait until every descriptor that they gave a rank is closed."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)


def main() -> None:
    """For a rank that has no keeper. The pipe is standard input."""
    show_as_keeper(sys.argv[1])
    close_inherited()
    spool = GuardedSpool.around_this_code()
    pump, end = Pump(spool, int(sys.argv[1]), 0), RankEnd(spool, int(sys.argv[1]))
    if pid := os.fork():
        pump.announce(pid)
        os._exit(0)
    pump_to_the_end(spool, pump, end.note)
