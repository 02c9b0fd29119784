"""Finds the logs that the user means, and gives each as chunks of whole lines in UTF-8."""

from __future__ import annotations

import bz2
import codecs
import gzip
import itertools
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

_CHUNK = 1 << 20
_MOST_FILES = 20_000
# A real log packs 10 to 50 times, and a line that repeats for ever about 300 times under gzip.
_MOST_GROWTH = 500
_UNPACKED_REGARDLESS = 256 << 20
_PACKED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\x00": lzma.open,
}
_ARCHIVES = {b"PK\x03\x04": "a zip archive", b"\x28\xb5\x2f\xfd": "compressed with zstd"}
_LOG_NAME = re.compile(
    r"(?:[^.]+|.*\.(?:log|out|err|txt|stdout|stderr|output|[eo]?\d+)|.*(?:\blog|_log|nccl)[^.]*\.[^/]*\d)"
    r"(?:\.(?:gz|bz2|xz))?",
    re.IGNORECASE,
)
_NOT_LOGS = ("__pycache__", "site-packages", "node_modules")


class Unreadable(Exception):
    pass


class NotText(Unreadable):
    pass


class Truncated(Exception):
    """What came before was read."""


def logs_under(folder: Path) -> list[Path]:
    """Scripts and notes quote errors too, so only files named like logs are read."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and name not in _NOT_LOGS]
        paths = (Path(parent, name) for name in names if _LOG_NAME.fullmatch(name))
        found += (path for path in paths if path.is_file())
        if len(found) > _MOST_FILES:
            raise Unreadable(f"it holds over {_MOST_FILES:,} logs. Name the folder of one job")
    return sorted(found, key=_in_natural_order)


def _in_natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def chunks(file: BufferedReader) -> Iterator[bytes]:
    """A line that is longer than a chunk comes in parts, all but the last without a line feed."""
    rest = b""
    try:
        for block in _with_line_feeds(_as_utf8(_blocks(file))):
            data = rest + block
            cut = data.rfind(b"\n") + 1
            if len(data) - cut > _CHUNK:
                cut = data.rfind(b"\r", cut) + 1 or len(data) - 4096
            rest = data[cut:]
            yield data[:cut]
    except Truncated:
        yield rest
        raise
    yield rest


class _Counted:
    """A pipe can't tell how much of it was read."""

    def __init__(self, file: BufferedReader) -> None:
        self._file = file
        self.count = 0

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self.count += len(data)
        return data


def _blocks(file: BufferedReader) -> Iterator[bytes]:
    head = file.peek(8)
    unpack = next((how for magic, how in _PACKED.items() if head.startswith(magic)), None)
    for magic, what in _ARCHIVES.items():
        if head.startswith(magic):
            raise Unreadable(f"it is {what}. Unpack it first")
    if not unpack:
        yield from iter(lambda: file.read(_CHUNK), b"")
        return
    packed = _Counted(file)
    source, pieces, size, total = unpack(packed), [], 0, 0
    try:
        # In small pieces, because one that meets the cut is lost.
        while piece := source.read1(_CHUNK):
            pieces.append(piece)
            size, total = size + len(piece), total + len(piece)
            if total > _UNPACKED_REGARDLESS + _MOST_GROWTH * packed.count:
                raise Unreadable(
                    f"it unpacks to over {_MOST_GROWTH} times its size. If it is a real log, "
                    "unpack it into `ranktop explain -`"
                )
            if size >= _CHUNK:
                yield b"".join(pieces)
                pieces, size = [], 0
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        yield b"".join(pieces)
        raise Truncated(str(error)) from error
    yield b"".join(pieces)


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    encoding = _wide_encoding(first[:4096])
    if not encoding:
        _refuse_binary(first[:8192])
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from blocks
        return
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    yield decoder.decode(first).encode()
    yield from (decoder.decode(block).encode() for block in blocks)


def _with_line_feeds(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """A carriage return ends a line only in a file that has no other ends."""
    first = next(blocks, b"")
    blocks = itertools.chain([first], blocks)
    if b"\n" in first[:-1] or (b"%|" in first and len(first) >= _CHUNK // 2):
        return blocks
    return (block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") for block in blocks)


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4 > 8 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _refuse_binary(head: bytes) -> None:
    """Zeros alone prove nothing: NFS leaves runs of them in a log that two nodes write."""
    text = head.replace(b"\0", b"")
    odd = len(text) - len(text.translate(None, bytes(range(1, 7)) + bytes(range(14, 27))))
    if odd > 4 + len(text) // 32:
        raise NotText("it is not text")
