"""A run's attempts side by side: what changed, and how far each got."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any

from msgspec import Struct, to_builtins

from ...probes._findings import Finding
from ...probes._logs.progress import last_step
from .._store import records
from .._store.folder import AttemptFolder
from .._store.state import AttemptState

_TAIL = 64 << 10


class Summary(Struct, frozen=True, tag_field="type", tag="attempt"):
    state: str
    by: str
    reason: str | None
    changes: tuple[str, ...]
    elapsed: float
    launched: bool
    step: str | None
    collectives: int | None
    cause: Finding | None

    def to_json(self) -> dict[str, Any]:
        return {**to_builtins(self), "cause": self.cause and records.finding_json(self.cause)}


def summary(state: AttemptState) -> Summary:
    end, request = state.end, state.folder.request
    return Summary(
        state.phase,
        request.by,
        request.reason,
        state.start.changes if state.start else (),
        round(state.elapsed(time.time()), 3),
        bool(state.plan),
        _step(state.folder, [rank.rank for rank in state.ranks()]),
        end.most_collectives if end else None,
        end.cause if end else None,
    )


def _step(folder: AttemptFolder, ranks: list[int]) -> str | None:
    """Most scripts print from their first rank, and a pipeline from its last."""
    for rank in (min(ranks), max(ranks), None) if ranks else ():
        with suppress(OSError), open(folder.log(rank, 0), "rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL))
            if step := last_step(log.read()):
                return step
    return None
