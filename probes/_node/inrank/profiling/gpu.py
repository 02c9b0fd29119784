"""Whether the GPU has work. Python runs ahead of it, and loses time only once it has none."""

from __future__ import annotations

import sys

from ...common.light import Any
from ..recorder.graphs import GRAPHS
from ..recorder.reader import is_rocm, use_the_ranks_device


def may_ask() -> bool:
    """A query spoils the capture of a CUDA graph, and may hang on ROCm."""
    return not GRAPHS.has_captured and not is_rocm()


def is_in_use() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))


class Gpu:
    def __init__(self) -> None:
        self.seen_by = "cpu"
        self.stream: Any = None  # That of the last backward pass.
        self._default: Any = None
        self._device: int | None = None

    def is_busy(self) -> bool:
        """On the hook's thread. The query returns at once, and waits for no kernel."""
        if not is_in_use() or self.seen_by == "python":
            return False
        try:
            with GRAPHS.no_capture:
                if may_ask():
                    return self._ask()
        except Exception:  # The job will meet the same error itself.
            pass
        self.seen_by = "python"
        return False

    def _ask(self) -> bool:
        if self.stream is None and self._default is None and use_the_ranks_device():
            self._default = sys.modules["torch.cuda"].default_stream()
        stream = self._default if self.stream is None else self.stream
        if stream is None:
            return False
        if self._device != stream.device_index:
            self._device = stream.device_index
            sys.modules["torch._C"]._cuda_setDevice(self._device)
        self.seen_by = "gpu"
        return not stream.query()
