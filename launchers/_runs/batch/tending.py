"""Brings a batch run up to date with Slurm: ends what has ended, and queues what is next.

Any host may do it, and each step can be done again if its process was killed.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from ....probes._diagnosis.failures.infrastructure import allocation_finding
from ....probes._findings import AllocationEnd, Finding, manual_fix
from ..._background import log
from ..._errors import NodeError, UserError
from ..._store import records
from ..._store.batch import tickets
from ..._store.batch.lease import Lease
from ..._store.batch.tickets import Ticket
from ..._store.folder import AttemptFolder, RunFolder
from ..._store.journal import Journal
from ..._store.state import AttemptState
from ..._transports.base import Transport
from ..._transports.connections import Access
from .. import ending, launch
from ..attempt import Attempt
from . import queueing, slurm_job
from .owning import holding
from .script import BatchScript
from .slurm_job import SlurmIsSilent, Status

_SHARE = manual_fix(
    "share-ranktop",
    "Put ranktop where the nodes see it",
    "Install ranktop, and keep RANKTOP_HOME, on a file system that the compute nodes share.",
)


def open_attempt(run: RunFolder) -> AttemptFolder | None:
    """The first that has not ended."""
    found = None
    for attempt in reversed(run.attempts()):
        if AttemptState.load(attempt).end:
            break
        found = attempt
    return found


def journal_of(folder: AttemptFolder) -> closing[Journal]:
    before = AttemptFolder(folder.run, folder.number - 1)
    return closing(Journal(folder, AttemptState.load(before).seq + 1 if before.number else 1))


def use_environment(folder: AttemptFolder) -> None:
    """For --notify and the settings' files, which must not depend on who does the work."""
    variables = slurm_job.environment_of(folder)
    os.environ.clear()
    os.environ.update(variables, RANKTOP_HOME=str(folder.run.path.parent.parent))


async def tend(run: RunFolder, known: Mapping[str, Status] | None = None) -> bool:
    """From outside the job. False if there is work that can't be done just now."""
    if not (folder := open_attempt(run)):
        return True
    use_environment(folder)
    ticket, status, end = tickets.read(folder), None, None
    if ticket:
        calls = slurm_job.calls_for(folder)
        try:
            status = (known or {}).get(ticket.job) or await slurm_job.status_of(calls, ticket.job)
        except SlurmIsSilent as error:
            if AttemptState.load(folder).phase != "queued":
                return False
            status = Status("PENDING", str(error))
        end = await slurm_job.end_of(folder, ticket, status)
        if end and status.is_ending:  # The supervisor may be at work until the job is gone.
            return False
        if end and not status.is_queued and end.state == tickets.REQUEUED:
            return True  # It runs again, and its new supervisor sees to this.
        if not end and not folder.stop_requested() and not _is_news(folder, ticket, status):
            return not status.is_ending and not status.reason.startswith("Slurm does not")
    over = ticket.turn(folder).name if ticket and end else None
    if not (lease := Lease.take(run, is_over=lambda turn: turn == over)):
        return False
    async with holding(lease, run):
        if AttemptState.load(folder).end or tickets.read(folder) != ticket:
            return False
        if ticket and status:
            await _follow_slurm(folder, ticket, status, end)
        return await queue_next(run)


def _is_news(folder: AttemptFolder, ticket: Ticket, status: Status) -> bool:
    state = AttemptState.load(folder)
    shown = state.get(records.Allocation, ticket.job)
    if not status.is_queued or (shown and shown.state != "pending"):
        return False
    return not shown or replace(shown, time=0, seq=0) != queueing.queued(ticket, status)


async def _follow_slurm(
    folder: AttemptFolder, ticket: Ticket, status: Status, end: AllocationEnd | None
) -> None:
    calls = slurm_job.calls_for(folder)
    if folder.stop_requested() and (not end or status.is_queued):
        failed, _ = await calls("scancel", ticket.job)
        if not failed and status.is_queued:
            end = end or AllocationEnd("CANCELLED", f"Slurm job {ticket.job} was cancelled")
        elif end:
            return  # Or the job would start again after its run had ended.
    if end:
        await close(folder, replace(ticket, end=ticket.end or end))
        if end.state != tickets.REQUEUED or folder.stop_requested():
            await dismiss_closer(folder, ticket)
    elif _is_news(folder, ticket, status):
        with journal_of(folder) as journal:
            await launch.announce(journal)
            journal.update(queueing.queued(ticket, status))


async def dismiss_closer(folder: AttemptFolder, ticket: Ticket) -> None:
    """Unless it runs already, as when it is the caller."""
    if ticket.closer:
        await slurm_job.calls_for(folder)("scancel", "--state=PENDING", ticket.closer)


class _Gone(Transport):
    """The nodes of a job that has ended. It stands in for the scheduler too."""

    def __init__(self, end: AllocationEnd, host: str = "") -> None:
        self._end, self._host = end, host

    def transport(self, job_id: str, host: str, is_private: bool) -> Transport:
        return _Gone(self._end, host)

    async def open(self, login: bool) -> NoReturn:
        raise NodeError(self._host, self._end.reason)

    async def why_gone(self) -> AllocationEnd:
        return self._end


