"""Whether a rank waits for its peers, and in which call.

Load proves nothing here: a rank that waits on NCCL spins a core and shows its GPU at 100%.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from ..._node.common import frame_patterns
from ..._observations import Group, Progress, RankReading, Stack
from ..facts import stacks

WAIT_AFTER = 2.0
_SEND_RECV = ("send", "recv", "isend", "irecv")
# Where a rank is while a collective that it began earlier is unfinished.
_SYNCHRONISES = ("/torch/cuda/", "/torch/nn/parallel/", "/torch/distributed/")
_NON_COLLECTIVE_PATHS = ("/torch/distributed/checkpoint/", "/torch/distributed/elastic/")
_DEBUGGERS = ("/pdb.py", "/bdb.py", "/pydevd.py", "/debugpy/server/api.py", "/pudb/debugger.py")


class WaitType(Enum):
    COLLECTIVE = auto()
    SEND_RECV = auto()  # A send or a receive.
    MPI = auto()
    RENDEZVOUS = auto()
    UNKNOWN = auto()  # On a handle, for an unknown rank.


class Wait(NamedTuple):
    type: WaitType
    call: str | None  # By the name that the script uses.
    seconds: float
    stack: Stack
    groups: tuple[Group, ...] = ()  # The process groups in which it may be waiting.
    peer: int | None = None
    is_surely_waiting: bool = True  # Otherwise a long computation on the GPU looks the same.

    @property
    def where(self) -> str:
        call = self.call or ("a collective" if self.type is WaitType.COLLECTIVE else "wait()")
        return f"in {call}{stacks.at_place(self.stack)}"


Waits = Mapping[int, Wait]  # By rank, as is the next.
RankReadings = Mapping[int, RankReading]


def group_key(group: Group) -> Hashable:
    """Equal in the reports of all the members of a process group."""
    return group.name, group.ranks


def on_nccl(progress: Progress) -> bool:
    return "nccl" in (progress.backend or "")


def is_in_debugger(stack: Stack) -> bool:
    has_debugger = any(frame.file.endswith(_DEBUGGERS) and not frame.own for frame in stack[-12:])
    return has_debugger and not stack[-1].own


def is_in_loader(stack: Stack) -> bool:
    return any(frame.file.endswith(frame_patterns.LOADER_FILE) for frame in stack)


def is_asleep(reading: RankReading) -> bool:
    """In one long `sleep`, so that no work in its other threads can be what it waits for."""
    progress = reading.progress
    return bool(
        progress
        and progress.stack
        and frame_patterns.sleeps(progress.stack[-1].source)
        and min(reading.asleep_for + 1, progress.stack_still_for) >= WAIT_AFTER
    )


def find_waits(readings: RankReadings) -> dict[int, Wait]:
    counts: dict[Hashable, set[int]] = {}
    for reading in readings.values():
        for group in reading.progress.groups if reading.progress else ():
            if group.count is not None:
                counts.setdefault(group_key(group), set()).add(group.count)
    waits = {}
    for rank, reading in readings.items():
        progress = reading.progress
        if progress and _could_wait(reading, progress):
            known = [
                (g.count, counts[group_key(g)]) for g in progress.groups if g.count is not None
            ]
            leads = any(count > min(all_) for count, all_ in known)
            lags = any(count < max(all_) for count, all_ in known)
            if wait := _in_call(progress) or _after_call(reading, progress, leads, lags):
                waits[rank] = wait
    return waits


def _could_wait(reading: RankReading, progress: Progress) -> bool:
    if reading.suspended or progress.is_leaving or (progress.silent_for and not progress.is_spied):
        return False
    stack = progress.stack
    return bool(stack) and progress.counters_still_for >= WAIT_AFTER and not is_in_debugger(stack)


def _in_call(progress: Progress) -> Wait | None:
    """The stack itself shows the call."""
    stack, arguments = progress.stack, progress.arguments
    seconds = min(progress.stack_still_for, progress.counters_still_for)
    calls = [frame.function for frame in stack if frame.file.endswith(frame_patterns.C10D_FILE)]
    if seconds < WAIT_AFTER or any(call in frame_patterns.LOCAL_CALLS for call in calls):
        return None
    if not calls:
        name = progress.has_mpi and frame_patterns.mpi_call(stack[-1].source)
        return Wait(WaitType.MPI, f"MPI's {name}", seconds, stack) if name else None
    call = calls[0]
    if call == "init_process_group":
        loading = any(frame_patterns.is_import(frame.file) for frame in stack[-8:])
        return None if loading else Wait(WaitType.RENDEZVOUS, call, seconds, stack)
    groups = tuple(group for group in progress.groups if group.name == arguments.group)
    if call.startswith(_SEND_RECV) or call == "batch_isend_irecv":
        return Wait(WaitType.SEND_RECV, call, seconds, stack, groups, arguments.peer)
    if "new_" in call:
        groups = (Group("new", None, arguments.members),)
    groups = groups or _pending(progress)
    return Wait(WaitType.COLLECTIVE, call, seconds, stack, groups, arguments.peer)


def _after_call(reading: RankReading, progress: Progress, leads: bool, lags: bool) -> Wait | None:
    """The call has returned, as NCCL's always do, and the rank is at a later line."""
    stack = progress.stack
    last = stack[-1]
    if not progress.groups or is_in_loader(stack) or frame_patterns.asks_for_input(last.source):
        return None
    if is_asleep(reading) and not progress.polls:
        return None
    still = min(progress.stack_still_for, progress.counters_still_for)
    if progress.pending:
        if _is_in_standard_library(stack) and not any(map(_is_in_torch, progress.threads)):
            return None  # It waits for an event, a queue or a child, and no CUDA call is there.
        seconds = min(max(still, progress.nothing_new_for or 0), progress.counters_still_for)
        return _in_collective(progress, seconds) if seconds >= WAIT_AFTER else None
    if still < WAIT_AFTER:
        return None
    nccl, is_passive = on_nccl(progress), reading.idle_for > 0 or on_nccl(progress)
    if progress.polls or (is_passive and frame_patterns.awaits_handle(last.source)):
        if progress.pending is None and leads and progress.polls:
            return _in_collective(progress, still)
        return Wait(WaitType.UNKNOWN, None, still, stack)
    in_library = any(part in last.file for part in _SYNCHRONISES) and not any(
        part in last.file for part in _NON_COLLECTIVE_PATHS
    )
    if progress.pending is False:  # NCCL counts a collective, then connects, then records it.
        return _in_collective(progress, still) if nccl and in_library and leads else None
    # The rest is for a torch without a Flight Recorder.
    at_sync = in_library or frame_patterns.is_backward(last.file, last.function)
    if not nccl:
        return _in_collective(progress, still) if at_sync and is_passive else None
    at_sync = at_sync or frame_patterns.awaits_device(last.source)
    spins = not reading.idle_for and reading.quiet_for > 0
    if progress.silent_for and not spins:  # Only a CUDA call waits with the GIL held.
        return None
    if leads and (at_sync or spins):
        return _in_collective(progress, still)
    if not lags and (at_sync or (spins and "/torch/" in last.file)):
        is_sure = at_sync and progress.is_first
        return _in_collective(progress, still)._replace(is_surely_waiting=is_sure)
    return None


def _is_in_standard_library(stack: Stack) -> bool:
    return not stack[-1].own and "-packages/" not in stack[-1].file


def _is_in_torch(stack: Stack) -> bool:
    return any("/torch/" in frame.file for frame in stack)


def _pending(progress: Progress) -> tuple[Group, ...]:
    return tuple(group for group in progress.groups if group.pending) or progress.groups


def _in_collective(progress: Progress, seconds: float) -> Wait:
    stack, groups = progress.stack, _pending(progress)
    call = next((group.unfinished.name for group in groups if group.unfinished), None)
    if any(frame_patterns.is_backward(frame.file, frame.function) for frame in stack):
        call = "backward"
    elif any(f.function == "__init__" and "/torch/nn/parallel/" in f.file for f in stack):
        call = "DDP's constructor"
    return Wait(WaitType.COLLECTIVE, call, seconds, stack, groups)
