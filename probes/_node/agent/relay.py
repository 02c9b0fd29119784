"""What the link passes on of the agent's readings: each new one, or why they have stopped.

That message comes over the connection, so the supervisor can tell it from a lost connection.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from ..common.spool import DONE, EVENTS, READINGS, Spool, now

SAMPLER_ERROR = "sampler-error"
_FRESH_FOR = 3.0
_STOPPED_AFTER = 10.0
_REPEAT_EVERY = 1.0


class Relay:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._stamp = 0
        self._due: float | None = None  # When it is next said that they have stopped.

    def news(self) -> dict[str, Any] | None:
        readings = self._changed()
        # A new connection finds the last reading, however long ago that was taken.
        if isinstance(readings, dict) and now() - readings.get("at", now()) < _FRESH_FOR:
            self._due = now() + _STOPPED_AFTER
            return readings
        if self._due is None:
            self._due = now() + _STOPPED_AFTER if self._spool.has(EVENTS) else None
        elif now() >= self._due and not self._spool.has(DONE):
            self._due = now() + _REPEAT_EVERY
            return {"stopped": self._why_stopped()}
        return None

    def _changed(self) -> Any:
        with suppress(FileNotFoundError):
            stamp = os.stat(self._spool.path(READINGS)).st_mtime_ns
            if stamp != self._stamp:
                self._stamp = stamp
                return self._spool.read(READINGS)
        return None

    def _why_stopped(self) -> str:
        with suppress(OSError):
            if not os.statvfs(self._spool.root).f_bavail:
                return f"the disk that holds {os.path.dirname(self._spool.root)} is full"
        with suppress(TypeError, ValueError):
            at, error = self._spool.read(SAMPLER_ERROR)
            if now() - at < _STOPPED_AFTER:
                return f"taking them fails with {error}"
        return "ranktop's agent there is frozen, or is blocked in a call"
