"""Sends a stop's signals to the job's processes, by the rules in `stopping`."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from typing import Any

from .keeper import may_ask
from .processes import Kept, Process, ProcessTable
from .spool import Spool
from .stopping import Stop


class Signaller:
    def __init__(
        self,
        spool: Spool,
        table: ProcessTable,
        spec: Any,
        began: float,
        live: dict[int | None, Kept],
        asked_groups: dict[int, int | None],
    ) -> None:
        """The last two are the agent's, which keeps them up to date from the events."""
        self.rules = Stop(spool, table, spec, began)
        self._spool, self._table, self._spec = spool, table, spec
        self._live, self._asked_groups = live, asked_groups
        self._spared: dict[Process, Process] = {}  # Workers, and the rank that is to end them.
        self._asked: set[int] = set()  # Of what the ranks left behind.
        self._killed: set[int | None] = set()

    def review(self, job: list[Process], has_lost_rank: bool) -> None:
        families = self._by_rank(job)
        self.rules.watch(families)
        for rank, family in families.items():
            main = None if rank is None else self.rules.main_of(family)
            if main and self.rules.waits_for_dead_peer(rank, main, has_lost_rank):
                self._table.send(main, signal.SIGKILL)

    def ask(self, rank: int | None, kept: Kept) -> None:
        """Its whole process group, so that the signal gets past a shell script."""
        family = self._table.family([kept.pid]) if self._table.is_alive(kept.process) else []
        is_launcher = rank is None and self._spec["started_by"] != "command"
        if not family or (not is_launcher and self.rules.must_wait(rank, family)):
            return
        below = [k.process for r, k in self._live.items() if rank is None and r is not None]
        mains = list(filter(None, below)) or [self.rules.main_of(family)]
        number = signal.SIGTERM if is_launcher else self.rules.choose_signal(mains)
        spared = [] if rank is None else self.rules.workers_to_spare(mains[0], family, number)
        self._spared.update(dict.fromkeys(spared, mains[0]))
        kept.asked = True
        if rank is None and not is_launcher:
            for other, child in self._live.items():
                child.asked = True
                if child.pid != kept.pid:
                    may_ask(self._spool, other, child.pid, number)
        if not may_ask(self._spool, rank, kept.pid, number):
            return
        self._asked_groups[kept.pid] = rank
        for sent in (number, signal.SIGCONT):
            if spared or family[0].group != kept.pid:
                for process in family:
                    if process.group == family[0].group and process not in spared:
                        self._table.send(process, sent)
            else:
                with suppress(OSError):
                    os.killpg(kept.pid, sent)

    def kill(self, rank: int | None, processes: list[Process]) -> None:
        if rank not in self._killed and any(map(self._table.is_alive, processes)):
            self._killed.add(rank)
            self._spool.emit("killed", rank=rank)
        for process in processes:
            self._table.send(process, signal.SIGKILL)

    def _by_rank(self, processes: list[Process]) -> dict[int | None, list[Process]]:
        """The oldest first. Behind a shell script that has died, a rank may still be saving."""
        tops = {kept.pid: rank for rank, kept in self._live.items() if rank is not None}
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
        released = {w.pid for w, main in self._spared.items() if not self._table.is_alive(main)}
        for process in left:
            has_heard = process.group in self._asked_groups and process.pid not in released
            if (
                not has_heard
                and process.pid not in self._asked
                and not self.rules.must_wait(None, [process])
            ):
                self._asked.add(process.pid)
                self._table.send(process, signal.SIGTERM)
