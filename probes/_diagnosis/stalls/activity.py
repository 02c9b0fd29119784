"""What a rank does while others wait for it."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from ..._node.common import frame_patterns
from ..._observations import Progress, RankReading, Stack
from ..facts import stacks
from ..facts.attempt import Process
from .waits import is_asleep, is_in_debugger, is_in_loader

_IDLE_AFTER = 2.5
_LOAD_LAG = 1.5  # Load is a rate between two readings, so it falls that much after the work ends.
_STORAGE_PATIENCE = 30.0
_SPIN_PATIENCE = 20.0
_SAME_CALLS = "Every rank must make the same collective calls. Give each as many batches."


class Manner(Enum):
    HALTED = auto()  # It can't come back by itself.
    IDLE = auto()
    WORKING = auto()


class Conduct(NamedTuple):
    manner: Manner
    seconds: float
    verbs: tuple[str, str]  # For one rank, and for several.
    rest: str  # Of the sentence.
    advice: str = ""
    is_certain: bool = True

    def predicate(self, several: bool) -> str:
        return f"{self.verbs[several]} {self.rest}"


_IS, _HAS, _DOES, _WAITS = ("is", "are"), ("has", "have"), ("does", "do"), ("waits", "wait")
_FOREVER = float("inf")


def stack_of(process: Process) -> Stack:
    progress = process.reading.progress if process.reading and not process.exited else None
    return progress.stack if progress else ()


def is_starting(process: Process, waiting: Iterable[Stack]) -> bool:
    """It is yet to load torch, or is loading a module. `waiting` are the stacks of its peers."""
    if process.exited or not process.reading:
        return False
    progress = process.reading.progress
    if not progress:
        return True
    # Some scripts do all their work while they are being imported.
    if _is_importing(progress.stack) and not all(map(_is_importing, waiting)):
        return True
    return not (progress.groups or progress.has_torch or progress.is_spied)


def _is_importing(stack: Stack) -> bool:
    return any(frame_patterns.is_import(frame.file) for frame in stack)


def has_just_moved(process: Process) -> bool:
    progress = process.reading.progress if process.reading else None
    if process.exited or not progress:
        return bool(process.exited)
    return _unmoved_for(progress) < _IDLE_AFTER


def _unmoved_for(progress: Progress) -> float:
    """Inside one of torch's calls, as at the rendezvous, any other line is a step forward."""
    if any(frame.file.endswith(frame_patterns.C10D_FILE) for frame in progress.stack):
        return min(progress.counters_still_for, progress.stack_still_for)
    return progress.counters_still_for


def at_prompt(progress: Progress) -> Conduct | None:
    stack, seconds = progress.stack, progress.stack_still_for
    if not stack or seconds < _IDLE_AFTER:
        return None
    place = stacks.at_place(stack)
    if is_in_debugger(stack):
        advice = "Remove the breakpoint, or set PYTHONBREAKPOINT=0: ranks have no terminal."
        return Conduct(Manner.HALTED, seconds, ("sits", "sit"), f"at a breakpoint{place}", advice)
    if frame_patterns.asks_for_input(stack[-1].source):
        advice = "Take the answer from an argument or a variable: ranks have no terminal."
        return Conduct(Manner.HALTED, seconds, ("sits", "sit"), f"at input(){place}", advice)
    return None


def conduct_of(process: Process) -> Conduct:
    reading = process.reading
    if process.exited or not reading:
        return Conduct(Manner.HALTED, _FOREVER, _HAS, "exited", _SAME_CALLS)
    progress = reading.progress
    if reading.suspended:
        pid = reading.pid or (process.started.pid if process.started else "PID")
        rest = f"suspended by a signal or a debugger{_place(progress)}"
        advice = f"Let it go on with `kill -CONT {pid}` on {process.host}."
        seconds = progress.counters_still_for if progress else reading.idle_for
        return Conduct(Manner.HALTED, seconds, _IS, rest, advice)
    if not progress:
        if reading.idle_for < _IDLE_AFTER:
            return Conduct(Manner.WORKING, _FOREVER, _IS, "working")
        advice = "It has no hook, so its stack is unknown. Try `py-spy dump` on its node."
        return Conduct(Manner.IDLE, reading.idle_for, _DOES, "nothing", advice, is_certain=False)
    return at_prompt(progress) or _of_running(reading, progress, process.host)


