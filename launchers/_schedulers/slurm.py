"""Slurm as a `Scheduler`. Its nodes are reached with `srun --overlap`, and with no SSH."""

from __future__ import annotations

import asyncio
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...probes._findings import AllocationEnd
from .._detached import Detached
from .._errors import UserError
from .._spec.job import Job
from .._transports.base import Transport
from .._transports.command import output_of
from .base import JobStatus, RunCommand, Scheduler, State
from .slurm_calls import SlurmCalls
from .slurm_commands import cluster_of
from .slurm_request import LOOK_EVERY, Request
from .slurm_steps import Steps, StepTransport

_STATES = {
    "PENDING": State.QUEUED,
    "CONFIGURING": State.QUEUED,
    "RUNNING": State.RUNNING,
    "SUSPENDED": State.PAUSED,
    "RESIZING": State.PAUSED,
    "TIMEOUT": State.TIMED_OUT,
}
_FIRST_PASS = 5.0  # Of Slurm's scheduler, before which a new job waits for no reason.
_AWAIT_ID = 120.0
# If this supervisor is gone when a node's work ends, nobody would stop the others or release the
# nodes. Any command starts a new one, so `status` is run when the first task ends, and the last.
_THEN_WAKE = """\
supervisor=$1 python=$2 log=$3; shift 3
wake() {
    kill -0 "$supervisor" 2>/dev/null && return 1
    [ -z "$1" ] || grep -qs "$1" "$log" || return 1
    mkdir "$0/waking" 2>/dev/null || return 0
    (unset RANKTOP_OWN_STEP RANKTOP_OWNER; cd /
    RANKTOP_HOME=${0%/*/*} "$python" -m ranktop.tui status "${0##*/}"); rmdir "$0/waking"
}
while sleep 1 && kill -0 $$ 2>/dev/null; do wake 'task exit notification' && break; done &
"$@"; wake || :"""


class SlurmScheduler(Scheduler):
    def __init__(
        self, environment: Mapping[str, str], records: Path, run: RunCommand = output_of
    ) -> None:
        """`records` is the folder for the files of salloc and srun, which outlive this process."""
        self._environment, self._records, self._run = environment, records, run
        self._request = Request(records)
        self._steps: dict[tuple[str, ...], Steps] = {}

    @property
    def calls(self) -> SlurmCalls:
        cluster = None
        with suppress(OSError):
            cluster = (self._records / "slurm-cluster").read_text()
        return SlurmCalls(self._environment, cluster, self._run)

    def use_cluster(self, name: str | None) -> None:
        """Where the run's job is, also for later supervisors. Elsewhere its id is another job."""
        if name:
            (self._records / "slurm-cluster").write_text(name)
        else:
            (self._records / "slurm-cluster").unlink(missing_ok=True)

    async def allocate(
        self, job: Job, name: str, on_status: Callable[[JobStatus], None], resume: bool = False
    ) -> JobStatus:
        request = self._request
        is_made = resume and request.was_made and not (request.refusal and not request.job_id)
        if not is_made or (request.job_id and await self.why_ended(request.job_id)):
            await self.calls.require_version()
            self.use_cluster(cluster_of(job, self._environment))
            request.start(job, name, self.calls.environment)
        began = time.monotonic()
        while not (job_id := request.job_id):
            if request.refusal or time.monotonic() > began + _AWAIT_ID:
                raise UserError(f"Slurm gave no nodes: {request.refusal or 'it did not answer'}")
            await asyncio.sleep(0.05)
        pause, ask_at, was_granted = 1.0, time.monotonic() + 1, False
        while True:
            if was_granted != (was_granted := request.seems_granted) or time.monotonic() >= ask_at:
                status = (await self.status([job_id])).get(job_id)
                if status and status.state.is_final:
                    on_status(status)
                    said = f": {request.refusal}" if request.refusal else ""
                    raise UserError(f"{_end_of(status)} before the job could start{said}")
                is_new = time.monotonic() < began + _FIRST_PASS
                if status and (status.reason or status.state is not State.QUEUED or not is_new):
                    on_status(status)
                if status and status.state is State.RUNNING:
                    return status
                ask_at, pause = time.monotonic() + pause, min(LOOK_EVERY, pause * 1.5)
            await asyncio.sleep(0.1)

    async def release(self) -> bool:
        request, until = self._request, time.monotonic() + _FIRST_PASS
        while request.was_made and not (request.job_id or request.has_ended):
            if time.monotonic() > until:
                break
            await asyncio.sleep(0.05)  # Or Slurm might queue a job whose id we never learn.
        request.withdraw()
        return not request.job_id or await self.cancel(request.job_id)

    async def status(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        query = ("--noheader", "--states=all", f"--jobs={','.join(ids)}", "--format=%A|%T|%r|%S|%N")
        failed, text = await self.calls("squeue", *query)
        if failed and "Invalid job id" not in text:
            return {}
        rows = (line.split("|") for line in text.splitlines())
        listed = {row[0]: _parse_status(*row) for row in rows if len(row) == 5}
        return {each: listed.get(each, JobStatus(each, State.ENDED, "FORGOTTEN")) for each in ids}

    async def why_ended(self, job_id: str) -> AllocationEnd | None:
        status = (await self.status([job_id])).get(job_id)
        return _end_of(status) if status and status.state.is_final else None

    async def cancel(self, job_id: str) -> bool:
        failed, _ = await self.calls("scancel", job_id)
        return not failed or bool(await self.why_ended(job_id))

    def transport(self, job_id: str, host: str, is_private: bool = False) -> Transport:
        calls = self.calls
        key = job_id, *calls.argv("srun")  # On another cluster the id is another job.
        if key not in self._steps:
            self._steps[key] = Steps(self, calls, job_id, self._start_held)
        if is_private:
            self._steps[key].private.add(host)
        return StepTransport(self._steps[key], host)

    def _start_held(self, argv: Sequence[str], variables: Mapping[str, str]) -> None:
        stem = self._records / f"srun-{os.urandom(4).hex()}"
        waking = (str(self._records), str(os.getpid()), sys.executable, f"{stem}.log")
        wrapper = ("/bin/sh", "-c", _THEN_WAKE, *waking) * self._request.was_made
        Detached(stem).start([*wrapper, *argv], variables)


def _parse_status(job_id: str, word: str, reason: str, start: str, nodes: str) -> JobStatus:
    state = _STATES.get(word, State.ENDED)
    if state.is_final and reason == "TimeLimit":  # It is still COMPLETING.
        state, word = State.TIMED_OUT, "TIMEOUT"
    why, when = (None if text in ("", "None", "N/A") else text for text in (reason, start))
    return JobStatus(job_id, state, word, why, when, nodes)


def _end_of(status: JobStatus) -> AllocationEnd:
    if status.state is State.TIMED_OUT:
        return AllocationEnd(status.word, f"Slurm job {status.id} reached its time limit")
    how = "" if status.word in ("FORGOTTEN", "COMPLETING", "COMPLETED") else f" ({status.word})"
    return AllocationEnd(status.word, f"Slurm job {status.id} has ended{how}")
