"""Turns what a hook last wrote into durations, and asks py-spy for what it could not write."""

from __future__ import annotations

from typing import Any

from ..common.frame_patterns import LOADER_FILE, is_import
from ..common.spool import now
from .processes import Process
from .pyspy import Spy

_STACK_AFTER = 1.5
_PULSE_OVERDUE = 2.5
_SPY_AFTER = 2.0
_SPY_ON_WORK_AFTER = 10.0  # Loading a large file holds the GIL too, and is no reason to hurry.
_SPY_ON_IMPORT_AFTER = 25.0
_MOST_WORKERS = 16
_UNKNOWN_STATE = {"count": None, "pending": False, "unfinished": None}
_PASSED_ON = (
    "groups", "pending", "backend", "polls", "is_first", "is_leaving", "has_torch", "has_mpi",
    "pace", "arguments", "threads",
)  # fmt: skip


def progress(
    pulse: dict[str, Any], family: list[Process], load: dict[str, Any], spy: Spy
) -> dict[str, Any]:
    found = {key: pulse[key] for key in _PASSED_ON if key in pulse}
    age = now() - pulse["at"]
    if age >= _PULSE_OVERDUE:
        return {**found, **_of_silent(pulse, age, load, spy)}
    stack_for, counters_for = (pulse["at"] - pulse[k] for k in ("stack_since", "counters_since"))
    in_loader = any(frame["file"].endswith(LOADER_FILE) for frame in pulse["stack"])
    if in_loader and min(stack_for, counters_for) >= _SPY_AFTER:
        is_due = load["quiet_for"] >= _SPY_AFTER or stack_for >= _SPY_ON_WORK_AFTER
        found.update(_workers(pulse, family, spy) if is_due else {})
    return {
        **found,
        "stack_still_for": round(stack_for, 1),
        "counters_still_for": round(counters_for, 1),
        "nothing_new_for": round(pulse["at"] - pulse["novelty_at"], 1),
        "stack": pulse["stack"] if counters_for >= _STACK_AFTER else [],
    }


def _of_silent(pulse: dict[str, Any], age: float, load: dict[str, Any], spy: Spy) -> dict[str, Any]:
    """No Python has run in the process since about then, so it has stood still that long."""
    is_loading = not pulse["groups"] and (
        not pulse["stack"] or any(is_import(frame["file"]) for frame in pulse["stack"])
    )
    if is_loading:  # Every launch holds the GIL for torch's libraries, but doesn't sleep with it.
        is_due = load["asleep_for"] >= _SPY_AFTER or age >= _SPY_ON_IMPORT_AFTER
    else:
        is_due = load["quiet_for"] >= _SPY_AFTER or age >= _SPY_ON_WORK_AFTER
    seen = spy.look(pulse["pid"], pulse["at"]) if is_due and not pulse.get("is_leaving") else {}
    durations = ("silent_for", "stack_still_for", "counters_still_for", "nothing_new_for")
    return {
        **dict.fromkeys(durations, round(age - 0.5, 1)),
        "stack": seen.get("stack") or pulse["stack"],
        "is_spied": bool(seen.get("stack")),
        "spy_problem": seen.get("problem"),
        # It may have begun or finished any number of collectives in its last second.
        "groups": [{**group, **_UNKNOWN_STATE} for group in pulse["groups"]],
        "pending": None if "nccl" in (pulse["backend"] or "") else False,
        "polls": False,
        "arguments": {},
    }


def _workers(pulse: dict[str, Any], family: list[Process], spy: Spy) -> dict[str, Any]:
    """The DataLoader workers that are stopped, or are fetching and not waiting for an order."""
    workers, problem = [], None
    for process in [p for p in family if p.pid != pulse["pid"]][:_MOST_WORKERS]:
        seen = spy.look(process.pid, pulse["stack_since"])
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


def at_rendezvous(pulse: dict[str, Any], seat: int | None) -> dict[str, Any]:
    """`seat` is None for a process that is no rank yet."""
    return {
        **pulse["rendezvous"],
        "seat": seat,
        "seconds": round(pulse["at"] - pulse["stack_since"], 1),
        "stack": pulse["stack"],
    }
