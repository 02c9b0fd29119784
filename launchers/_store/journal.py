"""The supervisor's pen: appends an attempt's records, and keeps its snapshot near."""

from __future__ import annotations

import errno
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from . import secrets
from .folder import AttemptFolder, write_whole
from .state import AttemptState, Record

_SNAPSHOT_EVERY = 10
_SNAPSHOT_AFTER = 2 << 20  # A viewer reads so much of the journal in 50 ms.
# Bookkeeping, with no place in the sequence of events.
_PRIVATE = ("shift", "clock", "drops", "notified", "versions", "readings")
# A GPU's readings come to 26 MB a day. Past this size the journal keeps one a minute for good.
_THIN_FROM = 32 << 20
_KEPT_EVERY = 60
_READINGS_FILE = 64 << 20


def _encoded(value: Record) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # Only the slower writer takes text that was not UTF-8.
        return json.dumps(value, separators=(",", ":")).encode()


class Journal:
    def __init__(self, folder: AttemptFolder, first_seq: int) -> None:
        self.state = AttemptState.load(folder)
        self.state.seq = self.state.seq or first_seq - 1
        self._file = open(folder.journal, "ab", buffering=0)  # noqa: SIM115
        self._file.truncate(self.state.offset)  # A killed supervisor may have left half a record.
        self._snapshot_at, self._snapshot_offset = time.monotonic(), self.state.offset
        self._kept_at: dict[str, float] = {}
        self._secrets = secrets.of_attempt(folder)

    def add(self, kind: str, /, **fields: Any) -> None:
        self._append([self._record(kind, self._secrets.mask_fields(fields), 1)])

    def update(self, kind: str, identity: object, /, **fields: Any) -> None:
        """Adds the record only if it says something new."""
        known = self.state.get(kind, identity) or {}
        if fields.items() <= known.items():
            return
        stored = json.loads(json.dumps(self._secrets.mask_fields(fields)))  # A tuple is a list.
        if any(known.get(name) != value for name, value in stored.items()):
            self.add(kind, **stored)

    def add_readings(self, host: str, readings: Iterable[tuple[str, Record]]) -> None:
        """One node's, of one second."""
        records = [self._record(*reading, place) for place, reading in enumerate(readings, 1)]
        is_due = time.monotonic() >= self._kept_at.get(host, 0) + _KEPT_EVERY
        if is_due or self.state.offset < _THIN_FROM:
            self._kept_at[host] = time.monotonic()
            self._append(records)
        elif records:
            self._append([self._record("readings", self._set_aside(records), 0)], records)

    def _set_aside(self, records: list[Record]) -> Record:
        """Into numbered files, of which only the last two are kept."""
        folder, last = self.state.folder.path, self.state.get("readings")
        number = last["number"] + (last["end"] >= _READINGS_FILE) if last else 0
        if last and number > last["number"]:
            (folder / f"readings-{number - 2}.jsonl").unlink(missing_ok=True)
        name = f"readings-{number}.jsonl"
        with open(folder / name, "ab") as file:
            start = file.tell()
            file.writelines(_encoded(record) + b"\n" for record in records)
            return {"file": name, "number": number, "start": start, "end": file.tell()}

    def _record(self, kind: str, fields: Record, place: int) -> Record:
        record: Record = {"type": kind, "time": round(time.time(), 3)}
        if kind not in _PRIVATE:
            record["seq"] = self.state.seq + place
        return record | fields

    def _append(self, records: list[Record], aside: Iterable[Record] = ()) -> None:
        state, data = self.state, b"".join([_encoded(record) + b"\n" for record in records])
        if self._file.write(data) != len(data):
            self._file.truncate(state.offset)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self._file.name)
        state.offset += len(data)
        for record in (*records, *aside):
            state.apply(record)
        age, growth = time.monotonic() - self._snapshot_at, state.offset - self._snapshot_offset
        if age >= _SNAPSHOT_EVERY or (age >= 2 and growth >= _SNAPSHOT_AFTER):
            self._snapshot()

    def _snapshot(self) -> None:
        self._snapshot_at, self._snapshot_offset = time.monotonic(), self.state.offset
        with suppress(OSError):  # It only saves time.
            snapshot = _encoded(self.state.to_snapshot())
            write_whole(self.state.folder.snapshot, snapshot, durable=False)

    def close(self) -> None:
        self._file.close()
        self._snapshot()
