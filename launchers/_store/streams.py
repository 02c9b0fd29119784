"""Local copies of a node's files. Their sizes are the offsets from which a reconnect resumes."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ...probes._bars import last_frame, leading_frames
from ...probes._node.common import wire
from . import disk_space, records
from .folder import AttemptFolder
from .journal import Journal
from .journal_parts import checksum, count_lines, read_log
from .logs.cuts import HEADING, Cut, Log, cut_of, opened, written_size
from .state import AttemptState, size_of

_LONGEST_LINE = 1 << 20
_PROGRESS_EVERY = 5.0
_RELEASE_EVERY = 64 << 20
_BLOCK = 4 << 20
_FLOOD = 64 << 10
_LONGEST_SECRET = 8 << 10
_COMPARED = 256
# It tells one event from another. The rest may have had a secret wiped from it.
_EVENT_HEAD = re.compile(rb'\{"type":"\w+","at":[\d.]+,"rank":\w+')
_APPENDING = os.O_WRONLY | os.O_APPEND | os.O_CREAT


def _append(path: Path, data: bytes) -> None:
    with open(path, "ab") as file:
        file.write(data)


def _begin_writing_out(file: int, last: int) -> None:
    """Or a flood would all wait for the fsync at the job's end. Linux drops no unwritten page."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(file, os.lseek(file, -last, os.SEEK_END), last, os.POSIX_FADV_DONTNEED)


def put_on_disk(path: Path) -> None:
    with suppress(FileNotFoundError), open(path, "r+b") as file:
        os.fsync(file.fileno())


def _ends_mid_line(path: Path) -> bool:
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        return bool(size) and os.pread(file.fileno(), 1, size - 1) != b"\n"
    return False


def _has_rebooted_since(moment: float) -> bool:
    import psutil

    return psutil.boot_time() > moment


class Piece(NamedTuple):
    output: records.Output
    lines: bytes | None  # None if they are no longer there.
    cut: Cut | None = None  # What they were trimmed with.


class StoredLines:
    """Reads the lines that an `Output` stands for."""

    def __init__(self, folder: AttemptFolder) -> None:
        self._folder = folder

    def read(self, output: records.Output) -> list[Piece]:
        """There are several if a trim has taken some of them."""
        shift = self._state.get(records.Shift, output.file) if output.crc is None else None
        # Without a checksum, later lines in their place would pass for them.
        if not (shift and shift.removed):
            with suppress(FileNotFoundError), opened(f"{self._folder.path}/{output.file}") as log:
                if output.end <= log.cut.start or output.start >= log.cut.end:
                    return [Piece(output, read_log(log, output))]
                return self._around_cut(log, output)
        return [Piece(output, None)]

    def _around_cut(self, log: Log, output: records.Output) -> list[Piece]:
        cut, parts = log.cut, log.kept(output.start, output.end)
        shift = self._state.get(records.Shift, output.file) if parts else None
        if shift and shift.removed:  # No checksum covers a part, and they may be later lines.
            parts = []
        start, end = max(output.start, cut.start), min(output.end, cut.end)
        pieces = [Piece(replace(output, start=start, end=end), None, cut)]
        for start, end in parts:
            lines = log.read(start, end)
            number = count_lines(lines)
            part = replace(output, start=start, end=end, lines=number, crc=None, joins=None)
            if end == cut.start:
                gap = replace(pieces[0].output, seq=output.seq + min(number, output.lines - 1))
                pieces = [Piece(part, lines), Piece(gap, None, cut)]
            else:
                seq = output.seq + max(0, output.lines - number)
                pieces.append(Piece(replace(part, seq=seq), lines))
        return pieces

    @cached_property
    def _state(self) -> AttemptState:
        return AttemptState.load(self._folder)


