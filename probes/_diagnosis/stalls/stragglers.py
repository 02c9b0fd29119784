"""The rank that the others keep waiting for while the job moves: it is the one that never waits."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from statistics import median_high

from ..._findings import Evidence, Finding, manual_fix
from ..._observations import Span
from ..._text import capitalised, name_ranks, name_some
from ..facts.attempt import AttemptFacts
from .waits import RankReadings

_WINDOWS = (15, 6, 3)  # In spans. The longest that shows it gives the best figure.
_RECENT = 3
_LEAST_GAP = 0.2
_GAP_TO_KEEP_FINDING = 0.1
# The gap between two shares of n samples has a standard error of at most sqrt(0.5 / n).
_STANDARD_ERRORS = 4.5
_WAITING, _SAMPLES = attrgetter("waiting"), attrgetter("samples")


def _share(spans: Sequence[Span]) -> float:
    return sum(map(_WAITING, spans)) / max(1, sum(map(_SAMPLES, spans)))


def finding(readings: RankReadings, known: Collection[int], facts: AttemptFacts) -> Finding | None:
    """`known` were stragglers a moment ago, and stay so on less evidence."""
    spans_of = {rank: r.progress.wait_share for rank, r in readings.items() if r.progress}
    spans_of = {rank: spans for rank, spans in spans_of.items() if len(spans) >= _RECENT}
    if len(spans_of) < max(2, len(readings)):
        return None
    # The median represents the others, of which a few more may be slow or ahead.
    lately = [
        median_high([p[-age].waiting / max(1, p[-age].samples) for p in spans_of.values()])
        for age in (1, 2, 3)
    ]
    for window in _WINDOWS:
        shares = {rank: _share(spans[-window:]) for rank, spans in spans_of.items()}
        median_share = median_high(shares.values())
        slow = []
        for rank in sorted(r for r in shares if median_share - shares[r] >= _GAP_TO_KEEP_FINDING):
            spans = spans_of[rank]
            gaps = [share - _share([spans[-age]]) for age, share in enumerate(lately, 1)]
            samples = max(1, sum(span.samples for span in spans[-window:]))
            needed = max(_LEAST_GAP, _STANDARD_ERRORS * (0.5 / samples) ** 0.5)
            gap = median_share - shares[rank]
            stays = rank in known and min(gap, max(gaps)) >= _GAP_TO_KEEP_FINDING
            if stays or (gap >= needed and min(gaps) >= _GAP_TO_KEEP_FINDING):
                slow.append(rank)
        if slow:
            return _finding(slow, shares, median_share, spans_of[slow[0]][-window:], facts)
    return None


def _finding(
    slow: list[int],
    shares: Mapping[int, float],
    median_share: float,
    spans: Sequence[Span],
    facts: AttemptFacts,
) -> Finding:
    own = min(shares[rank] for rank in slow)
    seconds, operations = sum(s.seconds for s in spans), sum(s.operations for s in spans)
    hosts, several = facts.hosts_of(slow), len(slow) > 1
    summary = f"{name_ranks(slow)} on {name_some(hosts)} {'are' if several else 'is'} slow: the "
    lost = median_share - own
    summary += f"others lose {lost:.0%} of their time waiting for {'them' if several else 'it'}"
    if operations:
        summary += f", {1000 * lost * seconds / operations:.0f} ms a collective"
    measured = (
        f"over {seconds:.0f} s it waited {own:.0%} of the time, and the others {median_share:.0%}"
    )
    advice = f"Compare its share of the data, and the load, disk and GPU clocks on {hosts[0]}."
    return Finding(
        id=f"straggler-{slow[0]}",
        kind="straggler",
        severity="info",
        confidence="likely",
        ranks=tuple(slow),
        affected_ranks=tuple(sorted(shares.keys() - set(slow))),
        hosts=hosts,
        summary=capitalised(summary),
        evidence=(Evidence("pace", slow[0], hosts[0], measured),),
        fixes=(manual_fix("even-out", f"Find what slows rank {slow[0]}", advice),),
    )
