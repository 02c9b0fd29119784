"""`ranktop watch`: jobs that something else started."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil

from ....launchers._client.events import Feed
from ....launchers._errors import UserError
from ....launchers._prompts import Question
from ....launchers._schedulers.slurm_calls import SlurmCalls
from ....launchers._slurm_jobs import lookup
from ....launchers._slurm_jobs.job import SlurmJob, is_job_id
from ....launchers._slurm_jobs.outputs import patterns_in_script, script_of
from ....launchers._slurm_jobs.overview import Listed, Overview
from ....launchers._slurm_jobs.runs import attempts_in
from ....launchers._spec.job import Job
from ....launchers._store.state import AttemptState
from ....launchers._watch.slurm_job import SlurmWatcher, await_start, await_verdict
from ....launchers._watch.watcher import Watcher, watching
from ....probes._diagnosis.external_job import hook_advice
from ....probes._text import name_some, visible
from ..._render.external import slurm_jobs, watch_output
from ..._render.json_output import print_json
from ..following import attach, wants_screen
from ..loading import job_from, require_trust
from ..terminal import ask, reader_has_left
from ..viewing.status import status
from .explain import explain_job


def watch(options: Namespace) -> int:
    if options.job_id is not None:
        _check_job_id(options)
    job = job_from(options)
    require_trust(options)
    outcome = None
    with suppress(asyncio.CancelledError, KeyboardInterrupt):
        outcome = asyncio.run(_watch(job, options))
    if outcome is None:
        return 130 if options.once else 0
    if isinstance(outcome, int):
        return outcome
    of_run = Namespace(**vars(options), run=outcome.folder.run.id, attempt=None)
    if not options.once:
        return attach(of_run)
    status(of_run)
    return int(any(finding.severity == "error" for finding in outcome.findings()))


def _check_job_id(options: Namespace) -> None:
    if not is_job_id(options.job_id):
        forms = "such as 4711, 4711_3 or 4711+1. Hosts go after -H"
        raise UserError(f"{options.job_id!r} is not the id of a Slurm job, {forms}")
    if vars(options).get("hosts") or vars(options).get("hostfile"):
        raise UserError("give a job's id or hosts, not both. Slurm knows the job's nodes")


async def ask_here(question: Question) -> str | None:
    return ask(question)


async def _watch(job: Job, options: Namespace) -> int | AttemptState:
    """The exit status, or the run that the Slurm job has turned out to be."""
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGTERM, signal.SIGHUP):  # The temporary folder has to go.
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    if options.job_id:
        return await _watch_slurm_job(job, options)
    async with watching(partial(Watcher, job, ask_here, once=options.once)) as watcher:
        await _first_look(watcher, options.once)
        return await _show(watcher, options)


async def _first_look(watcher: Watcher, once: bool) -> None:
    if sys.stderr and sys.stderr.isatty():
        print(visible(f"Looking at {name_some(watcher.hosts)}…"), file=sys.stderr, flush=True)
    if once:
        await watcher.verdict(began=time.monotonic() - _time_to_load())
    else:
        await watcher.first_scan()


async def _show(watcher: Watcher, options: Namespace) -> int:
    if options.once or not watcher.jobs:
        _print_verdicts(watcher, options.json)
    elif wants_screen(options):
        from ..._watch_app import WatchApp

        app = WatchApp(watcher)
        await app.run_async()
        if app.return_code:
            return 3
        _print_verdicts(watcher, as_json=False)
        return 0
    else:
        await _as_lines(watcher, options.json, lambda: all(job.state.end for job in watcher.jobs))
        return 0
    if any(job.has_error for job in watcher.jobs):
        return 1
    is_hidden = watcher.unnumbered or any(job.may_hide_a_stall for job in watcher.jobs)
    return 3 if watcher.unreachable or watcher.seen_briefly or is_hidden else 0


def meant(jobs: list[SlurmJob], job_id: str) -> list[SlurmJob]:
    """The job, or the parts of a heterogeneous one. Of an array, the only task that runs."""
    if jobs[0].part:
        return jobs
    running = [job for job in jobs if job.is_running]
    if running[1:]:
        tasks = name_some(job.id for job in running)
        raise UserError(f"{job_id} is an array, and several tasks run. Name one of {tasks}")
    return (running or [job for job in jobs if not job.has_ended] or jobs)[:1]


async def _watch_slurm_job(settings: Job, options: Namespace) -> int | AttemptState:
    calls, job_id = SlurmCalls(os.environ), options.job_id
    said = ""

    def say(listed: Listed) -> None:
        nonlocal said
        before, said = said, slurm_jobs.in_a_sentence(listed)
        if said != before and options.json:
            print_json(slurm_jobs.as_json(listed))
        elif said != before:
            print(visible(said))
        sys.stdout.flush()

    while True:
        first, *others = meant(await lookup.find(calls, job_id), job_id)
        if attempt := attempts_in([first]).get(first.number):
            return attempt
        if first.has_ended:
            return await explain_job(job_id, options.json) * bool(options.once)
        if first.is_running:
            break
        if options.once:
            say(Listed(first))
            return 3
        await await_start(calls, first, lambda job: say(Listed(job)))
    (listed,) = slurm_jobs.masked(Overview().of([first]))
    say(listed)
    parts, patterns = [first, *others], patterns_in_script(await script_of(calls, first))
    make = partial(SlurmWatcher, parts, patterns, settings, ask_here, once=options.once)
    async with watching(make) as watcher:
        await _first_look(watcher, options.once)
        status = await _show_slurm_job(watcher, options)
    if watcher.is_over:
        print(end="" if options.json else "\n")
        await await_verdict(calls, first)
        return await explain_job(first.id, options.json) * bool(options.once)
    return 1 if options.once and listed.cause else status


async def _show_slurm_job(watcher: SlurmWatcher, options: Namespace) -> int:
    """Its output is shown while it has no ranks too: it may be starting, or not be distributed."""

    def print_output() -> None:
        watch_output.print_gathered(watcher.output_without_ranks(), options.json)

    if options.once:
        status = await _show(watcher, options)
        watch_output.print_gathered(watcher.last_lines, options.json, title="Its last output:")
        return status if watcher.jobs else 3
    if not watcher.jobs:
        _print_verdicts(watcher, options.json)

    def is_done() -> bool:
        print_output()
        return watcher.is_over or bool(watcher.jobs and wants_screen(options))

    if not (watcher.jobs and wants_screen(options)):
        await _as_lines(watcher, options.json, is_done)
    if watcher.jobs and wants_screen(options) and not watcher.is_over:
        return await _show(watcher, options)
    return 0


def _time_to_load() -> float:
    """It counts towards the time for a verdict, but must leave enough for the scans."""
    return min(5.0, max(0.0, time.time() - psutil.Process().create_time()))


def _print_node(host: str, problem: str | None, as_json: bool) -> None:
    if as_json:
        state = {"state": "unreachable", "reason": problem} if problem else {"state": "connected"}
        print_json({"type": "node", "host": host, **state})
    else:
        print(visible(f"? {host} doesn't answer: {problem}" if problem else f"● {host} is back"))


def _print_late(host: str, seconds: int, as_json: bool) -> None:
    if as_json:
        print_json({"type": "node", "host": host, "state": "connected", "seen_for": seconds})
    else:
        told = f"? {host} was slow to answer, and was seen for only {seconds} s"
        print(visible(f"{told}: too short to rule out a stall. Watch without --once"))


def _print_verdicts(watcher: Watcher, as_json: bool) -> None:
    for host in watcher.hosts:
        if host in watcher.seen_briefly:
            _print_late(host, watcher.seen_briefly[host], as_json)
        elif as_json or host in watcher.unreachable:
            _print_node(host, watcher.unreachable.get(host), as_json)
    for position, job in enumerate(watcher.jobs):
        if as_json:
            watch_output.print_present(job.state)
        else:
            gap = [""] * bool(position or watcher.unreachable or watcher.seen_briefly)
            print(*gap, *watch_output.verdict(job.state, job.external.is_moving), sep="\n")
    answered = [host for host in watcher.hosts if host not in watcher.unreachable]
    if unnumbered := watcher.unnumbered:
        pythons = [process.python for here in unnumbered.values() for process in here]
        told = f"? {len(pythons)} processes of yours on {name_some(unnumbered)} are in a process "
        told += "group, but don't show their ranks, as under Lightning's own launcher."
        lines = [""] * bool(watcher.jobs) + [told, hook_advice(pythons)]
        print(*map(visible, lines), sep="\n", file=sys.stderr if as_json else sys.stdout)
    elif answered and not watcher.jobs and not watcher.is_over:
        told = f"No distributed job of yours runs on {name_some(answered)}"
        told += ", other than any that `ranktop ls` lists."
        if isinstance(watcher, SlurmWatcher):
            told = (
                f"The job has no ranks of a distributed PyTorch job on {name_some(answered)} now."
            )
        print(visible(told), file=sys.stderr if as_json else sys.stdout)
    sys.stdout.flush()


async def _as_lines(watcher: Watcher, as_json: bool, is_done: Callable[[], bool]) -> None:
    followers: dict[str, watch_output.Follower] = {}
    unreachable: set[str] = set(watcher.hosts if as_json else ()) - watcher.unreachable.keys()
    while not reader_has_left():
        for host in (h for h in watcher.hosts if (h in unreachable) != (h in watcher.unreachable)):
            _print_node(host, watcher.unreachable.get(host), as_json)
        unreachable = set(watcher.unreachable)
        for job in watcher.jobs:
            if job.id not in followers:
                followers[job.id] = watch_output.Follower(Feed(job.folder), as_json)
            followers[job.id].print_new(names_job=len(followers) > 1 or len(watcher.jobs) > 1)
        done = is_done()
        sys.stdout.flush()
        if done:
            return
        await watcher.tick()
