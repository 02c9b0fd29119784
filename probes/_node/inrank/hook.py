"""The hook in one Python of the job. It decides when the process is a rank, and is to be watched.

A rank's first Python is watched from its start. Any other is left alone until it comes to a process
group. The other modules are loaded only once they are needed.
"""

from __future__ import annotations

import os
import sys
from functools import partial, wraps

from ..common import requests
from ..common.light import Any, suppress
from ..common.spool import HEARTBEATS
from .registration import Registration, record_exits
from .wrapping import C10D, after_import, listen, listen_in, on_joining

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .heartbeat import Heartbeat
    from .uncaught import CrashStacks, ExceptionWatch

# torchrun's function also serves accelerate, and the tools that call torchrun.
_LAUNCHERS = {
    "torch.distributed.launcher.api": ("launch_agent", "torchrun"),
    "deepspeed.launcher.runner": ("main", "deepspeed"),
    "horovod.runner.launch": ("run_commandline", "horovodrun"),
}


class Hook:
    def __init__(self, own: Registration, is_first: bool) -> None:
        """`is_first` is false in a Python that a rank's first Python has started."""
        self._spool, self._own = own.spool, own
        self._is_first = is_first
        self._heartbeat: Heartbeat | None = None
        self._exceptions: ExceptionWatch | None = None
        self._crashes: CrashStacks | None = None
        self._old_store: dict[str, Any] | None = None
        self._watched = 0  # A pid, because a fork inherits this hook without its thread.

    def install(self) -> None:
        if self._own.may_start_ranks:
            record_exits(self._spool)
            after_import("multiprocessing.process", self._on_multiprocessing)
        elif self._own.by_keeper:
            for module, (function, name) in _LAUNCHERS.items():
                listen_in(module, function, partial(self._on_launcher, name))
        with suppress(Exception):
            self._own.at_start()
        after_import(C10D, self._on_torch)
        after_import("rich.live", self._on_rich)
        if self._is_first and self._own.rank is not None:
            self._watch()

    def _watch(self) -> None:
        from .device_use import DeviceWatch
        from .heartbeat import Heartbeat
        from .sharing.watch import SharingWatch

        if self._own.rank is not None and self._watched != os.getpid():
            self._watch_rank()
        if not self._heartbeat or self._heartbeat.pid != os.getpid():
            self._devices, self._sharing = DeviceWatch(), SharingWatch()
            self._heartbeat = Heartbeat(self._publish, self._on_beat)
        self._heartbeat.start()

    def _publish(self, beat: dict[str, Any] | None) -> None:
        name = f"{HEARTBEATS}/{os.getpid()}"
        if beat is None:
            self._spool.remove(name)
            return
        self._spool.write(name, beat)
        if beat.keys().isdisjoint(("asks_driver", "is_leaving")):  # Those have no new stack.
            handlers: Any = {"stack": lambda: beat["stack"], "profile": self._profile}
            requests.serve(self._spool, os.getpid(), handlers)

    def _profile(self, order: dict[str, Any]) -> object:
        assert self._heartbeat
        return self._heartbeat.profile({**order, "folder": self._spool.root})

    def _watch_rank(self) -> None:
        from .own_output import BackupPump
        from .separate import MpiWatch
        from .uncaught import CrashStacks, ExceptionWatch

        if not self._exceptions:
            self._mpi, self._pump = MpiWatch(self._own), BackupPump(self._spool)
            self._exceptions = ExceptionWatch(self._own, self._mpi, self._send_counts)
        self._watched = self._exceptions.pid = os.getpid()
        if self._own.is_top:
            self._own.emit("hooked")
            self._crashes = CrashStacks()

    def _send_counts(self) -> None:
        with suppress(Exception):  # Also if the job has not imported torch.
            self._last_counts.send()

    def _on_beat(self) -> dict[str, Any]:
        if self._exceptions and self._own.rank is not None:
            self._exceptions.check()
            with suppress(Exception):
                self._own.on_beat()
            with suppress(Exception):
                self._mpi.check()
            with suppress(Exception):
                self._pump.check(self._own.rank)
            with suppress(Exception):  # Also until the job has imported torch.
                self._training.check()
        return {
            "devices": self._devices.read(),
            "network": self._devices.network(),
            **self._sharing.read(),
        }

    def _on_launcher(self, name: str, config: Any = None, *_: object, **__: object) -> None:
        from .copies import Copies

        Copies(self._own).launching(name, getattr(config, "max_nodes", None))

    def _on_rich(self, live: Any) -> None:
        from . import rich_bars

        rich_bars.install(live)

    def _on_torch(self, c10d: Any) -> None:
        from .profiling.others import OTHER_PROFILERS
        from .recorder.graphs import GRAPHS
        from .recorder.groups import before_new_group
        from .separate import TrainingWatch
        from .training.counts import COUNTS
        from .training.reports import LastCounts

        GRAPHS.watch()
        COUNTS.watch()
        OTHER_PROFILERS.watch()
        self._last_counts = LastCounts(c10d, self._own.emit)
        listen(c10d, "_process_group_name", before_new_group)  # A new group is named first.
        listen(c10d, "_process_group_name", self._on_new_group)
        self._training = TrainingWatch(self._own, self._is_first and self._own.by_keeper)
        listen(c10d, "rendezvous", self._on_rendezvous)
        on_joining(c10d, self._on_joined)
        if self._own.rank is None:  # It may get stuck before it becomes a rank.
            with suppress(Exception):
                self._own.on_torch()
            self._watch()

    def _on_new_group(self, *_: object, **__: object) -> None:
        from .sharing import stores

        self._old_store = stores.leftover()
        self._report_old_store()

    def _report_old_store(self) -> None:
        if self._old_store and self._own.rank is not None:
            self._own.emit("oldstore", **self._old_store)
            self._old_store = None

    def _on_rendezvous(self, _url: str, rank: int = -1, world_size: int = -1, **_: object) -> None:
        if self._own.by_keeper:
            with suppress(Exception):  # The disk may be full.
                from .copies import Copies

                Copies(self._own).arriving(rank, world_size)
        with suppress(Exception):
            self._own.on_rendezvous(rank)
            self._report_old_store()
        self._watch()

    def _on_joined(self, group: Any) -> None:
        with suppress(Exception):
            self._own.register(group.rank())  # The process group has the last word.
        with suppress(Exception):
            from .recorder.first_call import FIRST_CALL

            FIRST_CALL.watch()
        self._watch()
        if self._crashes:
            self._crashes.joined()
        if self._own.by_keeper or self._own.is_top:
            self._training.joined(group)
            with suppress(Exception):
                self._last_counts.joined(group)
        if self._own.by_keeper:
            from .copies import Copies

            self._mpi.joined(group)
            Copies(self._own).joined()

    def _on_multiprocessing(self, module: Any) -> None:
        run = module.BaseProcess.run

        @wraps(run)
        def run_in_child(process: Any) -> None:
            target = getattr(process, "_target", None)
            by_torch = getattr(target, "__module__", "") == "torch.multiprocessing.spawn"
            if by_torch and self._own.may_start_ranks:
                with suppress(Exception):
                    self._own.register_local(process._args[1])
                    self._watch()
            try:
                run(process)
            except BaseException as error:
                with suppress(Exception):
                    self._on_child_exception(error, by_torch)
                raise

        module.BaseProcess.run = run_in_child

    def _on_child_exception(self, error: BaseException, by_torch: bool) -> None:
        if not self._exceptions or not self._own.is_top:
            return
        if not isinstance(error, SystemExit):
            self._exceptions.report(error)
        elif by_torch and (hidden := error.__context__) is not None:
            # torch hands a child's exception to the parent, and exits while handling it.
            self._exceptions.report(hidden)
            sys.__excepthook__(type(hidden), hidden, hidden.__traceback__)
