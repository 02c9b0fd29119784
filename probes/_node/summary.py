"""In a large job: the few numbers that stand in for a reading, while nothing else has changed.

`_diagnosis/facts/summary.py` puts them back into the last whole reading.
"""

from __future__ import annotations

import random
from typing import Any

_WHOLE_EVERY = 10.0
_CHANGE_EVERY = 2.5  # Or ranks that work between two collectives would send a stack each second.
_OF_GPU = ("index", "utilization", "memory_used", "power", "temperature", "host_memory_used")
_OF_RANK = ("rank", "cpu", "memory", "idle_for", "quiet_for", "asleep_for")
_DURATIONS = ("stack_still_for", "counters_still_for", "silent_for")
_OF_PROGRESS = ("nothing_new_for", "line_still_for", "first_reached_for", "pending")
_URGENT = ("rank", "pid", "gpus", "devices", "suspended")  # Their change is sent at once.
# Of the progress of a rank that moves. Its other fields wait for the next whole reading.
_WATCHED = ("backend", "groups_made", "is_first", "is_leaving", "has_torch", "has_mpi")
_OF_A_MOMENT = ("count", "pending", "unfinished")  # Of a group.


class Summariser:
    def __init__(self) -> None:
        self._urgent: object = None
        self._rest: object = None
        self._whole_at = self._change_at = 0.0

    def message(self, readings: dict[str, Any], now: float) -> tuple[str, dict[str, Any]]:
        """Its type and fields."""
        ranks, gpus = readings.get("ranks", ()), readings.get("gpus", ())
        urgent = (
            _without(readings, "ranks", "gpus", "arrivals", "at"),
            [list(map(rank.get, _URGENT)) for rank in ranks],
            list(map(_rest_of_gpu, gpus)),
        )
        rest = readings.get("arrivals"), list(map(_rest_of_rank, ranks))
        is_all = rest == self._rest
        is_due = now >= self._whole_at or (not is_all and now >= self._change_at)
        if urgent == self._urgent and not is_due and "stopped" not in readings:
            numbers = {"ranks": list(map(_of_rank, ranks)), "gpus": list(map(_of_gpu, gpus))}
            return "summary", {**numbers, "is_all": is_all}
        # Nodes that start or pause together must not all be due together ever after.
        self._whole_at = now + _WHOLE_EVERY * (1 if is_all else random.uniform(0.5, 1))
        self._change_at = self._change_at if is_all else now + _CHANGE_EVERY
        self._urgent, self._rest = urgent, rest
        return "readings", readings


def _without(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _of_gpu(gpu: dict[str, Any]) -> list[Any]:
    return [*map(gpu.get, _OF_GPU), [process["memory"] for process in gpu.get("processes", ())]]


def _rest_of_gpu(gpu: dict[str, Any]) -> object:
    processes = [_without(process, "memory") for process in gpu.get("processes", ())]
    return _without(gpu, *_OF_GPU[1:], "processes"), processes


def _of_rank(rank: dict[str, Any]) -> list[Any]:
    numbers, progress = list(map(rank.get, _OF_RANK)), rank.get("progress")
    if progress:
        numbers += [progress.get(name, 0) for name in _DURATIONS]
        numbers += map(progress.get, _OF_PROGRESS)
        groups = progress.get("groups", ())
        numbers += [[g["count"] for g in groups], [bool(g.get("pending")) for g in groups]]
    return numbers


def _rest_of_rank(rank: dict[str, Any]) -> object:
    rest, progress = _without(rank, *_OF_RANK, "progress"), rank.get("progress")
    if progress and (progress.get("stack") or progress.get("silent_for")):
        return rest, _without(progress, *_DURATIONS, *_OF_PROGRESS, "timing")
    rest = _without(rest, "open_files", "awaits_storage")
    if not progress:
        return rest, rank.get("awaits_storage")
    groups = [_without(group, *_OF_A_MOMENT) for group in progress.get("groups", ())]
    return rest, groups, list(map(progress.get, _WATCHED))
