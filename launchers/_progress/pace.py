"""When a log had come how far. It gives each loss a time, and the steps their length."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

from msgspec import Struct

from .reader import Reader

_MOST_MARKS = 400
_SHORTEST_GAP = 1.5  # Lines arrive in batches, so over less time a step's length is mostly noise.


class Mark(Struct, array_like=True):
    time: float
    losses: int
    steps: int  # All that were seen to be taken.
    lap: int
    step: int
    step_seconds: float | None = None  # By the hook, for a log that counts no steps.


class Pace(Struct):
    marks: list[Mark] = []
    counter: tuple[int, int, int] | None = None  # Its key, its laps and its step.

    def note(self, reader: Reader, now: float, step_seconds: float | None = None) -> None:
        marks, counter = self.marks, reader.counter
        before, self.counter = self.counter, (counter.key, reader.laps, counter.step or 0)
        if marks and before and before[0] == counter.key:
            taken = (reader.laps - before[1]) * reader.lap_length + self.counter[2] - before[2]
        else:
            taken = 0
            if marks and not marks[-1].losses:  # The last counter was not the training's.
                marks.clear()
        last = marks[-1] if marks else Mark(0, 0, 0, 0, 0)
        is_first = not marks and counter.step is not None
        if is_first or taken > 0 or reader.losses_seen != last.losses:
            if len(marks) > 2 and last.time - marks[-2].time < _SHORTEST_GAP:
                marks.pop()
            steps, now = last.steps + max(0, taken), max(last.time, round(now, 3))
            place = (reader.lap, reader.losses_seen if counter.step is None else counter.step)
            marks.append(Mark(now, reader.losses_seen, steps, *place, step_seconds))
        if len(marks) > _MOST_MARKS:
            width = 2 * (now - marks[0].time) / _MOST_MARKS or 1
            marks[1:] = {(mark.time - marks[0].time) // width: mark for mark in marks[1:]}.values()

    def time_of(self, losses: int) -> float:
        """When the log had so many losses. 0 if it was read only once."""
        if len(self.marks) < 2:
            return 0
        later = bisect_left(self.marks, losses, 1, len(self.marks) - 1, key=lambda m: m.losses)
        first, second = self.marks[later - 1 : later + 1]
        share = min(1, max(0, losses - first.losses) / max(1, second.losses - first.losses))
        return first.time + share * (second.time - first.time)

    def step_times(self) -> Iterator[tuple[Mark, float]]:
        moved = list({mark.steps: mark for mark in reversed(self.marks)}.values())[::-1]
        if len(moved) < 2:
            yield from ((mark, mark.step_seconds) for mark in self.marks if mark.step_seconds)
        for first, second in pairwise(moved):
            if (took := second.time - first.time) >= _SHORTEST_GAP / 2:
                yield second, took / (second.steps - first.steps)
