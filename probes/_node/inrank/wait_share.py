"""From inside a rank: how much of its time it waits for the others while the job moves."""

from __future__ import annotations

from collections import deque
from functools import lru_cache
from types import CodeType

from ..common import frame_patterns
from ..common.frames import is_own, polling_loop, source
from ..common.light import Any

_SPAN = 1.9
_FEWEST_SAMPLES = 14
_SPANS_KEPT = 15
_WAITING_PARTS = ("/torch/distributed/", "/torch/cuda/", "/torch/_tensor")
_LONGEST_STEP = 4.5  # A longer one is a pause, which is judged by itself.


def communicates(code: CodeType) -> bool:
    """Whether it is a torch.distributed call, or a backward pass, in which DDP makes its own."""
    file = code.co_filename
    return file.endswith(frame_patterns.C10D_FILE) or frame_patterns.is_backward(file, code.co_name)


def looks_waiting(code: CodeType, line: int) -> bool:
    """Backward passes and waits for the GPU count too: they are alike on ranks that keep step."""
    return communicates(code) or _is_waiting_line(code.co_filename, line)


@lru_cache(maxsize=4096)
def _is_waiting_line(file: str, line: int) -> bool:
    if not is_own(file) and not any(part in file for part in _WAITING_PARTS):
        return False
    text = source(file, line)
    return bool(
        frame_patterns.awaits_handle(text)
        or frame_patterns.awaits_device(text)
        or polling_loop(file, line)
    )


class WaitShare:
    def __init__(self) -> None:
        self._spans: deque[tuple[int, int, float, int]] = deque(maxlen=_SPANS_KEPT)
        self._samples = self._waiting = 0
        self._began: tuple[float, int] | None = None
        self._moved_at = 0.0

    def sample(self, is_waiting: bool) -> None:
        self._samples += 1
        self._waiting += is_waiting

    def moved(self, at: float, operations: int) -> None:
        """The counters have moved. A span ends only here, so each holds at least one step."""
        is_steady = at - self._moved_at <= _LONGEST_STEP
        self._moved_at = at
        if self._began and is_steady:
            seconds = at - self._began[0]
            if seconds < _SPAN or (self._samples < _FEWEST_SAMPLES and seconds < 2 * _SPAN):
                return
            begun = max(0, operations - self._began[1])
            self._spans.append((self._samples, self._waiting, round(seconds, 2), begun))
        else:
            self._spans.clear()
        self._samples = self._waiting = 0
        self._began = (at, operations)

    def read(self) -> list[Any]:
        return list(self._spans)
