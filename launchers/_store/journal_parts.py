"""The files of a journal. A long one is split into parts, and its old parts are thinned.

Part 0 is `journal.jsonl`. It is all that a short attempt has, and it is kept whole. Of the later
parts only the last two are kept whole. A thinned part has every change of state, one reading a
minute, and one `Output` for each log and half minute.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from .folder import AttemptFolder, write_whole
from .logs.cuts import Log, opened
from .records import Gap, Gpu, Load, Output, Rank, Record, Shift, decode, encode

_CHECKED = 256
_READING_EVERY = 60
_JOINED_SECONDS = 30
_JOINED_BYTES = 256 << 10
_GZIP = 31  # zlib's code for the format that zcat reads.


def path_of(folder: AttemptFolder, part: int, suffix: str = "") -> Path:
    return folder.path / f"journal/{part:06}.jsonl{suffix}" if part else folder.journal


def exists(folder: AttemptFolder, part: int) -> bool:
    """In this order, because the thinned file is written before the whole one is removed."""
    return path_of(folder, part).exists() or path_of(folder, part, ".gz").exists()


def checksum(lines: bytes) -> int:
    """Of both ends, which is enough to tell that other lines have taken their place."""
    return zlib.crc32(lines[:_CHECKED] + lines[-_CHECKED:])


def count_lines(lines: bytes) -> int:
    return lines.count(b"\n") + (not lines.endswith(b"\n"))


def read_log(log: Log, output: Output) -> bytes | None:
    """None if the lines are no longer there: the user may have emptied the log."""
    lines = log.read(output.start, output.end)
    if output.joins:
        crc = checksum(lines[: output.joins[0]]) ^ checksum(lines[-output.joins[1] :])
    else:
        crc = checksum(lines)
    return lines if len(lines) == output.end - output.start and output.crc in (None, crc) else None


def thin_old_parts(folder: AttemptFolder) -> None:
    """Also those that a killed supervisor, or a full disk, has left whole."""
    for whole in sorted(folder.path.glob("journal/*.jsonl"))[:-2]:
        packer = zlib.compressobj(wbits=_GZIP)
        with open(whole, "rb") as lines:
            data = b"".join(map(packer.compress, _thinned(lines))) + packer.flush()
        write_whole(whole.with_suffix(".jsonl.gz"), data, durable=True)
        whole.unlink()


def _thinned(lines: Iterable[bytes]) -> Iterator[bytes]:
    """A log's joined records stand where the first of them stood."""
    kept: list[bytes | list[Output]] = []
    joining: dict[int | str, list[Output]] = {}  # By rank, or for a launcher by file.
    for line in lines:
        record = decode(line)
        if isinstance(record, Output):
            source = record.file if record.rank is None else record.rank
            if (outputs := joining.get(source)) and _can_join(outputs, record):
                outputs.append(record)
            else:
                joining[source] = [record]
                kept.append(joining[source])
        elif not isinstance(record, (Gpu, Load)) or record.time % _READING_EVERY < 1:
            kept.append(line)
            if isinstance(record, Rank):  # Its later lines may be those of a restart.
                joining.pop(record.rank, None)
            elif isinstance(record, (Gap, Shift)):
                joining.clear()
    return (each if isinstance(each, bytes) else encode(_joined(each)) for each in kept)


def _can_join(outputs: list[Output], later: Output) -> bool:
    first = outputs[0]
    return (
        (later.file, later.start) == (first.file, outputs[-1].end)
        and later.time // _JOINED_SECONDS == first.time // _JOINED_SECONDS
        and later.end - first.start <= _JOINED_BYTES
    )


def _joined(outputs: list[Output]) -> Output:
    first, last = outputs[0], outputs[-1]
    if first is last:
        return first
    return replace(
        first,
        end=last.end,
        lines=sum(output.lines for output in outputs),
        crc=None if first.crc is None or last.crc is None else first.crc ^ last.crc,
        joins=(first.end - first.start, last.end - last.start),
    )


def thinned_bytes(folder: AttemptFolder, part: int) -> bytes:
    with suppress(FileNotFoundError, zlib.error):
        return zlib.decompress(path_of(folder, part, ".gz").read_bytes(), _GZIP)
    return b""


def thinned_records(
    folder: AttemptFolder, part: int, seen: int, log_end: Callable[[str], int]
) -> Iterator[Record]:
    """Those after the `seq` that a reader has seen. It may have begun the part while it was whole.

    Joined lines take up the numbers of the records after them, so those are numbered anew.
    """
    next_seq, is_new = seen + 1, False
    stored = filter(None, map(decode, thinned_bytes(folder, part).splitlines()))
    for position, record in enumerate(stored):
        is_new = record.seq > seen if record.seq else is_new or not position
        unseen = record if is_new else _unseen_lines(folder, record, log_end)
        if unseen and unseen.seq:
            unseen = replace(unseen, seq=max(unseen.seq, next_seq))
            next_seq = unseen.seq + (unseen.lines if isinstance(unseen, Output) else 1)
        if unseen:
            yield unseen


def _unseen_lines(
    folder: AttemptFolder, record: Record, log_end: Callable[[str], int]
) -> Output | None:
    if not isinstance(record, Output) or not record.start < log_end(record.file) < record.end:
        return None
    start, rest = log_end(record.file), b""
    with suppress(FileNotFoundError), opened(folder.path / record.file) as log:
        rest = (read_log(log, record) or b"")[start - record.start :]
    return replace(record, start=start, lines=count_lines(rest), crc=checksum(rest), joins=None)
