"""Says why a straggler is slow: by what it spends more time on than the other ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from ..._findings import Fix
from . import wording
from .losses import cpu_cause, is_full
from .pace import LEAST_INTERVALS, Pace, total

_LEAST_EXCESS = 0.12
_COMPARED = 32


class Cause(NamedTuple):
    name: str
    sentence: str
    fixes: tuple[Fix, ...]


def cause(
    slow: Sequence[int], paces: Mapping[int, Pace], throttled: Mapping[int, Sequence[str]]
) -> Cause | None:
    rank = slow[0]
    if rank in throttled and len(throttled) <= len(paces) / 2:
        sentence = f"Rank {rank}'s GPU is throttled ({', '.join(throttled[rank])})"
        return Cause("gpu", sentence, (wording.COOLING,))
    others = [p for r, p in paces.items() if r not in slow and p.intervals][:_COMPARED]
    if not others or rank not in paces or not paces[rank].intervals:
        return None
    pace = paces[rank]
    own, *rest = (total(list(p.intervals)[-LEAST_INTERVALS:]) for p in (pace, *others))
    shares = {part: min(getattr(own, part), own.gpu_idle) / own.seconds for part in wording.KINDS}
    excess = {
        part: share - median_low(getattr(each, part) / each.seconds for each in rest)
        for part, share in shares.items()
    }
    # A want of cores lengthens all the other parts.
    part = max(excess, key=lambda part: excess[part] * (2 if part == "cpu" else 1))
    if excess[part] < _LEAST_EXCESS:
        return None
    sentence = f"Rank {rank} spends {shares[part]:.0%} of its time {wording.ACTIVITY[part]}"
    fixes = wording.advice(part, excess[part])
    if part == "cpu" and is_full(own) and (found := cpu_cause(pace)):
        sentence, fixes = f"{sentence}: {found[0]}", found[1]
    elif part == "cpu":
        fixes = (wording.NEIGHBOURS, *fixes)
    return Cause(part, sentence, fixes)
