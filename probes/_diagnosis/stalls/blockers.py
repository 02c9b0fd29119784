"""The finding for ranks at the end of the chains: stalled if they do nothing, busy if they work."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..._findings import Evidence, Finding, manual_fix
from ..._text import capitalised, name_ranks, name_some
from ..facts import stacks
from ..facts.attempt import AttemptFacts, Process
from . import stack_groups
from .activity import Conduct, Manner, stack_of
from .wait_graph import Party
from .waits import Wait

_STACKS_SHOWN = 3


class Suspect(NamedTuple):
    rank: int
    process: Process
    conduct: Conduct


def finding(
    suspects: Sequence[Suspect],
    waits: Mapping[int, Wait],
    parties: Sequence[Party],
    facts: AttemptFacts,
) -> Finding:
    first = suspects[0]
    is_busy = first.conduct.manner is Manner.WORKING
    kind = "rank-busy" if is_busy else "rank-stalled"
    ranks = tuple(suspect.rank for suspect in suspects)
    alike: dict[Hashable, list[Suspect]] = {}
    for suspect in suspects:
        alike.setdefault(suspect.conduct.rest, []).append(suspect)
    clauses = [_clause(same, facts) for same in list(alike.values())[:2]]
    clauses += [stack_groups.sentence(*group) for group in stack_groups.grouped(waits)[:1]]
    shown = [same[0] for same in alike.values()][:_STACKS_SHOWN]
    is_certain = (
        len(ranks) == 1 and first.conduct.is_certain and not all(p.is_vague for p in parties or ())
    )
    fix = manual_fix("unblock-rank", f"Unblock rank {first.rank}", first.conduct.advice)
    return Finding(
        id=f"{kind}-{ranks[0]}",
        kind=kind,
        severity="info" if is_busy else "warning",
        confidence="certain" if is_certain or not parties else "likely",
        ranks=ranks,
        affected_ranks=tuple(sorted(waits)),
        hosts=facts.hosts_of(ranks),
        summary=capitalised("; ".join(clauses)),
        evidence=(
            *(item for suspect in shown for item in _stacks(suspect.process)),
            *stack_groups.evidence(waits, _for_whom(parties)),
        ),
        fixes=() if is_busy else (fix,),
    )


def _clause(same: Sequence[Suspect], facts: AttemptFacts) -> str:
    ranks = [suspect.rank for suspect in same]
    who = f"{name_ranks(ranks)} on {name_some(facts.hosts_of(ranks))}"
    return f"{who} {same[0].conduct.predicate(len(ranks) > 1)}"


def _for_whom(parties: Sequence[Party]) -> dict[int, str]:
    """Spells out the chain, where there is more than one link to it."""
    named = [party for party in parties if not party.is_vague and party.awaited - party.ranks]
    if len({party.awaited for party in named}) < 2:
        return {}
    return {min(p.ranks): f", for {name_ranks(p.awaited - p.ranks)}" for p in named}


def _stacks(process: Process) -> Iterator[Evidence]:
    progress = process.reading.progress if process.reading and not process.exited else None
    if not progress:
        return
    if stack_of(process):
        yield process.evidence(
            "py-spy" if progress.is_spied else "stack", stacks.show(progress.stack)
        )
    if progress.spy_problem:
        whose = "its present stack" if progress.silent_for else "the worker's stack"
        yield process.evidence("py-spy", f"{whose} is unknown: {progress.spy_problem}")
    for worker in [worker for worker in progress.workers if worker.stack][:1]:
        yield process.evidence("worker", stacks.show(worker.stack, most=2))
    for stack in progress.threads[:2]:
        yield process.evidence("thread", stacks.show(stack, most=2))
