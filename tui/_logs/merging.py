"""All ranks' output as one log, in which a line that many print appears once.

The journal says in which order the output came. It is read in pages, so any size opens at once.
A position in the journal is a part's number times `_PART`, plus an offset.
"""

from __future__ import annotations

import os
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from ...launchers._store import journal_parts, records, secrets
from ...launchers._store.folder import AttemptFolder
from ...launchers._store.state import AttemptState
from ...launchers._store.streams import StoredLines
from ...probes._bars import Redraws, as_lines
from . import folding

_OUTPUT = re.compile(rb'^\{"type":"output",.*\n', re.MULTILINE)
_TORCHS_TAG = re.compile(rb"^\[rank\d+\]: ?", re.MULTILINE)
_JOURNAL_BLOCK = 256 << 10
_MOST_JOURNAL = 64 << 20  # For one page. A quiet job's journal is nearly all GPU readings.
_PART = 1 << 48
_LONGEST = 2000
_REMOVED = b"ranktop: a gap: these lines were removed from the run folder"


class Chunk(NamedTuple):
    at: int  # In the journal.
    output: records.Output

    @property
    def size(self) -> int:
        return self.output.end - self.output.start


@dataclass(slots=True)
class Row:
    text: bytes  # As the first of them printed it.
    ranks: list[int | None]  # None is a launcher.
    chunk: Chunk  # Where the first of them printed it.
    files: set[str]
    essence: bytes
    is_varied: bool = False  # Whether they differ in their time, process id or rank.

    def shown(self) -> str:
        line = folding.for_all(self.text, self.essence) if self.is_varied else self.text
        return line.decode("utf-8", "replace")


