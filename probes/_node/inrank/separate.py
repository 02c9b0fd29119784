"""Notices ranks that each run a separate training, where they should run one together."""

from __future__ import annotations

import atexit
import os
import sys
from types import TracebackType

from ..common.frames import describe, frames_of, places_of, places_up_from
from ..common.light import Any
from . import calls
from .registration import Registration
from .wrapping import C10D, listen_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..common.frames import Places

# These join ranks without a process group.
_OTHER_WAYS = ("mpi4py.MPI", "horovod", "torch_xla", "hivemind", "ray", "flwr")
_SET_BY_MPI_LAUNCHERS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMI_RANK", "PMIX_RANK")
_BEATS_WITHOUT_TORCH = 5


class TrainingWatch:
    """Reports a process that has an optimizer, and is rank 0 of a group or ends without one."""

    def __init__(self, own: Registration, needs_group: bool) -> None:
        self._own = own
        self._stack: list[dict[str, Any]] | None = None  # Where the optimizer was made.
        self._group: tuple[int, int] | None = None  # Its rank there, and the size.
        listen_in("torch.optim.optimizer", "Optimizer.add_param_group", self._on_optimizer)
        if needs_group:
            atexit.register(self._on_exit, os.getpid())

    def joined(self, group: Any) -> None:
        self._group = (group.rank(), group.size())
        self._report()

    def _on_optimizer(self, *_: object, **__: object) -> None:
        if self._stack is None:
            self._stack = describe(places_up_from(sys._getframe()), with_source=True)
            self._report()

    def _report(self) -> None:
        if self._stack is not None and self._group and self._group[0] == 0:
            self._emit(self._group[1])

    def _on_exit(self, pid: int) -> None:
        is_alone = not self._group and not any(name in sys.modules for name in _OTHER_WAYS)
        if self._stack is not None and is_alone and os.getpid() == pid:
            self._emit(None)

    def _emit(self, world_size: int | None) -> None:
        # A rank that registered itself may share its number with one on another node.
        rank = self._own.rank if self._own.by_keeper else None
        self._own.spool.emit("trains", rank=rank, world_size=world_size, stack=self._stack)


class MpiWatch:
    """mpi4py that no MPI launcher started tells every process that it is rank 0 of 1.

    MPI itself is never asked: a call before its start or after its end aborts the process.
    """

    def __init__(self, own: Registration) -> None:
        self._own = own
        self._is_launched = any(name in os.environ for name in _SET_BY_MPI_LAUNCHERS)
        self._has_reported = False
        self._beats = 0
        atexit.register(self.check, is_last=True)

    def joined(self, group: Any) -> None:
        self._report(group.size(), places_up_from(sys._getframe()))

    def failed(self, trace: TracebackType | None) -> None:
        """Worlds of one on the same node fail to join, because they want the same port."""
        claimed = calls.rendezvous(frames_of(trace))
        if claimed:
            self._report(claimed["world_size"], places_of(trace))

    def check(self, is_last: bool = False) -> None:
        """For a script that has no use for torch's groups."""
        if self._has_reported or "mpi4py.MPI" not in sys.modules or C10D in sys.modules:
            return
        self._beats += 1
        script = list(getattr(sys.modules.get("__main__"), "__dict__", {}).values())
        imports_it = any(value is sys.modules["mpi4py.MPI"] for value in script)
        if imports_it and (is_last or self._beats >= _BEATS_WITHOUT_TORCH):
            self._report(None, [])

    def _report(self, world_size: int | None, places: Places) -> None:
        if "mpi4py.MPI" in sys.modules and not self._is_launched:
            self._has_reported = True
            stack = describe(places, with_source=True)
            self._own.emit("lonempi", world_size=world_size, stack=stack)
