"""Once a second: the GPUs, and each rank's load, devices and progress.

Only the latest reading is kept. Every duration in it was measured on this node.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any, Callable

from ..checkpoints.written import WrittenFolders
from ..common.spool import READINGS, Spool, log_name, now
from ..rdma.adapters import AdapterWatch
from ..sharing.readings import Sharing
from ..system import heartbeats
from ..system.gpu_processes import GpuWatch
from ..system.load import Load
from ..system.processes import Process, ProcessTable
from ..system.progress import at_rendezvous, progress
from ..system.pyspy import Spy
from .relay import SAMPLER_ERROR

_PERIOD = 1.0


class Sampler:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._table = ProcessTable()
        self._gpus = GpuWatch(self._table, spool)
        self._loads: dict[int, Load] = {}
        self._spy = Spy(spool)
        self._adapters = AdapterWatch(spool)
        self._written = WrittenFolders(spool)
        self._sharing = Sharing(spool, self._table, self._spy)

    def read(self, running: dict[int, int]) -> dict[str, Any]:
        """Takes each rank's pid."""
        self._table.refresh()
        # A rank may have started the others, as under Lightning.
        tops = set(running.values())
        families = {rank: self._table.family([pid], tops) for rank, pid in running.items()}
        beats = heartbeats.read_all(self._spool, self._table)
        stale = {p for p in beats if heartbeats.is_from_before_exec(self._table, beats[p])}
        beats = {pid: beat for pid, beat in beats.items() if pid not in stale}
        of_node, gpus = self._gpus.read(families)
        self._loads = {pid: self._loads.get(pid) or Load(self._table) for pid in tops}
        ranks = []
        for rank, family in families.items():
            if not family:
                continue
            main = heartbeats.main_of(family, beats)
            beat = beats.get(main.pid, {})
            files: dict[str, str] = {}
            for pid in {main.pid, family[-1].pid}:  # The last may be a program that saves for it.
                files.update(self._table.source.open_files(pid))
            self._written.note(files.items())
            self._adapters.note(rank, beat, files.values(), running)
            load = self._loads[running[rank]].update(family, main, self._log_size(rank))
            lost_hook = self._has_lost_hook(family, beats, stale)
            ranks.append(
                {
                    **load,
                    **self._sharing.read(beat, family, files),
                    "rank": rank,
                    "pid": main.pid,
                    "memory": main.memory,
                    "suspended": main.stopped,
                    "gpus": gpus[rank],
                    "devices": beat.get("devices", {}),
                    "lost_hook": lost_hook,
                    "progress": progress(beat, family, load, self._spy)
                    if beat and not lost_hook
                    else None,
                }
            )
        self._spy.forget_the_rest()
        self._sharing.forget_the_rest()
        rank_of = {process.pid: rank for rank, family in families.items() for process in family}
        arriving = (pid for pid in beats if beats[pid].get("rendezvous"))
        arrivals = [at_rendezvous(beats[pid], rank_of.get(pid)) for pid in arriving]
        paused = heartbeats.read_pauses(self._spool, self._table)
        pauses = [{**pause, "rank": rank_of.get(pause["pid"])} for pause in paused]
        return {**of_node, "ranks": ranks, "arrivals": arrivals, "pauses": pauses}

    def _has_lost_hook(self, family: list[Process], beats: dict[int, Any], stale: set[int]) -> bool:
        """Whether the rank's work is done in a Python that was started with its own PYTHONPATH."""
        own = [beats[process.pid] for process in family if process.pid in beats]
        if not own:
            return any(process.pid in stale for process in family)
        if any(beat["groups"] or beat.get("rendezvous") for beat in own):
            return False
        others = (process for process in family if process.pid not in beats)
        return any(heartbeats.has_group_threads(self._table, process) for process in others)

    def _log_size(self, rank: int) -> int:
        with suppress(OSError):
            return os.stat(self._spool.path(log_name(rank))).st_size
        return 0


def sample_forever(spool: Spool, running: Callable[[], dict[int, int]]) -> None:
    sampler = None
    while True:
        began = now()
        try:
            sampler = sampler or Sampler(spool)
            spool.write(READINGS, {**sampler.read(running()), "at": now()})
        except Exception as error:  # It costs this reading. The link tells if they stay away.
            with suppress(OSError):
                spool.write(SAMPLER_ERROR, [now(), f"{type(error).__name__}: {error}"])
        time.sleep(max(0.1, began + _PERIOD - now()))
