"""Adds up where the main thread's time has gone since the rank's first backward pass."""

from __future__ import annotations

from time import monotonic

from ...common.light import Any
from ..training.counts import COUNTS
from .collector import CollectorTimer
from .parts import PARTS, part_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...common.frames import Places

COLLECTOR = CollectorTimer()


class Totals:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys((*PARTS, "gc"), 0.0)
        self._at = self._collected = 0.0

    @property
    def is_training(self) -> bool:
        return COUNTS.steps.passes > 0

    def sample(self, places: Places) -> None:
        """It stands for all the time since the last: a call that holds the GIL delays it."""
        if not self.is_training:
            return
        at, collected = monotonic(), COLLECTOR.seconds()
        if self._at:
            in_collector = min(max(0, collected - self._collected), at - self._at)
            self._seconds["gc"] += in_collector
            self._seconds[part_of(places)] += at - self._at - in_collector
        else:
            COLLECTOR.start()
        self._at, self._collected = at, collected

    def read(self) -> dict[str, Any] | None:
        if not self._at:
            return None
        steps = COUNTS.steps
        usual = steps.usual_seconds()
        return {
            **{part: round(seconds, 3) for part, seconds in self._seconds.items()},
            "full_collections": COLLECTOR.full_collections(),
            "passes": steps.passes,
            "steps": steps.count,
            "since_step": round(max(0, self._at - steps.at), 3),
            "step_seconds": usual and round(usual, 6),
        }
