"""In a large job: when a node sends, and which of its logs.

All nodes send as a second begins on the supervisor's clock, so that it wakes once for all of them.
"""

from __future__ import annotations

from typing import Any

from .common import wire
from .summary import Summariser


class Pace:
    def __init__(self, clock_offset: float, most_logs: int) -> None:
        self._clock_offset, self._most_logs = clock_offset, most_logs
        self._summariser = Summariser()
        self._held: list[bytes] = []
        self._second = 0
        self._sent_in: dict[str, int] = {}

    def hold(self, readings: dict[str, Any], now: float) -> None:
        kind, fields = self._summariser.message(readings, now)
        self._held.append(wire.encode({"type": kind, **fields}))

    def take_held(self) -> list[bytes]:
        held, self._held = self._held, []
        return held

    def begins_a_second(self, now: float) -> bool:
        before, self._second = self._second, int(now + self._clock_offset)
        return before != self._second

    def in_turn(self, logs: list[str]) -> list[str]:
        """Of the logs that have news, those that have waited longest."""
        chosen = sorted(logs, key=lambda name: self._sent_in.get(name, 0))[: self._most_logs]
        self._sent_in.update(dict.fromkeys(chosen, self._second))
        return chosen
