"""The one way to the node's GPUs. Another vendor's library would be a second `GpuSource`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from .nvml import Nvml

BRIEF_WAIT = 2.0  # For those who ask every second, and have more to do.


class GpuSource(Protocol):
    """A faulty GPU can block its library for good. Even then `read` and `condition` return."""

    visible_variable: str  # The environment variable that chooses a process's GPUs.

    @property
    def absent(self) -> str | None:
        """Why there is no GPU to read, or None if there is one."""

    def read(self, seconds: float = ...) -> list[dict[str, Any]]:
        """A `GpuReading` for each GPU. A value that has not come within the time is None."""

    def condition(self) -> dict[str, Any]:
        """The fields that say why readings are missing."""

    def driver(self) -> dict[str, Any] | None:
        """The driver's versions. It may raise, or block."""

    def errors(self) -> Iterator[dict[str, int]]:
        """Waits for each new error, and yields its `gpu` and `code`. It ends if none can come."""


def open_gpus() -> GpuSource:
    return Nvml()
