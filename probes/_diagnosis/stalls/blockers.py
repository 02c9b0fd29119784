"""The finding for the ranks that block the others: stalled if they are idle, busy if they work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._findings import Evidence, Finding, manual_fix
from ..._text import capitalised, name_ranks, name_some
from ..facts import stacks
from ..facts.attempt import AttemptFacts, Process, group_by
from . import stack_groups
from .activity import Activity, State
from .wait_graph import WaitGroup
from .waits import Waits

_STACKS_SHOWN = 3


class Blocker(NamedTuple):
    rank: int
    process: Process
    activity: Activity


def finding(
    blocking: Sequence[Blocker], waits: Waits, wait_groups: Sequence[WaitGroup], facts: AttemptFacts
) -> Finding:
    first = blocking[0]
    is_busy = first.activity.state is State.WORKING
    kind = "rank-busy" if is_busy else "rank-stalled"
    ranks = tuple(b.rank for b in blocking)
    alike = group_by(blocking, lambda blocker: blocker.activity.words)
    clauses = [_clause(same, facts) for same in alike[:2]]
    clauses += [stack_groups.sentence(*group) for group in stack_groups.grouped(waits)[:1]]
    is_guessed = all(w.is_guessed for w in wait_groups)
    is_certain = len(ranks) == 1 and first.activity.is_certain and not is_guessed
    fix = manual_fix("unblock-rank", f"Unblock rank {first.rank}", first.activity.advice)
    return Finding(
        id=f"{kind}-{ranks[0]}",
        kind=kind,
        severity="info" if is_busy else "warning",
        confidence="certain" if is_certain or not wait_groups else "likely",
        ranks=ranks,
        affected_ranks=tuple(sorted(waits)),
        hosts=facts.hosts_of(ranks),
        summary=capitalised("; ".join(clauses)),
        evidence=(
            *(item for same in alike[:_STACKS_SHOWN] for item in _stacks(same[0].process)),
            *stack_groups.evidence(waits, _for_whom(wait_groups)),
        ),
        fixes=() if is_busy else (fix,),
    )


def _clause(same: Sequence[Blocker], facts: AttemptFacts) -> str:
    ranks = [b.rank for b in same]
    who = f"{name_ranks(ranks)} on {name_some(facts.hosts_of(ranks))}"
    return f"{who} {same[0].activity.predicate(len(ranks) > 1)}"


def _for_whom(wait_groups: Sequence[WaitGroup]) -> dict[int, str]:
    """Says for whom each group waits, if they wait for different ranks."""
    named = [w for w in wait_groups if not w.is_guessed and w.awaited - w.ranks]
    if len({w.awaited for w in named}) < 2:
        return {}
    return {min(p.ranks): f", for {name_ranks(p.awaited - p.ranks)}" for p in named}


def _stacks(process: Process) -> Iterator[Evidence]:
    progress = None if process.exited else process.progress
    if not progress:
        return
    if progress.stack:
        source = "py-spy" if progress.is_spied else "stack"
        yield process.evidence(source, stacks.show(progress.stack))
    if progress.spy_problem:
        whose = "its present stack" if progress.silent_for else "the worker's stack"
        yield process.evidence("py-spy", f"{whose} is unknown: {progress.spy_problem}")
    for worker in [worker for worker in progress.workers if worker.stack][:1]:
        yield process.evidence("worker", stacks.show(worker.stack, most=2))
    for stack in progress.threads[:2]:
        yield process.evidence("thread", stacks.show(stack, most=2))
