"""Records a few steps with torch.profiler, which has to start and stop on the job's own thread."""

from __future__ import annotations

import atexit
import os
import sys
from _thread import get_ident

from ...common.light import Any, suppress
from ...common.spool import now
from ..recorder.graphs import GRAPHS
from ..training import engine
from ..training.counts import COUNTS
from . import gpu, trace_file
from .others import OTHER_PROFILERS

_HAS_OWN = "the script has a profiler of its own"
_LEAST_PATIENCE = 10.0
_CALLBACKS: list[Any] = []  # C may call one long after its trace is gone.
OPEN: list[Trace] = []  # Those that wait or record.


class Trace:
    def __init__(self, folder: str, first: int, passes: int, limit: float) -> None:
        """It records so many backward `passes`, from the one with the number `first`."""
        self.state: dict[str, Any] = {"state": "waiting"}
        self._path = trace_file.path_of(folder, os.getpid())
        self._first, self._left = first, passes
        self._until = now() + limit / 2
        self._profiler: Any = None
        self._thread = 0
        engine.LISTENERS.append(self._on_pass)
        OPEN.append(self)

    def check(self) -> None:
        """On the hook's thread. A job that turns to evaluating must not be recorded for good."""
        if now() < self._until:
            return
        if self.state["state"] == "waiting":
            self._end("refused", "it made no step in time")
        elif self._profiler:
            self._until = now() + 1
            self._stop_on_main_thread()

    def give_up(self) -> None:
        """One that records is stopped as usual, at its last pass."""
        if self.state["state"] == "waiting":
            self._end("refused", "another profile has begun")

    def _on_pass(self, _frame: object) -> None:
        if self._profiler:
            self._left -= 1
            if self._left <= 0:
                self._stop()
        elif self.state["state"] == "waiting" and COUNTS.steps.passes >= self._first:
            self._start()

    def _start(self) -> None:
        torch = sys.modules["torch"]
        if OTHER_PROFILERS.alive or torch.autograd._profiler_enabled():
            return self._end("refused", _HAS_OWN)
        if "NSYS_PROFILING_SESSION_ID" in os.environ:
            return self._end("refused", "it runs under Nsight Systems")
        self.state, self._until = {"state": "recording"}, float("inf")
        kinds = torch.profiler.ProfilerActivity
        # torch warns that CUDA's tracing library can crash a job that has CUDA graphs.
        activities = [kinds.CPU, *[kinds.CUDA] * (gpu.is_in_use() and not GRAPHS.has_captured)]
        OTHER_PROFILERS.is_ours = True
        try:
            profiler = torch.profiler.profile(activities=activities)
            profiler.start()
        except Exception as error:
            return self._end("refused", f"torch.profiler did not start: {error}")
        finally:
            OTHER_PROFILERS.is_ours = False
        self._profiler, self._thread = profiler, get_ident()
        OTHER_PROFILERS.on_new = lambda: self._stop(_HAS_OWN)
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._in_fork)
        step = (COUNTS.steps.usual_seconds() or 0) / COUNTS.steps.passes_a_step
        self._until = now() + max(_LEAST_PATIENCE, 3 * self._left * step)
        with torch.profiler.record_function("ranktop: warm-up"):  # The first one is slow.
            pass
        with torch.profiler.record_function(trace_file.MARK):
            self.state = {"state": "recording", "marked_at": now()}
        return None

    def _in_fork(self) -> None:
        """A DataLoader's new worker would record for as long as it lives."""
        if self._profiler:
            self._profiler = None
            with suppress(Exception):
                sys.modules["torch._C"]._autograd._enable_record_function(False)

    def _stop(self, refusal: str = "") -> None:
        if not self._profiler or get_ident() != self._thread:
            return
        profiler, self._profiler, OTHER_PROFILERS.on_new = self._profiler, None, None
        try:
            profiler.stop()
            if not refusal:
                profiler.export_chrome_trace(self._path)
                os.stat(self._path)
        except Exception as error:
            refusal = f"torch.profiler wrote no trace: {error}"
        self._end("refused" if refusal else "done", refusal)

    def _end(self, state: str, reason: str) -> None:
        self.state = {**self.state, "state": state, "reason": reason[:200]}
        with suppress(ValueError):
            engine.LISTENERS.remove(self._on_pass)
            OPEN.remove(self)

    def _stop_on_main_thread(self) -> None:
        """Between two of its instructions, as Python runs a signal's handler."""
        ctypes, library = sys.modules["ctypes"], sys.modules["torch._C"]

        def stop(_argument: object) -> bool:
            with suppress(Exception):
                is_capturing = gpu.is_in_use() and library._cuda_isCurrentStreamCapturing()
                if library._current_graph_task_id() == -1 and not is_capturing:
                    self._stop()
            return False

        engine.never_compile(stop.__code__)
        # A callback of ctypes would discard the KeyboardInterrupt or SystemExit of a signal.
        _CALLBACKS.append(type("Stop", (), {"__bool__": stop})())
        api = ctypes.pythonapi
        api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(_CALLBACKS[-1]))