async def close(folder: AttemptFolder, ticket: Ticket) -> None:
    """Writes the end of an attempt whose job is gone, from what its supervisor had stored."""
    end = ticket.end
    assert end
    tickets.write(folder, ticket)
    folder.run.heartbeat.unlink(missing_ok=True)

    async def nobody(_: object) -> None:
        return None

    def gone(_: Mapping[str, str], __: Path) -> _Gone:
        return _Gone(end)

    with journal_of(folder) as journal:
        await launch.announce(journal)
        is_own_end = end.state in ("COMPLETED", "FAILED", slurm_job.FORGOTTEN)
        status = BatchScript(folder).status if is_own_end else None
        if (plan := folder.plan()) and status is None:
            await Attempt(journal, plan, Access(None, folder.run.path, nobody, gone)).run()
        else:
            mark_settled(folder)
            end_unwatched(journal, ticket, status)


def mark_settled(folder: AttemptFolder) -> None:
    """Slurm ends what is left with the job."""
    for node in range(len(folder.job.hosts) if folder.plan() else 0):
        folder.mark_settled(node)
        folder.spool_mark(node).unlink(missing_ok=True)


def end_unwatched(
    journal: Journal, ticket: Ticket, status: int | None, crash: Finding | None = None
) -> None:
    """Only Slurm's word is known, or the `status` of the user's script and a `crash` it printed."""
    folder, end = journal.state.folder, ticket.end
    has_begun = ticket.turn(folder).exists()
    if folder.stop_requested():
        return ending.end(journal, records.End("stopped", None))
    if crash:
        cause = crash
    elif status == 0 or (end and end.state == "COMPLETED" and folder.job.script):
        return ending.end(journal, records.End("succeeded", None))
    elif status is not None:
        summary = f"The script ended with status {status}. For why: ranktop explain {ticket.job}"
        cause = Finding(id="script-failed", kind="unknown", summary=summary)
    elif end and end.state == "FAILED" and not journal.state.plan:
        why = "Its node may lack the run folder, or the folder of the job's --output"
        why = f"See {folder.run.supervisor_log}" if has_begun else why
        summary = f"Slurm job {ticket.job} failed before ranktop could start in it. {why}"
        cause = Finding(id="not-started", kind="unwatched", summary=summary, fixes=(_SHARE,))
    else:
        assert end
        cause = allocation_finding(end)
    journal.add(records.FindingRecord.of(cause, 0))
    return ending.end(journal, records.End("failed", cause))


async def queue_next(run: RunFolder, after: str | None = None) -> bool:
    """The caller has the lease. False if Slurm doesn't answer, and it is worth another try."""
    while (folder := open_attempt(run)) and not tickets.read(folder):
        use_environment(folder)
        before = AttemptFolder(run, folder.number - 1)
        last = tickets.read(before)
        if last:
            mark_settled(before)
        with journal_of(folder) as journal:
            await launch.announce(journal)
            if last and folder.request.by == "requeue":
                ticket = Ticket(last.job, last.restart + 1, last.closer, queueing.at_fault(folder))
                tickets.write(folder, ticket)
                if command := await queueing.exclusion(folder, ticket):
                    await slurm_job.calls_for(folder)(*command)
                journal.update(queueing.queued(ticket))
            elif folder.stop_requested():
                ending.end(journal, records.End("stopped", None))
            elif not await _queue(journal, after):
                return False
        if tickets.read(folder) and folder.request.by != "requeue":
            await add_closer([folder])
    return True


async def _queue(journal: Journal, after: str | None) -> bool:
    folder = journal.state.folder
    try:
        await launch.keep_code(folder)
        await queueing.queue([folder], after)
    except Exception as error:
        if isinstance(error, SlurmIsSilent) and folder.request.by != "user":
            return False
        if not isinstance(error, UserError):
            log.exception("the job could not be queued")
        said = str(error) if isinstance(error, UserError) else f"a fault in ranktop: {error!r}"
        cause = Finding(id="not-started", kind="unknown", summary=said)
        journal.add(records.FindingRecord.of(cause, 0))
        ending.end(journal, records.End("failed", cause, error=said))
        return True
    return True


async def add_closer(folders: Sequence[AttemptFolder]) -> None:
    """To attempts that have just been queued together. Only then are they shown as queued."""
    found = [ticket for ticket in map(tickets.read, folders) if ticket]
    closer = await queueing.queue_closer(folders[0], [f.run for f in folders], found[0].job)
    for folder, ticket in zip(folders, found, strict=True):
        with journal_of(folder) as journal:
            await launch.announce(journal)
            if isinstance(closer, Finding):
                journal.add(records.FindingRecord.of(closer, 0))
            elif len(folders) == 1:  # That of an array is never dismissed.
                tickets.write(folder, replace(ticket, closer=closer))
            journal.update(queueing.queued(ticket))
