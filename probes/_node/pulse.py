"""The hook inside a rank: once a second, a thread writes down where the rank stands.

It never imports torch, never calls CUDA and never raises into the script.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would load `enum` and more.
import _thread
import atexit
import faulthandler
import os
import sys
import time
from contextlib import suppress

from . import collectives, joining
from .device_use import DeviceWatch
from .frames import describe, places_of
from .own_output import LastResort
from .spool import LAUNCHER, PULSES, SPEC, VARIABLE, Spool, now
from .standing import Standing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any, Callable

_PERIOD = 1.0
_GLANCE_EVERY = 0.1
_FORK_WARNING = r"This process \(pid=\d+\) is multi-threaded"
_FAULTS = {_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGFPE, _signal.SIGILL}


class Pulse:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self.pid = os.getpid()
        self.on_beat: Callable[[], None] = lambda: None
        self._devices = DeviceWatch()
        self._standing = Standing()
        self._last: dict[str, Any] = {}
        self._reading = _thread.allocate_lock()

    def start(self) -> Pulse:
        atexit.register(self._on_exit)
        # A signal that the script blocks, to take it later, would reach this thread and kill it.
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals() - _FAULTS)
        try:
            # A bare thread: `threading` neither lists it nor waits for it.
            _thread.start_new_thread(self._run, ())
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, before)
        return self

    def _run(self) -> None:
        with suppress(OSError):  # A preloaded library such as faketime can break `sleep`.
            self._keep_beating()

    def _keep_beating(self) -> None:
        sleep, due = time.sleep, 0.0  # gevent and its like replace `time.sleep` later.
        while not _is_loader_worker():
            with self._reading, suppress(Exception):
                if now() >= due:
                    due = now() + _PERIOD
                    self._beat()
                else:
                    self._standing.glance()
            # Unevenly, or the glances could fall in step with the job.
            pause = _GLANCE_EVERY * (0.5 + now() * 1e5 % 1) if self._last.get("groups") else _PERIOD
            sleep(max(0, min(pause, due - now())))

    def _beat(self) -> None:
        self._last = {"pid": self.pid, **self._standing.read(), "devices": self._devices.read()}
        self._spool.write(f"{PULSES}/{self.pid}", self._last)
        self.on_beat()

    def _on_exit(self) -> None:
        # A thread that is inside torch's C++ when the interpreter ends would abort the process.
        if os.getpid() == self.pid and self._reading.acquire(timeout=2) and self._last:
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
        self._mpi = joining.MpiWatch(spool, rank)
        self._next_excepthook = sys.excepthook
        self._last_resort = LastResort(spool)

    def start(self, pulse: Pulse) -> None:
        if self._is_top:
            self._spool.emit("hooked", rank=self.rank)
            faulthandler.enable(all_threads=False)  # A crash in C then shows its Python line.
        sys.excepthook = self._on_exception
        atexit.register(self._on_exit)
        pulse.on_beat = self._on_beat

    def _on_beat(self) -> None:
        self._mpi.check()
        self._last_resort.look(self.rank)

    def watch_for_group(self, c10d: Any) -> None:
        joining.on_joining(c10d, self._mpi.joined)

    def _on_exit(self) -> None:
        with suppress(Exception):
            self._mpi.check(is_last=True)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        with suppress(Exception):
            # A helper process may fail without harm to the rank.
            if os.getpid() == self._pid and (self._is_top or collectives.groups()):
                self.report(error)
        self._next_excepthook(kind, error, trace)

    def report(self, error: BaseException) -> None:
        places = places_of(error.__traceback__)
        with suppress(Exception):
            self._mpi.failed(places)
        self._spool.emit(
            "raised",
            rank=self.rank,
            name=type(error).__name__,
            fatal=self._is_top,
            message=str(error)[:4000],
            stack=describe(places, with_source=True),
        )


def _mute_warning_of_our_thread() -> None:
    """Python warns of a fork beside other threads. It should where the script has its own."""
    with suppress(Exception):
        import warnings

        filters: Any = warnings.filters
        filters[:] = [f for f in filters if getattr(f[1], "pattern", None) != _FORK_WARNING]
        if len(os.listdir("/proc/self/task")) == 2:
            warnings.filterwarnings("ignore", _FORK_WARNING, DeprecationWarning)


def _is_loader_worker() -> bool:
    worker = sys.modules.get("torch.utils.data._utils.worker")
    return getattr(worker, "_worker_info", None) is not None


def install() -> None:
    role, keeper = os.environ["RANKTOP_KEEPER"].split(":")
    spool = Spool(os.environ[VARIABLE])
    if sys.version_info[:2] >= (3, 12):
        os.register_at_fork(before=_mute_warning_of_our_thread)
    if role == LAUNCHER:
        from .spawned import Spawned

        Spawned(spool, spool.read(SPEC)["local_ranks"]).install()
    else:
        hook = Hook(spool, int(role), is_top=os.getppid() == int(keeper))
        hook.start(Pulse(spool).start())
        joining.after_torch_loads(hook.watch_for_group)
