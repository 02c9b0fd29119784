"""Finds the lines that match a rule, without splitting the output into lines."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, Implementation

from ..._observations import Raised
from ..._text import visible
from . import RULES, LogRule, Role
from .base import needle_of, pattern_of

REACH = 1500  # Of a longer line, only this much on each side of a needle is read.
# Of a needle that repeats in one chunk, only this many hits at each end are read.
_FLOOD = 150
_SOURCE_CODE = re.compile(r"\s*(?:\[rank\d+\]:)?\s+(?:raise|except|warnings\.warn)\b")
_ERRORS = (Role.VERDICT, Role.CAUSE, Role.VICTIM, Role.SYMPTOM)
# NCCL buffers its output, so another message can begin in the middle of one of its lines.
_MESSAGE_START = re.compile(
    r"NCCL (?:(?P<info>INFO|TRACE)|WARN) |\[rank\d+\]|\w(?:Error|Exception): |what\(\):"
)
NCCL_INFO = "nccl-info"  # The name that an error's rule has where NCCL logs it at that level.


class Place(NamedTuple):
    file: str
    line: int


class LogMatch(NamedTuple):
    rule: LogRule
    line: str
    fields: Mapping[str, str] = {}
    start: int = 0  # Of the message, in the line.
    place: Place | None = None  # In a saved log.

    def number(self, name: str) -> int | None:
        return int(self.fields[name]) if name in self.fields else None

    @property
    def is_unfinished(self) -> bool:
        return self.rule.is_quoted and self.line.endswith(":")

    def continued(self, next_line: str) -> LogMatch:
        return self._replace(line=f"{self.line} {next_line.strip()}".strip())


class Scanner:
    """Looks for every rule's needle, and for the `more` needles, in one pass."""

    def __init__(self, rules: Iterable[LogRule], more: Iterable[str] = ()) -> None:
        self._messages = [(rule, message) for rule in rules for message in rule.messages]
        self._more = more

    @cached_property
    def _automaton(self) -> BytesAhoCorasick:
        needles = [*(needle_of(message) for _, message in self._messages), *self._more]
        return BytesAhoCorasick(list(map(str.encode, needles)), implementation=Implementation.DFA)

    def hits(self, data: bytes) -> list[tuple[int, int, int]]:
        """Each needle's number, start and end, in the order of the ends."""
        return self._automaton.find_matches_as_indexes(data, overlapping=True)

    def offsets(self, data: bytes) -> list[int]:
        hits = self.hits(data)
        if len(hits) <= 2 * _FLOOD:
            return sorted([start for _, start, _ in hits]) if hits else []
        total, seen, kept = Counter(hit[0] for hit in hits), Counter[int](), []
        for needle, start, _ in hits:
            seen[needle] += 1
            if not _FLOOD < seen[needle] <= total[needle] - _FLOOD:
                kept.append(start)
        return sorted(kept)

    def match_line(self, line: str, frames: str | None = None) -> LogMatch | None:
        """`frames` has a "file:function" for each frame, if the line is an exception's."""
        hits = self.hits(line.encode("utf-8", "replace"))
        if not hits or _SOURCE_CODE.match(line):
            return None
        for index in sorted({hit[0] for hit in hits if hit[0] < len(self._messages)}):
            rule, message = self._messages[index]
            if not rule.applies_in(frames or ""):
                continue
            if hit := pattern_of(message).search(line):
                indent = len(line) - len(line.lstrip())
                if _is_nccl_info(line, hit.end()):
                    rule = _as_evidence(rule)
                return LogMatch(rule, line.strip(), hit.groupdict(), max(0, hit.start() - indent))
        return None

    def scan(self, lines: bytes) -> Iterator[LogMatch]:
        offsets = self.offsets(lines)
        for start, end in around(lines, offsets) if offsets else ():
            # An error often follows a progress bar on one line, and the bar may overwrite it.
            for part in lines[start:end].decode("utf-8", "replace").split("\r"):
                match = self.match_line(visible(part))
                if match and match.is_unfinished:
                    following = lines[end + 1 : end + REACH].partition(b"\n")[0]
                    match = match.continued(visible(following.decode("utf-8", "replace")))
                if match and match.rule.role is not Role.NOISE:
                    yield match

    def match_exception(self, exception: Raised) -> LogMatch | None:
        frames = frames_of(exception)
        lines = f"{text_of(exception)}\n{exception.wrapper}".split("\n")
        return most_specific(self.match_line(visible(line[: 2 * REACH]), frames) for line in lines)


def _is_nccl_info(line: str, end: int) -> bool:
    starts = list(_MESSAGE_START.finditer(line, 0, end)) if "NCCL " in line else ()
    return bool(starts and starts[-1]["info"])


@cache
def _as_evidence(rule: LogRule) -> LogRule:
    """NCCL logs an error as INFO when it retries or can go on. A site's rule is kept."""
    is_error = rule.role in (Role.CAUSE, Role.VICTIM, Role.SYMPTOM)
    return replace(rule, role=Role.FACT, name=NCCL_INFO) if is_error and rule in RULES else rule


@cache
def scanner(site_rules: tuple[LogRule, ...] = (), more: tuple[str, ...] = ()) -> Scanner:
    """A site's rules are tried before ours, so they can override one."""
    return Scanner((*site_rules, *RULES), more)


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


def text_of(exception: Raised) -> str:
    return f"{exception.name}: {exception.message}" if exception.message else exception.name


def frames_of(exception: Raised) -> str:
    return "\n".join(f"{frame.file}:{frame.function}" for frame in exception.stack)


def most_specific(matches: Iterable[LogMatch | None]) -> LogMatch | None:
    """Of the errors that one process printed before it ended."""
    known = [match for match in matches if match and match.rule.role in _ERRORS]
    return min(known, key=lambda match: match.rule.role.value, default=None)
