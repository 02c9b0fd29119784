"""Sends a stop's signals to the job's processes, by the rules in `stopping`."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from typing import Any

from ..common.spool import Spool
from ..system.processes import Process, ProcessTable, RankProcess
from .keeper import may_ask
from .stopping import Stop


class Signaller:
    def __init__(
        self,
        spool: Spool,
        table: ProcessTable,
        spec: Any,
        began: float,
        live: dict[int | None, RankProcess],
        asked_groups: dict[int, int | None],
    ) -> None:
        """The last two are the agent's, which keeps them up to date from the events."""
        self.rules = Stop(spool, table, spec, began)
        self._spool, self._table, self._spec = spool, table, spec
        self._live, self._asked_groups = live, asked_groups
        self._spared: dict[Process, list[Process]] = {}  # With the ranks that they outlast.
        self._readers: set[Process] = set()  # They end with their input.
        self._asked: set[int] = set()  # Of what the ranks left behind.
        self._killed: set[int | None] = set()

    def review(self, job: list[Process], has_lost_rank: bool) -> None:
        families = self._by_rank(job)
        self.rules.watch(families)
        for rank, family in families.items():
            main = None if rank is None else self.rules.main_of(family)
            if main and self.rules.waits_for_dead_peer(rank, main, has_lost_rank):
                self._table.send(main, signal.SIGKILL)

    def ask(self, rank: int | None, started: RankProcess) -> None:
        """Its whole process group, so that the signal gets past a shell script."""
        family = self._table.family([started.pid]) if self._table.is_alive(started.process) else []
        is_launcher = rank is None and self._spec["started_by"] != "command"
        if not family or (not is_launcher and self.rules.must_wait(rank, family)):
            return
        group, number = family[0].group, int(signal.SIGTERM)
        if not is_launcher:
            ranks = {r: k for r, k in self._live.items() if rank is None and r is not None}
            own = [each.process for each in ranks.values() if each.process]
            mains = own or [self.rules.main_of(family)]
            number = self.rules.choose_signal(mains)
            self._spare(mains, family, number)
            for other, each in ranks.items():
                if each.pid == started.pid:
                    each.asked = True
                elif self._will_receive(each.pid, family, number):
                    each.asked = True
                    may_ask(self._spool, other, each.pid, number)
        started.asked = True
        if may_ask(self._spool, rank, started.pid, number):
            self._asked_groups[started.pid] = rank
            spared = {p for p in family if p in self._spared or p in self._readers}
            targets = [p for p in family if p.group == group and p not in spared]
            if group == started.pid and not spared:
                with suppress(OSError):
                    os.killpg(group, number)
            else:
                for process in targets:
                    self._table.send(process, number)
            for process in (process for process in targets if process.stopped):
                self._table.send(process, signal.SIGCONT)

    def _spare(self, mains: list[Process], family: list[Process], number: int) -> None:
        """Those whose death would cut into a rank's save get their signal when it has ended."""
        pids = {main.pid for main in mains}
        for main in mains:
            workers = self.rules.workers_to_spare(main, family, number)
            self._spared.update({worker: [main] for worker in workers if worker.pid not in pids})
            self._readers.update(self.rules.readers_of(main, family))
        for parent in family:
            savers = [m for m in mains if m.parent == parent.pid and self.rules.handles(m, number)]
            spawned = [main for main in savers if self.rules.was_spawned(main, parent)]
            # mp.spawn's ranks get SIGINT when their parent dies.
            if spawned and not self.rules.handles(parent, number):
                self._spared[parent] = spawned

    def _will_receive(self, pid: int, family: list[Process], number: int) -> bool:
        """With the command's group, or from a launcher in it. Else it is asked afterwards."""
        by_pid = {process.pid: process for process in family}
        process = by_pid.get(pid)
        while process:
            passes_it_on = process.pid == pid or self.rules.handles(process, number)
            if process.group == family[0].group and passes_it_on:
                return True
            process = by_pid.get(process.parent)
        return False

    def signal_the_spared(self) -> None:
        for process, ranks in list(self._spared.items()):
            if not any(map(self._table.is_alive, ranks)):
                del self._spared[process]
                self._table.send(process, signal.SIGTERM)

    def kill(self, rank: int | None, processes: list[Process]) -> None:
        if rank not in self._killed and any(map(self._table.is_alive, processes)):
            self._killed.add(rank)
            self._spool.emit("killed", rank=rank)
        for process in processes:
            self._table.send(process, signal.SIGKILL)

    def _by_rank(self, processes: list[Process]) -> dict[int | None, list[Process]]:
        """The oldest first. Behind a shell script that has died, a rank may still be saving."""
        tops = {started.pid: rank for rank, started in self._live.items() if rank is not None}
        ranks = {p.pid: rank for top, rank in tops.items() for p in self._table.family([top], tops)}
        families: dict[int | None, list[Process]] = {}
        for process in sorted(processes, key=lambda process: (process.born, process.pid)):
            rank = ranks.get(process.pid, self._asked_groups.get(process.group))
            families.setdefault(rank, []).append(process)
        return families

    def end_leftovers(self, left: list[Process]) -> None:
        if self.rules.is_overdue:
            for rank, family in self._by_rank(left).items():
                self.kill(rank, family)
            return
        for process in left:
            was_signalled = process.group in self._asked_groups or process.pid in self._asked
            if not was_signalled and not self.rules.must_wait(None, [process]):
                self._asked.add(process.pid)
                self._table.send(process, signal.SIGTERM)