def _place(progress: Progress | None) -> str:
    place = stacks.at_place(progress.stack) if progress else ""
    is_stale = progress and progress.silent_for and not progress.is_spied
    return f", last seen{place}" if place and is_stale else place


def _of_running(reading: RankReading, progress: Progress, host: str) -> Conduct:
    place, stack = _place(progress), progress.stack
    paused = _unmoved_for(progress)
    if progress.nothing_new_for is not None:
        paused = min(paused, progress.nothing_new_for)
    idle_for = max(reading.idle_for, reading.asleep_for if is_asleep(reading) else 0)
    seconds = min(paused, idle_for + _LOAD_LAG)
    is_idle = min(idle_for, paused) >= _IDLE_AFTER
    see = f"No setting mends this. See what the code{stacks.at_place(stack)} waits for."
    if reading.awaits_storage and is_idle:
        if seconds < _STORAGE_PATIENCE:
            return Conduct(Manner.WORKING, _FOREVER, _WAITS, f"for storage{place}")
        advice = f"A disk, a network file system or a driver doesn't answer. See `dmesg` on {host}."
        return Conduct(Manner.IDLE, seconds, _IS, f"blocked in the kernel{place}", advice)
    if progress.silent_for and not progress.is_leaving and reading.quiet_for >= _IDLE_AFTER:
        return _with_the_gil(reading, progress, is_idle, host)
    if not is_idle:
        return Conduct(Manner.WORKING, _FOREVER, _IS, f"{_work(stack)}{place}")
    if progress.is_leaving or any(
        f.function in ("_shutdown", "destroy_process_group") for f in stack
    ):
        return Conduct(Manner.IDLE, seconds, _HAS, f"finished early{place}", _SAME_CALLS)
    if _awaits_worker(stack):
        return _for_worker(progress, seconds, host)
    if not progress.groups:
        return Conduct(Manner.IDLE, seconds, _HAS, f"not joined the job, and stands{place}", see)
    return Conduct(Manner.IDLE, seconds, _DOES, f"nothing{place}", see)


def _with_the_gil(reading: RankReading, progress: Progress, is_idle: bool, host: str) -> Conduct:
    """It takes no memory and moves no data. If it spins, it may still be on its way somewhere."""
    seconds = min(progress.silent_for, reading.quiet_for + _LOAD_LAG)
    rest = f"in native code that holds the GIL{_place(progress)}"
    source = progress.stack[-1].source if progress.is_spied and progress.stack else ""
    # A regular expression that takes seconds is backtracking, and may take years.
    if not is_idle and seconds < _SPIN_PATIENCE and not frame_patterns.matches_a_pattern(source):
        return Conduct(Manner.WORKING, _FOREVER, _IS, f"working {rest}")
    advice = f"See the native call with `py-spy dump --native --pid {reading.pid}` on {host}."
    return Conduct(Manner.IDLE, seconds, _IS, f"stuck {rest}", advice, is_certain=is_idle)


def _work(stack: Stack) -> str:
    if any(part in frame.file for frame in stack for part in ("/_inductor/", "/_dynamo/convert_")):
        return "compiling"
    return "loading data" if is_in_loader(stack) else "working"


def _awaits_worker(stack: Stack) -> bool:
    return is_in_loader(stack) and any(frame.function == "_try_get_data" for frame in stack)


def _for_worker(progress: Progress, seconds: float, host: str) -> Conduct:
    rest = f"for a DataLoader worker{_place(progress)}"
    advice = "Look for a read or a lock that blocks in the dataset. num_workers=0 shows its line."
    worker = min(progress.workers, key=lambda worker: not worker.suspended, default=None)
    if worker and worker.suspended:
        rest += ", which is suspended"
        advice = f"Let the worker go on with `kill -CONT {worker.pid}` on {host}."
    elif worker:
        place = stacks.at_place(worker.stack)
        rest += f", which stands{place}"
        advice = f"No setting mends this. See what the worker's code{place} waits for."
    return Conduct(Manner.IDLE, seconds, _WAITS, rest, advice)
