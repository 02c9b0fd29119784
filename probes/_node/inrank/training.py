"""From inside a rank: whether it trains as the first of a group, or in none.

Two ranks that do so run two trainings. A process counts as training once it has an optimizer.
"""

from __future__ import annotations

import atexit
import os
import sys

from ..common.frames import describe, places_up_from
from .after_import import after_import
from .wrapping import listen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..common.spool import Spool

# These join ranks without a process group.
_OTHER_WAYS = ("mpi4py.MPI", "horovod", "torch_xla", "hivemind", "ray", "flwr")


class TrainingWatch:
    def __init__(self, spool: Spool, rank: int | None) -> None:
        self._spool = spool
        self._rank = rank
        self._stack: list[dict[str, Any]] | None = None  # Where the optimizer was made.
        self._group: tuple[int, int] | None = None  # Its rank there, and the size.

    def install(self, minds_no_group: bool) -> None:
        after_import("torch.optim.optimizer", self._watch_optimizers)
        if minds_no_group:
            atexit.register(self._on_exit, os.getpid())

    def joined(self, group: Any) -> None:
        self._group = (group.rank(), group.size())
        self._tell()

    def _watch_optimizers(self, module: Any) -> None:
        listen(module.Optimizer, "add_param_group", self._on_optimizer)

    def _on_optimizer(self, *_: object, **__: object) -> None:
        if self._stack is None:
            self._stack = describe(places_up_from(sys._getframe()), with_source=True)
            self._tell()

    def _tell(self) -> None:
        if self._stack is not None and self._group and self._group[0] == 0:
            self._emit(self._group[1])

    def _on_exit(self, pid: int) -> None:
        is_apart = not self._group and not any(name in sys.modules for name in _OTHER_WAYS)
        if self._stack is not None and is_apart and os.getpid() == pid:
            self._emit(None)

    def _emit(self, world_size: int | None) -> None:
        self._spool.emit("trains", rank=self._rank, world_size=world_size, stack=self._stack)
