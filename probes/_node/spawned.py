"""The hook's extra work under `--launcher none`, where the command starts its own ranks.

No keeper stands above such a rank. So a process takes a rank's log for itself once it knows that
it is one, and its parent records how it ended.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress
from functools import wraps

from . import own_output
from .joining import after_torch_loads, on_joining
from .pulse import Hook, Pulse
from .spool import CLAIMS, Spool, asked_note

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_USUAL_RANKS = 8
_PUMP_TIME = 0.02


class Spawned:
    def __init__(self, spool: Spool, local_ranks: list[int]) -> None:
        """`local_ranks` is empty where a process's place on the node doesn't tell its rank."""
        self._spool = spool
        self._local_ranks = local_ranks
        self._hook: Hook | None = None
        self._pulse: Pulse | None = None
        self._pid = 0

    def install(self) -> None:
        from multiprocessing.process import BaseProcess

        os.waitpid = self._recording(os.waitpid)
        BaseProcess.run = self._running(BaseProcess.run)  # type: ignore[method-assign,assignment]
        after_torch_loads(self._watch_for_group)
        # As Lightning starts its ranks. A rank's own children inherit the variable.
        local_rank = os.environ.get("LOCAL_RANK", "")
        if local_rank.isdigit() and "RANKTOP_CLAIMED" not in os.environ:
            self._claim_place(int(local_rank))

    def _claim_place(self, place: int) -> None:
        if place < len(self._local_ranks):
            self._claim(self._local_ranks[place])

    def _claim(self, rank: int) -> None:
        hook = self._hook if self._pid == os.getpid() else None
        if hook and hook.rank == rank:
            return
        with suppress(Exception):
            own_output.redirect(self._spool, rank, len(self._local_ranks) or _USUAL_RANKS)
            os.environ["RANKTOP_CLAIMED"] = str(rank)
            self._spool.write(f"{CLAIMS}/{os.getpid()}", rank)
            self._spool.emit("started", rank=rank, pid=os.getpid(), keeper=None)
            if hook:
                hook.rank = rank
            else:
                self._pid, self._hook = os.getpid(), Hook(self._spool, rank, is_top=True)
                self._hook.start(self._beating())

    def _beating(self) -> Pulse:
        if not self._pulse or self._pulse.pid != os.getpid():
            self._pulse = Pulse(self._spool).start()
        return self._pulse

    def _watch_for_group(self, c10d: Any) -> None:
        on_joining(c10d, self._joined)
        # A rendezvous that never ends leaves a process no rank, and yet it has to be seen.
        if "RANKTOP_CLAIMED" not in os.environ:
            self._beating()

    def _joined(self, group: Any) -> None:
        """The process group has the last word on who is which rank."""
        # A helper of a rank may make a group of its own.
        if self._pid == os.getpid() or "RANKTOP_CLAIMED" not in os.environ:
            self._claim(group.rank())

    def _running(self, run: Callable[[Any], None]) -> Callable[[Any], None]:
        @wraps(run)
        def run_in_child(process: Any) -> None:
            target = getattr(process, "_target", None)
            by_torch = getattr(target, "__module__", "") == "torch.multiprocessing.spawn"
            if by_torch and "RANKTOP_CLAIMED" not in os.environ:
                with suppress(Exception):
                    self._claim_place(process._args[1])
            try:
                run(process)
            except BaseException as error:
                self._report(error, by_torch)
                raise

        return run_in_child

    def _report(self, error: BaseException, by_torch: bool) -> None:
        # torch hands a child's exception to the parent, and exits while handling it.
        hidden = error.__context__ if by_torch and isinstance(error, SystemExit) else None
        if self._hook and self._pid == os.getpid():
            if hidden:
                sys.excepthook(type(hidden), hidden, hidden.__traceback__)
            elif not isinstance(error, SystemExit):
                self._hook.report(error)

    def _recording(self, waitpid: Any) -> Callable[[int, int], tuple[int, int]]:
        def recording_waitpid(pid: int, options: int) -> tuple[int, int]:
            found, status = waitpid(pid, options)
            with suppress(Exception):
                ended = found and (os.WIFEXITED(status) or os.WIFSIGNALED(status))
                rank = self._spool.read(f"{CLAIMS}/{found}") if ended else None
                if rank is not None:
                    # That is how a parent ends the siblings of a rank that failed.
                    asked = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGTERM
                    asked_by = self._spool.noted(asked_note(found))
                    time.sleep(_PUMP_TIME * bool(status))  # Its last words go into the record.
                    self._spool.emit_exit(
                        rank, status, asked_by or (signal.SIGTERM if asked else None)
                    )
            return found, status

        return recording_waitpid
