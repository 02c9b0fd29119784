"""Counts and times optimizer steps, each at the backward pass that follows it."""

from __future__ import annotations

import sys
from collections import deque

from ...common.light import Callable, suppress

_KEPT = 31
_MOST_PASSES = 1024  # In one step. A job with more updates its weights in a way that doesn't show.


class Steps:
    def __init__(self) -> None:
        self.count = self.passes = 0
        self.at = 0.0  # Of the last step, or else of the first pass.
        self.listeners: list[Callable[[], None]] = []  # Called at each step, on the job's thread.
        self._recent: deque[float] = deque(maxlen=_KEPT)
        self.epoch_began = self._loader_began = -2  # In passes. An evaluation's counts too.
        self.threads = 1  # Of torch's operators on the CPU.
        self._since = 0  # Passes since the last step.
        self.passes_a_step, self._has_seen_all = 1, True

    def on_pass(self, at: float, has_stepped: bool | None) -> None:
        """With None nobody has looked, and a step is taken to have as many passes as before."""
        self.passes += 1
        if self.passes == 1:
            self.at = at
            with suppress(Exception):
                self.threads = sys.modules["torch"].get_num_threads()
            return
        self._since += 1
        if has_stepped is None or self._since > _MOST_PASSES:
            self._has_seen_all = False
        if self._has_seen_all:
            if not has_stepped:
                return
            self.passes_a_step = self._since
        elif self._since < self.passes_a_step:
            return
        self._recent.append(at - self.at)
        self.count, self.at = self.count + 1, at
        self._since, self._has_seen_all = 0, bool(has_stepped)
        for listener in self.listeners:
            listener()

    def on_loader(self) -> None:
        """A script that begins its DataLoader anew for each batch has no epochs."""
        if self.passes > self._loader_began + 1:
            self.epoch_began = self.passes
        self._loader_began = self.passes

    def last_delay(self) -> float:
        """How much longer the last step was than a quick one."""
        return max(0, self._recent[-1] - sorted(self._recent)[len(self._recent) // 4])

    def usual_seconds(self) -> float | None:
        """The median of the last steps, which leaves out those with a checkpoint or evaluation."""
        recent = sorted(self._recent)
        return recent[(len(recent) - 1) // 2] if recent else None
