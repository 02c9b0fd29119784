"""Gets a job its Slurm nodes, and gives back those that ranktop asked for.

`salloc --no-shell` leaves once the nodes are granted, so no process of ours holds them.
"""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Mapping

from msgspec.structs import replace

from ...probes._text import name_some, one_line
from .._detached import Detached
from .._errors import UserError
from .._spec.hosts import parse_hosts, share_out
from .._spec.job import Job, salloc_arguments
from .._store import records
from .._store.folder import RunFolder
from .._store.journal import Journal
from .._transports.command import output_of
from .._transports.slurm import job_state, why_ended

_JOB_ID = re.compile(r"(?:Pending|Granted) job allocation (\d+)")


class Allocation:
    def __init__(self, run: RunFolder, environment: Mapping[str, str]) -> None:
        self._run = run
        self._environment = environment
        self._salloc = Detached(run.path / "salloc")

    def _job_id(self) -> str | None:
        ids = _JOB_ID.findall(self._salloc.output)
        return ids[-1] if ids else None

    async def place(self, job: Job, journal: Journal) -> Job:
        """The job with its allocation's id and hosts."""
        slurm = job.slurm
        assert slurm
        if slurm.borrowed:
            assert slurm.job_id
            if reason := await why_ended(slurm.job_id, self._environment):
                raise UserError(f"{reason}. Start the run again in a new allocation")
            return job
        had = (
            {host.name for host in parse_hosts(slurm.nodes_granted)} if slurm.nodes_granted else ()
        )
        is_restart = journal.state.folder.request.by == "restart" and not journal.state.all(
            records.Allocation
        )
        if is_restart and any(host.name not in had for host in job.hosts) and slurm.hosts_given:
            await self.release()  # A spare is not among the nodes that it holds.
        held = self._job_id() if self._run.holds_allocation() else None
        if not self._run.holds_allocation() or (held and await why_ended(held, self._environment)):
            self._ask(job)
        job_id, nodes = await self._wait(journal)
        own = {host.name: host for host in slurm.own_settings}
        granted = tuple(own.get(host.name, host) for host in parse_hosts(nodes))
        hosts = job.hosts if slurm.hosts_given else share_out(granted, slurm.tasks)
        if absent := {host.name for host in hosts} - {host.name for host in granted}:
            raise UserError(f"{name_some(sorted(absent))}: not among the granted nodes, {nodes}")
        return replace(job, hosts=hosts, slurm=replace(slurm, job_id=job_id, nodes_granted=nodes))

    def _ask(self, job: Job) -> None:
        (self._run.path / "salloc.log").unlink(missing_ok=True)
        # Inside another allocation, salloc would take that one's size for options.
        kept = {
            k: v for k, v in self._environment.items() if k == "SLURM_CONF" or k[:6] != "SLURM_"
        }
        self._run.allocation_mark.touch()
        self._salloc.start(["salloc", *salloc_arguments(job, self._run.id)], kept)

    async def _wait(self, journal: Journal) -> tuple[str, str]:
        pause, ask_at = 1.0, 0.0
        while True:
            status, job_id = self._salloc.status, self._job_id()
            if status or (status == 0 and not job_id):
                said = [line for line in self._salloc.output.splitlines() if line.strip()]
                errors = [line for line in said if "error" in line.lower()] or said[-1:]
                raise UserError(f"Slurm gave no nodes: {one_line(' / '.join(errors), 400)}")
            if job_id and (status == 0 or time.monotonic() >= ask_at):
                state = await job_state(job_id, self._environment)
                ask_at, pause = time.monotonic() + pause, min(30, pause * 1.5)
                if state:
                    _tell(journal, job_id, state)
                    if status == 0 and state[0] == "RUNNING":
                        return job_id, state[3]
                if status == 0 and (reason := await why_ended(job_id, self._environment)):
                    raise UserError(f"{reason} before the job could start")
            await asyncio.sleep(1 if status == 0 else 0.1)

    async def release(self) -> None:
        if not self._run.holds_allocation():
            return
        self._salloc.end()
        job_id = self._job_id()
        if job_id:
            status, _ = await output_of("scancel", job_id, environment=self._environment)
            if status and not await why_ended(job_id, self._environment):
                return  # The next command tries again.
        self._run.allocation_mark.unlink()


def _tell(journal: Journal, job_id: str, state: list[str]) -> None:
    reason, start = (None if text in ("", "None", "N/A") else text for text in state[1:3])
    journal.update(records.Allocation(job_id, state[0].lower(), reason, start))