class _Rows:
    """A rank's third "done" joins the others' third."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._alike: dict[bytes, list[Row]] = {}  # By text, and by essence.
        self._passed: dict[tuple[str, bytes], int] = {}  # How many of those a log is already in.

    def add(self, text: bytes, chunk: Chunk, essence_of: Callable[[], bytes]) -> None:
        """Equal lines come first: to rank 8 alone, `lora rank 8` seems to name it."""
        file = chunk.output.file
        row = self._without(file, text) or self._without(file, essence := essence_of())
        if not row:
            self.rows.append(row := Row(text, [], chunk, set(), essence))
            for key in {text, essence}:
                self._alike.setdefault(key, []).append(row)
        row.ranks.append(chunk.output.rank)
        row.files.add(file)
        row.is_varied |= text != row.text

    def _without(self, file: str, key: bytes) -> Row | None:
        if not (alike := self._alike.get(key)):
            return None
        at = self._passed.get((file, key), 0)
        while at < len(alike) and file in alike[at].files:
            at += 1
        self._passed[file, key] = at
        return alike[at] if at < len(alike) else None


class Page(NamedTuple):
    start: int  # In the journal.
    end: int
    chunks: list[Chunk]
    parts: tuple[_Part, ...]  # Those of `start` and `end` stay open, unless they are thinned.


class _Part:
    """A part of the journal. It is held open, because thinning it would move its records."""

    def __init__(self, folder: AttemptFolder, number: int) -> None:
        self._thinned: bytes | None = None
        try:
            self._file = os.open(journal_parts.path_of(folder, number), os.O_RDONLY)
            weakref.finalize(self, os.close, self._file)
        except OSError:
            self._thinned = journal_parts.thinned_bytes(folder, number) if number else b""

    @property
    def is_whole(self) -> bool:
        return self._thinned is None

    def size(self) -> int:
        with suppress(OSError):
            return os.fstat(self._file).st_size if self._thinned is None else len(self._thinned)
        return 0

    def read(self, offset: int, size: int) -> bytes:
        if self._thinned is not None:
            return self._thinned[offset : offset + size]
        with suppress(OSError):
            return os.pread(self._file, size, offset)
        return b""


class Merger:
    def __init__(self, folder: AttemptFolder, ranks: int) -> None:
        self._folder = folder
        self._stored = StoredLines(folder)
        self._secrets = secrets.of_attempt(folder)
        self._last_part = 0
        self._open_parts = weakref.WeakValueDictionary[int, _Part]()
        self._recent: _Part | None = None  # So that a thinned part is not unpacked for each page.
        # A page must hold a burst from every rank, or their lines would not merge.
        self._budget = (512 << 10) + ranks * (3 << 10)

    def size(self) -> int:
        while journal_parts.exists(self._folder, self._last_part + 1):
            self._last_part += 1
        return self._last_part * _PART + self._part(self._last_part).size()

    def _part(self, number: int) -> _Part:
        """The first is never thinned, and may not exist yet."""
        part = self._open_parts.get(number) or _Part(self._folder, number)
        if number:
            self._open_parts[number] = self._recent = part
        return part

    def _page(self, start: int, end: int, chunks: list[Chunk]) -> Page:
        parts = (self._part(position // _PART) for position in (start, end))
        return Page(start, end, chunks, tuple(part for part in parts if part.is_whole))

    def before(self, end: int) -> Page:
        chunks: list[Chunk] = []
        number = max(0, end - 1) // _PART
        part, floor = self._part(number), number * _PART
        end = min(end, floor + part.size())
        start, whole_end, room = end, None, self._budget
        while start > floor and room > 0 and end - start < _MOST_JOURNAL:
            first = max(floor, start - _JOURNAL_BLOCK)
            block = part.read(first - floor, start - first)
            cut = block.find(b"\n", 0, len(block) - 1) + 1 if first > floor else 0
            whole_end = whole_end or first + block.rfind(b"\n") + 1
            start = first + cut
            for chunk in reversed(_chunks(block, first, cut)):
                chunks.append(chunk)
                if (room := room - chunk.size) <= 0:
                    start = chunk.at
                    break
        return self._page(start, whole_end or floor, chunks[::-1])

    def backwards(self, state: AttemptState, rank: int | None) -> Iterator[records.Output]:
        """What the state has seen of one rank's output, or of all, the latest first."""
        has_printed = any(rank in (None, last.rank) for last in state.all(records.Output))
        end = state.part * _PART + state.offset if has_printed else 0
        while end:
            page = self.before(end)
            yield from (c.output for c in reversed(page.chunks) if rank in (None, c.output.rank))
            end = page.start

    def after(self, start: int) -> Page:
        chunks: list[Chunk] = []
        end, room, number = start, self._budget, start // _PART
        is_complete = journal_parts.exists(self._folder, number + 1)
        part = self._part(number)
        while end - start < _MOST_JOURNAL and (block := part.read(end % _PART, _JOURNAL_BLOCK)):
            for chunk in _chunks(block, end, 0):
                if room <= 0:
                    return self._page(start, chunk.at, chunks)
                chunks.append(chunk)
                room -= chunk.size
            # A line without an end is still being written, unless it is huge or was torn.
            is_final = is_complete or len(block) == _JOURNAL_BLOCK
            if not (whole := block.rfind(b"\n") + 1 or len(block) * is_final):
                break
            end += whole
        is_read = is_complete and end % _PART >= part.size()
        return self._page(start, (number + 1) * _PART if is_read else end, chunks)

    def latest(self, known: Page | None) -> Page:
        """The last page, without reading again what `known` has."""
        more = self.after(known.end) if known else None
        if not known or not more or self.size() - more.end > _JOURNAL_BLOCK:
            return self.before(self.size())
        chunks, room = [*known.chunks, *more.chunks], self._budget
        for first in reversed(range(len(chunks))):
            if (room := room - chunks[first].size) <= 0:
                return self._page(chunks[first].at, more.end, chunks[first:])
        return self._page(known.start, more.end, chunks)

    def rows(self, page: Page, wanted: str = "", ranks: Sequence[records.Rank] = ()) -> list[Row]:
        """`ranks`, in order, give each one's process id and place on its node."""
        needle = wanted.encode("utf-8", "replace")
        fold = bytes.lower if needle.islower() else bytes
        on_host: defaultdict[str, Iterator[int]] = defaultdict(count)
        identities = {rank.rank: (next(on_host[rank.host]), rank.pid) for rank in ranks}
        folded = _Rows()
        for chunk, data in _without_redraws(self._contents(page.chunks)):
            if needle and needle not in fold(data):
                continue
            rank = chunk.output.rank
            local_rank, pid = identities.get(-1 if rank is None else rank, (None, None))
            for line in _TORCHS_TAG.sub(b"", data).removesuffix(b"\n").split(b"\n"):
                if not needle or needle in fold(line):
                    text = line.rstrip(b"\r").rpartition(b"\r")[2][:_LONGEST]
                    folded.add(text, chunk, partial(folding.essence, text, rank, local_rank, pid))
        return folded.rows

    def _contents(self, chunks: Iterable[Chunk]) -> Iterable[tuple[Chunk, bytes]]:
        in_gap: set[str] = set()
        for chunk in chunks:
            with suppress(OSError):
                for output, data, _ in self._stored.read(chunk.output):
                    if data is not None:
                        in_gap.discard(output.file)
                        yield Chunk(chunk.at, output), self._secrets.mask_bytes(data)
                    elif output.file not in in_gap:
                        in_gap.add(output.file)
                        yield Chunk(chunk.at, output), _REMOVED


def _without_redraws(contents: Iterable[tuple[Chunk, bytes]]) -> Iterator[tuple[Chunk, bytes]]:
    redraws: dict[str, Redraws] = defaultdict(Redraws)
    for chunk, stored in contents:
        if data := as_lines(stored):
            lines = redraws[chunk.output.file].lines(data.removesuffix(b"\n"), chunk.output.time)
            if lines != []:
                yield chunk, data if lines is None else b"\n".join(lines) + b"\n"


def _chunks(block: bytes, offset: int, first: int) -> list[Chunk]:
    found = ((match.start(), records.decode(match[0])) for match in _OUTPUT.finditer(block, first))
    return [
        Chunk(offset + at, record) for at, record in found if isinstance(record, records.Output)
    ]
