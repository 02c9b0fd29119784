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
from pathlib import Path
from typing import Any, BinaryIO

from .._text import encoding_of

_CHUNK = 1 << 20
_MOST_FILES = 20_000
# A real log packs 10 to 50 times, and a line that repeats for ever about 300 times under gzip.
_MOST_GROWTH = 500
_UNPACKED_REGARDLESS = 256 << 20
_UNPACKERS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_LOG_NAME = re.compile(
    r"(?:[^.]+|.*\.(?:log|out|err|txt|stdout|stderr|output|[eo]?\d+)|.*(?:\blog|_log|nccl)[^.]*\.[^/]*\d)"
    r"(?:\.(?:gz|bz2|xz))?",
    re.IGNORECASE,
)
_NOT_LOGS = ("__pycache__", "site-packages", "node_modules")


class Unreadable(ValueError):
    pass


class NotText(Unreadable):
    pass


class Truncated(Exception):
    """An archive is damaged. Its text up to that point was read."""


def logs_under(folder: Path) -> list[Path]:
    """Scripts and notes quote errors too, so only files named like logs are read."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and name not in _NOT_LOGS]
        paths = (Path(parent, name) for name in names if _LOG_NAME.fullmatch(name))
        found += (path for path in paths if path.is_file())
        if len(found) > _MOST_FILES:
            raise Unreadable(f"{folder} has over {_MOST_FILES:,} logs. Name the folder of one job")
    if not found:
        raise Unreadable(f"{folder}: no file there is named like a log. Name the files themselves")
    return sorted(found, key=_in_natural_order)


def _in_natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def chunks(file: BinaryIO, suffix: str = "") -> Iterator[bytes]:
    """A line that is longer than a chunk comes in parts, all but the last without a line feed."""
    rest = b""
    try:
        for block in _with_line_feeds(_as_utf8(_blocks(file, suffix.lower()))):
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


def _blocks(file: BinaryIO, suffix: str) -> Iterator[bytes]:
    if suffix not in _UNPACKERS:
        yield from iter(lambda: file.read(_CHUNK), b"")
        return
    unpacked, total = _UNPACKERS[suffix](file), 0
    try:
        # Unlike `read`, this returns what it has unpacked before it reaches a damaged part.
        while block := unpacked.read1(_CHUNK):
            total += len(block)
            if total > _UNPACKED_REGARDLESS + _MOST_GROWTH * file.tell():
                raise Unreadable(
                    f"it unpacks to over {_MOST_GROWTH} times its size. If it is a real log, "
                    "unpack it into `ranktop explain -`"
                )
            yield block
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        raise Truncated(str(error)) from error


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    encoding, blocks = encoding_of(first), itertools.chain([first], blocks)
    if encoding not in ("utf-16", "utf-32"):  # A byte-order mark shows that it is text.
        _refuse_binary(first[:8192])
    if encoding == "utf-8":
        return blocks
    return map(str.encode, codecs.iterdecode(blocks, encoding, "replace"))


def _with_line_feeds(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """A carriage return ends a line only in a file that has no other ends."""
    first = next(blocks, b"")
    blocks = itertools.chain([first], blocks)
    if b"\n" in first[:-1] or (b"%|" in first and len(first) >= 8192):
        return blocks
    return (block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") for block in blocks)


def _refuse_binary(head: bytes) -> None:
    """Zeros alone prove nothing: NFS leaves runs of them in a log that two nodes write."""
    text = head.replace(b"\0", b"").decode("utf-8", "replace")
    controls = len(re.findall("[\x01-\x06\x0e-\x1a]", text))
    if controls > 4 + len(text) // 32 or (controls and text.count("\ufffd") > len(text) // 8):
        raise NotText("it is not text. If it is an archive, unpack it first")
