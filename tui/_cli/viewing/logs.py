"""`ranktop logs`."""

from __future__ import annotations

import io
import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from datetime import datetime

from ....launchers._client import control
from ....launchers._client.events import Feed
from ....launchers._errors import UserError
from ....launchers._prompts import Inbox
from ....launchers._store import records, secrets
from ....launchers._store.folder import AttemptFolder
from ....launchers._store.logs.cuts import Log, written_size
from ....launchers._store.records import Record
from ....launchers._store.state import AttemptState
from ....probes._bars import (
    FRAME_CLOSE,
    SHOW_EVERY,
    Redraws,
    last_frame,
    settled_length,
    without_frames,
)
from ....probes._text import count, visible
from ..._logs.merging import Merger
from ..._render import outdated
from ..._render.plain_output import TaggedLines
from ..choosing import chosen_attempt
from ..terminal import answer_waiting, inbox_for, reader_has_left

_BLOCK = 1 << 20
_MOST_SEARCHED = 100_000  # Lines, for those that --tail asks for among the updates of bars.


def logs(options: Namespace) -> int:
    state = control.present_state(chosen_attempt(options))
    if not options.follow or state.end:
        _require_rank(state, options.rank)
    if options.rank is not None and (missing := outdated.missing_output(state, options.rank)):
        _note(f"rank {options.rank}'s log has a {missing}")
    if not options.follow:
        _print_so_far(state, options)
        return 0
    run, printer = state.folder.run, _print_so_far(state, options)
    with inbox_for(run) as inbox:
        while _follow(printer, inbox):
            state = printer.feed.state
            following = AttemptFolder(run, state.folder.number + 1)
            if options.attempt or not following.path.is_dir():
                _require_rank(state, options.rank)
                break
            if isinstance(printer, _Bytes) and printer.is_mid_line:
                print()
            _note(f"attempt {state.folder.number} {state.shown_phase}; the next follows")
            printer = _printer(AttemptState(following), options, None)
    return 0


def _print_so_far(state: AttemptState, options: Namespace) -> _Lines | _Bytes:
    def print_last(stored_lines: int | None) -> _Lines | _Bytes:
        printer = _printer(state, options, stored_lines)
        printer.show(iter(())) if options.follow else printer.finish()
        return printer

    wanted = stored = options.tail
    if not wanted or wanted > _MOST_SEARCHED:
        return print_last(wanted)
    while True:  # A bar's updates are many lines in the log, and one when printed.
        held = io.BytesIO()
        with redirect_stdout(text := io.TextIOWrapper(held, sys.stdout.encoding, "replace")):
            printer = print_last(stored)
        text.detach()  # It flushes, and leaves `held` open.
        held.seek(0)
        lines = held.readlines()
        if len(lines) >= wanted or printer.has_all or stored >= _MOST_SEARCHED:
            sys.stdout.buffer.writelines(lines[-wanted:])
            return printer
        stored = min(stored * 8, _MOST_SEARCHED)


def _note(text: str) -> None:
    sys.stdout.flush()
    print(visible(f"ranktop: {text}"), file=sys.stderr)


def _require_rank(state: AttemptState, rank: int | None) -> None:
    if rank is not None and not state.get(records.Rank, rank):
        ranks = count(len(state.all(records.Rank)), "rank")
        raise UserError(f"{state.folder.run.id} has no rank {rank}: it has {ranks}, from 0")


def _follow(printer: _Lines | _Bytes, inbox: Inbox | None) -> bool:
    """To the attempt's end. False if the reader has left before."""
    state = printer.feed.state
    while not state.end:
        printer.show(printer.feed.poll())
        sys.stdout.flush()
        answer_waiting(inbox)
        if reader_has_left():
            return False
        # Without a launcher, ranks turn up as the command starts them.
        plan = state.plan if state.all(records.Rank) else None
        if (
            plan
            and plan.launcher not in ("none", "sbatch")
            and (printer.rank or 0) >= plan.world_size
        ):
            _require_rank(state, printer.rank)
    printer.finish()
    return True


def _printer(state: AttemptState, options: Namespace, tail: int | None) -> _Lines | _Bytes:
    if options.rank is None or options.timestamps:
        return _Lines(state, options.rank, tail, options.timestamps)
    return _Bytes(state, options.rank, tail)


