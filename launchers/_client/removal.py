"""Removes a run's folder, but not while it is the only record of ranks or of an allocation.

Its logs can be trimmed at any time.
"""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from ...probes._text import name_some
from .._errors import UserError
from .._store import heartbeat, requests
from .._store.folder import AttemptFolder, RunFolder
from .._store.state import AttemptState
from . import control

_WAIT_FOR_SUPERVISOR = 30


def obstacle(run: RunFolder, force: bool) -> str | None:
    """Why it must be kept. `force` ignores a damaged folder, and nodes that confirmed no end."""
    try:
        states = [AttemptState.load(attempt) for attempt in run.attempts()]
        hosts = [host for state in states for host in state.folder.unsettled_hosts()]
    except UserError as error:
        return None if force else f"{error}. Remove it with --force"
    if any(not state.end or requests.canary_is_busy(state) for state in states):
        return f"it is live. End it first: ranktop stop {run.id}"
    if run.holds_allocation():
        return f"it holds a Slurm allocation. Free that first: ranktop stop {run.id}"
    if hosts and states[-1].end and states[-1].end.left_running and not force:
        return (
            f"it has left processes running on {name_some(hosts)}. End them: ranktop stop {run.id}"
        )
    if hosts and not force:
        return f"ranks may be left on {name_some(hosts)}. If you know that none is, use --force"
    return None


def ended_at(run: RunFolder) -> float | None:
    attempts = run.attempts()
    end = AttemptState.load(attempts[-1]).end if attempts else None
    return end.time if end else None


def size_of(run: RunFolder) -> int:
    total = 0
    for folder, _, names in os.walk(run.path):
        for name in names:
            with suppress(OSError):
                total += os.lstat(os.path.join(folder, name)).st_size
    return total


def trim(run: RunFolder, total: int) -> tuple[int, int]:
    """Returns the logs' size before and after."""
    import asyncio

    from .._store.logs import trimming

    attempts = [attempt for attempt in run.attempts() if (attempt.path / "plan.json").exists()]
    held = trimming.sizes(attempts)
    if sum(held.values()) <= total:
        return (sum(held.values()),) * 2
    try:
        if _may_grow(attempts):
            names = trimming.ask(run, total)
            _await_trim(attempts, *names)
        if not _may_grow(attempts):
            asyncio.run(trimming.trim(trimming.sizes(attempts), total))
    except OSError as error:
        raise UserError(f"the logs of {run.id} can't be trimmed: {error.strerror}") from None
    return sum(held.values()), sum(trimming.sizes(attempts).values())


def _may_grow(attempts: list[AttemptFolder]) -> bool:
    """After an attempt's end, its supervisor may still fetch the logs of a node that comes back."""
    unsettled = [attempt for attempt in attempts if attempt.unsettled_hosts()]
    if unsettled and (beat := heartbeat.last_beat(unsettled[0].run)) and not beat.is_old:
        return True
    return any(not AttemptState.load(attempt).end for attempt in unsettled)


def _await_trim(attempts: list[AttemptFolder], asked: Path, taken: Path) -> None:
    run, deadline = attempts[0].run, time.monotonic() + _WAIT_FOR_SUPERVISOR
    watchdog = control.Watchdog(run)
    try:
        while (asked.exists() or taken.exists()) and _may_grow(attempts):
            watchdog.check()
            if asked.exists() and time.monotonic() >= deadline:
                raise UserError(
                    f"the supervisor of {run.id} has not begun to trim its logs. It may be busy, "
                    "or of an earlier version of ranktop"
                )
            time.sleep(0.2)
    finally:
        asked.unlink(missing_ok=True)
    taken.unlink(missing_ok=True)


def remove(run: RunFolder, force: bool) -> None:
    deadline = time.monotonic() + _WAIT_FOR_SUPERVISOR
    renamed = run.name_when_removed
    while True:
        if problem := obstacle(run, force):
            raise UserError(f"{run.id} is kept: {problem}")
        try:
            with run.try_lock() as lock:  # A supervisor exits once its folder has gone.
                if lock is not None or force or time.monotonic() >= deadline:
                    run.path.rename(renamed)  # In one step, so that no command finds half a run.
                    break
        except OSError as error:
            raise UserError(f"{run.path} can't be removed: {error.strerror}") from None
        control.stop(run)  # It only waits for a retry.
        time.sleep(0.1)
    for path in renamed.parent.glob(".removed-*"):
        shutil.rmtree(path, ignore_errors=True)
