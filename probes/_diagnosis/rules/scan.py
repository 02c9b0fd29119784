"""Finds the lines that the rules know, without splitting the rest."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, Implementation

from ..._observations import Raised
from ..._text import visible
from . import RULES, Role, Rule
from .base import needle_of, pattern_of

REACH = 1500  # Of a longer line, only this much on each side of a needle is read.
# In one chunk, a needle that floods is read this often from the start, and from the end.
_FLOOD = 150
_SOURCE_CODE = re.compile(r"\s*(?:\[rank\d+\]:)?\s+(?:raise|except|warnings\.warn)\b")
_MESSAGES = tuple((rule, message) for rule in RULES for message in rule.messages)
_PRECEDENCE = (Role.VERDICT, Role.CAUSE, Role.VICTIM, Role.SYMPTOM)


class Place(NamedTuple):
    file: str
    line: int


class LogMatch(NamedTuple):
    rule: Rule
    line: str
    fields: Mapping[str, str] = {}
    start: int = 0  # Of the message, in the line.
    place: Place | None = None  # In a saved log.

    def number(self, name: str) -> int | None:
        return int(self.fields[name]) if name in self.fields else None


class Sieve:
    """Looks for the rules' needles, and for `more`, all in one pass."""

    def __init__(self, more: Iterable[str] = ()) -> None:
        needles = [*(needle_of(message) for _, message in _MESSAGES), *more]
        self._automaton = BytesAhoCorasick(
            [needle.encode() for needle in needles], implementation=Implementation.DFA
        )

    def needles(self, data: bytes) -> set[int]:
        return {hit[0] for hit in self._automaton.find_matches_as_indexes(data, overlapping=True)}

    def offsets(self, data: bytes) -> list[int]:
        hits = self._automaton.find_matches_as_indexes(data, overlapping=True)
        if len(hits) <= 2 * _FLOOD:
            return sorted(start for _, start, _ in hits)
        total, seen, kept = Counter(hit[0] for hit in hits), Counter[int](), []
        for needle, start, _ in hits:
            seen[needle] += 1
            if not _FLOOD < seen[needle] <= total[needle] - _FLOOD:
                kept.append(start)
        return sorted(kept)


_sieve = cache(Sieve)


def match_line(line: str, frames: str | None = None) -> LogMatch | None:
    """`frames` has a "file:function" for each frame, if the line is an exception's."""
    needles = _sieve().needles(line.encode("utf-8", "replace"))
    if not needles or _SOURCE_CODE.match(line):
        return None
    for index in sorted(needles):
        rule, message = _MESSAGES[index]
        if rule.within and not (frames and any(part in frames for part in rule.within)):
            continue
        if hit := pattern_of(message).search(line):
            indent = len(line) - len(line.lstrip())
            return LogMatch(rule, line.strip(), hit.groupdict(), max(0, hit.start() - indent))
    return None


def around(data: bytes, offsets: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The lines at these offsets, or the parts of long ones."""
    end = -1
    for offset in offsets:
        if offset > end:
            earliest = max(end + 1, offset - REACH)
            start = max(earliest, data.rfind(b"\n", earliest, offset) + 1)
            end = data.find(b"\n", offset, offset + REACH)
            end = offset + REACH if end < 0 else end
            yield start, end


def scan(lines: bytes) -> Iterator[LogMatch]:
    for start, end in around(lines, _sieve().offsets(lines)):
        # An error is often glued to a progress bar, and may be overwritten by its next state.
        for part in lines[start:end].decode("utf-8", "replace").split("\r"):
            match = match_line(visible(part))
            if match and match.rule.role is not Role.NOISE:
                yield match


def text_of(exception: Raised) -> str:
    return f"{exception.name}: {exception.message}" if exception.message else exception.name


def frames_of(exception: Raised) -> str:
    return "\n".join(f"{frame.file}:{frame.function}" for frame in exception.stack)


def match_exception(exception: Raised) -> LogMatch | None:
    frames = frames_of(exception)
    lines = text_of(exception).split("\n")
    return most_telling(match_line(visible(line[: 2 * REACH]), frames) for line in lines)


def most_telling(matches: Iterable[LogMatch | None]) -> LogMatch | None:
    """Of one process's last words."""
    known = [match for match in matches if match and match.rule.role in _PRECEDENCE]
    return min(known, key=lambda match: _PRECEDENCE.index(match.rule.role), default=None)
