"""Finds the next matching line in many logs. It keeps no index, and reads in small blocks."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick

from ...probes._diagnosis.rules import Role
from ...probes._diagnosis.rules.scan import REACH, around, scanner
from ...probes._text import visible

_BLOCK = 128 << 10  # Larger ones get fresh pages from the system each time, at thrice the cost.
_LOGS_AHEAD, _BYTES_AHEAD, _MOST_AHEAD = 16, 4 << 20, 1 << 30
_PIECE = 4
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?[\w.]+(?:Error|Exception|Interrupt)\b")
# Takes whole lines and a direction. Gives an offset within the first match, or the last.
Matcher = Callable[[bytes, bool], int | None]


class Hit(NamedTuple):
    log: int  # Its position among those that were searched.
    line: int  # The offset at which it begins.


def highlight_of(line: str) -> str | None:
    """Gives "error", or "echo" for a victim's error, which is shown dimmer than the cause."""
    found = scanner().match_line(line[: 2 * REACH])
    role = found.rule.role if found else None
    if role in (None, Role.FACT, Role.NOISE):
        return "error" if _EXCEPTION.match(line) else None
    return "echo" if role in (Role.VICTIM, Role.ENDING) else "error"


def for_text(text: str) -> Matcher:
    """Case matters only if the text has a capital. No text matches the end of a line."""
    needle = text.encode("utf-8", "replace") or b"\n"
    ignores_case = needle.islower()
    # These pass over a block ten times as fast as `find`, and without lowering it first.
    prefilters = list(map(BytesAhoCorasick, _spellings(needle) if ignores_case else [[needle]]))

    def match(block: bytes, forwards: bool) -> int | None:
        for position, prefilter in enumerate(prefilters):
            if not prefilter.find_matches_as_indexes(block):
                # It may well rule out the next block too.
                prefilters.insert(0, prefilters.pop(position))
                return None
        block = block.lower() if ignores_case else block
        found = block.find(needle) if forwards else block.rfind(needle)
        return found if found >= 0 else None

    return match


def _spellings(needle: bytes) -> Iterator[list[bytes]]:
    """For some pieces of it, every way to write that piece in small and capital letters."""
    starts = range(max(0, len(needle) - _PIECE), -1, -max(2, len(needle) // 6))
    for piece in (needle[start : start + _PIECE] for start in starts):
        yield list(map(bytes, product(*({byte, *bytes([byte]).upper()} for byte in piece))))


def for_errors(block: bytes, forwards: bool) -> int | None:
    spans = list(around(block, scanner(more=("Error", "Exception", "Interrupt")).offsets(block)))
    for start, end in spans if forwards else reversed(spans):
        if highlight_of(visible(block[start:end].decode("utf-8", "replace"))):
            return start
    return None


def find(
    logs: Sequence[Path],
    after: Hit,
    forwards: bool,
    match: Matcher,
    is_cancelled: Callable[[], bool],
) -> Hit | None:
    """From `after`, a line's start or the byte past it, through the other logs, wrapping around."""
    step = 1 if forwards else -1
    for turn in range(len(logs) + 1):
        index = (after.log + step * turn) % len(logs)
        if 0 < turn < len(logs) - _LOGS_AHEAD:
            _read_ahead(logs[(index + step * _LOGS_AHEAD) % len(logs)], forwards)
        with suppress(OSError), open(logs[index], "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            edge = min(after.line, size) if not turn else 0 if forwards else size
            blocks = _after(file.fileno(), edge, size) if forwards else _before(file.fileno(), edge)
            for start, block in blocks:
                if is_cancelled():
                    return None
                if (found := match(block, forwards)) is not None:
                    return Hit(index, start + block.rfind(b"\n", 0, found) + 1)
    return None


def prepare(
    logs: Sequence[Path], after: Hit, forwards: bool, is_cancelled: Callable[[], bool]
) -> None:
    """Has the first logs of a search read from the disk, while its text is still being typed."""
    room = _MOST_AHEAD
    for turn in range(len(logs)):
        log = logs[(after.log + (turn if forwards else -turn)) % len(logs)]
        with suppress(OSError):
            room -= min(log.stat().st_size, _BYTES_AHEAD)
        if room < 0 or is_cancelled():
            return
        _read_ahead(log, forwards)


def _read_ahead(log: Path, forwards: bool) -> None:
    """A disk is much quicker with several reads under way."""
    with suppress(OSError, AttributeError), open(log, "rb", buffering=0) as file:
        start = 0 if forwards else max(0, os.fstat(file.fileno()).st_size - _BYTES_AHEAD)
        os.posix_fadvise(file.fileno(), start, _BYTES_AHEAD, os.POSIX_FADV_WILLNEED)


def _after(log: int, start: int, size: int) -> Iterator[tuple[int, bytes]]:
    is_mid_line = bool(start) and os.pread(log, 1, start - 1) != b"\n"
    while start < size and (block := os.pread(log, _BLOCK, start)):
        end = len(block) if len(block) < _BLOCK else block.rfind(b"\n") + 1 or len(block)
        skipped = block.find(b"\n") + 1 or end if is_mid_line else 0
        is_mid_line = is_mid_line and b"\n" not in block
        yield start + skipped, block[skipped:end]
        start += end


def _before(log: int, end: int) -> Iterator[tuple[int, bytes]]:
    while end > 0:
        start = max(0, end - _BLOCK)
        block = os.pread(log, end - start, start)
        cut = block.find(b"\n", 0, len(block) - 1) + 1 if start else 0
        yield start + cut, block[cut:]
        end = start + cut
