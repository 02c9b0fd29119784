"""Finds the lines that the rules know, without splitting the rest."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .._text import visible
from .rules import RULES, Role, Rule

_NEEDLES = tuple(dict.fromkeys(rule.needle.encode() for rule in RULES))
_REACH = 2000  # Of a longer line, only this much on each side of a needle is read.


class Clue(NamedTuple):
    rule: Rule
    line: str

    def group(self, name: str) -> str | None:
        match = self.rule.regex.search(self.line)
        return match.groupdict().get(name) if match else None


def match_line(line: str) -> Rule | None:
    for rule in RULES:
        if rule.needle in line and rule.regex.search(line):
            return None if rule.role is Role.NOISE else rule
    return None


def scan(lines: bytes) -> Iterator[Clue]:
    spans = set()
    for needle in _NEEDLES:
        found = lines.find(needle)
        while found >= 0:
            earliest = max(0, found - _REACH)
            start = max(earliest, lines.rfind(b"\n", earliest, found) + 1)
            end = lines.find(b"\n", found, found + _REACH)
            end = found + _REACH if end < 0 else end
            spans.add((start, end))
            found = lines.find(needle, end)
    for start, end in sorted(spans):
        # An error is often glued to a progress bar, and may be overwritten by its next state.
        for part in lines[start:end].decode("utf-8", "replace").split("\r"):
            line = visible(part)
            rule = match_line(line)
            if rule:
                yield Clue(rule, line.strip())
