"""Appends an attempt's records to its journal, and keeps the snapshot up to date."""

from __future__ import annotations

import errno
import os
import time
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from ...probes._secrets.labels import labelled
from . import journal_parts, secrets
from .folder import AttemptFolder, write_whole
from .records import Gpu, Load, Output, Record, encode, encode_all, key_of
from .state import AttemptState

_SNAPSHOT_EVERY = 10
_SNAPSHOT_AFTER = 2 << 20  # A viewer reads this much of the journal in 50 ms.
_PART_BYTES = 32 << 20
_PART_SECONDS = 60  # At least, so that a follower of a very large job can keep up.
_QUOTE_NOTHING = {Output, Gpu, Load}


class Journal:
    def __init__(self, folder: AttemptFolder, first_seq: int) -> None:
        self.state = AttemptState.load(folder)
        self.state.seq = self.state.seq or first_seq - 1
        self._open(self.state.part, self.state.offset)
        self._snapshot_at, self._bytes_since_snapshot = time.monotonic(), 0
        self._snapshot_after = _SNAPSHOT_AFTER
        self.secrets = secrets.of_attempt(folder)

    def _open(self, part: int, offset: int) -> None:
        self._file = open(journal_parts.path_of(self.state.folder, part), "ab", 0)  # noqa: SIM115
        self._file.truncate(offset)  # A killed supervisor may have left half a record.
        self.state.part, self.state.offset, self._opened_at = part, offset, time.monotonic()

    def _begin_next_part(self) -> None:
        folder, part, full = self.state.folder, self.state.part + 1, self._file
        journal_parts.path_of(folder, part).parent.mkdir(0o700, exist_ok=True)
        self._open(part, 0)
        full.close()
        with suppress(OSError):  # It is tried again at the next part.
            journal_parts.thin_old_parts(folder)

    def add(self, *records: Record) -> None:
        """Gives each its `seq`, and the present time unless it has one."""
        state, now, stamped = self.state, round(time.time(), 3), []
        seq = state.seq + 1
        for given in records:
            record = given if type(given) in _QUOTE_NOTHING else self._masked(given)
            number = 0 if record.IS_PRIVATE else seq
            stamped.append(replace(record, time=record.time or now, seq=number))
            seq += record.lines if type(record) is Output else number > 0
        data = encode_all(stamped)
        if state.offset >= _PART_BYTES and time.monotonic() >= self._opened_at + _PART_SECONDS:
            self._begin_next_part()
        if self._file.write(data) != len(data):
            self._file.truncate(state.offset)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self._file.name)
        state.offset += len(data)
        for record in stamped:
            state.apply(record)
        self._bytes_since_snapshot += len(data)
        age = time.monotonic() - self._snapshot_at
        if age >= _SNAPSHOT_EVERY or (
            age >= 2 and self._bytes_since_snapshot >= self._snapshot_after
        ):
            self._snapshot()

    def update(self, record: Record) -> None:
        """Adds the record only if it says something new."""
        if known := self.state.get(type(record), *key_of(record)):
            unstamped = replace(known, time=0, seq=0)
            if record == unstamped or self._masked(record) == unstamped:
                return
        self.add(record)

    def _masked(self, record: Record) -> Record:
        if not self.secrets and not labelled(encode(record)):
            return record
        return msgspec.convert(self.secrets.mask_fields(msgspec.to_builtins(record)), type(record))

    def _snapshot(self) -> None:
        self._snapshot_at, self._bytes_since_snapshot = time.monotonic(), 0
        snapshot = encode(self.state.snapshot())
        self._snapshot_after = max(_SNAPSHOT_AFTER, len(snapshot))  # Sooner, it would save nothing.
        with suppress(OSError):  # It only saves time.
            write_whole(self.state.folder.snapshot, snapshot, durable=False)

    def close(self) -> None:
        self._file.close()
        self._snapshot()
