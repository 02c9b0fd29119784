"""Keeps an agent running: from the link, from each keeper and, under Slurm, from a step of its own.

Slurm ends a step's processes with the step, and the link's step ends with its connection.
"""

from __future__ import annotations

import fcntl
import os
import time

from ..common import saved_env
from ..common.light import signal, suppress
from ..common.restore import GuardedSpool
from ..common.spool import DONE, EVENTS, SPEC, STEP, TERMINATED, TRACER, Spool, now, signal_note
from .titles import show_as_keeper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    from ..system.processes import Process

    class _Child(Protocol):
        def poll(self) -> object: ...
        def kill(self) -> None: ...
        def wait(self, seconds: float, /) -> object: ...

    class _Waiting(_Child, Protocol):
        def start(self, lock: int) -> bool: ...


ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
HANDLED = (*ENDING, *WARNINGS)
# Of the agent's silence. Only our own checks count, for the whole job may have been suspended.
_WAKE_AFTER = 2.0
_REPLACE_AFTER = 20.0
_LONGEST_GAP = 2.0
_AWAIT_STEP = 30.0
_SET_TRACER = 0x59616D61


class AgentHost:
    def __init__(self, spool: GuardedSpool, ahead: _Waiting | None = None) -> None:
        self._spool, self._ahead = spool, ahead
        self._agent: _Child | None = None
        self._beat = 0
        self._checked_at = now()
        self._silent_for = 0.0
        self._tracer: int | None = None

    def allow_tracing(self) -> None:
        """By the agent alone. Yama would otherwise allow it only to a process's ancestors."""
        pid = self._spool.noted(TRACER)
        if pid and pid != self._tracer and os.path.exists("/proc/sys/kernel/yama"):
            import ctypes

            self._tracer = pid
            ctypes.CDLL(None).prctl(_SET_TRACER, ctypes.c_ulong(pid), 0, 0, 0)

    def keep_agent(self) -> None:
        """Starts the agent, wakes one that is frozen, or replaces one that is dead or stays so."""
        spool = self._spool
        if not self._may_be_gone():
            return
        if self._silent_for:
            spool.restore()
        if not spool.is_ours() or not spool.has(SPEC) or spool.has(DONE):
            return
        if self._agent:
            self._agent.poll()
        lock = lock_for_agent(spool)
        try:
            # An agent's lock went with the folder, if that was deleted.
            may_exist = lock is None or os.stat(spool.path(EVENTS)).st_size
            agents = find_agents(spool) if may_exist and self._silent_for else []
            if lock is not None and not agents and (self._silent_for or not may_exist):
                self._agent = self._start_agent(lock)
        finally:
            if lock is not None:
                os.close(lock)
        for agent in agents if self._silent_for >= _WAKE_AFTER else ():
            is_hopeless = self._silent_for >= _REPLACE_AFTER
            with suppress(ProcessLookupError):
                os.kill(agent.pid, signal.SIGKILL if is_hopeless else signal.SIGCONT)

    def end_agent(self) -> None:
        """When its work is done."""
        if self._agent and self._spool.has(DONE):
            self._agent.kill()
            with suppress(Exception):
                self._agent.wait(1)

    def _may_be_gone(self) -> bool:
        """The agent touches the spec twice a second. A first check can't tell."""
        beat, at = self._beat, now()
        with suppress(OSError):
            self._beat = os.stat(self._spool.path(SPEC)).st_mtime_ns
        waited, self._checked_at = min(_LONGEST_GAP, at - self._checked_at), at
        self._silent_for = self._silent_for + waited if beat == self._beat else 0
        return not beat or bool(self._silent_for)

    def _start_agent(self, lock: int) -> _Child:
        import subprocess

        from ..system.logout import way_out

        prefix, ahead, self._ahead = way_out(), self._ahead, None
        if ahead and not prefix and ahead.start(lock):
            return ahead
        with open(self._spool.path("agent.err"), "ab") as errors:
            return subprocess.Popen(
                [*prefix, *self._spool.command("agent")],
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                env={**saved_env.load(self._spool), saved_env.ROOM: saved_env.ROOM_VALUE},
                pass_fds=(lock,),
                start_new_session=True,
            )


class StepWatch:
    """Slurm kills the agent's step with its srun, which leaves nobody here to record that."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._reported: int | str | None = None
        self._due = now() + _AWAIT_STEP

    @property
    def has_run(self) -> bool:
        """And has ended with its ranks, which it has not while the agent holds its task."""
        return isinstance(self._reported, int)

    @property
    def is_running(self) -> bool:
        with suppress(OSError, TypeError):
            os.kill(self._spool.noted(STEP), 0)
            return True
        return False

    def is_to_be_reported(self) -> bool:
        """At once when the step has gone, and again for as long as no other comes."""
        pid = self._spool.noted(STEP)
        if self.is_running:
            return False
        if self._spool.has(DONE) or (pid == self._reported and now() < self._due):
            return False
        self._reported, self._due = pid, now() + _AWAIT_STEP
        return True


def find_agents(spool: Spool) -> list[Process]:
    from ..system.processes import ProcessTable

    source, script = ProcessTable().source, spool.script("agent")
    pids = (pid for pid in source.pids() if [*filter(None, source.arguments(pid))][-1:] == [script])
    return list(filter(None, map(source.process, filter(source.is_own, pids))))


def lock_for_agent(spool: Spool) -> int | None:
    """Locking the folder also keeps systemd-tmpfiles from ageing it out during a long run."""
    lock = os.open(spool.root, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    return lock


def ignore_ending_signals() -> None:
    """Slurm may signal every process of a job. Ours stay to record the ranks' last words."""
    for number in HANDLED:
        signal.signal(number, lambda *_: None)


def _report_signals(spool: Spool) -> None:
    """As a step's task, this process gets each of Slurm's signals. The agent passes them on."""

    def report(number: int, _frame: object) -> None:
        spool.note(signal_note(number), now())
        if number == signal.SIGTERM:
            spool.renew_note(TERMINATED, now())

    for number in HANDLED:
        signal.signal(number, report)


def wake_on_child_exit() -> int:
    """A descriptor that becomes readable then."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return readable


def main() -> None:
    show_as_keeper("step")  # Slurm ends the ranks that the agent started with this process.
    ignore_ending_signals()
    # Each reconnect starts one of these, and all but one leave here.
    with suppress(BlockingIOError, FileNotFoundError):
        spool = GuardedSpool.around_this_code()
        fcntl.flock(spool.open_for_append("agent-host.lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        _report_signals(spool)
        spool.renew_note(STEP, os.getpid())
        host = AgentHost(spool)
        while not spool.has(DONE) and not spool.is_removed():
            spool.follow()
            host.keep_agent()
            host.allow_tracing()
            for _ in range(5):
                time.sleep(0 if spool.has(DONE) else 0.2)
