"""A forked child that waits for a lock or a thread which stayed behind in its parent."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..._findings import Finding, Fix, manual_fix
from ..._node.common import frame_patterns
from ..._observations import Frame, Stack, StuckFork, ThreadAtFork
from ..._text import capitalised
from ..facts import stacks
from ..facts.attempt import AttemptFacts, Process, ranks_of, who
from .stuck import Stuck

_TAKES_LOCK = re.compile(r"^with (?:[\w.]+\.)?(\w+)[:,]|(\w+)\.(?:acquire|__enter__)\(")
_LIKE_A_LOCK = re.compile(r"(?i)lock|mutex|sem|cond|guard")
_WAITS_FOR_THREAD = ("/threading.py", "/queue.py", "/concurrent/futures/_base.py")
_IDLE_AFTER = 2.5


class _Reason(NamedTuple):
    words: str
    thread: ThreadAtFork | None = None
    is_sure: bool = False


def stuck(
    processes: Sequence[Process], waiting: Collection[int], facts: AttemptFacts
) -> Stuck | None:
    found = [
        (process, fork, reason)
        for process in processes
        if process.reading and process.reading.stuck_forks and process.rank not in waiting
        if _in_loader(process) or process.reading.idle_for >= _IDLE_AFTER
        for fork in process.reading.stuck_forks
        if (reason := _reason(fork.stack, process.reading.at_forks, _in_loader(process)))
    ]
    if not found:
        return None
    first, fork, reason = max(found, key=lambda each: each[2].is_sure)
    finding = _finding([process for process, _, _ in found], first, fork, reason, facts)
    return Stuck(finding, fork.seconds, is_guess=not reason.is_sure and not waiting)


def _in_loader(process: Process) -> bool:
    stack = process.progress.stack if process.progress else ()
    return any(frame.file.endswith(frame_patterns.LOADER_FILE) for frame in stack)


def _lock_name(frame: Frame) -> str | None:
    found = _TAKES_LOCK.search(frame.source)
    return (found[1] or found[2]) if found else None


def _reason(stack: Stack, at_forks: Sequence[ThreadAtFork], in_loader: bool) -> _Reason | None:
    others = [thread for thread in at_forks if not thread.is_forker]
    held = [(thread, frame) for thread in others for frame in thread.holds]
    like_locks = [pair for pair in held if _LIKE_A_LOCK.search(_lock_name(pair[1]) or "")]
    if not stack:  # Without py-spy. Only a DataLoader's idle workers are known to wake.
        return _holding(*like_locks[0]) if in_loader and like_locks else None
    last = stack[-1]
    if any("/multiprocessing/" in frame.file for frame in stack[-2:]):
        return None  # That lock is shared between the processes, so a fork did not copy it.
    name = None if last.function == "wait" and not last.own else _lock_name(last)
    if name:
        own = [(thread, frame) for thread in at_forks if thread.is_forker for frame in thread.holds]
        same = [pair for pair in (*held, *own) if _lock_name(pair[1]) == name]
        if candidates := same or like_locks:
            return _holding(*candidates[0])
    if not name and not last.file.endswith(_WAITS_FOR_THREAD):
        if like_locks:  # A line of source may be missing, or take the lock in native code.
            return _holding(*like_locks[0])._replace(is_sure=False)
        return _Reason(
            "and waits inside native code, whose threads and locks may not have survived the fork"
        )
    if not others:
        return None
    thread = max(others, key=lambda thread: any(frame.own for frame in thread.stack))
    what = "a lock that it held" if name else "that thread, which a fork does not copy"
    return _Reason(
        f"while another thread ran{stacks.at_place(thread.stack)}, and may wait for {what}", thread
    )


def _holding(thread: ThreadAtFork, taken: Frame) -> _Reason:
    whose = "the rank" if thread.is_forker else "another thread"
    words = (
        f"while {whose} held the lock `{_lock_name(taken)}` from {taken.place}, so its copy of "
        "that lock is never released"
    )
    return _Reason(words, thread, True)


def _finding(
    alike: Sequence[Process], first: Process, fork: StuckFork, reason: _Reason, facts: AttemptFacts
) -> Finding:
    ranks, in_loader = ranks_of(alike), _in_loader(first)
    stack = first.progress.stack if first.progress else ()
    child = "DataLoader worker" if in_loader else "child process"
    summary = (
        f"{who(alike)} {'are' if ranks[1:] else 'is'} waiting for a {child}"
        f"{stacks.at_place(stack)}, which is stuck{stacks.at_place(fork.stack)}. It was forked"
        f"{',' * reason.words.startswith('and')} {reason.words}"
    )
    at_fork = stacks.show(reason.thread.stack, most=2) if reason.thread else ""
    evidence = (
        first.evidence("stack", stacks.show(stack)),
        first.evidence("worker", stacks.show(fork.stack, most=2)),
        first.evidence("thread", at_fork and f"at the fork, it was at {at_fork}"),
    )
    return Finding(
        id=f"rank-stalled-{ranks[0]}",
        kind="rank-stalled",
        severity="warning",
        confidence="likely" if reason.is_sure else "possible",
        ranks=ranks,
        hosts=facts.hosts_of(ranks),
        summary=capitalised(summary),
        evidence=tuple(item for item in evidence if item.text),
        fixes=(_spawn(in_loader),),
    )


def _spawn(in_loader: bool) -> Fix:
    how = (
        'Pass multiprocessing_context="spawn" to the DataLoader'
        if in_loader
        else 'Start the process or the pool from multiprocessing.get_context("spawn")'
    )
    advice = (
        f"{how}. A spawned process inherits no locks. It imports your script again, so put the "
        'script\'s work under `if __name__ == "__main__":`, and keep locks out of what it is sent.'
    )
    return manual_fix("spawn-workers", "Spawn the workers, and don't fork them", advice)
