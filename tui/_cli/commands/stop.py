"""The commands that stop a run, or send its ranks a signal."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Callable

from ....launchers._client import control
from ....launchers._errors import UserError
from ....launchers._spec.plan import GRACE, LONGEST_GRACE
from ....launchers._store import records, requests
from ....launchers._store.folder import RunFolder
from ....launchers._store.requests import StopOptions
from ....launchers._store.state import AttemptState
from ....probes._text import name_some, visible
from ..._render.json_output import print_json
from ..._render.stop_words import Saving, killed
from ..choosing import run_to_act_on
from ..terminal import answer_waiting, inbox_for

_WAIT_FOR_LATE_NODES = 35
_WAIT_ON_FULL_DISK = 3


def _wait(state: AttemptState, seconds: float, is_done: Callable[[], object]) -> None:
    run, deadline = state.folder.run, time.monotonic() + seconds
    watchdog = control.Watchdog(run)
    with inbox_for(run) as inbox:
        while time.monotonic() < deadline and not is_done():
            watchdog.check()
            answer_waiting(inbox)
            time.sleep(0.05)
            state.catch_up()


def _unsettled(run: RunFolder) -> list[str]:
    return [host for attempt in run.attempts() for host in attempt.unsettled_hosts()]


def stop(options: Namespace) -> int:
    run = run_to_act_on(options.run)
    state = AttemptState.load(run.latest())
    had_ended, held = bool(state.end), run.holds_allocation()
    was_tested = requests.canary_is_busy(state)
    if options.signal or options.grace is not None:
        requests.send_stop_options(run, StopOptions(signal=options.signal, grace=options.grace))
    had_left = bool(state.end and state.end.left_running and _unsettled(run))
    control.stop(run)
    asked_at, saving = time.monotonic(), Saving()

    def is_done() -> bool:
        for news in () if options.json else saving.news(state):
            print(f"ranktop: {visible(news)}", flush=True)
        if run.trouble() and time.monotonic() >= asked_at + _WAIT_ON_FULL_DISK:
            return True
        if requests.canary_is_busy(state):
            return False
        return (
            bool(state.end) and not (had_ended and _unsettled(run)) and not run.holds_allocation()
        )

    grace = next(g for g in (options.grace, state.folder.job.grace, LONGEST_GRACE) if g is not None)
    # An attempt that is under way ends by itself when a node stays unreachable.
    _wait(state, (min(grace, GRACE) if had_ended else grace) + _WAIT_FOR_LATE_NODES, is_done)
    if options.json and state.end:
        print_json(state.end, state)
    if run.trouble() and _unsettled(run):
        print(
            "ranktop: the stop is being passed on, but can't be confirmed while this disk is full",
            file=sys.stderr,
        )
        return 3
    if hosts := _unsettled(run):
        print(
            f"ranktop: {name_some(hosts)} did not confirm the stop, so ranks may be left there. "
            "It is delivered when the node answers",
            file=sys.stderr,
        )
        return 3
    if not state.end:
        print(f"ranktop: the stop of {run.id} is requested, but not confirmed", file=sys.stderr)
        return 3
    if not options.json:
        said = f"had already ended: {state.phase}" if had_ended else "stopped"
        said += "; its canary is cancelled" * was_tested
        said += "; what it left running is stopped" * had_left
        released = held and not run.holds_allocation()
        print(f"{run.id} {said}" + "; its allocation is released" * released)
        for line in () if had_ended else killed(state):
            print(visible(line))
    return 0


def signal(options: Namespace) -> int:
    name = options.signal
    state = control.present_state(run_to_act_on(options.run).latest())
    run, rank = state.folder.run, options.rank
    if state.phase != "running":
        raise UserError(f"{run.id} is not running: {state.phase}")
    if rank is not None and not state.get(records.Rank, rank):
        raise UserError(f"{run.id} has no rank {rank}")
    request = requests.send_signal(state.folder, name, rank)
    _wait(
        state, _WAIT_FOR_LATE_NODES, lambda: requests.reply_to(state.folder, request) or state.end
    )
    reply = requests.reply_to(state.folder, request)
    requests.remove(state.folder, request)
    if not reply or reply.missed_hosts:
        missed = name_some(reply.missed_hosts) if reply else "the nodes"
        print(f"ranktop: {missed} did not confirm {name}", file=sys.stderr)
        return 3
    print(f"{name} sent to {'every rank' if rank is None else f'rank {rank}'} of {run.id}")
    return 0
