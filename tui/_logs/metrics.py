"""Step, loss and speed, from the forms in which scripts, trainers and tqdm print them."""

from __future__ import annotations

import math
import os
import re
from collections import deque
from contextlib import suppress
from pathlib import Path

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|\.\d+|nan\b|inf\b)"
_BETWEEN = r"""["']?\s{0,8}[:=]?\s{0,16}["']?(?:tensor\()?"""
_LOSS = re.compile(rf"(?P<name>[\w/.]{{0,20}} ?)loss{_BETWEEN}(?P<value>{_NUMBER})", re.IGNORECASE)
_NOT_OF_TRAINING = ("val", "eval", "test", "best", "min")
_STEP = re.compile(
    rf"(?:\b|_)(?:step|iter|iteration|it|batch)s?{_BETWEEN}\[?(\d{{1,12}})\b|(\d{{1,12}})/\d+ \[",
    re.IGNORECASE,
)
_SPEED = re.compile(
    r"\d+\.?\d* ?(?:(?:it|steps?|batch|samples|tokens|tok|img|examples)/s|m?s/(?:it|step|batch))\b"
    r"|(?<=elapsed time per iteration \(ms\): )[\d.]+"
)
_AT_ONCE = 128 << 10  # Of a log that grows faster than this, only the end is read.
_POINTS = 2000


class Training:
    """Follows one log."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self.step: int | None = None
        self.speed: str | None = None
        self.losses: deque[float] = deque(maxlen=_POINTS)
        self.nan_since: int | None = None  # The step at which the loss stopped being a number.
        self._last: tuple[int | None, str] | None = None

    @property
    def is_nan(self) -> bool:
        return bool(self.losses) and not math.isfinite(self.losses[-1])

    def catch_up(self) -> None:
        with suppress(OSError), open(self._path, "rb", buffering=0) as log:
            size = os.fstat(log.fileno()).st_size
            self._offset = self._offset if self._offset <= size else 0  # It was emptied.
            start = max(self._offset, size - _AT_ONCE)
            data = os.pread(log.fileno(), _AT_ONCE, start)
            whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            lines = data[:whole].decode("utf-8", "replace").splitlines()
            for line in lines[start > self._offset :][-_POINTS // 4 :]:
                self.take(line[:400])
            self._offset = start + whole

    def take(self, line: str) -> None:
        if step := _STEP.search(line):
            self.step = int(step[1] or step[2])
        if "/" in line and (speed := _SPEED.search(line)):
            self.speed = speed[0] if "/" in speed[0] else f"{speed[0]} ms/it"
        for loss in _LOSS.finditer(line) if "loss" in line.lower() else ():
            if not any(word in loss["name"].lower() for word in _NOT_OF_TRAINING):
                self._add(loss["value"])
                break

    def _add(self, value: str) -> None:
        if (self.step, value) != self._last:  # A progress bar repeats itself.
            self._last = (self.step, value)
            if not math.isfinite(float(value)) and not self.is_nan:
                self.nan_since = self.step
            self.losses.append(float(value))
