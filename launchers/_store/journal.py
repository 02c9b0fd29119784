"""Appends an attempt's records to its journal, and keeps the snapshot up to date."""

from __future__ import annotations

import errno
import os
import time
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from . import secrets
from .folder import AttemptFolder, write_whole
from .records import Gpu, Load, Output, Record, encode, key_of
from .state import AttemptState

_SNAPSHOT_EVERY = 10
_SNAPSHOT_AFTER = 2 << 20  # A viewer reads this much of the journal in 50 ms.


class Journal:
    def __init__(self, folder: AttemptFolder, first_seq: int) -> None:
        self.state = AttemptState.load(folder)
        self.state.seq = self.state.seq or first_seq - 1
        self._file = open(folder.journal, "ab", buffering=0)  # noqa: SIM115
        self._file.truncate(self.state.offset)  # A killed supervisor may have left half a record.
        self._snapshot_at, self._snapshot_offset = time.monotonic(), self.state.offset
        self._secrets = secrets.of_attempt(folder)

    def add(self, *records: Record) -> None:
        """Gives each its `seq`, and the present time unless it has one."""
        state, now, stamped = self.state, round(time.time(), 3), []
        seq = state.seq + 1
        for record in map(self._masked, records):
            number = 0 if record.IS_PRIVATE else seq
            stamped.append(replace(record, time=record.time or now, seq=number))
            seq += record.lines if isinstance(record, Output) else bool(number)
        data = b"".join(map(encode, stamped))
        if self._file.write(data) != len(data):
            self._file.truncate(state.offset)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self._file.name)
        state.offset += len(data)
        for record in stamped:
            state.apply(record)
        age, growth = time.monotonic() - self._snapshot_at, state.offset - self._snapshot_offset
        if age >= _SNAPSHOT_EVERY or (age >= 2 and growth >= _SNAPSHOT_AFTER):
            self._snapshot()

    def update(self, record: Record) -> None:
        """Adds the record only if it says something new."""
        if known := self.state.get(type(record), *key_of(record)):
            unstamped = replace(known, time=0, seq=0)
            if record == unstamped or self._masked(record) == unstamped:
                return
        self.add(record)

    def _masked(self, record: Record) -> Record:
        if isinstance(record, (Output, Gpu, Load)) or not self._secrets:  # These quote nothing.
            return record
        return msgspec.convert(self._secrets.mask_fields(msgspec.to_builtins(record)), type(record))

    def _snapshot(self) -> None:
        self._snapshot_at, self._snapshot_offset = time.monotonic(), self.state.offset
        with suppress(OSError):  # It only saves time.
            write_whole(self.state.folder.snapshot, encode(self.state.snapshot()), durable=False)

    def close(self) -> None:
        self._file.close()
        self._snapshot()
