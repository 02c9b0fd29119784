"""The hook's thread. Once a second it writes down where its process is.

It never imports torch, runs none of the script's code and never raises into it.
"""

from __future__ import annotations

import _thread
import atexit
import gc
import os
import re
import sys
import time
from gc import get_threshold as _get_threshold
from types import MethodType

from ..common.light import Any, Callable, signal, suppress
from ..common.spool import now
from .position import Position
from .wrapping import listen, listen_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .profiling.profile import Profile

_PERIOD = 1.0
_FORK_WARNING = r"This process \(pid=\d+\) is multi-threaded"
_NEED_ONE_THREAD = ("unshare", "setns")
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_MORE_OBJECTS = 100_003  # Odd, so that a threshold of ours is not taken for the job's.


class Heartbeat:
    def __init__(
        self,
        publish: Callable[[dict[str, Any] | None], None],
        on_beat: Callable[[], dict[str, Any]],
    ) -> None:
        """It watches the calling thread. `on_beat` returns more fields for each heartbeat.

        `publish` gets None when the thread has had to stop.
        """
        self._publish = publish
        self.pid = os.getpid()
        self._on_beat = on_beat
        self._position, self._collector = Position(), _Collector()
        self._last: dict[str, Any] = {}
        self._watched = _thread.get_ident()
        self._profile: Profile | None = None
        self._reading = _thread.allocate_lock()
        self._leave: _thread.LockType | None = None  # Held for as long as the thread is to run.
        atexit.register(self._on_exit)
        if sys.version_info[:2] >= (3, 12):
            os.register_at_fork(before=self._mute_warning_of_our_thread)
        for name in _NEED_ONE_THREAD:
            listen(os, name, lambda *_, **__: self._stop_thread())
        listen_in("ctypes", "CDLL.__getitem__", self._on_symbol)

    def start(self) -> None:
        if self._leave:
            return
        leave = _thread.allocate_lock()
        leave.acquire()
        # A signal that the script blocks, to take it later, would reach this thread and kill it.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        try:
            # A bare thread: `threading` neither lists it nor waits for it.
            _thread.start_new_thread(self._run, (leave.acquire,))
            self._leave = leave
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _run(self, wait: Callable[..., bool]) -> None:
        due = sample_at = 0.0
        while True:
            self._collector.hold()
            with self._reading, suppress(Exception):
                if self._profile:
                    self._profile.on_wakeup()
                if now() >= due:
                    due = now() + _PERIOD
                    self._beat()
                elif now() >= sample_at:
                    self._position.sample()
            is_sampled = self._last.get("groups") or self._last.get("timing")
            # Unevenly, or the samples could fall in step with the job.
            pause = self._position.sample_every * (0.5 + now() * 1e5 % 1) if is_sampled else _PERIOD
            if self._profile and self._profile.is_sampling:
                sample_at = sample_at if now() < sample_at else now() + pause
                pause = self._profile.gap * (0.5 + now() * 1e5 % 1)
            # Made beforehand, because even these few objects could start a collection.
            limit = (True, max(0, min(pause, due - now())))
            is_worker = is_loader_worker()
            self._collector.release()
            if is_worker or wait(*limit):
                return

    def _beat(self) -> None:
        self._last = {
            **self._on_beat(),
            "pid": self.pid,
            "thread": _thread.get_native_id(),
            "prefers_sigint": _only_lightning_handles_sigterm(),
            **self._position.read(self._announce_query),
        }
        self._publish(self._last)

    def profile(self, order: dict[str, Any]) -> dict[str, Any]:
        """On the hook's thread. A new order begins a profile, and a repeated one asks after it."""
        from .profiling.profile import Profile

        if not self._profile or order["id"] != self._profile.id:
            if self._profile:
                self._profile.close()
            self._profile = Profile(order["id"], order["seconds"], self._watched)
        return self._profile.answer(order)

    def _announce_query(self) -> None:
        """If the driver doesn't answer, the silence that follows is not the script's."""
        self._publish({**self._last, "at": now(), "asks_driver": True})

    def _on_symbol(self, _library: object, name: object) -> None:
        if name in _NEED_ONE_THREAD:
            self._stop_thread()

    def _stop_thread(self) -> None:
        """A process with a second thread can't enter a user namespace. `start` brings it back."""
        if self._leave and self._is_only_other_thread():
            self._leave.release()
            self._leave, until = None, now() + 2
            while _thread_count() > 1 and now() < until:
                time.sleep(0.001)
            self._last = {}
            self._publish(None)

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
                ignoring = ("ignore", re.compile(_FORK_WARNING), DeprecationWarning, None, 0)
                filters.insert(0, ignoring)

    def _on_exit(self) -> None:
        # A thread that is inside torch's C++ when the interpreter ends would abort the process.
        if os.getpid() == self.pid and self._reading.acquire(timeout=2) and self._last:
            self._collector.release()
            with suppress(Exception):
                self._publish({**self._last, "stack": [], "is_leaving": True})


class _Collector:
    """Keeps the garbage collector, and so the job's finalisers, off the hook's thread.

    A collection runs on whichever thread allocates past the threshold, so that is raised while the
    hook works. `gc.disable` would not do: jobs switch it themselves, and we could undo theirs.
    This also keeps Python 3.11 from a deadlock in `sys._current_frames` (gh-106883).
    """

    def __init__(self) -> None:
        self._threshold = self._raised = -1
        self._spare: object = None
        os.register_at_fork(after_in_child=self.release)
        gc.get_threshold = self._jobs_threshold

    def _jobs_threshold(self) -> tuple[int, int, int]:
        """A job may make its own threshold from the one that it finds."""
        first, second, third = _get_threshold()
        return self._threshold if first == self._raised else first, second, third

    def hold(self) -> None:
        self._spare = None
        threshold = _get_threshold()[0]
        if threshold and threshold != self._raised:
            self._threshold, self._raised = threshold, threshold + _MORE_OBJECTS
            gc.set_threshold(self._raised)

    def release(self) -> None:
        # The calls in `hold` reuse these tuples, where a new one could start a collection.
        self._spare = [(self,), (self,), _get_threshold(), _get_threshold()]
        if _get_threshold()[0] == self._raised:
            gc.set_threshold(self._threshold)


def _only_lightning_handles_sigterm() -> bool:
    """Its handler starts a collective, which can deadlock. At Ctrl-C it shuts down cleanly."""
    handler = signal.getsignal(signal.SIGTERM)
    parts = (
        vars(handler).get("signal_handlers") if type(handler).__name__ == "_HandlersCompose" else ()
    )
    owners = {
        type(part.__self__).__name__ if type(part) is MethodType else "" for part in parts or ()
    }
    return owners == {"_SignalConnector"}


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def is_loader_worker() -> bool:
    worker = sys.modules.get("torch.utils.data._utils.worker")
    return getattr(worker, "_worker_info", None) is not None
