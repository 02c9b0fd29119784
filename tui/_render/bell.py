"""When the terminal's bell rings: for a stall, a failure or the end, each once."""

from __future__ import annotations

import time

from ...launchers._store import records
from ...launchers._store.records import Record
from .words import HANGS


class Bell:
    def __init__(self) -> None:
        self._since = time.time()  # What happened before the viewer came is no news.
        self._hangs: set[str] = set()

    def rings_for(self, record: Record) -> bool:
        if isinstance(record, records.End):
            self._hangs.clear()
            return record.time >= self._since
        if not isinstance(record, records.FindingRecord) or record.kind not in HANGS:
            return False
        if record.status != "open":
            self._hangs.discard(record.id)
            return False
        is_first = not self._hangs
        self._hangs.add(record.id)
        return is_first and record.time >= self._since
