"""Turns what a hook last wrote into durations, and asks py-spy for what it could not write."""

from __future__ import annotations

from typing import Any

from ..common.frame_patterns import LOADER_FILE, is_import
from ..common.spool import now
from .heartbeats import OVERDUE_AFTER
from .processes import Process
from .pyspy import Spy

_STACK_AFTER = 1.5
_SPY_AFTER = 2.0
_SPY_ON_WORK_AFTER = 10.0  # Loading a large file holds the GIL too, and is no reason to hurry.
_SPY_ON_IMPORT_AFTER = 25.0
_MOST_WORKERS = 16
_LASTING = ("name", "backend", "ranks")  # Of a group.
_PASSED_ON = (
    "groups", "pending", "backend", "polls", "is_first", "is_leaving", "has_torch", "has_mpi",
    "wait_share", "arguments", "threads", "groups_made", "has_entries", "unrecorded", "handles",
    "counts", "awaited", "first_reached_for", "timing",
)  # fmt: skip


def progress(
    beat: dict[str, Any], family: list[Process], load: dict[str, Any], spy: Spy
) -> dict[str, Any]:
    found = {key: beat[key] for key in _PASSED_ON if key in beat}
    age = now() - beat["at"]
    if age >= OVERDUE_AFTER:
        return {**found, **_of_silent(beat, age, load, spy)}
    stack_for, counters_for = (beat["at"] - beat[k] for k in ("stack_since", "counters_since"))
    in_loader = any(frame["file"].endswith(LOADER_FILE) for frame in beat["stack"])
    if in_loader and min(stack_for, counters_for) >= _SPY_AFTER:
        is_due = load["quiet_for"] >= _SPY_AFTER or stack_for >= _SPY_ON_WORK_AFTER
        found.update(_workers(beat, family, spy) if is_due else {})
    return {
        **found,
        "stack_still_for": round(stack_for, 1),
        "counters_still_for": round(counters_for, 1),
        "nothing_new_for": round(beat["at"] - beat["novelty_at"], 1),
        "line_still_for": round(beat["at"] - beat.get("line_since", beat["stack_since"]), 1),
        "stack": beat["stack"] if counters_for >= _STACK_AFTER else [],
    }


def _of_silent(beat: dict[str, Any], age: float, load: dict[str, Any], spy: Spy) -> dict[str, Any]:
    """No Python has run in the process since about then, so it has not moved since."""
    is_loading = not beat["groups"] and (
        not beat["stack"] or any(is_import(frame["file"]) for frame in beat["stack"])
    )
    if is_loading:  # Every launch holds the GIL for torch's libraries, but doesn't sleep with it.
        is_due = load["asleep_for"] >= _SPY_AFTER or age >= _SPY_ON_IMPORT_AFTER
    else:
        is_due = load["quiet_for"] >= _SPY_AFTER or age >= _SPY_ON_WORK_AFTER
    seen = spy.stack_of(beat["pid"], beat["at"]) if is_due and not beat.get("is_leaving") else {}
    durations = ("silent_for", "stack_still_for", "counters_still_for", "nothing_new_for")
    return {
        **dict.fromkeys(durations, round(age - 0.5, 1)),
        "stack": seen.get("stack") or beat["stack"],
        "is_spied": bool(seen.get("stack")),
        "spy_problem": seen.get("problem"),
        # It may have begun or finished any number of collectives in its last second.
        "groups": [
            {"count": None, **{key: group[key] for key in _LASTING if key in group}}
            for group in beat["groups"]
        ],
        "has_entries": False,
        "groups_made": None,
        "counts": None,
        "asks_driver": bool(beat.get("asks_driver")),
        "pending": None if "nccl" in (beat.get("backend") or "") else False,
        "polls": False,
        "awaited": [],
        "arguments": {},
    }


def _workers(beat: dict[str, Any], family: list[Process], spy: Spy) -> dict[str, Any]:
    """The DataLoader workers that are stopped, or are fetching and not waiting for work."""
    workers, problem = [], None
    for process in [p for p in family if p.pid != beat["pid"]][:_MOST_WORKERS]:
        seen = spy.stack_of(process.pid, beat["stack_since"])
        problem = problem or seen.get("problem")
        stack = _below_worker_loop(seen.get("stack", []))
        is_fetching = bool(stack) and not stack[0]["file"].endswith("/multiprocessing/queues.py")
        if process.stopped or is_fetching:
            workers.append({"pid": process.pid, "suspended": process.stopped, "stack": stack})
    return {"workers": workers, "spy_problem": None if workers else problem}


def _below_worker_loop(stack: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A forked worker still has its parent's frames above."""
    names = [frame["function"] for frame in stack]
    return stack[names.index("_worker_loop") + 1 :] if "_worker_loop" in names else []


def at_rendezvous(beat: dict[str, Any], rank: int | None) -> dict[str, Any]:
    """`rank` is None for a process that is no rank yet."""
    return {
        **beat["rendezvous"],
        "known_rank": rank,
        "seconds": round(beat["at"] - beat["stack_since"], 1),
        "stack": beat["stack"],
    }
