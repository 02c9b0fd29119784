"""The finding for a loss that is NaN or infinite: its first step, and the rank that had it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..._findings import Finding
from ..._text import name_ranks, one_line
from ..facts.attempt import Process, ranks_of
from ..rules.frameworks import FIND_NAN
from .streaks import Streak

KIND = "loss-not-finite"


def not_finite(streaks: Sequence[tuple[Process, Streak]], has_ended: bool) -> list[Finding]:
    """The averaged gradients spread one rank's NaN to all, so the others follow a step later."""
    if not any(s.counts_as_the_last_word if has_ended else s.is_long for _, s in streaks):
        return []
    earliest = min(_when(streak) for _, streak in streaks)
    first = [pair for pair in streaks if _when(pair[1]) == earliest]
    process, streak = min(first, key=lambda pair: pair[0].rank or 0)
    ranks = ranks_of(process for process, _ in first)
    later = tuple(sorted({*ranks_of(process for process, _ in streaks)}.difference(ranks)))
    reading = streak.reading
    what = "infinite" if math.isinf(reading.loss or 0) else "NaN"
    what = "NaN or infinite" if streak.is_hidden else what
    counts = (("step", reading.step), ("epoch", reading.epoch))
    when = " of ".join(f"{word} {number:,}" for word, number in counts if number is not None)
    summary = f"The loss has been {what} since {when}" if when else f"The loss has become {what}"
    if ranks and later:
        summary += f", first on {name_ranks(ranks)}"
    elif ranks:
        summary += f", in the log{'s' * (len(ranks) > 1)} of {name_ranks(ranks)}"
    if streak.is_hidden:
        summary += ". Trainer logs it as 0, because of logging_nan_inf_filter"
    elif streak.before_loss is not None:
        summary += f". Before that it was {streak.before_loss:.4g}"
    evidence = [process.evidence("log", one_line(streak.line, 300), streak.place)]
    if streak.before:
        evidence.insert(0, process.evidence("log", one_line(streak.before, 300)))
    return [
        Finding(
            id=KIND,
            kind=KIND,
            severity="warning",
            confidence="likely" if streak.is_hidden else "certain",
            ranks=ranks,
            affected_ranks=later,
            hosts=tuple(dict.fromkeys(process.host for process, _ in first if process.host)),
            summary=summary,
            evidence=tuple(evidence),
            fixes=(FIND_NAN,),
        )
    ]


def _when(streak: Streak) -> tuple[float, ...]:
    epoch, step = streak.reading.epoch, streak.reading.step
    return (epoch is None and step is None, epoch or 0, math.inf if step is None else step)
