"""The installed hook in a rank: a run's heartbeat, and who the process says that it is."""

from __future__ import annotations

import os
import sys
from functools import lru_cache

from ..common.light import Any, suppress
from ..entry import keep_compiler_out
from ..inrank import calls
from ..inrank.heartbeat import Heartbeat
from ..inrank.profiling.others import OTHER_PROFILERS
from ..inrank.recorder import groups
from ..inrank.recorder.first_call import FIRST_CALL
from ..inrank.recorder.graphs import GRAPHS
from ..inrank.training.counts import COUNTS
from .beat_file import BeatFile

_ANSWER_BEATS = 10
_LIGHTNING = ("lightning.fabric", "lightning_fabric", "pytorch_lightning")


class Rank:
    def __init__(self) -> None:
        self._file = BeatFile()
        self._heartbeat = Heartbeat(self._publish, self._on_beat)
        self._index: int | None = None  # The one that mp.spawn gave it.
        self._claim: dict[str, Any] = {}
        self._answer: dict[str, Any] | None = None
        self._answer_age = 0

    def watch(self) -> None:
        self._heartbeat.start()

    def spawned(self, index: int) -> None:
        self._index = index
        self.watch()

    def arriving(self, url: str, rank: int = -1, world_size: int = -1, **_: object) -> None:
        self._claim = calls.of_rank({"init_method": url, "rank": rank, "world_size": world_size})
        self.watch()

    def before_new_group(self) -> None:
        groups.before_new_group()

    def joined(self, group: Any) -> None:
        self._claim = {**self._claim, "rank": group.rank(), "world_size": group.size()}
        self.watch()
        COUNTS.joined(group)
        FIRST_CALL.watch()

    def _on_beat(self) -> dict[str, Any]:
        """An answer stays for a few beats, for a reader that is late."""
        self._answer_age += 1
        with suppress(Exception):
            if order := self._file.take_order():
                self._answer, self._answer_age = self._heartbeat.profile(order), 0
        return {"profile": self._answer if self._answer_age < _ANSWER_BEATS else None}

    def _publish(self, beat: dict[str, Any] | None) -> None:
        if beat:  # Otherwise the thread has ended, and nothing points to the file.
            self._file.write({**beat, "claim": {**self._claim, **self._origin()}})

    def _origin(self) -> dict[str, Any]:
        if self._index is not None:
            return {"launcher": "mp.spawn", "local_rank": self._index}
        text = os.environ.get("LOCAL_RANK", "")
        by_lightning = any(name in sys.modules for name in _LIGHTNING)
        return {
            "launcher": "Lightning" if by_lightning else "by hand",
            "local_rank": int(text) if text.isdecimal() else None,
        }


def of_this_process() -> Rank:
    return _of(os.getpid())  # A fork has neither its parent's thread nor its rank.


@lru_cache(maxsize=None)
def _of(_pid: int) -> Rank:
    if not _of.cache_info().currsize:
        GRAPHS.watch()
        COUNTS.watch()
        OTHER_PROFILERS.watch()
        keep_compiler_out()
    return Rank()