class EventStream:
    """If a node has had to restore its events from an older copy, it sends them all again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._partial = b""
        self.offset = self.size = size_of(path)
        self.end = b""  # By these last bytes a node can tell that it has the same file.
        self._known: set[int] = set()
        self._is_sent_again = False

    def stored(self) -> Iterator[bytes]:
        if self.size:
            with open(self._path, "rb") as file:
                while block := file.read(_BLOCK):
                    yield from self._new_lines(block)

    def receive(self, offset: int, data: bytes) -> list[bytes]:
        if offset < self.offset:
            self._partial, self.end, self._is_sent_again = b"", b"", True
        self.offset, lines = offset + len(data), self._new_lines(data)
        added = b"".join(b"\n%s\n" % line for line in lines) if self._is_sent_again else data
        if size_of(self._path) == self.size:  # What is left of it must stay the node's beginning.
            _append(self._path, added)
        self.size += len(added)
        return lines

    def _new_lines(self, data: bytes) -> list[bytes]:
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial, self.end = partial[-_LONGEST_LINE:], (self.end + data)[-_COMPARED:]
        new = []
        for line in filter(None, lines):
            key = hash(head[0] if (head := _EVENT_HEAD.match(line)) else line)
            if not (self._is_sent_again and key in self._known):
                new.append(line)
            self._known.add(key)
        return new


class LogStream:
    """Bytes are stored as they come. The journal and the diagnosis get whole lines."""

    def __init__(
        self,
        path: Path,
        host: str,
        rank: int | None,
        journal: Journal,
        on_lines: Callable[[bytes], None],
    ) -> None:
        self.path, self._path, self._name = path, str(path), path.name
        self._rank, self._host = rank, host
        self._journal = journal
        self._on_lines = on_lines
        self._size = written_size(path)
        self._trimmed = self._size - size_of(path)  # By so much the file is shorter than that.
        self._published = journal.state.log_end(path.name)
        self._shift = shift.bytes if (shift := journal.state.get(records.Shift, path.name)) else 0
        self._skip_until = 0  # On the node.
        self._pending = b""
        self._published_at = time.monotonic()
        self._released = self._size

    @property
    def offset(self) -> int:
        """On the node."""
        return self._size + self._shift

    def continue_from(self, offset: int) -> None:
        """What follows that offset on the node is added to whatever the file holds."""
        if offset != self.offset:
            self._note_shift(offset - self._size)

    def replay(self, most: int = 1 << 30) -> None:
        """Resumes what an earlier supervisor stored. Of a long log, both ends are read again."""
        if self._size < self._published and not self._is_torn():
            self._continue_after_removal()
        end = min(self._published, self._size)
        head, tail = (most // 2, end - most // 2) if end > most else (end, end)
        for _, block in chain(self._blocks(0, head), self._blocks(tail, end)):
            self._on_lines(block)
        for start, block in self._blocks(self._published, self._size):
            if start > self._published + len(self._pending):  # What lay between was trimmed.
                self.flush()
                place = (self.path.name, self._published, start, 1, 0)
                self._journal.add(records.Output(self._rank, self._host, *place))
                self._published = start
            self._take(block)

    def _is_torn(self) -> bool:
        """Whether a power cut shortened it, not the user. Its end is then fetched again."""
        last = self._journal.state.get(records.Output, self.path.name)
        return _ends_mid_line(self.path) or _has_rebooted_since(last.time if last else 0)

    def _continue_after_removal(self) -> None:
        """The file is not as we left it. What comes next is appended to whatever it holds now."""
        on_node = self._published + self._shift
        removed = self._published - written_size(self.path)
        if _ends_mid_line(self.path):
            _append(self.path, b"\n")
        if removed > 0:
            self._journal.add(records.Gap(self._rank, self._host, removed, self.path.name))
        self._size = self._published = self._released = written_size(self.path)
        self._trimmed = self._size - size_of(self.path)
        self._note_shift(on_node - self._size, max(0, removed))
        _append(self.path, self._pending)
        self._size += len(self._pending)

    def _note_shift(self, shift: int, removed: int = 0) -> None:
        self._shift, name = shift, self.path.name
        removed += known.removed if (known := self._journal.state.get(records.Shift, name)) else 0
        self._journal.add(records.Shift(name, shift, self._published, removed))

    def _blocks(self, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        if start < end:
            with suppress(FileNotFoundError), opened(self.path) as log:
                yield from log.blocks(start, end, _BLOCK)

    def _is_as_we_left_it(self, stored: int) -> bool:
        """A trim changes no offset."""
        if stored + self._trimmed == self._size:
            return True
        self._trimmed = self._size - stored
        return cut_of(self.path).offset(stored) == self._size

    def receive(self, offset: int, data: bytes) -> None:
        if len(data) >= _FLOOD:
            disk_space.require(self.path.parent)
            wire.expect_more(len(data))
        # Opened each time: a thousand ranks would exhaust the usual limit on open files.
        file = os.open(self._path, _APPENDING, 0o666)
        try:
            self._store(file, offset, data)
        finally:
            os.close(file)

    def _store(self, file: int, offset: int, data: bytes) -> None:
        is_beyond_repair = self._size < self._published and offset > self.offset
        if is_beyond_repair or not self._is_as_we_left_it(os.lseek(file, 0, os.SEEK_END)):
            is_continued = offset >= self.offset
            self._continue_after_removal()
            self._skip_until = self.offset if is_continued else 0
        if offset < self._skip_until:  # It was requested to repair the file, which was given up.
            skipped = min(len(data), self._skip_until - offset)
            if offset + skipped < self._skip_until:
                return
            data, offset = data[skipped:], self._skip_until
        self._skip_until = 0
        if offset != self.offset:
            self.flush()
            if offset > self.offset:
                self._journal.add(records.Gap(self._rank, self._host, offset - self.offset))
            self._note_shift(offset - self._size)
        known = self._published - self._size
        data = self._without_secrets(data) if self._pending else self._journal.secrets.blank(data)
        if self._size < len(HEADING) and (self._pending + data).startswith(HEADING):
            last = len(HEADING) - 1 - self._size  # Or a job could pass its log off as trimmed.
            data = data[:last] + b";" + data[last + 1 :]
        written = os.write(file, data)
        while written < len(data):
            written += os.write(file, data[written:])
        if len(data) >= _FLOOD:
            _begin_writing_out(file, len(data))
        self._size += len(data)
        if known > 0:
            self._on_lines(data[:known])
            data = data[known:]
        self._take(data)

    def _without_secrets(self, data: bytes) -> bytes:
        """One may have begun in the unfinished line that is stored already."""
        stored = self._pending[-_LONGEST_SECRET:]
        blanked = self._journal.secrets.blank(stored + data)
        if not blanked.startswith(stored):
            self._pending = self._pending[: -len(stored)] + blanked[: len(stored)]
            at = self._size - self._trimmed - len(stored)
            with suppress(FileNotFoundError), open(self.path, "r+b", buffering=0) as file:
                os.pwrite(file.fileno(), blanked[: len(stored)], at)
        return blanked[len(stored) :]

    def _take(self, data: bytes) -> None:
        self._pending += data
        whole = self._pending.rfind(b"\n") + 1
        self._publish(len(self._pending) if len(self._pending) - whole > _LONGEST_LINE else whole)
        self.show_progress()

    def show_progress(self) -> None:
        """A progress bar may never end its line, so now and then its state counts as one."""
        if self._pending and time.monotonic() >= self._published_at + _PROGRESS_EVERY:
            frames = leading_frames(self._pending) if last_frame(self._pending) else 0
            self._publish(max(frames, self._pending.rfind(b"\r")))

    def flush(self) -> None:
        self._publish(len(self._pending))

    def _publish(self, length: int) -> None:
        if not length:
            return
        lines, self._pending = self._pending[:length], self._pending[length:]
        start, self._published = self._published, self._published + length
        self._published_at = time.monotonic()
        place = (self._name, start, self._published, count_lines(lines))
        self._journal.add(records.Output(self._rank, self._host, *place, checksum(lines)))
        self._on_lines(lines)

    @property
    def is_worth_releasing(self) -> bool:
        """Every so many bytes the log is put on disk, and the node may then free its copy."""
        return self._size - self._released >= _RELEASE_EVERY

    def secure(self) -> None:
        put_on_disk(self.path)
        self._released = self._size
