"""Decides when the terminal's bell rings: once for a stall, and once for the end."""

from __future__ import annotations

import time

from ...launchers._store import records
from ...launchers._store.records import Record
from ...probes._kinds import kind_of


class Bell:
    def __init__(self) -> None:
        self._since = time.time()  # Earlier events are only replayed.
        self._hangs: set[str] = set()

    def rings_for(self, record: Record) -> bool:
        if isinstance(record, records.End):
            self._hangs.clear()
            return record.time >= self._since
        if not isinstance(record, records.FindingRecord) or not kind_of(record.kind).urgent:
            return False
        if record.status != "open":
            self._hangs.discard(record.id)
            return False
        is_first = not self._hangs
        self._hangs.add(record.id)
        return is_first and record.time >= self._since
