"""Folds the ranks that spend their time alike into a few groups."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import log, sqrt
from statistics import fmean, median
from typing import NamedTuple

from .measured import PARTS, Line, Measured, Part, RankProfile

_ALIKE = 0.1
_MOST_GROUPS = 6
_Ranks = dict[int, Measured]


class Group(NamedTuple):
    ranks: tuple[int, ...]
    shares: dict[Part, float]


def sampled(ranks: Iterable[RankProfile]) -> _Ranks:
    return {each.rank: each.measured for each in ranks if each.measured and each.has_samples}


def folded(ranks: _Ranks) -> list[Group]:
    """The group that differs most within itself is split, until none differs much."""
    groups = [ranks] if ranks else []
    while 0 < len(groups) < _MOST_GROUPS:
        excess, at, part = max(
            (_excess(group, part), at, part) for at, group in enumerate(groups) for part in PARTS
        )
        if excess <= 0:
            break
        groups[at : at + 1] = _halves(groups[at], part)
    return [
        Group(tuple(sorted(group)), {p: fmean(m.share(p) for m in group.values()) for p in PARTS})
        for group in sorted(groups, key=min)
    ]


def _excess(group: _Ranks, part: Part) -> float:
    """By how much its shares differ more than chance would make those of so many equal ranks."""
    shares = [each.share(part) for each in group.values()]
    low, high = min(shares), max(shares)
    middle, samples = (low + high) / 2, median(each.samples for each in group.values())
    error = sqrt(max(0, middle * (1 - middle)) / max(1, samples))
    return high - low - max(_ALIKE, error * (2 + 2 * sqrt(2 * log(len(shares)))))


def _halves(group: _Ranks, part: Part) -> list[_Ranks]:
    """At the widest gap around the middle, so that the cut goes through no cluster."""
    shares = sorted(each.share(part) for each in group.values())
    margin = (shares[-1] - shares[0]) / 4
    low, high = shares[0] + margin, shares[-1] - margin
    _, cut = max((b - a, a) for a, b in pairwise(shares) if b >= low and a <= high)
    return [
        {rank: each for rank, each in group.items() if (each.share(part) > cut) == is_above}
        for is_above in (False, True)
    ]


def step_seconds(ranks: Iterable[Measured]) -> float | None:
    known = [each.step_seconds for each in ranks if each.step_seconds]
    return median(known) if known else None


def top_lines(ranks: Sequence[Measured], part: Part | None = None) -> list[tuple[Line, float]]:
    """With each one's mean share of those ranks' time, the largest first.

    A line that is in several parts, as a backward pass is, comes once, with its main part.
    """
    shares: dict[tuple[str, int], float] = {}
    kinds: dict[tuple[str, int], dict[Part, float]] = {}
    lines: dict[tuple[str, int, Part], Line] = {}
    for rank in ranks:
        for line in (line for line in rank.lines if part in (None, line.part)):
            key = (line.file, line.line)
            shares[key] = shares.get(key, 0) + line.seconds / rank.seconds / len(ranks)
            kinds.setdefault(key, {})
            kinds[key][line.part] = kinds[key].get(line.part, 0) + line.seconds
            lines[line.file, line.line, line.part] = line
    order = sorted(shares, key=lambda key: -shares[key])
    return [
        (lines[(*key, max(kinds[key], key=kinds[key].__getitem__))], shares[key]) for key in order
    ]
