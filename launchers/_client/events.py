"""An attempt's events from its beginning, for `--plain` and `--json`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...probes._bars import as_lines
from ...probes._node.common import wire
from .._store import records, secrets
from .._store.folder import AttemptFolder
from .._store.logs.cuts import Cut
from .._store.records import Record
from .._store.state import AttemptState
from .._store.streams import StoredLines
from .control import Watchdog

SCHEMA = 1
_POLL = 0.03


def as_event(record: Record | dict[str, Any], state: AttemptState | None = None) -> dict[str, Any]:
    """With a state, it also names the run and the attempt."""
    fields = record if isinstance(record, dict) else record.to_json()
    event = {"schema": SCHEMA, "type": fields["type"], "time": round(time.time(), 3)}
    if state:
        event |= {"run": state.folder.run.id, "attempt": state.folder.number}
        rank = state.get(records.Rank, fields.get("rank"))
        if rank and rank.restart is not None:
            event["restart"] = rank.restart
    return event | ({"seq": fields["seq"]} if "seq" in fields else {}) | fields


def log_head(output: records.Output, state: AttemptState | None = None) -> dict[str, Any]:
    """The fields that the record's `log` events share."""
    shared = {"type": "log", "time": output.time, "rank": output.rank, "host": output.host}
    return as_event(shared, state)


def log_texts(data: bytes) -> list[str]:
    return [line.removesuffix("\r") for line in data.decode("utf-8", "replace").split("\n")]


class Feed:
    def __init__(self, attempt: AttemptFolder, known: AttemptState | None = None) -> None:
        """It begins at the attempt's start, or after what is `known`."""
        self.state = known or AttemptState(attempt)
        self._pause = _POLL  # Shorter after new records, which tend to come in bursts.
        self._watchdog = Watchdog(attempt.run)
        self._secrets = secrets.of_attempt(attempt)
        self._stored = StoredLines(attempt)
        self._lines = b""
        # By log: the removed bytes that the journal has recorded so far, and those we reported.
        self._journaled: Counter[str] = Counter()
        self._reported: Counter[str] = Counter()
        self._trimmed_to: Counter[str] = Counter()  # The end of the last trim that we reported.
        self._in_gap: set[str] = set()

    def poll(self) -> Iterator[Record]:
        """Yields what is new, up to the attempt's end. If nothing is, it waits a moment."""
        idle = True
        for record in self.read_new():
            idle = False
            yield record
            if self.state.end:
                return
        if self.state.end:
            return
        if idle:
            self._watchdog.check()
            time.sleep(self._pause)
        self._pause = min(_POLL, self._pause * 1.3) if idle else _POLL / 12

    def read_new(self) -> Iterator[Record]:
        """Lines that have been removed from their log come as one `gap`."""
        for record in self.state.read_new():
            if isinstance(record, records.Output):
                yield from self.reread(record)
            elif isinstance(record, records.Gap) and record.removed:
                self._journaled[record.removed] += record.bytes
                yield from self._gap(record, record.removed, self._journaled[record.removed])
            elif not record.IS_PRIVATE:
                yield record

    def reread(self, output: records.Output, skipped_lines: int = 0) -> Iterator[Record]:
        """Yields the record if its lines are still in their log, and else a `gap`."""
        pieces, first = self._stored.read(output), output.seq + skipped_lines
        while skipped_lines and len(pieces) > 1 and pieces[1].output.seq <= first:
            del pieces[0]
        for piece in pieces:
            yield from self._told(*piece, max(0, first - piece.output.seq))

    def _told(
        self, output: records.Output, lines: bytes | None, cut: Cut | None, skipped_lines: int
    ) -> Iterator[Record]:
        file = output.file
        if lines is not None:
            wire.expect_more(len(lines))
            self._in_gap.discard(file)
            self._lines = as_lines(lines)
            if skipped_lines and self._lines:
                self._lines = (
                    self._lines.removesuffix(b"\n").split(b"\n", skipped_lines)[-1] + b"\n"
                )
            yield from [output] if self._lines else []
        elif cut:
            if (more := cut.end - max(output.start, self._trimmed_to[file])) > 0:
                self._trimmed_to[file] = cut.end
                place = (output.rank, output.host, more, file)
                yield records.Gap(*place, time=output.time, seq=output.seq)
        elif file not in self._in_gap:
            self._in_gap.add(file)
            removed = AttemptState.load(self.state.folder).removed_bytes(file)
            at_least = self._reported[file] + output.end - output.start
            yield from self._gap(output, file, max(removed, at_least))

    def _gap(
        self, place: records.Output | records.Gap, file: str, removed: int
    ) -> Iterator[Record]:
        if (more := removed - self._reported[file]) > 0:
            self._reported[file] = removed
            yield records.Gap(place.rank, place.host, more, file, time=place.time, seq=place.seq)

    def lines(self, _output: records.Output) -> bytes:
        """Of the `output` record that was just yielded, without secrets or the last newline."""
        return self._secrets.mask_bytes(self._lines.removesuffix(b"\n"))
