"""What is said of a stop: who is saving, who was killed, and what runs on after a success."""

from __future__ import annotations

from collections.abc import Iterator

from ...launchers._spec.plan import GRACE
from ...launchers._store import records
from ...launchers._store.state import AttemptState
from ...probes._text import capitalised, name_ranks, name_some

_MOST_TOLD = 8


def what_a_stop_does(grace: float | None) -> str:
    if grace is None:
        return f"The ranks are interrupted. They get {GRACE:g} s, and more while they save."
    return f"The ranks are interrupted, and killed if they are left after {grace:g} s."


class Saving:
    """Tells of each rank once."""

    def __init__(self) -> None:
        self._told: set[int] = set()

    def news(self, state: AttemptState) -> Iterator[str]:
        for rank in state.all(records.Rank):
            if rank.saving and rank.rank not in self._told and len(self._told) < _MOST_TOLD:
                what = "saving" if rank.saving is True else f"writing {rank.saving}"
                hurry = f". To kill it now: ranktop stop {state.folder.run.id} --grace 0"
                yield f"rank {rank.rank} on {rank.host} is {what}" + hurry * (not self._told)
                self._told.add(rank.rank)


def killed(state: AttemptState) -> list[str]:
    hosts = state.end.killed_on if state.end else ()
    if not hosts:
        return []
    ranks = sorted(rank.rank for rank in state.all(records.Rank) if rank.killed)
    who = capitalised(name_ranks(ranks)) if ranks else "A process of the job"
    return [
        f"{who} on {name_some(hosts)} had not ended in time, and got SIGKILL.",
        "What was being saved may be incomplete. --grace SECONDS gives more time.",
    ]


def left_running(state: AttemptState) -> list[str]:
    left = state.end.left_running if state.end else ()
    hosts = state.folder.unsettled_hosts() if left else ()
    lines = [f"{p.host}: {p.command} (pid {p.pid})" for p in left if p.host in hosts]
    more = [f"and {len(lines) - _MOST_TOLD} more"] if len(lines) > _MOST_TOLD else []
    ending = f"the job left that running. To end it: ranktop stop {state.folder.run.id}"
    return [*lines[:_MOST_TOLD], *more, ending] if lines else []
