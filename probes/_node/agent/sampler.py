"""Once a second: the GPUs, and each rank's load, devices and progress.

Only the latest reading is kept. Every duration in it was measured on this node.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any, Callable

from ..common.spool import HEARTBEATS, READINGS, Spool, log_name, now
from ..system.gpu_processes import Holdings
from ..system.load import Load
from ..system.processes import Process, ProcessTable
from ..system.progress import at_rendezvous, progress
from ..system.pyspy import Spy
from .relay import SAMPLER_ERROR

_PERIOD = 1.0
_IN_EVERY_PULSE = {"pid", "at", "groups"}


class Sampler:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._table = ProcessTable()
        self._holdings = Holdings(self._table)
        self._loads: dict[int, Load] = {}
        self._spy = Spy(spool)

    def read(self, running: dict[int, int]) -> dict[str, Any]:
        self._table.refresh()
        # A rank may have started the others, as under Lightning.
        tops = set(running.values())
        families = {rank: self._table.family([pid], tops) for rank, pid in running.items()}
        by_pid = _pulses(self._spool, self._table)
        pulses = {rank: _choose_pulse(family, by_pid) for rank, family in families.items()}
        gpus, devices = self._holdings.read(families, pulses)
        self._loads = {pid: self._loads.get(pid) or Load(self._table) for pid in running.values()}
        ranks = []
        for rank, family in families.items():
            if not family:
                continue
            pulse = pulses[rank]
            main = _main(family, pulse)
            load = self._loads[running[rank]].update(family, main, self._log_size(rank))
            ranks.append(
                {
                    "rank": rank,
                    **load,
                    "pid": main.pid,
                    "memory": main.memory,
                    "suspended": main.stopped,
                    **devices[rank],
                    "progress": pulse and progress(pulse, family, load, self._spy),
                }
            )
        self._spy.forget_the_rest()
        seats = {process.pid: rank for rank, family in families.items() for process in family}
        arrivals = [
            at_rendezvous(pulse, seats.get(pid))
            for pid, pulse in by_pid.items()
            if pulse.get("rendezvous")
        ]
        return {**gpus, "ranks": ranks, "arrivals": arrivals}

    def _log_size(self, rank: int) -> int:
        with suppress(OSError):
            return os.stat(self._spool.path(log_name(rank))).st_size
        return 0


def _pulses(spool: Spool, table: ProcessTable) -> dict[int, dict[str, Any]]:
    found = {}
    for name in filter(str.isdigit, os.listdir(spool.path(HEARTBEATS))):
        if table.source.process(int(name)):
            pulse = spool.read(f"{HEARTBEATS}/{name}")
            if isinstance(pulse, dict) and pulse.keys() >= _IN_EVERY_PULSE:
                found[int(name)] = pulse
        else:
            with suppress(FileNotFoundError):
                os.unlink(spool.path(HEARTBEATS, name))
    return found


def _main(family: list[Process], pulse: dict[str, Any] | None) -> Process:
    return next((p for p in family if pulse and p.pid == pulse["pid"]), family[0])


def main_process(spool: Spool, table: ProcessTable, pid: int) -> Process | None:
    """A rank's own Python: neither the shell script above it nor the workers below."""
    table.refresh()
    family = table.family([pid])
    return _main(family, _choose_pulse(family, _pulses(spool, table))) if family else None


def _choose_pulse(family: list[Process], pulses: dict[int, Any]) -> dict[str, Any] | None:
    """Of a rank's Python processes: the one in a process group or joining one, else the oldest."""
    candidates = [(pulses[p.pid], p.born) for p in family if pulses.get(p.pid)]
    if not candidates:
        return None
    chosen: dict[str, Any] = min(
        candidates, key=lambda c: (not c[0]["groups"], not c[0].get("rendezvous"), c[1])
    )[0]
    return chosen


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
