"""Writes down when a node's readings stop coming, and when they come again."""

from __future__ import annotations

import time

from .journal import Journal

_LAST_FOR = 6.0


class ReadingsAge:
    def __init__(self, journal: Journal, host: str) -> None:
        self._journal = journal
        self._host = host
        self._taken: tuple[float, float] | None = None  # By the wall clock and the steady one.
        if stored := journal.state.get("load", host):  # By an earlier supervisor.
            self._taken = (stored["time"], time.monotonic() - (time.time() - stored["time"]))

    def renew(self) -> None:
        self._taken = (round(time.time(), 3), time.monotonic())
        if self._is_marked():
            self._journal.add("stale", host=self._host, since=None)

    def check(self) -> None:
        if self._taken and time.monotonic() >= self._taken[1] + _LAST_FOR and not self._is_marked():
            self._journal.add("stale", host=self._host, since=self._taken[0])

    def _is_marked(self) -> bool:
        return bool((self._journal.state.get("stale", self._host) or {}).get("since"))
