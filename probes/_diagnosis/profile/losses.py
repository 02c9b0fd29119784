"""What a job would gain without each kind of loss. Ranks keep step, so the slowest one decides."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median_high, median_low

from ..._findings import Finding, manual_fix
from ..._text import capitalised, name_ranks, name_some
from ..slow import wording
from .folding import sampled, step_seconds, top_lines
from .measured import Measured, Part, RankProfile

_LOSSES: tuple[Part, ...] = ("input", "checkpoint", "gc")
_LONG_PAUSE = 0.03
_STRAGGLES = 0.2
_LEAST_SECONDS = 0.9
# The run's own findings know more of these than a few seconds of samples do.
_OF_THE_RUN = ("cpu-starved", "slow-checkpoint", "slow-network")
_Ranks = Mapping[int, Measured]


def findings(profiles: Sequence[RankProfile], known: Sequence[Finding] = ()) -> list[Finding]:
    """The largest loss first. `known` are the findings that the run has anyway."""
    ranks = {r: each for r, each in sampled(profiles).items() if each.seconds >= _LEAST_SECONDS}
    hosts = {each.rank: each.host for each in profiles}
    found = {finding.kind: finding for finding in (_losses(ranks, hosts, known) if ranks else ())}
    found |= {finding.kind: finding for finding in known if finding.kind in _OF_THE_RUN}
    return sorted(found.values(), key=lambda finding: -(finding.time_lost or 0))


def _losses(ranks: _Ranks, hosts: Mapping[int, str], known: Sequence[Finding]) -> Iterator[Finding]:
    waits, explained = waiting(ranks), set[int]()
    # The time of a rank that hangs is no loss that a faster loader would end.
    stands = any(each.stands_for for each in ranks.values())
    parts: tuple[Part, ...] = ("checkpoint",) if stands else _LOSSES
    # A job without steps may be starting, and what it does only once is no loss.
    if not (trains := is_training(ranks.values())):
        parts = ("input",) if any(each.has_workers is not None for each in ranks.values()) else ()
    for part in parts:
        if (share := gain(ranks, part)) >= wording.LEAST[part]:
            most = max(each.share(part) for each in ranks.values())
            own = {r: each for r, each in ranks.items() if each.share(part) >= most / 2}
            explained.update(own)
            # The run's own finding knows more, such as whether a core is free for a worker.
            fixes = next((f.fixes for f in known if f.kind == wording.KINDS[part]), ())
            if part == "input" and not fixes:
                workers = wording.more_workers(share, next(iter(own.values())).has_workers)
                fixes = (workers, wording.CHEAPER_BATCHES)
            told = _measured(next(iter(own.values())), part, share, step_seconds(ranks.values()))
            loss = wording.Loss(part, share, tuple(own), _place(own, part), "", told, fixes)
            yield wording.finding(loss, hosts)
    least, usual = min(waits.values()), median_high(waits.values())
    slow = {r: each for r, each in ranks.items() if waits[r] <= least + _STRAGGLES / 2}
    if usual - least >= _STRAGGLES and trains and not stands and not explained & slow.keys():
        yield _straggler(slow, usual - least, hosts)


def is_training(ranks: Iterable[Measured]) -> bool:
    """py-spy can miss every step."""
    return any(each.step_seconds or each.seen_by == "py-spy" for each in ranks)


def waiting(ranks: _Ranks) -> dict[int, float]:
    """The share in which each waits for others. Of GPU time, that is what the least busy lacks."""
    work = {rank: each.share("compute") + each.share("unsplit") for rank, each in ranks.items()}
    least = min(work.values())
    return {
        rank: each.share("communication") + min(each.share("unsplit"), work[rank] - least)
        for rank, each in ranks.items()
    }


def gain(ranks: _Ranks, part: Part) -> float:
    """The share of its time that the job would save if no rank spent any in that part."""
    waits = waiting(ranks)
    at_most = min(each.share(part) + waits[rank] for rank, each in ranks.items())
    # What even the slowest rank waits is the transfer itself, unless the ranks pause in turn.
    return max(at_most - min(waits.values()), min(at_most, _pauses(ranks, part)))


def _pauses(ranks: _Ranks, part: Part) -> float:
    """All ranks wait for the longest pause of each step, on whichever rank it is."""
    by_pass: dict[int, list[float]] = defaultdict(list)
    for each in ranks.values():
        for kind, number, seconds in each.pauses:
            by_pass[number] += [seconds] * (kind == part)
    total = 0.0
    for pauses in filter(None, by_pass.values()):
        usual = median_low(pauses + [0] * (len(ranks) - len(pauses)))
        total += max(pauses) if max(pauses) - usual >= _LONG_PAUSE else usual
    return total / max(each.seconds for each in ranks.values())


def _place(ranks: _Ranks, part: Part | None) -> str:
    lines = top_lines(list(ranks.values()), part)
    return lines[0][0].place if lines else ""


def _measured(first: Measured, part: Part, share: float, step: float | None) -> tuple[str, ...]:
    told = f"{first.share(part):.0%} of {first.seconds:.0f} s went there"
    if step and not first.stands_for:
        told += f". Without it a step would take {span(step * (1 - share))}, not {span(step)}"
    if part == "checkpoint" and sum(pause[0] == part for pause in first.pauses) == 1:
        return told, "only one save fell into the profile, so the whole run may lose less"
    return (told,)


def _straggler(slow: _Ranks, lost: float, hosts: Mapping[int, str]) -> Finding:
    own, place = tuple(dict.fromkeys(hosts[rank] for rank in slow)), _place(slow, None)
    summary = f"the job loses {lost:.0%} of its time waiting for {name_ranks(slow)} on "
    summary += name_some(own) + (f", mostly at {place}" if place else "")
    summary += f". {wording.gain(lost)}"
    advice = f"Compare its lines with the other ranks', and the load and GPU clocks on {own[0]}."
    return Finding(
        id=f"straggler-{min(slow)}",
        kind="straggler",
        severity="warning",
        confidence="likely",
        ranks=tuple(slow),
        affected_ranks=tuple(sorted(hosts.keys() - slow.keys())),
        hosts=own,
        time_lost=round(lost, 3),
        summary=capitalised(summary),
        fixes=(manual_fix("even-out", f"Find what slows rank {min(slow)}", advice),),
    )


def span(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"
