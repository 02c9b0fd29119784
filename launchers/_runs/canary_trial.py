"""One trial of the canary: an attempt like any other, of a job that is derived from the user's."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...probes._diagnosis.canary.trials import STAGES, Outcome, Trial
from ...probes._findings import Evidence, Finding, manual_fix
from ...probes._node.canary import LOAD_LIMIT, MARK, MOST_STEPS
from ...probes._text import name_some
from .._errors import BlockedByCheck, UserError
from .._spec.job import Job, apply_fix, with_hosts
from .._spec.plan import NodePlan, Plan
from .._store import records
from .._store.folder import AttemptFolder, Request, RunFolder
from .._store.journal import Journal
from .._store.state import AttemptState
from .._transports.channel import Channel
from .._transports.connections import Access
from . import canary_gpus, launch
from .attempt import Attempt, settle

_LIMIT = 30
_RANKS_A_SECOND = 8  # NCCL takes longer to connect more ranks.
_GRACE = 2.0
_DRAIN_FOR = 15
_POLL = 0.2


class _Report(Struct):
    """What a rank has reported so far."""

    stage: str = "loading"
    backend: str | None = None
    nccl: tuple[int, ...] | None = None
    bandwidth: float | None = None
    is_right: bool = True
    error: str = ""


def job_for(job: Job, trial: Trial) -> Job:
    job = with_hosts(job, tuple(host for host in job.hosts if host.name in trial.hosts))
    for fix in trial.settings:
        job = apply_fix(job, fix)
    return replace(
        job,
        command=("sh",),  # It is replaced once the nodes have said where their spools are.
        launcher="direct",
        launcher_args=(),
        launcher_program=None,
        hook=False,
        check=False,
        grace=_GRACE,
        auto_fix=0,
        max_restarts=0,
        notify=None,
    )


class Trials:
    def __init__(self, scratch: RunFolder, access: Access, limit: float | None) -> None:
        self._scratch = scratch
        self._access = access
        self._limit = limit

    async def run(self, job: Job, on_stage: Callable[[str], None]) -> Outcome:
        """If it is cancelled, `clear` must follow."""
        folder = self._scratch.add_attempt(len(self._scratch.attempts()) + 1, Request(job))
        with closing(Journal(folder, 1)) as journal:
            channels, plan, limit = await self._prepare(journal, job)
            timer = asyncio.create_task(_enforce_timeouts(folder, plan, limit, on_stage))
            try:
                await Attempt(journal, plan, self._access).run(channels)
            finally:
                timer.cancel()
        if hosts := folder.unsettled_hosts():
            raise UserError(f"{name_some(hosts)} became unreachable. Its ranks end by themselves")
        return _outcome(journal.state, plan)

    async def _prepare(self, journal: Journal, job: Job) -> tuple[list[Channel], Plan, float]:
        folder, until = journal.state.folder, time.monotonic() + _DRAIN_FOR
        while True:
            channels = await launch.prepare(journal, job, self._access)
            plan = folder.plan()
            assert plan
            if not (occupants := canary_gpus.occupants(plan)):
                break
            await asyncio.gather(*(channel.discard() for channel in channels))
            if time.monotonic() >= until or not all(each.may_be_leaving for each in occupants):
                raise BlockedByCheck([_occupied(occupants)])
            await asyncio.sleep(2)
        limit = self._limit or _LIMIT + plan.world_size / _RANKS_A_SECOND
        plan = replace(plan, nodes=tuple(_with_script(node, limit) for node in plan.nodes))
        folder.store_plan(job, plan)
        return channels, plan, limit


async def clear(scratch: RunFolder, access: Access) -> None:
    """Ends the trials that were cut short, and removes their spools."""
    for folder in scratch.attempts():
        if folder.unsettled_hosts():
            folder.request_stop()
    await settle(scratch.attempts(), access)


def _with_script(node: NodePlan, limit: float) -> NodePlan:
    argv = (node.facts.python, f"{node.facts.spool}/code/ranktop_node/canary.py", f"{limit:g}")
    return replace(node, processes=tuple(replace(each, argv=argv) for each in node.processes))


def _occupied(occupants: list[canary_gpus.Occupant]) -> Finding:
    first = occupants[0]
    advice = "Wait for that job or stop it, or choose free GPUs with --gpus."
    return Finding(
        id="canary",
        kind="gpu-occupied",
        hosts=tuple(dict.fromkeys(each.host for each in occupants)),
        summary=f"The canary does not run on GPUs that are in use: on {first.host}, {first.text}",
        evidence=tuple(Evidence("gpu", None, each.host, each.text) for each in occupants[:8]),
        fixes=(manual_fix("free-gpus", "Free the GPUs", advice),),
    )


async def _enforce_timeouts(
    folder: AttemptFolder, plan: Plan, limit: float, on_stage: Callable[[str], None]
) -> None:
    """Ranks time themselves once they have met. Only here is it known that all could meet."""
    allowed = {"loading": LOAD_LIMIT, "meeting": limit}
    reached, deadline = None, 0.0
    while reached is None or time.monotonic() < deadline:
        stage = _earliest_stage(await asyncio.to_thread(_reports, folder, plan))
        if stage != reached:
            reached = stage
            deadline = time.monotonic() + allowed.get(stage, MOST_STEPS * limit) + _GRACE
            on_stage(stage)
        await asyncio.sleep(_POLL)
    folder.request_stop()


def _reports(folder: AttemptFolder, plan: Plan) -> dict[int, _Report]:
    return {rank: _report(folder, rank) for node in plan.nodes for rank in node.ranks}


def _report(folder: AttemptFolder, rank: int) -> _Report:
    fields: dict[str, Any] = {}
    with suppress(FileNotFoundError), open(folder.log(rank, 0), errors="replace") as log:
        for line in log:
            with suppress(ValueError, TypeError):
                fields.update(json.loads(line[len(MARK) :]) if line.startswith(MARK) else {})
    return msgspec.convert(fields, _Report)


def _earliest_stage(reports: dict[int, _Report]) -> str:
    return min((report.stage for report in reports.values()), key=list(STAGES).index)


def _outcome(state: AttemptState, plan: Plan) -> Outcome:
    assert state.end
    reports = _reports(state.folder, plan)
    ranks = {rank.rank: rank for rank in state.all(records.Rank)}
    backends = {report.backend for report in reports.values()}
    outcome = Outcome(
        "passed",
        tuple(node.setting() for node in plan.nodes),
        backend="nccl" if "nccl" in backends else reports[0].backend,
        nccl=reports[0].nccl,
        bandwidth=reports[0].bandwidth,
    )
    if _earliest_stage(reports) == "done":
        is_right = all(report.is_right for report in reports.values())
        return outcome if is_right else replace(outcome, state="wrong")
    is_late = any(rank.signal == "SIGALRM" for rank in ranks.values())
    has_hung = is_late or state.end.state == "stopped"
    # After a failure the others were stopped wherever they were, which tells nothing.
    failed = {rank: each for rank, each in reports.items() if ranks[rank].state == "failed"}
    relevant = reports if has_hung else failed or reports
    stage = _earliest_stage(relevant)
    behind = dict.fromkeys(ranks[r].host for r, each in relevant.items() if each.stage == stage)
    outcome = replace(outcome, state="hung", stage=stage, behind=tuple(behind))
    if has_hung:
        return outcome
    cause = state.end.cause
    blamed = next(
        (r for r in (*(cause.ranks if cause else ()), *relevant) if reports[r].error), None
    )
    error = cause.summary if cause else ""
    if blamed is not None:
        error = f"rank {blamed} on {ranks[blamed].host}: {reports[blamed].error}"
    return replace(outcome, state="failed", error=error, cause=cause)
