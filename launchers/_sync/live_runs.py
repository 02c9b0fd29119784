"""Which other runs are live in a job's folder. A run is live between its attempts too."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from .._errors import UserError
from .._spec.job import Job
from .._store.folder import RunFolder, runs_folder, runs_path
from .._store.state import AttemptState
from .messages import Reply, Run


def sort_out(seen: Sequence[Reply], token: str) -> tuple[list[Run], list[str]]:
    """Of the runs that the nodes name, those that are live, and the tokens of the others."""
    runs = [run for reply in seen for run in reply.runs if run.token != token]
    at_work = {run.token for run in runs if run.has_processes}
    ended = {run.token for run in runs if _has_ended(run, run.token in at_work)}
    return [run for run in runs if run.token not in ended], sorted(ended)


def name(run: Run) -> str:
    is_foreign = run.machine not in ("", os.uname().nodename)
    return run.id + f" (launched from {run.machine})" * is_foreign


def _has_ended(run: Run, has_processes: bool) -> bool:
    """A run of another machine is live until it says that it has ended."""
    folder = RunFolder(Path(run.path or runs_folder() / run.id))
    with suppress(UserError, OSError, ValueError):
        if folder.info.token == run.token:
            return not _is_live(folder)
    return run.machine == os.uname().nodename and not has_processes


def _is_live(run: RunFolder) -> bool:
    last = run.latest()
    has_ended = AttemptState.load(last).end and run.latest().number == last.number
    return not has_ended or bool(last.unsettled_hosts())


def of_this_user(job: Job, token: str) -> Iterator[Run]:
    """Also those that no manifest names: launched without --sync, or by an earlier release."""
    places = {(host.name, job.on(host.name).cwd) for host in job.hosts}
    for heartbeat in runs_folder().glob("*/heartbeat") if runs_path().exists() else ():
        run = RunFolder(heartbeat.parent)
        with suppress(UserError, OSError):
            launched = [attempt.job for attempt in run.attempts() if attempt.plan()][-1:]
            theirs = {(h.name, other.on(h.name).cwd) for other in launched for h in other.hosts}
            if run.info.token != token and places & theirs and _is_live(run):
                yield Run(run.info.token, run.id, time.time() - run.info.created)
