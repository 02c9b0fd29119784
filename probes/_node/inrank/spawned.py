"""The hook's extra work under `--launcher none`, where the command starts its own ranks.

No keeper stands above such a rank. So a process takes a rank's log for itself once it knows that
it is one, and its parent records how it ended.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would load `enum` and more.
import os
import sys
import time
from contextlib import suppress
from functools import wraps

from ..common.spool import CLAIMS, SPEC, VARIABLE, Spool
from ..entry import CLAIMED
from .after_import import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .heartbeat import Hook, Pulse

_USUAL_RANKS = 8
_PUMP_TIME = 0.02


class Spawned:
    """The rest of the hook is loaded only into a process that is a rank, or that loads torch."""

    def __init__(self) -> None:
        self._spool = Spool(os.environ[VARIABLE])
        self._hook: Hook | None = None
        self._pulse: Pulse | None = None
        self._pid = 0

    def install(self) -> None:
        os.waitpid = self._recording(os.waitpid)
        after_import("multiprocessing.process", self._watch_processes)
        after_import("torch.distributed.distributed_c10d", self._watch_for_group)
        local_rank = os.environ.get("LOCAL_RANK", "")  # As Lightning starts its ranks.
        if local_rank.isdigit():
            self._claim_place(int(local_rank))

    def _watch_processes(self, module: Any) -> None:
        module.BaseProcess.run = self._running(module.BaseProcess.run)

    def _claim_place(self, place: int) -> None:
        # Empty where a process's place on the node doesn't tell its rank.
        local_ranks = self._spool.read(SPEC)["local_ranks"]
        if place < len(local_ranks):
            self._claim(local_ranks[place])

    def _claim(self, rank: int) -> None:
        hook = self._hook if self._pid == os.getpid() else None
        if hook and hook.rank == rank:
            return
        with suppress(Exception):
            from .heartbeat import Hook
            from .own_output import redirect

            redirect(self._spool, rank, len(self._spool.read(SPEC)["local_ranks"]) or _USUAL_RANKS)
            os.environ[CLAIMED] = str(rank)
            self._spool.renew_note(f"{CLAIMS}/{os.getpid()}", rank)
            self._spool.emit("started", rank=rank, pid=os.getpid(), keeper=None)
            if hook:
                hook.rank = rank
            else:
                self._pid, self._hook = os.getpid(), Hook(self._spool, rank, is_top=True)
                self._hook.start(self._beating())

    def _beating(self) -> Pulse:
        from .heartbeat import Pulse

        if not self._pulse or self._pulse.pid != os.getpid():
            self._pulse = Pulse(self._spool)
        return self._pulse.start()

    def _watch_for_group(self, c10d: Any) -> None:
        from .rendezvous import on_joining
        from .training import TrainingWatch

        self._training = TrainingWatch(self._spool, None)
        self._training.install(minds_no_group=False)
        on_joining(c10d, self._joined)
        # A rendezvous that never ends leaves a process no rank, and yet it has to be seen.
        if CLAIMED not in os.environ:
            self._beating()

    def _joined(self, group: Any) -> None:
        """The process group has the last word on who is which rank."""
        # A helper of a rank may make a group of its own.
        if self._pid == os.getpid() or CLAIMED not in os.environ:
            self._claim(group.rank())
            self._beating()
            self._training.joined(group)

    def _running(self, run: Callable[[Any], None]) -> Callable[[Any], None]:
        @wraps(run)
        def run_in_child(process: Any) -> None:
            target = getattr(process, "_target", None)
            by_torch = getattr(target, "__module__", "") == "torch.multiprocessing.spawn"
            if by_torch and CLAIMED not in os.environ:
                with suppress(Exception):
                    self._claim_place(process._args[1])
            try:
                run(process)
            except BaseException as error:
                with suppress(Exception):
                    self._report(error, by_torch)
                raise

        return run_in_child

    def _report(self, error: BaseException, by_torch: bool) -> None:
        # torch hands a child's exception to the parent, and exits while handling it.
        hidden = error.__context__ if by_torch and isinstance(error, SystemExit) else None
        if self._hook and self._pid == os.getpid():
            if hidden is not None:
                self._hook.report(hidden)
                sys.__excepthook__(type(hidden), hidden, hidden.__traceback__)
            elif not isinstance(error, SystemExit):
                self._hook.report(error)

    def _recording(self, waitpid: Any) -> Callable[[int, int], tuple[int, int]]:
        def recording_waitpid(pid: int, options: int) -> tuple[int, int]:
            found, status = waitpid(pid, options)
            with suppress(Exception):
                ended = found and (os.WIFEXITED(status) or os.WIFSIGNALED(status))
                rank = self._spool.noted(f"{CLAIMS}/{found}") if ended else None
                if rank is not None:
                    # That is how a parent ends the siblings of a rank that failed.
                    asked = os.WIFSIGNALED(status) and os.WTERMSIG(status) == _signal.SIGTERM
                    asked_by = self._spool.asked_by(found)
                    time.sleep(_PUMP_TIME * bool(status))  # Its last words go into the record.
                    self._spool.emit_exit(
                        rank, status, asked_by or (_signal.SIGTERM if asked else None)
                    )
            return found, status

        # Where pickle will look for it.
        recording_waitpid.__module__, recording_waitpid.__qualname__ = "os", "waitpid"
        return recording_waitpid
