"""Notices the script's own profilers. torch allows one at a time, and raises at a second."""

from __future__ import annotations

import weakref

from ...common.light import Any, Callable
from ..wrapping import listen_in

_CLASSES = {
    "torch.profiler.profiler": ("_KinetoProfile",),
    "torch.autograd.profiler": ("profile", "emit_nvtx", "emit_itt"),
    "torch.autograd.profiler_legacy": ("profile",),
}


class _OtherProfilers:
    def __init__(self) -> None:
        self.alive: weakref.WeakSet[Any] = weakref.WeakSet()  # One with a schedule starts later.
        self.on_new: Callable[[], None] | None = None
        self.is_ours = False

    def watch(self) -> None:
        for module, names in _CLASSES.items():
            for name in names:
                listen_in(module, f"{name}.__init__", self._on_new)

    def _on_new(self, profiler: object, *_: object, **named: object) -> None:
        if not self.is_ours and named.get("enabled", True):
            self.alive.add(profiler)
            if self.on_new:
                self.on_new()


OTHER_PROFILERS = _OtherProfilers()
