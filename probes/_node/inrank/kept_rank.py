"""The hook in a Python below a rank's keeper.

The first such Python is watched from its start. Any other is left alone unless it comes to a
process group, which shows that it does the rank's work.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property, partial

from ..common.spool import VARIABLE, Spool
from .after_import import after_import
from .collectives import C10D
from .heartbeat import Hook, Pulse
from .rendezvous import before_rendezvous, on_joining
from .wrapping import listen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .copies import Copies

# torchrun's function also serves accelerate, and the tools that call torchrun.
_LAUNCHERS = {
    "torch.distributed.launcher.api": ("launch_agent", "torchrun"),
    "deepspeed.launcher.runner": ("main", "deepspeed"),
    "horovod.runner.launch": ("run_commandline", "horovodrun"),
}


class KeptRank:
    """What concerns torch alone is loaded with torch."""

    def __init__(self, rank: int, is_top: bool, is_first: bool) -> None:
        self._spool = spool = Spool(os.environ[VARIABLE])
        self._pulse = Pulse(spool)
        self._hook = Hook(spool, rank, is_top)
        self._is_first = is_first

    def install(self) -> None:
        after_import(C10D, self._watch_for_group)
        for module, (function, name) in _LAUNCHERS.items():
            listener = partial(self._launching, name)
            after_import(module, partial(listen, name=function, listener=listener))
        if self._is_first:
            self._begin()

    @cached_property
    def _copies(self) -> Copies:
        from .copies import Copies

        return Copies(self._spool, self._hook.rank)

    def _launching(self, name: str, config: Any = None, *_: object, **__: object) -> None:
        self._copies.launching(name, getattr(config, "max_nodes", None))

    def _watch_for_group(self, c10d: Any) -> None:
        from .training import TrainingWatch

        self._training = TrainingWatch(self._spool, self._hook.rank)
        self._training.install(minds_no_group=self._is_first)
        self._hook.watch_for_group(c10d)
        before_rendezvous(c10d, self._arriving)
        on_joining(c10d, self._joined)

    def _begin(self) -> None:
        if self._pulse.pid != os.getpid():  # A fork leaves the thread behind.
            self._pulse = Pulse(self._spool)
        self._hook.start(self._pulse)
        self._pulse.start()

    def _arriving(self, rank: int, world_size: int) -> None:
        with suppress(OSError):  # A full disk.
            self._copies.arriving(rank, world_size)
        self._begin()

    def _joined(self, group: Any) -> None:
        self._begin()
        self._copies.joined()
        self._training.joined(group)
