"""Where a run's wall time went, and how many GPU-hours that lost."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from .._store import records
from .._store.history import timeline
from .._store.state import AttemptState

_PARTS = ("queued", "starting", "running", "stalled", "between_attempts")


class TimeSpent(Struct, frozen=True):
    seconds: dict[str, float]
    gpu_hours_lost: float | None  # None for a job without GPUs.

    def to_json(self) -> dict[str, object]:
        lost = self.gpu_hours_lost
        seconds = {part: round(seconds, 3) for part, seconds in self.seconds.items()}
        return {"time_spent": seconds, "gpu_hours_lost": lost and round(lost, 4)}


def of_each(states: Sequence[AttemptState]) -> list[TimeSpent]:
    """Each attempt has the time between the one before it and its own start."""
    now = time.time()
    return [_of(state, before, now) for before, state in pairwise((None, *states)) if state]


def total(states: Sequence[AttemptState]) -> TimeSpent:
    each = of_each(states)
    lost = [one.gpu_hours_lost for one in each if one.gpu_hours_lost is not None]
    seconds = {part: sum(one.seconds[part] for one in each) for part in _PARTS}
    return TimeSpent(seconds, sum(lost) if lost else None)


def up_to(state: AttemptState) -> TimeSpent:
    earlier = state.folder.run.attempts()[: state.folder.number - 1]
    return total([*map(AttemptState.load, earlier), state])


def _of(state: AttemptState, before: AttemptState | None, now: float) -> TimeSpent:
    seconds = dict.fromkeys(_PARTS, 0.0) | timeline.seconds_until(state.timeline, now)
    idle = seconds["starting"] + seconds["stalled"]
    if before and before.end:
        began = state.start or state.end
        seconds["between_attempts"] = max(0, (began.time if began else now) - before.end.time)
        idle += seconds["between_attempts"] * _kept_its_gpus(before, state)
    gpus = _gpus(state) or (_gpus(before) if before and not state.plan else 0)
    return TimeSpent(seconds, gpus * idle / 3600 if gpus else None)


def _kept_its_gpus(before: AttemptState, state: AttemptState) -> bool:
    """Until a person retries, others may use the nodes."""
    earlier, later = ({a.job_id for a in each.all(records.Allocation)} for each in (before, state))
    if state.folder.request.by == "requeue":
        return False
    return bool(earlier & later) if earlier and later else state.folder.request.by != "user"


def _gpus(state: AttemptState) -> int:
    """Those that Slurm gave the job, or else those that its ranks were seen on."""
    if state.plan and state.all(records.Allocation):
        return sum(len(node.gpus) for node in state.plan.nodes)
    loads = ((rank.host, state.last_load(rank.rank)) for rank in state.all(records.Rank))
    return len({(host, index) for host, load in loads if load for index in load.gpus})
