"""From inside a rank: notices it joining its world, and whether MPI left it alone there."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import wraps

from ..common.frames import describe, frames_of, places_of, places_up_from
from . import calls
from .collectives import C10D
from .wrapping import listen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any, Callable

    from ..common.frames import Places
    from ..common.spool import Spool

_SET_BY_MPI_LAUNCHERS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMI_RANK", "PMIX_RANK")
_BEATS_WITHOUT_TORCH = 5


def before_rendezvous(c10d: Any, callback: Callable[[int, int], None]) -> None:
    """Calls back with the rank and the world size that `init_process_group` is about to claim."""

    def arriving(_url: str, rank: int = -1, world_size: int = -1, **_: object) -> None:
        def given(value: int, variable: str) -> int:
            return value if value >= 0 else int(os.environ.get(variable, 0))

        callback(given(rank, "RANK"), given(world_size, "WORLD_SIZE"))

    listen(c10d, "rendezvous", arriving)


def on_joining(c10d: Any, callback: Callable[[Any], None]) -> None:
    """Calls back with each new default group."""
    update = c10d._update_default_pg

    @wraps(update)
    def update_default_pg(group: Any) -> None:
        update(group)
        with suppress(Exception):
            if group:
                callback(group)

    c10d._update_default_pg = update_default_pg


class MpiWatch:
    """mpi4py that no MPI launcher started tells every process that it is rank 0 of 1.

    MPI itself is never asked: a call before its start or after its end aborts the process.
    """

    def __init__(self, spool: Spool, rank: int) -> None:
        self._spool = spool
        self._rank = rank
        self._is_launched = any(name in os.environ for name in _SET_BY_MPI_LAUNCHERS)
        self._has_told = False
        self._beats = 0

    def joined(self, group: Any) -> None:
        self._tell(group.size(), places_up_from(sys._getframe()))

    def failed(self, trace: TracebackType | None) -> None:
        """Worlds of one on the same node fail to join, because they want the same port."""
        claimed = calls.rendezvous(frames_of(trace))
        if claimed:
            self._tell(claimed["world_size"], places_of(trace))

    def check(self, is_last: bool = False) -> None:
        """For a script that has no use for torch's groups."""
        if self._has_told or "mpi4py.MPI" not in sys.modules or C10D in sys.modules:
            return
        self._beats += 1
        script = list(vars(sys.modules["__main__"]).values())
        imports_it = any(value is sys.modules["mpi4py.MPI"] for value in script)
        if imports_it and (is_last or self._beats >= _BEATS_WITHOUT_TORCH):
            self._tell(None, [])

    def _tell(self, world_size: int | None, places: Places) -> None:
        if "mpi4py.MPI" in sys.modules and not self._is_launched:
            self._has_told = True
            stack = describe(places, with_source=True)
            self._spool.emit("lonempi", rank=self._rank, world_size=world_size, stack=stack)