class _Lines:
    """Prints whole lines, in the order and with the times that the journal has."""

    def __init__(
        self, state: AttemptState, rank: int | None, tail: int | None, has_times: bool
    ) -> None:
        self.rank, self._has_times = rank, has_times
        self.feed = Feed(state.folder, None if tail is None else state)
        self._tagged = TaggedLines()
        self.has_all = True  # Whether it began at the log's start.
        if tail:
            self._show_tail(tail)

    def _show_tail(self, lines: int) -> None:
        state, outputs, surplus = self.feed.state, [], -lines
        for output in Merger(state.folder, 0).backwards(state, self.rank):
            outputs.append(output)
            if (surplus := surplus + output.lines) >= 0:
                self.has_all = False
                break
        for output in reversed(outputs):
            self.show(self.feed.reread(output, max(0, surplus)))
            surplus = 0

    def show(self, new: Iterator[Record]) -> None:
        for record in new:
            if not isinstance(record, records.Output | records.Gap):
                continue
            if self.rank not in (None, record.rank):
                continue
            if isinstance(record, records.Output):
                self._print(record, self._tagged.text(record, self.feed.lines(record)))
            else:
                self._print(record, visible(f"ranktop: {outdated.gap(record)}") + "\n")

    def _print(self, record: Record, text: str) -> None:
        if self.rank is not None:  # Its tag would be the same on each line.
            text = re.sub(rf"(?m)^\[.*?:{self.rank}] ", "", text)
        if self._has_times and text:
            stamp = datetime.fromtimestamp(record.time).isoformat(" ", "milliseconds") + " "
            text = stamp + text[:-1].replace("\n", "\n" + stamp) + "\n"
        sys.stdout.write(text)

    def finish(self) -> None:
        self.show(self.feed.read_new())
        for output, text in self._tagged.rest():
            self._print(output, text)


class _Bytes:
    """Prints one rank's log as it was written, but for the bars that move the cursor up."""

    def __init__(self, state: AttemptState, rank: int, tail: int | None) -> None:
        self.rank, self.feed = rank, Feed(state.folder, state)
        self._path = state.folder.log(rank, 0)
        self._secrets = secrets.of_attempt(state.folder)
        self._offset = 0
        self._redraws = Redraws()
        self._unfinished = b""
        self._frame: list[bytes] = []
        self._frame_at = 0.0
        self.is_mid_line = False
        if tail is not None:
            with suppress(FileNotFoundError), open(self._path, "rb", buffering=0) as log:
                self._offset = Log(log.fileno()).cut.offset(_start_of_last(tail, log.fileno()))
        self.has_all = not self._offset

    def show(self, new: Iterator[Record]) -> None:
        self._copy(is_last=False)
        for record in new:
            if isinstance(record, records.Gap) and record.rank == self.rank:
                _note(outdated.gap(record))

    def finish(self) -> None:
        self._copy(is_last=True)
        last = self._redraws.lines(self._unfinished) if self._unfinished else []
        lines = [*([self._unfinished] if last is None else last), *self._redraws.rest()]
        self._print(b"".join(line + b"\n" for line in (*lines, *self._frame)))

    def _copy(self, is_last: bool) -> None:
        if written_size(self._path) < self._offset:  # The user has emptied it.
            self._offset = 0
        with suppress(FileNotFoundError), open(self._path, "rb") as log:
            cut = Log(log.fileno()).cut
            place = log.seek(cut.place(self._offset))
            while block := log.read(_BLOCK):
                block += log.readline(_BLOCK)
                is_end = len(block) < _BLOCK
                if is_end and not is_last:  # An unfinished line may end in half a secret.
                    block = block[: settled_length(block)]
                self._write(self._secrets.mask_bytes(block), is_live=is_end and not is_last)
                place += len(block)
                self._offset = cut.offset(place)
                if is_end:
                    break

    def _write(self, block: bytes, is_live: bool) -> None:
        if FRAME_CLOSE in block:
            self._frame = last_frame(block)
        now = time.monotonic() if is_live else 0
        block = self._unfinished + without_frames(block)
        whole, newline, unfinished = block.rpartition(b"\n")
        lines = self._redraws.lines(whole, now) if newline else [] if self._unfinished else None
        if lines is None:
            self._unfinished = b""
        else:
            block, self._unfinished = b"".join(line + b"\n" for line in lines), unfinished[-_BLOCK:]
        if self._frame and now >= self._frame_at + SHOW_EVERY and block[-1:] in (b"", b"\n"):
            block += b"".join(row + b"\n" for row in self._frame)
            self._frame, self._frame_at = [], now
        self._print(block)

    def _print(self, data: bytes) -> None:
        if data:
            sys.stdout.buffer.write(data)
            self.is_mid_line = not data.endswith(b"\n")


def _start_of_last(lines: int, log: int) -> int:
    size = os.fstat(log).st_size
    end = size - 1  # The last byte may be the last line's own newline.
    while lines and end > 0:
        start = max(0, end - _BLOCK)
        block = os.pread(log, end - start, start)
        if (found := block.count(b"\n")) >= lines:
            return start + len(block.rsplit(b"\n", lines)[0]) + 1
        lines, end = lines - found, start
    return 0 if lines else size
