"""Which ranks wait in a collective, and for whom.

Load proves nothing here: a rank that waits on NCCL spins a core and shows its GPU at 100%.
"""

from __future__ import annotations

from typing import NamedTuple

from .._observations import Progress, Stack
from .scene import Scene

_WAIT_AFTER = 2.0
_COMMUNICATES = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/rendezvous.py")
# Where a rank stands while a collective that it began earlier is unfinished.
_SYNCHRONISES = ("/torch/autograd/", "/torch/cuda/", "/torch/nn/parallel/", "/torch/distributed/")


class Wait(NamedTuple):
    seconds: float
    call: str
    stack: Stack
    behind: frozenset[int]  # Its peers that have not begun the collective; empty if unknown.


def find_waits(scene: Scene) -> dict[int, Wait]:
    progress = {
        rank: actor.reading.progress
        for rank, actor in scene.ranks.items()
        if actor.reading and actor.reading.progress and not actor.reading.suspended
    }
    counts: dict[str, dict[int, int]] = {}
    for rank, actor in scene.ranks.items():
        for group in (
            actor.reading.progress.groups if actor.reading and actor.reading.progress else ()
        ):
            if group.count is not None:
                counts.setdefault(group.name, {})[rank] = group.count
    lagging: dict[tuple[str, int], frozenset[int]] = {}

    def behind(name: str, count: int) -> frozenset[int]:
        if (name, count) not in lagging:
            lagging[name, count] = frozenset(r for r, n in counts[name].items() if n < count)
        return lagging[name, count]

    waits = {}
    for rank, own in progress.items():
        if scene.ranks[rank].is_running and own.counters_still_for >= _WAIT_AFTER:
            late = [behind(g.name, g.count) for g in own.groups if g.count is not None]
            wait = _wait(own, late[0] if len(late) == 1 else frozenset().union(*late))
            if wait:
                waits[rank] = wait
    return waits


def _wait(progress: Progress, behind: frozenset[int]) -> Wait | None:
    stack = progress.stack
    innermost = stack[-1].file if stack else ""
    still = min(progress.stack_still_for, progress.counters_still_for)
    if still >= _WAIT_AFTER:
        if innermost.endswith(_COMMUNICATES):
            # Sends and receives move the counters of only the two ranks that take part.
            paired = _call(stack) in ("send", "recv")
            return Wait(still, _call(stack), stack, frozenset() if paired else behind)
        if progress.pending and any(part in innermost for part in _SYNCHRONISES):
            return Wait(still, _call(stack), stack, behind)
    if behind and progress.pending is not False:
        return Wait(progress.counters_still_for, _call(stack), stack, behind)
    return None


def _call(stack: Stack) -> str:
    """The torch function that the script called."""
    for frame in stack:
        if frame.file.endswith(_COMMUNICATES):
            return frame.function
    in_backward = any("/torch/autograd/" in frame.file for frame in stack)
    return "backward" if in_backward else "a collective"


def awaited(scene: Scene, waits: dict[int, Wait]) -> set[int]:
    """The ranks at the end of the chains of waits."""
    free = scene.ranks.keys() - waits.keys()
    if any(not behind for behind in {wait.behind for wait in waits.values()}):
        # Some wait names nobody, so each free rank is a suspect, unless another wait names one.
        named = set().union(*{wait.behind for wait in waits.values()}) & free
        return named or free
    return set().union(*{wait.behind for wait in waits.values()}) & free
