"""The hook in a Python below a rank's keeper.

The first such Python is watched from its start. Any other is left alone unless it comes to a
process group, which shows that it does the rank's work.
"""

from __future__ import annotations

import os

from .after_import import after_import
from .collectives import C10D
from .copies import Copies
from .joining import before_rendezvous, on_joining
from .pulse import Hook, Pulse
from .spool import VARIABLE, Spool
from .training import TrainingWatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class KeptRank:
    def __init__(self, rank: int, is_top: bool) -> None:
        self._spool = spool = Spool(os.environ[VARIABLE])
        self._pulse = Pulse(spool)
        self._hook = Hook(spool, rank, is_top)
        self._copies = Copies(spool, rank)
        self._training = TrainingWatch(spool, rank)

    def install(self, is_first: bool) -> None:
        after_import(C10D, self._watch_for_group)
        self._copies.watch_launchers()
        self._training.install(minds_no_group=is_first)
        if is_first:
            self._begin()

    def _watch_for_group(self, c10d: Any) -> None:
        self._hook.watch_for_group(c10d)
        before_rendezvous(c10d, self._arriving)
        on_joining(c10d, self._joined)

    def _begin(self) -> None:
        if self._pulse.pid != os.getpid():  # A fork leaves the thread behind.
            self._pulse = Pulse(self._spool)
        self._hook.start(self._pulse)
        self._pulse.start()

    def _arriving(self, rank: int, world_size: int) -> None:
        self._copies.arriving(rank, world_size)
        self._begin()

    def _joined(self, group: Any) -> None:
        self._begin()
        self._copies.joined()
        self._training.joined(group)
