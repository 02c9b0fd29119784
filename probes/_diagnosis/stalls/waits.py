"""Whether a rank waits for its peers, and in which call.

Load proves nothing here: a rank that waits on NCCL spins a core and shows its GPU at 100%.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from ..._node.common import frame_patterns
from ..._observations import Frame, Group, Operation, Progress, RankReading, Stack
from ..facts import stacks

WAIT_AFTER = 2.0
DDP_CONSTRUCTOR = "DDP's constructor"
_SEND_RECV = ("send", "recv", "isend", "irecv")
_ENQUEUE_TRANSFERS = ("isend", "irecv", "_coalescing_manager")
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
    transfers: tuple[Operation, ...] = ()  # The sends and receives that it waits for.
    on_gpu: bool = False  # NCCL's work also waits for the kernels before it.
    is_connecting: bool = False
    is_surely_waiting: bool = True  # Otherwise the rank's own work may be what holds it.

    @property
    def where(self) -> str:
        call = self.call or ("a collective" if self.type is WaitType.COLLECTIVE else "wait()")
        return f"in {call}{stacks.at_place(self.stack)}"


Waits = Mapping[int, Wait]  # By rank, as is the next.
RankReadings = Mapping[int, RankReading]


def group_key(group: Group) -> Hashable:
    """Equal in the reports of all the members of a process group."""
    return group.name, group.ranks, group.backend


def operations(group: Group) -> tuple[Operation, ...]:
    """The unfinished ones that are known."""
    return (*filter(None, [group.unfinished]), *group.transfers)


def on_nccl(progress: Progress) -> bool:
    return "nccl" in (progress.backend or "")


def is_nccl(group: Group, progress: Progress) -> bool:
    return group.backend == "nccl" if group.backend else on_nccl(progress)


def line_still_for(progress: Progress) -> float:
    """A loop that spends its time at one line has a still stack, but not a still line."""
    seconds = min(progress.stack_still_for, progress.counters_still_for)
    if progress.polls or progress.line_still_for is None:
        return seconds
    return min(seconds, progress.line_still_for)


@lru_cache(256)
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
    paused = {
        rank: (reading, reading.progress)
        for rank, reading in readings.items()
        if reading.progress and _could_wait(reading, reading.progress)
    }
    if not paused:
        return {}
    in_calls = {rank: _in_call(*state) for rank, state in paused.items()}
    # In each group, the highest number of a collective that is not known to be unfinished.
    passed: dict[Hashable, int] = {}
    for rank, reading in readings.items():
        call = in_calls.get(rank)
        for group in reading.progress.groups if reading.progress else ():
            if group.count is not None:
                count = group.count - bool(call and call.call == "barrier" and group in call.groups)
                passed[group_key(group)] = min(count, passed.get(group_key(group), count))
    waits = {}
    for rank, (reading, progress) in paused.items():
        leading = tuple(g for g in progress.groups if g.count and g.count > passed[group_key(g)])
        if wait := in_calls[rank] or _after_call(reading, progress, leading):
            waits[rank] = wait
    return waits


def _could_wait(reading: RankReading, progress: Progress) -> bool:
    if reading.suspended or progress.is_leaving:
        return False
    stack = progress.stack
    return bool(stack) and progress.counters_still_for >= WAIT_AFTER and not is_in_debugger(stack)


def _in_call(reading: RankReading, progress: Progress) -> Wait | None:
    """The stack itself shows the call."""
    stack, arguments = progress.stack, progress.arguments
    seconds = min(progress.stack_still_for, progress.counters_still_for)
    calls = [frame.function for frame in stack if frame.file.endswith(frame_patterns.C10D_FILE)]
    if seconds < WAIT_AFTER or any(call in frame_patterns.LOCAL_CALLS for call in calls):
        return None
    if progress.silent_for and not progress.is_spied:
        return None
    if not calls:
        name = progress.has_mpi and frame_patterns.mpi_call(stack[-1].source)
        return Wait(WaitType.MPI, f"MPI's {name}", seconds, stack) if name else None
    call = calls[0]
    is_eager = frame_patterns.starts_communicator(stack[-1].source)
    if call == "init_process_group":
        if any(frame_patterns.is_import(frame.file) for frame in stack[-8:]):
            return None
        return Wait(WaitType.RENDEZVOUS, call, seconds, stack, is_connecting=is_eager)
    if is_eager or "new_" in call:
        new = (Group("new", None, arguments.members),)
        return Wait(WaitType.COLLECTIVE, call, seconds, stack, new, is_connecting=is_eager)
    named = tuple(group for group in progress.groups if group.name == arguments.group)
    # Of a group's two backends NCCL's comes first, and only a wait for gloo's is idle.
    groups = tuple(g for g in named if g.pending) or (named[-1:] if reading.idle_for else named[:1])
    on_gpu = all(is_nccl(group, progress) for group in groups) if groups else on_nccl(progress)
    wait = Wait(WaitType.COLLECTIVE, call, seconds, stack, groups, arguments.peer, on_gpu=on_gpu)
    recorded = _recorded(progress, seconds) if on_gpu else None
    if call.startswith(_SEND_RECV) or call == "batch_isend_irecv":
        name, peer = "send" if "send" in call else "recv", arguments.peer
        # These return as soon as the two ranks are connected, unless the GPU's queue is full.
        is_new = on_gpu and calls[-1] in _ENQUEUE_TRANSFERS
        if recorded and not recorded.is_connecting:
            known = {each.rank for group in groups for each in group.peers}
            if not is_new or (peer in known if peer is not None else known):
                return recorded
        transfers = () if peer is None else (Operation(name, 0, peer=peer),)
        return wait._replace(type=WaitType.SEND_RECV, transfers=transfers, is_connecting=is_new)
    if recorded:
        is_this_call = recorded.groups == groups and (
            not groups[0].unfinished or groups[0].unfinished.number == groups[0].count
        )
        return recorded._replace(call=call) if is_this_call and not recorded.transfers else recorded
    is_connecting = on_gpu and _may_be_connecting(progress)
    return wait._replace(groups=groups or _pending(progress), is_connecting=is_connecting)


def _after_call(
    reading: RankReading, progress: Progress, leading: tuple[Group, ...]
) -> Wait | None:
    """The call has returned, as NCCL's do, and the rank is at a later line.

    In the `leading` groups it has begun a collective that another member has not got past.
    """
    stack = progress.stack
    if (
        not progress.groups
        or is_in_loader(stack)
        or frame_patterns.asks_for_input(stack[-1].source)
    ):
        return None
    if is_asleep(reading) and not progress.polls:
        return None
    if on_nccl(progress):
        wait = _for_gpu(reading, progress, tuple(g for g in leading if is_nccl(g, progress)))
        uses_gloo = any(g.pending and not is_nccl(g, progress) for g in progress.groups)
        if not uses_gloo or (wait and wait.is_surely_waiting):
            return wait
    if progress.silent_for and not progress.is_spied:
        return None
    still = min(progress.stack_still_for, progress.counters_still_for)
    if progress.pending:
        seconds = max(still, _looping_for(progress))
        is_waiting = seconds >= WAIT_AFTER and not _waits_for_python(progress)
        return _in_collective(progress, seconds, _pending(progress)) if is_waiting else None
    if still < WAIT_AFTER or not (progress.polls or reading.idle_for):
        return None
    if progress.pending is None and (leading if progress.polls else _is_in_library(stack[-1])):
        return _in_collective(progress, still, progress.groups)
    if progress.polls or frame_patterns.awaits_handle(stack[-1].source):
        return Wait(WaitType.UNKNOWN, None, still, stack)
    return None


def _for_gpu(reading: RankReading, progress: Progress, leading: tuple[Group, ...]) -> Wait | None:
    """On NCCL the GPU waits for the peers, and the rank waits for its GPU."""
    last, seconds = progress.stack[-1], line_still_for(progress)
    spins = not reading.idle_for and reading.asleep_for < WAIT_AFTER
    if progress.silent_for:  # An extension holds the GIL while it waits to launch a kernel.
        is_waiting = progress.asks_driver or (spins and reading.quiet_for > 0)
        return _perhaps(progress, seconds, progress.groups) if is_waiting else None
    if _waits_for_python(progress):
        return None
    leading = () if progress.pending is False else leading
    if seconds < WAIT_AFTER:  # It may poll, in a loop that we don't recognise.
        seconds = _looping_for(progress)
        return _perhaps(progress, seconds, leading) if leading and seconds >= WAIT_AFTER else None
    at_handle = progress.polls or frame_patterns.awaits_handle(last.source)
    at_sync = at_handle or _is_in_library(last) or frame_patterns.awaits_device(last.source)
    if recorded := _recorded(progress, seconds):
        return recorded._replace(is_surely_waiting=at_sync or spins or recorded.is_connecting)
    if leading and (at_sync or spins):
        return _in_collective(progress, seconds, leading)._replace(on_gpu=True)
    if at_handle and not any(group.pending for group in progress.groups):
        wait = Wait(WaitType.UNKNOWN, None, seconds, progress.stack, on_gpu=True)
        return wait._replace(is_surely_waiting=progress.polls or progress.pending is None)
    if progress.pending is False:
        return None
    if at_sync or (
        spins and reading.quiet_for > 0 and (progress.pending or "/torch/" in last.file)
    ):
        is_connecting = _is_in_library(last) and _may_be_connecting(progress)
        return _perhaps(progress, seconds, _pending(progress))._replace(is_connecting=is_connecting)
    return None


def _recorded(progress: Progress, seconds: float) -> Wait | None:
    """For the communicator that the rank starts, or else for its oldest unfinished work."""
    groups = [group for group in progress.groups if group.backend == "nccl"]
    known = [group for group in groups if group.is_connecting] or [
        group for group in groups if operations(group)
    ]
    if not known:
        return None
    group = min(known, key=lambda group: min((o.order for o in operations(group)), default=0))
    wait = _in_collective(progress, seconds, (group,))
    wait = wait._replace(on_gpu=True, is_connecting=group.is_connecting)
    oldest = min((operation.order for operation in operations(group)), default=0)
    batch = tuple(operation for operation in group.transfers if operation.order == oldest)
    if not batch:
        return wait
    call, peer = (batch[0].name, batch[0].peer) if len(batch) == 1 else ("batch_isend_irecv", None)
    return wait._replace(type=WaitType.SEND_RECV, call=call, peer=peer, transfers=batch)


def _may_be_connecting(progress: Progress) -> bool:
    """Without the recorder, a first call that has not returned is all there is to go by."""
    return progress.pending is None and progress.is_first


def _looping_for(progress: Progress) -> float:
    return min(progress.nothing_new_for or 0, progress.counters_still_for)


def _waits_for_python(progress: Progress) -> bool:
    """For an event, a queue or a child, and no other thread is in torch."""
    last = progress.stack[-1]
    in_torch = any("/torch/" in frame.file for stack in progress.threads for frame in stack)
    return not last.own and "-packages/" not in last.file and not in_torch


def _is_in_library(frame: Frame) -> bool:
    """In a part of torch that waits for collectives."""
    if any(part in frame.file for part in _NON_COLLECTIVE_PATHS):
        return False
    is_backward = frame_patterns.is_backward(frame.file, frame.function)
    return is_backward or any(part in frame.file for part in _SYNCHRONISES)


def _pending(progress: Progress) -> tuple[Group, ...]:
    return tuple(group for group in progress.groups if group.pending) or progress.groups


def _perhaps(progress: Progress, seconds: float, groups: tuple[Group, ...]) -> Wait:
    return _in_collective(progress, seconds, groups)._replace(on_gpu=True, is_surely_waiting=False)


def _in_collective(progress: Progress, seconds: float, groups: tuple[Group, ...]) -> Wait:
    stack = progress.stack
    call = next((group.unfinished.name for group in groups if group.unfinished), None)
    if any(frame_patterns.is_backward(frame.file, frame.function) for frame in stack):
        call = "backward"
    elif any(f.function == "__init__" and "/torch/nn/parallel/" in f.file for f in stack):
        call = DDP_CONSTRUCTOR
    return Wait(WaitType.COLLECTIVE, call, seconds, stack, groups)
