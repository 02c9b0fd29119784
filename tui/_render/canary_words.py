"""The canary's progress in words, for the full screen and the plain output."""

from __future__ import annotations

from ...launchers._store.state import AttemptState, Record
from ...probes._diagnosis.canary.trials import Outcome

STOP_WARNING = (
    "The canary needs the job's GPUs and network to itself, so the job is stopped first. "
    "The stacks of a hang are saved before that."
)
_DOING = {
    "connecting": "connecting",
    "loading": "loading torch",
    "meeting": "meeting",
    "joining": "in init_process_group",
    "reducing": "in all_reduce",
    "measuring": "measuring",
    "done": "ending",
}
_MARKS = {"running": "running", "passed": "succeeded", "cancelled": "stopped"}


def trials(state: AttemptState) -> list[Record]:
    """Of the latest canary."""
    whole = state.get("canary", None) or {}
    return [r for r in state.all("canary") if r["trial"] and r["canary"] == whole.get("canary")]


def mark_of(trial: Record) -> str:
    return _MARKS.get(trial["state"], "failed")


def trial_line(trial: Record, now: float) -> str:
    if trial["state"] == "running":
        result = _DOING.get(trial["stage"], trial["stage"])
    elif trial["state"] == "cancelled":
        result = "called off"
    else:
        outcome = Outcome(trial["state"], stage=trial["stage"], bandwidth=trial["bandwidth"])
        result = outcome.describe()
    seconds = (now if trial["state"] == "running" else trial["time"]) - trial["started"]
    return f"{trial['change']}: {result} ({max(0, seconds):.0f} s)"
