"""`ranktop watch JOBID`: scans a Slurm job's nodes from steps of that job, and reads its output."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ...probes._diagnosis.job_grouping import Member
from ...probes._watched import ProcessSnapshot
from .._errors import UserError
from .._schedulers.slurm import SlurmScheduler
from .._schedulers.slurm_calls import SlurmCalls
from .._schedulers.slurm_steps import Steps, StepTransport
from .._slurm_jobs import lookup, outputs
from .._slurm_jobs.job import SlurmJob
from .._slurm_jobs.tail import Tail
from .._spec.hosts import Host
from .._spec.job import Job, Slurm
from .._transports.base import Transport
from .._transports.prompter import Ask
from .watcher import Watcher

_FIRST_PAUSE = 2.0
_LAST_LINES, _LONGEST_LAST = 10, 8 << 10


async def await_start(
    calls: SlurmCalls, job: SlurmJob, on_change: Callable[[SlurmJob], None]
) -> None:
    """Returns once it runs or has ended. A controller that doesn't answer is asked again."""
    pause, now = _FIRST_PAUSE, job
    while not (now.is_running or now.has_ended):
        on_change(now)
        await asyncio.sleep(pause)
        pause = min(lookup.POLL_EVERY, pause * 1.5)
        with suppress(UserError):
            if not (latest := await lookup.current(calls, job.number)) or latest.id != job.id:
                return  # A task that leaves its array's queue gets a number of its own.
            now = latest


async def await_verdict(calls: SlurmCalls, job: SlurmJob) -> None:
    """COMPLETING hides how a job has ended, mostly for a moment."""
    for pause in (1, 2, 4, 8):
        now = await lookup.current(calls, job.number)
        if not now or now.state != "COMPLETING":
            return
        await asyncio.sleep(pause)


class SlurmWatcher(Watcher):
    def __init__(
        self,
        parts: Sequence[SlurmJob],
        patterns: Sequence[str],
        options: Job,
        ask: Ask,
        folder: Path,
        once: bool,
    ) -> None:
        """`parts` is the job, or the parts of a heterogeneous one. `patterns` name more output."""
        self._parts = {node: part for part in parts for node in part.nodes}
        hosts = tuple(map(Host, self._parts))
        borrowed = Slurm(parts[0].number, borrowed=True)
        super().__init__(replace(options, hosts=hosts, slurm=borrowed), ask, folder, once)
        self._job, self._numbers = parts[0], {part.number for part in parts}
        # The variables of an allocation that this shell is in would be taken for options.
        kept = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
        variables = {
            k: v for k, v in os.environ.items() if k.startswith(kept) or not k.startswith("SLURM_")
        }
        self._slurm = slurm = SlurmScheduler(variables, folder)
        self._steps = {}
        for part in parts:  # From outside, srun reaches a later part only through the first.
            way = (f"--jobid={part.family}", f"--het-group={part.part}") if part.part else ()
            self._steps[part.number] = Steps(slurm, slurm.calls, part.number, options=way)
        self._tail = Tail(lambda: outputs.own_files(self._job, patterns))
        self._unshown = self.last_lines = b""
        self._doubt = asyncio.Event()

    def start(self) -> None:
        super().start()
        self._tasks.append(asyncio.create_task(self._await_end()))

    async def _transport(self, host: Host) -> Transport:
        return StepTransport(self._steps[self._parts[host.name].number], host.name)

    async def _await_end(self) -> None:
        """A job's end also ends our steps, so a lost node is a reason to ask at once."""
        while await self._still_runs():
            await asyncio.sleep(_FIRST_PAUSE)
        self.is_over = True
        for task in self._tasks[: len(self.hosts)]:
            task.cancel()
        self.unreachable.clear()
        self._new_logs.clear()
        self._read_output()
        for job in self.jobs:
            job.finish()

    async def _still_runs(self) -> bool:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._doubt.wait(), lookup.POLL_EVERY - _FIRST_PAUSE)
        try:
            now = await lookup.current(self._slurm.calls, self._job.number)
        except UserError:
            return True
        finally:
            self._doubt.clear()
        is_same_try = now and now.requeues == self._job.requeues
        return bool(now and is_same_try and not now.has_ended and now.state != "COMPLETING")

    async def _lost(self, host: str, reason: str) -> None:
        if host not in self.unreachable:
            self._doubt.set()
            until = time.monotonic() + 2 * _FIRST_PAUSE
            while self._doubt.is_set() and time.monotonic() < until:
                await asyncio.sleep(0.05)
        await super()._lost(host, reason)

    def take_snapshot(self, host: str, snapshot: ProcessSnapshot, logs: bytes = b"") -> None:
        """Without the user's other jobs on the node, and the files that are read from here."""
        own = (p for p in snapshot.processes if p.slurm_job in ("", *self._numbers))
        here = {name for name, chunk in snapshot.logs.items() if self._tail.follows(chunk.path)}
        processes = (replace(p, logs=tuple(n for n in p.logs if n not in here)) for p in own)
        unnumbered = tuple(p for p in snapshot.unnumbered if p.slurm_job in self._numbers)
        snapshot = replace(snapshot, processes=tuple(processes), unnumbered=unnumbered)
        super().take_snapshot(host, snapshot, logs)

    def _groups(self, snapshots: Mapping[str, ProcessSnapshot]) -> list[list[Member]]:
        """A rank that was started over SSH doesn't know its Slurm job, but its peers do."""
        groups = super()._groups(snapshots)
        return [group for group in groups if any(member.process.slurm_job for member in group)]

    async def tick(self) -> None:
        await super().tick()
        self._read_output()

    def _read_output(self) -> None:
        """It goes to the latest ranks. A script's steps come one after the other."""
        new = self._tail.read(self.is_over)
        self._unshown = (self._unshown + new)[-Tail.MOST :]
        if new:
            last = (self.last_lines + new)[-_LONGEST_LAST:].split(b"\n")[-_LAST_LINES - 1 :]
            self.last_lines = b"\n".join(last)
        if self.jobs:
            self.jobs[-1].add_shared_output(self._tail.paths, self.output_without_ranks())

    def output_without_ranks(self) -> bytes:
        """What is new of the lines that were printed while no rank was known."""
        lines, self._unshown = self._unshown, b""
        return lines
