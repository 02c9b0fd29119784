"""Times DDP's wait for the gradients, which lies inside a backward pass and has no frame.

The autograd engine ends a pass with the callbacks that were queued during it, and DDP waits in one
of them. Ours is queued first, from the loss's own node, and queues another behind DDP's. On a GPU
the marks are CUDA events, so they show when the GPU got there, and not when Python did.
"""

from __future__ import annotations

import sys
from collections import deque
from time import monotonic
from types import FrameType

from ...common.light import Any, suppress
from ..recorder import groups
from ..training.counts import COUNTS
from ..training.engine import never_compile
from .gpu import Gpu, may_ask

_QUICK_PASS = 0.04  # Of quicker ones only some are timed, because that takes up to 0.2 ms.
_COUNTED = 8  # In so many passes the collectives are counted too.
_MOST_AHEAD = 64


def _collectives() -> int:
    return sum(filter(None, groups.counts().values()))


class _Pass:
    def __init__(self, node: Any, stream: Any, counts: bool) -> None:
        self._stream = stream
        self.marks: list[Any] = []  # Its start, the end of its compute, and its end.
        self.collectives = [_collectives()] if counts else []
        self._mark()
        self._handle = node.register_prehook(self._on_node)

    def _mark(self) -> None:
        if self._stream is None:
            self.marks.append(monotonic())
        elif may_ask():
            event = sys.modules["torch.cuda"].Event(enable_timing=True)
            event.record(self._stream)
            self.marks.append(event)

    def _queue(self, callback: Any) -> None:
        sys.modules["torch.autograd.variable"].Variable._execution_engine.queue_callback(callback)

    def _on_node(self, _gradients: object) -> None:
        with suppress(Exception):
            self._queue(self._on_computed)

    def _on_computed(self) -> None:
        with suppress(Exception):
            self._handle.remove()
            self._mark()
            self._queue(self._on_averaged)

    def _on_averaged(self) -> None:
        with suppress(Exception):
            self._mark()
            self.collectives += [_collectives()] if self.collectives else []

    def seconds(self) -> tuple[float, float] | None:
        """Of computing and of waiting. None while the GPU has not come that far."""
        began, computed, ended = self.marks
        if self._stream is None:
            return computed - began, ended - computed
        if not ended.query():
            return None
        return began.elapsed_time(computed) / 1e3, computed.elapsed_time(ended) / 1e3


class Passes:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.is_on_gpu = False
        self.has_peers = any(len(ranks) > 1 for ranks in groups.table("pg_group_ranks").values())
        self._open: deque[_Pass] = deque()
        self._last: _Pass | None = None
        self._seen = self._timed = self._counted = 0
        self._computing = self._waiting = 0.0
        step = COUNTS.steps.usual_seconds()
        self._chance = step / COUNTS.steps.passes_a_step / _QUICK_PASS if step else 1
        self.leaves_some_out = self._chance < 1
        # The most collectives that were not DDP's: in a backward pass, and between two.
        self._inside: int | None = None
        self._outside: int | None = None
        with suppress(Exception):
            for callback in (_Pass._on_node, _Pass._on_computed, _Pass._on_averaged):
                never_compile(callback.__code__)

    @property
    def backward_is_pure(self) -> bool:
        """Whether the GPU waits for no other rank in it, before DDP's own wait."""
        return not self.has_peers or (self._inside == 0 and len(groups.counts()) == 1)

    @property
    def rest_is_pure(self) -> bool:
        return not self.has_peers or (self.backward_is_pure and self._outside == 0)

    def seconds(self) -> tuple[float, float]:
        """Of computing and of waiting, in all passes."""
        scale = self._seen / self._timed if self._timed else 0
        computing, waiting, last = self._computing * scale, self._waiting * scale, self._last
        if last and not self.is_on_gpu and len(marks := last.marks[:]) == 2:
            waiting += monotonic() - marks[1]  # It may never end.
        return computing, waiting

    def before(self, frame: FrameType) -> None:
        """On the job's thread, with the frame of `torch.autograd.backward`."""
        self._seen += 1
        is_counted = self._counted < _COUNTED
        if is_counted or monotonic() * 1e6 % 1 < self._chance:
            self._settle()
            if len(self._open) < _MOST_AHEAD:
                self._counted += 1
                self._time(frame.f_locals["tensors"][0], is_counted)

    def _time(self, loss: Any, is_counted: bool) -> None:
        torch = sys.modules["torch"]
        with torch._C.DisableTorchFunction():
            node, device = loss.grad_fn, loss.device
        stream = None
        if device.type == "cuda" and may_ask():
            self.is_on_gpu = True
            self._gpu.stream = stream = torch.cuda.current_stream(device)
        # Compiled autograd would trace the hook, and compile again.
        compiler = sys.modules.get("torch._dynamo.compiled_autograd")
        is_compiled = getattr(compiler, "compiled_autograd_enabled", False)
        has_ddp = self.has_peers and any(each.attributes() for each in COUNTS.wrappers)
        if has_ddp and node and not is_compiled and (stream is not None or device.type == "cpu"):
            last, new = self._last, _Pass(node, stream, is_counted)
            self._open.append(new)
            self._last = new
            if is_counted and last and len(last.collectives) == 2 and self.is_on_gpu:
                own = sum(each.collectives() for each in COUNTS.wrappers if each.attributes())
                began, ended = last.collectives
                self._inside = max(self._inside or 0, ended - began - own)
                self._outside = max(self._outside or 0, new.collectives[0] - ended)

    def _settle(self) -> None:
        while self._open and (may_ask() or not self.is_on_gpu):
            if len(self._open[0].marks) == 3:  # Otherwise it has raised.
                if not (seconds := self._open[0].seconds()):
                    return
                self._computing += seconds[0]
                self._waiting += seconds[1]
                self._timed += 1
            self._open.popleft()
