"""The process that copies a rank's output into its log, and passes it on unchanged."""

from __future__ import annotations

import os
import select
import sys

from ..agent.agent_host import ignore_ending_signals
from ..agent.titles import show_as_keeper
from ..common import output
from ..common.light import suppress
from ..common.restore import GuardedSpool
from ..common.spool import guessed_status_note, now, retired_note
from .tee_host import FIRST_GIVEN

_REQUESTS, _ANSWERS = FIRST_GIVEN, FIRST_GIVEN + 1
_BLOCK = 64 << 10
_CHECK_EVERY = 2.0
_FLOOD, _NAP = 200, 0.004  # After so many reads in a row, it no longer wakes for each line.
_EXIT_CODE = 49  # In /proc/PID/stat, after the program's name.


class Copier:
    def __init__(self, spool: GuardedSpool, rank: int, pid: int, streams: dict[int, int]) -> None:
        self._spool, self._rank, self._pid, self._streams = spool, rank, pid, streams
        readable, self._to_log = output.new_pipe(16)
        os.set_blocking(self._to_log, False)
        is_new = len(spool.started_as(rank)) <= 1  # This rank has registered already.
        self._pump = output.Pump(spool, rank, readable, is_intact=is_new)
        self._check_at = now() + _CHECK_EVERY
        self._copied_at, self._in_a_row, self._last_size = 0.0, 0, 0

    def run(self) -> None:
        requests = [_REQUESTS]
        while self._streams:
            # Requests come last, for an answer empties the pipes, and a read would then block.
            for ready in select.select([*self._streams, *requests], [], [], _CHECK_EVERY)[0]:
                if ready != _REQUESTS:
                    self._copy(ready)
                elif not self._answer():
                    requests.clear()
                    self._note_status()
            self._rest_in_flood(requests)
            with suppress(Exception):
                self._guard_log()
        self._note_status()
        self._pump.move_the_rest()

    def _rest_in_flood(self, requests: list[int]) -> None:
        """Only then, because Slurm may kill this process as soon as a rank has crashed."""
        is_close = now() < self._copied_at + 2 * _NAP
        self._in_a_row = self._in_a_row + 1 if is_close else 0
        self._copied_at = now()
        if self._in_a_row > _FLOOD and self._last_size < _BLOCK // 4:
            select.select(requests, [], [], _NAP)

    def _copy(self, pipe: int) -> int:
        data = os.read(pipe, _BLOCK)
        self._last_size = len(data)
        if not data:
            os.close(self._streams.pop(pipe))
            return 0
        # The log comes first, so that the supervisor knows a line before it meets it in the file.
        with suppress(Exception):
            if not self._spool.has(retired_note(self._rank, self._pid)):
                os.write(self._to_log, data)
                self._pump.move()
        _write(self._streams[pipe], data)
        return len(data)

    def _answer(self) -> bool:
        if not os.read(_REQUESTS, 64):
            return False
        for pipe in list(self._streams):
            waiting = output.backlog(pipe)
            while waiting > 0:
                waiting -= self._copy(pipe) or waiting
        with suppress(OSError):
            os.write(_ANSWERS, b"!")
        return True

    def _note_status(self) -> None:
        """It shows from when the rank closes its files until its parent has collected it."""
        with suppress(Exception), open(f"/proc/{self._pid}/stat", "rb") as file:
            if status := int(file.read().rpartition(b")")[2].split()[_EXIT_CODE]):
                self._spool.renew_note(guessed_status_note(self._pid), status)

    def _guard_log(self) -> None:
        if now() >= self._check_at:
            self._check_at = now() + _CHECK_EVERY
            self._spool.follow()
            if self._pump.log.is_deleted():
                self._spool.restore()
                self._pump.log.restore()
            self._pump.move()


def _write(stream: int, data: bytes) -> None:
    with suppress(OSError):
        while data:
            try:
                data = data[os.write(stream, data) :]
            except BlockingIOError:
                select.select([], [stream], [])


def main() -> None:
    ignore_ending_signals()
    rank, pid, count = map(int, sys.argv[1:])
    show_as_keeper(rank)
    first, end = _ANSWERS + 1, _ANSWERS + 1 + 2 * count
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # mpirun waits until all that it gave a rank is closed.
            if descriptor >= end:
                os.close(descriptor)
    streams = {pipe: pipe + 1 for pipe in range(first, end, 2)}
    copier = Copier(GuardedSpool.around_this_code(), rank, pid, streams)
    if not os.fork():
        os.setsid()
        copier.run()
    os._exit(0)
