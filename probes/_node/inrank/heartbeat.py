"""The hook inside a rank: once a second, a thread writes down where the rank stands.

It never imports torch, never calls CUDA, runs none of the script's code and never raises into it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would load `enum` and more.
import _thread
import atexit
import faulthandler
import os
import re
import sys
import time
from contextlib import suppress

from ..common.frames import describe, places_of
from ..common.spool import PULSES, Spool, now
from . import collectives, rendezvous, uncaught
from .after_import import after_import
from .collector import Collector
from .device_use import DeviceWatch
from .own_output import LastResort
from .position import Standing
from .wrapping import listen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any, Callable

_PERIOD = 1.0
_GLANCE_EVERY = 0.1
_FORK_WARNING = r"This process \(pid=\d+\) is multi-threaded"
_NEED_ONE_THREAD = ("unshare", "setns")
_FAULTS = {_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGFPE, _signal.SIGILL}


class Pulse:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self.pid = os.getpid()
        self.on_beat: Callable[[], None] = lambda: None
        self._devices = DeviceWatch()
        self._standing: Standing | None = None
        self._last: dict[str, Any] = {}
        self._reading = _thread.allocate_lock()
        self._leave: _thread.LockType | None = None  # Held for as long as the thread is to run.

    def start(self) -> Pulse:
        """It watches the thread that first calls this."""
        if not self._standing:
            self._standing, self._collector = Standing(), Collector()
            self._install()
        if not self._leave:
            self._start_thread(self._standing)
        return self

    def _install(self) -> None:
        atexit.register(self._on_exit)
        if sys.version_info[:2] >= (3, 12):
            os.register_at_fork(before=self._mute_warning_of_our_thread)
        for name in _NEED_ONE_THREAD:
            listen(os, name, lambda *_, **__: self._step_aside())
        after_import("ctypes", lambda ctypes: listen(ctypes.CDLL, "__getitem__", self._on_symbol))

    def _start_thread(self, standing: Standing) -> None:
        leave = _thread.allocate_lock()
        leave.acquire()
        # A signal that the script blocks, to take it later, would reach this thread and kill it.
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals() - _FAULTS)
        try:
            # A bare thread: `threading` neither lists it nor waits for it.
            _thread.start_new_thread(self._run, (standing, leave.acquire))
            self._leave = leave
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, before)

    def _run(self, standing: Standing, wait: Callable[..., bool]) -> None:
        due = 0.0
        while True:
            self._collector.hold()
            with self._reading, suppress(Exception):
                if now() >= due:
                    due = now() + _PERIOD
                    self._beat(standing)
                else:
                    standing.glance()
            # Unevenly, or the glances could fall in step with the job.
            pause = _GLANCE_EVERY * (0.5 + now() * 1e5 % 1) if self._last.get("groups") else _PERIOD
            # Made beforehand, because even these few objects could start a collection.
            limit = (True, max(0, min(pause, due - now())))
            is_worker = _is_loader_worker()
            self._collector.release()
            if is_worker or wait(*limit):
                return

    def _beat(self, standing: Standing) -> None:
        self.on_beat()
        self._last = {"pid": self.pid, **standing.read(), "devices": self._devices.read()}
        self._spool.write(f"{PULSES}/{self.pid}", self._last)

    def _on_symbol(self, _library: object, name: object) -> None:
        if name in _NEED_ONE_THREAD:
            self._step_aside()

    def _step_aside(self) -> None:
        """A process with a second thread can't enter a user namespace. `start` brings it back."""
        if self._leave and self._is_only_other_thread():
            self._leave.release()
            self._leave, until = None, now() + 2
            while _thread_count() > 1 and now() < until:
                time.sleep(0.001)
            self._last = {}
            os.unlink(self._spool.path(PULSES, str(self.pid)))

    def _is_only_other_thread(self) -> bool:
        return bool(self._leave) and os.getpid() == self.pid and _thread_count() == 2

    def _mute_warning_of_our_thread(self) -> None:
        """Python warns of a fork beside other threads. It should where the script has its own."""
        with suppress(Exception):
            import warnings

            filters: Any = warnings.filters
            filters[:] = [f for f in filters if getattr(f[1], "pattern", None) != _FORK_WARNING]
            if self._is_only_other_thread():
                # Not `filterwarnings`, after which every warning that is shown once comes again.
                filters.insert(
                    0, ("ignore", re.compile(_FORK_WARNING), DeprecationWarning, None, 0)
                )

    def _on_exit(self) -> None:
        # A thread that is inside torch's C++ when the interpreter ends would abort the process.
        if os.getpid() == self.pid and self._reading.acquire(timeout=2) and self._last:
            self._collector.release()
            with suppress(Exception):
                last = {**self._last, "stack": [], "is_leaving": True}
                self._spool.write(f"{PULSES}/{self.pid}", last)


class Hook:
    def __init__(self, spool: Spool, rank: int, is_top: bool) -> None:
        """`is_top`: the rank ends with this process, which is not run by a shell script."""
        self._spool = spool
        self.rank = rank
        self._pid = os.getpid()
        self._is_top = is_top
        self._mpi = rendezvous.MpiWatch(spool, rank)
        self._last_resort = LastResort(spool)
        self._has_started = self._has_reported = False

    def start(self, pulse: Pulse) -> None:
        if self._has_started:
            return
        self._has_started = True
        if self._is_top:
            self._spool.emit("hooked", rank=self.rank)
            if not faulthandler.is_enabled():
                faulthandler.enable(all_threads=False)  # A crash in C then shows its Python line.
        # A script may put its own in the place of ours, and may even leave from there.
        self._next_excepthook, sys.excepthook = sys.excepthook, self._on_exception
        listen(os, "_exit", lambda *_, **__: self._look_for_exception())
        atexit.register(self._on_exit)
        pulse.on_beat = self._on_beat

    def watch_for_group(self, c10d: Any) -> None:
        rendezvous.on_joining(c10d, self._mpi.joined)

    def _on_beat(self) -> None:
        with suppress(Exception):
            self._look_for_exception()
            self._mpi.check()
        with suppress(Exception):
            self._last_resort.look(self.rank)

    def _on_exit(self) -> None:
        with suppress(Exception):
            self._look_for_exception()
            self._mpi.check(is_last=True)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        with suppress(Exception):
            # A script may call it too, to show an exception that it has caught.
            self._look_for_exception(None if sys._getframe().f_back else error)
        self._next_excepthook(kind, error, trace)

    def _look_for_exception(self, known: BaseException | None = None) -> None:
        error = uncaught.last() if known is None else known
        is_news = error is not None and not self._has_reported and os.getpid() == self._pid
        # A helper process may fail without harm to the rank.
        if error is not None and is_news and (self._is_top or collectives.groups()):
            self.report(error)

    def report(self, error: BaseException) -> None:
        self._has_reported = True
        with suppress(Exception):
            self._mpi.failed(error.__traceback__)
        message, is_whole = uncaught.message(error)
        self._spool.emit(
            "raised",
            rank=self.rank,
            name=type(error).__name__,
            fatal=self._is_top,
            message=message[:4000],
            is_whole=is_whole,
            stack=describe(places_of(error.__traceback__), with_source=True),
        )


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def _is_loader_worker() -> bool:
    worker = sys.modules.get("torch.utils.data._utils.worker")
    return getattr(worker, "_worker_info", None) is not None
