"""An attempt's events from its beginning, for `--plain` and `--json`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator

from .._store import secrets, stored_lines
from .._store.folder import AttemptFolder
from .._store.state import AttemptState, Record
from .control import Watchdog

_POLL = 0.03


class Feed:
    def __init__(self, attempt: AttemptFolder) -> None:
        self.state = AttemptState(attempt)
        self._pause = _POLL  # Shorter after news, which tends to come in bursts.
        self._watchdog = Watchdog(attempt.run)
        self._secrets = secrets.of_attempt(attempt)
        self._stored = stored_lines.StoredLines(attempt)
        self._lines = b""
        # By log: the removed bytes that the journal has told of so far, and that we have.
        self._journaled: Counter[str] = Counter()
        self._told: Counter[str] = Counter()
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
        self._pause = min(_POLL, self._pause * 2) if idle else _POLL / 16

    def read_new(self) -> Iterator[Record]:
        """Lines that have been removed from their log come as one `gap`."""
        for record in self.state.read_new():
            if record["type"] == "output":
                yield from self._output(record)
            elif record["type"] == "gap" and "removed" in record:
                self._journaled[record["removed"]] += record["bytes"]
                yield from self._gap(record, record["removed"], self._journaled[record["removed"]])
            elif "seq" in record:
                yield record

    def _output(self, output: Record) -> Iterator[Record]:
        file, start, end = output["file"], output["start"], output["end"]
        lines = self._stored.read(file, start, end, output.get("crc"))
        if lines is not None:
            self._in_gap.discard(file)
            self._lines = lines
            yield output
        elif file not in self._in_gap:
            self._in_gap.add(file)
            removed = stored_lines.removed_bytes(AttemptState.load(self.state.folder), file)
            yield from self._gap(output, file, max(removed, self._told[file] + end - start))

    def _gap(self, place: Record, file: str, removed: int) -> Iterator[Record]:
        news, self._told[file] = removed - self._told[file], max(removed, self._told[file])
        if news > 0:
            shared = {name: place[name] for name in ("time", "seq", "rank", "host")}
            yield {"type": "gap", **shared, "bytes": news, "removed": file}

    def lines(self, _output: Record) -> bytes:
        """Of the `output` record that was just yielded, without secrets or the last newline."""
        return self._secrets.mask_bytes(self._lines.removesuffix(b"\n"))
