"""Adds up where the main thread's time has gone since the rank's first backward pass."""

from __future__ import annotations

from collections import deque
from time import monotonic

from ...common.frames import describe
from ...common.light import Any
from ..training.counts import COUNTS
from .collector import CollectorTimer
from .cores import Cores
from .parts import CHECKPOINT, COMPUTE, INPUT, PARTS, has_workers, part_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...common.frames import Places

COLLECTOR = CollectorTimer()
_BATCHES_OF_AN_EVALUATION = 3
_SHORTEST_PAUSE = 0.005
_SAVES_KEPT, _LEAST_SAVES, _LEAST_SAVING = 256, 4, 60.0


class _Gap:
    """The samples between two backward passes."""

    def __init__(self, passes: int) -> None:
        self.passes = passes
        self.seconds = dict.fromkeys((*PARTS, "gc"), 0.0)
        self.begins_epoch = False
        self.batches = 0  # How often the model has run after a wait for input.
        self.has_batch = False
        self.places: dict[str, Places] = {}

    @property
    def is_ordinary(self) -> bool:
        return not self.begins_epoch and self.batches < _BATCHES_OF_AN_EVALUATION


class Totals:
    """A gap counts once it has ended, because only then is it known to be no evaluation."""

    def __init__(self) -> None:
        self._gap, self._cores = _Gap(0), Cores()
        self._ordinary = _Gap(0)  # The sum of those.
        self._at = self._collected = self._collected_at_step = 0.0
        self._seconds = self._saving = 0.0
        self._saves: deque[tuple[float, float]] = deque(maxlen=_SAVES_KEPT)  # Those two, at each.
        self._pauses: deque[tuple[int, float]] = deque(maxlen=8)
        self._lines: dict[str, str] = {}
        self._has_workers: bool | None = None

    @property
    def is_training(self) -> bool:
        return COUNTS.steps.passes > 0

    def sample(self, places: Places) -> None:
        """It stands for all the time since the last: a call that holds the GIL delays it."""
        steps = COUNTS.steps
        if not steps.passes:
            return
        at, collected = monotonic(), COLLECTOR.seconds()
        if not self._at:
            COLLECTOR.start()
            steps.listeners.append(self._on_step)
            self._gap, self._at = _Gap(steps.passes), at
        self._gap.begins_epoch |= steps.epoch_began == self._gap.passes
        if steps.passes != self._gap.passes:
            self._end_gap(steps.passes)
        gap, part = self._gap, part_of(places)
        in_collector = min(max(0, collected - self._collected), at - self._at)
        gap.seconds["gc"] += in_collector
        gap.seconds[part] += at - self._at - in_collector
        self._at, self._collected = at, collected
        if part in (INPUT, CHECKPOINT):
            gap.places[part] = places
        if part in (INPUT, COMPUTE):
            gap.batches += gap.has_batch and part == COMPUTE
            gap.has_batch = part == INPUT

    def _end_gap(self, passes: int) -> None:
        gap, self._gap, total = self._gap, _Gap(passes), self._ordinary
        self._seconds += sum(gap.seconds.values())
        total.passes += passes - gap.passes - (not gap.is_ordinary)
        if gap.is_ordinary:
            total.places.update(gap.places)
            for part, seconds in gap.seconds.items():
                total.seconds[part] += seconds
        if CHECKPOINT in gap.places:
            total.places[CHECKPOINT] = gap.places[CHECKPOINT]
            self._saving += gap.seconds[CHECKPOINT]
            self._saves.append((self._seconds, self._saving))

    def _on_step(self) -> None:
        """On the job's thread. A collection counts as far as it has made the step longer."""
        before, self._collected_at_step = self._collected_at_step, COLLECTOR.seconds()
        if self._collected_at_step - before >= _SHORTEST_PAUSE:
            pause = min(self._collected_at_step - before, COUNTS.steps.last_delay())
            self._pauses.append((COUNTS.steps.count, round(pause, 3)))

    def read(self) -> dict[str, Any] | None:
        if not self._at:
            return None
        steps, total = COUNTS.steps, self._ordinary
        usual = steps.usual_seconds()
        cores = self._cores.read()
        if self._cores.is_new:  # As seldom as those, to save time.
            self._name_lines()
        return {
            **{part: round(seconds, 3) for part, seconds in total.seconds.items()},
            "passes": total.passes,
            "seconds": round(self._seconds, 3),
            "steps": steps.count,
            "passes_a_step": steps.passes_a_step,
            "step_seconds": usual and round(usual, 6),
            "input_at": self._lines.get(INPUT, ""),
            "has_workers": self._has_workers,
            "saves": self._last_saves(),
            "gc_pauses": list(self._pauses),
            "cores": cores and {**cores, "threads": steps.threads},
        }

    def _name_lines(self) -> None:
        for part, places in self._ordinary.places.items():
            for frame in describe(places, with_source=False):
                if frame["own"]:
                    self._lines[part] = f"{frame['file'].rpartition('/')[2]}:{frame['line']}"
            if part == INPUT and (found := has_workers(places)) is not None:
                self._has_workers = found
        self._ordinary.places.clear()

    def _last_saves(self) -> dict[str, Any] | None:
        """From the end of one to the end of another: a long first save is no rule."""
        if len(self._saves) < 2:
            return None
        (end, saving), count = self._saves[-1], 0
        for count, (began, before) in enumerate(reversed(self._saves)):  # noqa: B007
            if count >= _LEAST_SAVES and end - began >= _LEAST_SAVING:
                break
        return {
            "count": count,
            "seconds": round(saving - before, 2),
            "within": round(end - began, 2),
            "ago": round(self._seconds - end, 1),
            "place": self._lines.get(CHECKPOINT, ""),
        }
