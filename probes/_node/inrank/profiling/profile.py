"""One profile in a rank. The hook's thread samples the main thread for it, as often as is cheap."""

from __future__ import annotations

from time import monotonic, thread_time
from types import FrameType

from ...common import frame_patterns
from ...common.frames import source
from ...common.light import Any, suppress
from .. import threads
from ..timing.parts import CHECKPOINT, COMMUNICATION, COMPUTE, INPUT, has_workers, part_of
from ..timing.totals import COLLECTOR
from ..training import engine
from ..training.counts import COUNTS
from .gpu import Gpu
from .passes import Passes
from .tally import BACKWARD, GC, UNSPLIT, Tally, own_line
from .trace import OPEN, Trace

_QUEUED = "queued"  # The GPU has work, whatever Python does.
_OF_A_CORE = 0.008  # For the hook's thread. A rank that is all Python waits half as long again.
_SHORTEST_GAP, _LONGEST_GAP = 0.01, 0.05
_LONG_PAUSE = 0.03
_MOST_PAUSES = 256
_STANDING = 3.0  # Seconds without a step, and also times the longest step.
_MANY_STEPS = 20
_UNASKED = 30.0  # Seconds of sampling after which the command is taken to be gone.


class Profile:
    def __init__(self, id: str, seconds: float, thread: int) -> None:
        self.id, self.is_sampling = id, True
        self._thread, self._seconds, self._unasked = thread, seconds, 0.0
        self._result: dict[str, Any] = {}
        self._trace: Trace | None = None
        COLLECTOR.start()
        self._begin()
        COUNTS.steps.listeners.append(self._on_step)
        engine.LISTENERS.append(self._on_pass)

    def _begin(self) -> None:
        self._is_early = COUNTS.steps.passes < 2  # Until then the job imports, builds and compiles.
        self._gpu, self._tally = Gpu(), Tally()
        self._passes = Passes(self._gpu)
        self._began = self._at = monotonic()
        self._until, self._collected = self._began + self._seconds, COLLECTOR.seconds()
        self.gap, self._samples, self._used = _SHORTEST_GAP * 2, 0, thread_time()
        self._pauses: dict[tuple[str, int], float] = {}
        self._steps: list[float] = []  # The times of the first and the last.
        self._count, self._longest = 0, COUNTS.steps.usual_seconds() or 0.0
        self._place: tuple[str, int] | None = None
        self._has_workers: bool | None = None

    def _on_pass(self, frame: FrameType) -> None:
        self._passes.before(frame)

    def _on_step(self) -> None:
        at = COUNTS.steps.at
        if self._steps:
            self._longest = max(self._longest, at - self._steps[-1])
        self._steps, self._count = [*self._steps[:1], at], self._count + 1

    def on_wakeup(self) -> None:
        if self.is_sampling:
            if self._is_early and COUNTS.steps.passes >= 2:
                self._begin()
            with suppress(Exception):
                self._sample()
            self._samples += 1
            self._unasked += self.gap  # Not by the clock: the job may have held the GIL.
            gap = (thread_time() - self._used) / self._samples / _OF_A_CORE
            self.gap = min(_LONGEST_GAP, max(_SHORTEST_GAP, gap))
            if monotonic() >= self._until or self._unasked > _UNASKED:
                self.close()
        for trace in OPEN[:]:  # That of an earlier profile too.
            with suppress(Exception):
                trace.check()

    def _sample(self) -> None:
        """It stands for all the time since the last, which a call that holds the GIL prolongs."""
        places, at, collected = threads.places(self._thread), monotonic(), COLLECTOR.seconds()
        in_collector = min(max(0, collected - self._collected), at - self._at)
        seconds, self._at, self._collected = at - self._at - in_collector, at, collected
        part = part_of(places)
        self._place = place = own_line(places)
        if part == INPUT and self._has_workers is None:
            self._has_workers = has_workers(places)
        if self._gpu.is_busy():  # Then nothing is lost, even if Python fetches the next batch.
            is_hidden = part in (INPUT, CHECKPOINT)
            self._tally.add(_QUEUED, None if is_hidden else place, seconds + in_collector)
            return
        if part == COMPUTE and any(
            frame_patterns.is_backward(code.co_filename, code.co_name) for code, _ in places[-3:]
        ):
            part = BACKWARD
        self._tally.add(part, place, seconds)
        if in_collector:  # Any line can set a collection off, and few are to blame for it.
            is_called = place and "collect(" in source(*place)
            self._tally.add(GC, place if is_called else None, in_collector)
        for kind, lost in ((part, seconds), (GC, in_collector)):
            if lost and kind in (INPUT, CHECKPOINT, GC):
                key = (kind, COUNTS.steps.passes)
                self._pauses[key] = self._pauses.get(key, 0) + lost

    def close(self) -> None:
        if self._trace:
            self._trace.give_up()
        if self.is_sampling:
            self.is_sampling = False
            COUNTS.steps.listeners.remove(self._on_step)
            engine.LISTENERS.remove(self._on_pass)
            pauses = [[*key, round(s, 3)] for key, s in self._pauses.items() if s >= _LONG_PAUSE]
            self._pauses = {}
            self._result = {**self._measured(), "pauses": pauses[:_MOST_PAUSES], "is_done": True}

    def answer(self, order: dict[str, Any]) -> dict[str, Any]:
        self._unasked = 0
        if order.get("trace") and not self._trace and not self.is_sampling:
            self._trace = Trace(order["folder"], *order["trace"])
        return {
            **(self._measured() if self.is_sampling else self._result),
            "id": self.id,
            "passes": COUNTS.steps.passes,
            "passes_per_step": COUNTS.steps.passes_a_step,
            "trace": self._trace and self._trace.state,
        }

    def _measured(self) -> dict[str, Any]:
        steps, seen_by = COUNTS.steps, self._gpu.seen_by
        idle = self._at - steps.at if steps.passes else 0
        stands = idle >= _STANDING * max(1, self._longest)
        step = steps.usual_seconds()
        if self._count >= _MANY_STEPS and not stands:
            step = (self._at - self._began) / self._count
        elif self._count > 1:
            step = (self._steps[1] - self._steps[0]) / (self._count - 1)
        return {
            **self._tally.read(self._division()),
            "seen_by": seen_by,
            "has_workers": self._has_workers,
            "samples": self._samples,
            "gpu_busy": round(self._tally.of(_QUEUED), 3),
            "step_seconds": step and round(step, 6),
            "stands_for": round(idle, 1) if stands else 0,
            "stands_at": "{}:{}".format(*self._place) if stands and self._place else "",
        }

    def _division(self) -> dict[str, dict[str, float]]:
        """How the time that the samples can't sort is divided among the parts."""
        passes, tally = self._passes, self._tally
        if self._gpu.seen_by == "python":  # It waits for either in whichever call comes next.
            whole = {UNSPLIT if passes.has_peers else COMPUTE: 1.0}
            return dict.fromkeys((BACKWARD, COMPUTE, COMMUNICATION), whole)
        computing, waiting = passes.seconds()
        if not passes.is_on_gpu and not tally.of(_QUEUED):
            share = waiting / (computing + waiting) if waiting else 0
            if computing and passes.leaves_some_out and tally.of(BACKWARD):
                # A rare long wait is likely to be left out, whereas the compute hardly varies.
                share = max(0, 1 - computing / tally.of(BACKWARD))
            return {BACKWARD: {COMPUTE: 1 - share, COMMUNICATION: share}}
        total = tally.of(_QUEUED) + tally.of(BACKWARD)
        waits = min(1, waiting / total) if total else 0
        known = min(1 - waits, computing / total) if total and passes.backward_is_pure else 0
        rest = max(0, 1 - waits - known)
        shares = {COMMUNICATION: waits, COMPUTE: known, UNSPLIT: rest}
        if passes.rest_is_pure:
            shares = {COMMUNICATION: waits, COMPUTE: 1 - waits}
        return {_QUEUED: shares, BACKWARD: shares}
