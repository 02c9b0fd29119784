"""A run's attempts side by side: what changed, and how far each got."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from ...probes._logs.progress import last_step
from .._store.folder import AttemptFolder
from .._store.state import AttemptState, Record

_TAIL = 64 << 10


def summary(state: AttemptState) -> Record:
    end, request = state.end or {}, state.folder.request
    return {
        "type": "attempt",
        "state": state.phase,
        "by": request.by,
        "reason": request.reason,
        "changes": (state.get("run") or {}).get("changes", []),
        "elapsed": round(state.elapsed(time.time()), 3),
        "launched": bool(state.get("plan")),
        "step": _step(state.folder, [rank["rank"] for rank in state.all("rank")]),
        "collectives": end.get("collectives"),
        "cause": end.get("cause"),
    }


def _step(folder: AttemptFolder, ranks: list[int]) -> str | None:
    """Most scripts print from their first rank, and a pipeline from its last."""
    for rank in (min(ranks), max(ranks), None) if ranks else ():
        with suppress(OSError), open(folder.log(rank, 0), "rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL))
            if step := last_step(log.read()):
                return step
    return None
