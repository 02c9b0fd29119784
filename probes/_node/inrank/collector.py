"""Keeps the garbage collector, and so the job's finalisers, off the hook's thread.

A collection runs on whichever thread allocates past the threshold, so the threshold is raised while
the hook works. `gc.disable` would not do: jobs switch that themselves, and we could undo theirs.
It also keeps Python 3.11 from a deadlock in `sys._current_frames` (gh-106883).
"""

from __future__ import annotations

import gc
import os
from gc import get_threshold as _get_threshold

_ROOM = 100_003  # Objects. Odd, so that a threshold of ours is not taken for the job's.


class Collector:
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
            self._threshold, self._raised = threshold, threshold + _ROOM
            gc.set_threshold(self._raised)

    def release(self) -> None:
        # The calls in `hold` reuse these tuples, where a new one could start a collection.
        self._spare = [(self,), (self,), _get_threshold(), _get_threshold()]
        if _get_threshold()[0] == self._raised:
            gc.set_threshold(self._threshold)
