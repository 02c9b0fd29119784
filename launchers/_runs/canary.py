"""The supervisor's side of the canary: it runs the search's trials, and journals what they show."""

from __future__ import annotations

import shutil
import time
from contextlib import closing
from functools import partial
from itertools import count

from msgspec.structs import replace

from ...probes._diagnosis.canary.search import ROUNDS, search
from ...probes._diagnosis.canary.trials import Outcome, Trial
from ...probes._diagnosis.canary.verdicts import ID, Verdict
from ...probes._findings import Finding
from ...probes._text import name_some, one_line
from .._background import log, run_while
from .._errors import BlockedByCheck, UserError
from .._preflight.gpu_order import with_same_gpus
from .._schedulers.allocation import Allocation
from .._spec.job import Job
from .._store import records, requests
from .._store.folder import AttemptFolder, RunFolder
from .._store.journal import Journal
from .._store.requests import RunCanary
from .._transports.connections import Access
from .attempt import settle
from .canary_trial import Trials, clear, job_for
from .launch import since_last_force


class Canary:
    def __init__(self, access: Access, allocation: Allocation) -> None:
        self._access = access
        self._allocation = allocation

    async def run(self, folder: AttemptFolder) -> None:
        """For an attempt that has ended. Returns once nothing of the canary is on the nodes."""
        with closing(Journal(folder, 1)) as journal:
            await self._clear(journal)  # A supervisor before this one may have died in a trial.
            if request := requests.waiting(folder, RunCanary):
                await self._serve(journal, request)
                if requests.waiting(folder, RunCanary) == request:  # Unless it was cancelled.
                    requests.reply(folder, request, requests.Reply())
                    requests.take(folder, request)

    async def _serve(self, journal: Journal, request: RunCanary) -> None:
        folder = journal.state.folder
        disproved = last.disproved if (last := journal.state.canary) else ()
        journal.add(records.Canary(None, request.id, "running", disproved))
        verdict = await run_while(
            lambda: _is_wanted(folder, request), self._judge(journal, request)
        )
        if not verdict:
            await self._clear(journal)
            return
        await clear(_scratch(folder, request.id), self._access)
        finding, unhelpful = verdict
        others = [each.order or 0 for each in journal.state.findings() if each.id != ID]
        journal.add(records.FindingRecord.of(finding, max(others, default=-1) + 1))
        disproved = tuple(records.Disproved(fix.id, fix.env) for fix in unhelpful)
        journal.add(records.Canary(None, request.id, "finished", disproved))

    async def _clear(self, journal: Journal) -> None:
        state = journal.state
        if (last := state.canary) and last.state == "running":
            await clear(_scratch(state.folder, last.canary), self._access)
            _record_cancelled(journal, with_search=True)

    async def _judge(self, journal: Journal, request: RunCanary) -> Verdict:
        try:
            return await self._search(journal, await self._place(journal), request)
        except BlockedByCheck as blocked:
            finding = blocked.findings[0]
        except UserError as error:
            finding = _not_run(str(error).replace("\n", "; "))
        except Exception as error:
            log.exception("the canary has failed")
            finding = _not_run(f"it met a fault in ranktop itself: {error!r}")
        _record_cancelled(journal, with_search=False)
        return Verdict(finding)

    async def _place(self, journal: Journal) -> Job:
        folder = journal.state.folder
        job = folder.job
        if hosts := await settle(since_last_force(folder.run.attempts()), self._access):
            raise UserError(f"{name_some(hosts)}: unreachable, so the job may still run there")
        if plan := folder.plan():  # The nodes have the files, and no other nodes would do.
            job = with_same_gpus(job, plan)
            job = replace(job, sync=False, slurm=job.slurm and replace(job.slurm, hosts_given=True))
        return await self._allocation.place(job, journal)

    async def _search(self, journal: Journal, job: Job, request: RunCanary) -> Verdict:
        folder = journal.state.folder
        scratch = _scratch(folder, request.id)
        scratch.path.mkdir(0o700, exist_ok=True)
        shutil.copy(folder.run.path / "run.json", scratch.path)
        trials = Trials(scratch, self._access, request.limit)
        hosts = tuple(host.name for host in job.hosts)
        steps = search(hosts, request.rounds or ROUNDS)
        numbers = count(len(journal.state.all(records.Canary)))
        trial = next(steps)
        while True:
            record_stage = partial(
                _record_trial, journal, request, next(numbers), trial, hosts, time.time()
            )
            record_stage("connecting")
            outcome = await trials.run(job_for(job, trial), record_stage)
            record_stage(outcome.stage, outcome)
            job = replace(job, sync=False)
            try:
                trial = steps.send(outcome)
            except StopIteration as end:
                verdict: Verdict = end.value
                return verdict


def _scratch(folder: AttemptFolder, id: str) -> RunFolder:
    """A run whose attempts are the trials. It lies where `ranktop ls` doesn't look."""
    return RunFolder(folder.path / f"canary-{id}")


def _is_wanted(folder: AttemptFolder, request: RunCanary) -> bool:
    is_retried = AttemptFolder(folder.run, folder.number + 1).path.exists()
    return requests.waiting(folder, RunCanary) == request and not is_retried


def _record_cancelled(journal: Journal, with_search: bool) -> None:
    """The record of the whole search goes last, because viewers take it for the end."""
    for record in sorted(journal.state.all(records.Canary), key=lambda each: each.trial is None):
        if record.state == "running" and (with_search or record.trial):
            journal.add(replace(record, state="cancelled", time=0))


def _not_run(problem: str) -> Finding:
    return Finding(id=ID, kind="canary-failed", summary=f"The canary could not be run: {problem}")


def _record_trial(
    journal: Journal,
    request: RunCanary,
    number: int,
    trial: Trial,
    hosts: tuple[str, ...],
    started: float,
    stage: str,
    outcome: Outcome | None = None,
) -> None:
    record = records.Canary(
        trial=number,
        canary=request.id,
        state=outcome.state if outcome else "running",
        stage=stage,
        started=round(started, 3),
        hosts=trial.hosts,
        fixes=tuple(fix.id for fix in trial.settings),
        change=trial.describe(hosts),
        backend=outcome.backend if outcome else None,
        bandwidth=outcome.bandwidth if outcome else None,
        transports=outcome.transports if outcome else (),
        error=one_line(outcome.error, 400) or None if outcome else None,
    )
    journal.update(record)
