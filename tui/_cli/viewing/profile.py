"""`ranktop profile`: where a live job's time goes."""

from __future__ import annotations

import asyncio
import os
import shutil
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from ....launchers._client import control
from ....launchers._client.waiting import wait_until
from ....launchers._errors import UserError
from ....launchers._profiling.asking import Asked, check_writable
from ....launchers._slurm_jobs.job import is_job_id
from ....launchers._store import records, requests
from ....launchers._store.folder import runs_named
from ....launchers._store.state import AttemptState
from ....probes._diagnosis.facts.attempt import group_by
from ....probes._diagnosis.profile import losses
from ....probes._text import name_ranks, visible
from ..._render.json_output import print_json
from ..._render.profile import layout
from ..choosing import run_to_act_on
from ..terminal import answer_waiting, inbox_for

_WIDEST = 100
_FOR_THE_START = 60


def profile(options: Namespace) -> int:
    """0 for a whole answer, 1 for a partial one, and 3 for none."""
    if options.rank and not options.trace:
        raise UserError("--rank chooses the ranks of the trace, so it needs --trace FILE")
    if options.trace:
        check_writable(Path(options.write_to or options.trace))
    state: int | AttemptState
    if options.run and is_job_id(options.run) and not _is_live_run(options.run):
        state = _of_slurm_job(options)
    else:
        state = control.present_state(run_to_act_on(options.run).latest())
    if isinstance(state, int):
        return state
    with inbox_for(state.folder.run) as inbox:
        meanwhile = partial(answer_waiting, inbox)
        wait_until(state, lambda: state.phase != "starting", _FOR_THE_START, meanwhile)
        with _asking(state, options) as asked:
            wait_until(state, asked.poll, meanwhile=meanwhile)
            return _show(asked, options)


def _is_live_run(name: str) -> bool:
    """A number alone names a run too."""
    with suppress(UserError):
        runs = runs_named(name)
        return not shutil.which("squeue") or any(
            not AttemptState.load(r.latest()).end for r in runs
        )
    return False


@contextmanager
def _asking(state: AttemptState, options: Namespace) -> Iterator[Asked]:
    chosen = tuple(sorted({rank for ranks in options.rank for rank in ranks}))
    size = state.plan.world_size if state.plan else 0
    if size and (absent := [r for r in chosen if r >= size and not state.get(records.Rank, r)]):
        raise UserError(f"{state.folder.run.id} has no {name_ranks(absent)}")
    request = requests.TakeProfile(
        options.seconds, bool(options.trace), chosen, id=requests.new_id()
    )
    with closing(Asked(state, request)) as asked:
        if sys.stderr and sys.stderr.isatty():
            told = f"Profiling {state.folder.run.id} for {options.seconds:g} s"
            print(told + (", then tracing…" if options.trace else "…"), file=sys.stderr, flush=True)
        yield asked


def _of_slurm_job(options: Namespace) -> int | AttemptState:
    """The exit status, or the run that the Slurm job has turned out to be."""
    with suppress(asyncio.CancelledError):
        return asyncio.run(_through_watch(options))
    return 130


async def _through_watch(options: Namespace) -> int | AttemptState:
    from ....launchers._schedulers.slurm_calls import SlurmCalls
    from ....launchers._slurm_jobs import lookup
    from ....launchers._slurm_jobs.runs import attempts_in
    from ....launchers._watch.slurm_job import SlurmWatcher
    from ....launchers._watch.watcher import watching
    from ..commands.watch import ask_here, meant
    from ..loading import job_from, require_trust

    task = asyncio.current_task()
    assert task
    for number in (signal.SIGTERM, signal.SIGHUP):  # The temporary folder has to go.
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    parts = meant(await lookup.find(SlurmCalls(os.environ), options.run), options.run)
    first = parts[0]
    if attempt := attempts_in([first]).get(first.number):
        return control.present_state(attempt.folder)
    if not first.is_running:
        raise UserError(f"job {first.id} is not running: {first.state}")
    settings = job_from(options)
    require_trust(options)
    async with watching(
        partial(SlurmWatcher, parts, (), settings, ask_here, once=False)
    ) as watcher:
        await watcher.first_scan()
        for host, reason in watcher.unreachable.items():
            print(visible(f"ranktop: {host} doesn't answer: {reason}"), file=sys.stderr)
        if not (live := [job for job in watcher.jobs if not job.state.end]):
            told = f"ranktop: job {first.id} shows no ranks of a distributed PyTorch job now"
            print(f"{told}. `ranktop watch {first.id}` says more", file=sys.stderr)
            return 3
        job = max(live, key=lambda each: len(each.members.ranks))
        with _asking(job.state, options) as asked:
            while not asked.poll():
                await watcher.tick()
            return _show(asked, options)


def _show(asked: Asked, options: Namespace) -> int:
    state, result = asked.state, asked.result()
    if not result:
        why = "it has ended" if state.end else "an older ranktop may have started it"
        print(f"ranktop: no profile came from {state.folder.run.id}: {why}", file=sys.stderr)
        return 3
    found = losses.findings(result.ranks, state.findings())
    if options.json:
        for rank in result.ranks:
            print_json(layout.as_json(rank), state)
        for order, finding in enumerate(found):
            print_json(records.FindingRecord.of(finding, order), state)
        for sentence in layout.gaps(result):
            print(visible(f"ranktop: {sentence}"), file=sys.stderr)
    else:
        width = min(_WIDEST, shutil.get_terminal_size((_WIDEST, 0)).columns)
        for row in layout.rows(result, found, width):
            print("".join(piece for piece, _ in row).rstrip())
    sys.stdout.flush()
    has_traces = not options.trace or _save_trace(asked, options)
    if not any(rank.has_samples for rank in result.ranks):
        return 3
    return 0 if has_traces and not layout.gaps(result) else 1


def _save_trace(asked: Asked, options: Namespace) -> bool:
    traces = asked.save_trace(Path(options.write_to or options.trace))
    if ranks := [each.rank for each in traces if not each.problem]:
        if options.json:
            print_json({"type": "trace", "file": options.trace, "ranks": ranks}, asked.state)
        else:
            told = f"The trace of {name_ranks(ranks)} is in {visible(options.trace)}."
            print(f"\n{told} Open it at https://ui.perfetto.dev")
    sys.stdout.flush()
    for alike in group_by((each for each in traces if each.problem), lambda each: each.problem):
        told = f"no trace of {name_ranks(each.rank for each in alike)}: {alike[0].problem}"
        print(visible(f"ranktop: {told}"), file=sys.stderr)
    if not traces:
        print("ranktop: no trace was taken, as the profile was cut short", file=sys.stderr)
    return len(ranks) == len(traces) > 0
