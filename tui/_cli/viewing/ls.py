"""`ranktop ls`."""

from __future__ import annotations

import math
import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import PurePath

from ....launchers._client import batch
from ....launchers._errors import UserError
from ....launchers._progress.attempts import progress_of
from ....launchers._progress.words import number, steps
from ....launchers._spec.hosts import parse_hosts
from ....launchers._store.folder import RunFolder, all_runs
from ....launchers._store.state import AttemptState
from ....probes._text import name_some
from ..._render import outdated, words
from ..._render.json_output import print_json
from ..choosing import latest_states
from .status import own_facts, summary

_LIVE = ("queued", "starting", "running", "stopping")
_STATES = (*_LIVE, "succeeded", "failed", "preempted", "requeued", "stopped", "unknown")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_HEAD = ("RUN", "STATE", "ATTEMPT", "STARTED", "TIME", "STEP", "LOSS", "RANKS", "HOSTS", "COMMAND")
_COMMAND_WIDTH = 60


def ls(options: Namespace) -> int:
    runs = all_runs()
    matching = _Filter(options).latest_first(runs)
    if options.sort == "loss":
        states = sorted(matching, key=loss_order)[: options.limit]
    else:
        states = list(islice(matching, options.limit))[::-1]
    if states or options.json:
        print_runs(states, options.json)
    elif runs:
        print(f"None of the {len(runs)} runs fits." if runs[1:] else "The only run doesn't fit.")
    else:
        print("No runs yet. Start one with `ranktop run`, or try `ranktop demo`.")
    return 0


def print_runs(states: list[AttemptState], as_json: bool) -> None:
    if as_json:
        for state in states:
            print_json(summary(state), state)
    else:
        print(*words.table([_HEAD, *map(_row, states)]), sep="\n")


def loss_order(state: AttemptState) -> float:
    """A loss that is unknown or NaN comes last."""
    progress = progress_of(state)
    return math.inf if progress.loss is None or progress.is_nan else progress.loss


class _Filter:
    """A run must fit each option, and any one of an option's values."""

    def __init__(self, options: Namespace) -> None:
        self._states = {state for text in options.state for state in text.split(",")}
        if unknown := self._states - {*_STATES, "live"}:
            known = ", ".join(("live", *_STATES))
            raise UserError(f"--state: there is no state {min(unknown)!r}. There are: {known}")
        self._states.update(_LIVE if "live" in self._states else ())
        self._names = options.name
        self._hosts = {host.name for text in options.host for host in parse_hosts(text)}
        self._since = _moment("--since", options.since) if options.since else -math.inf
        self._until = _moment("--until", options.until) if options.until else math.inf
        path = options.folder and os.path.expanduser(options.folder)
        self._folders = {os.path.abspath(path), os.path.realpath(path)} if path else set()

    def latest_first(self, runs: list[RunFolder]) -> Iterator[AttemptState]:
        """A run's state is read only when it is needed, so that a limit saves the time."""
        batch.tend_live(filter(self._has_name, runs), wait=2)
        for run in filter(self._has_name, reversed(runs)):
            for state in latest_states([run], timeout=2):
                try:
                    if self._fits(state):
                        yield state
                except UserError as error:
                    print(f"ranktop: {error}", file=sys.stderr)

    def _has_name(self, run: RunFolder) -> bool:
        names = (run.id, run.id.rpartition("-")[0])
        # An id has - in place of the other marks in a name.
        patterns = [re.sub(r"[^\w*?\[\]!-]+", "-", name, flags=re.ASCII) for name in self._names]
        return not patterns or any(fnmatchcase(n, each) for n in names for each in patterns)

    def _fits(self, state: AttemptState) -> bool:
        job = state.folder.job
        if self._states and self._states.isdisjoint((state.phase, state.interrupted)):
            return False
        if state.end and state.end.time < self._since:
            return False
        if self._until < math.inf and state.folder.run.info.created >= self._until:
            return False
        hosts = {name for host in job.hosts for name in (host.name, host.name.rpartition("@")[2])}
        if self._hosts and not self._hosts & hosts:
            return False
        on_nodes = (node.cwd for node in state.plan.nodes) if state.plan else ()
        own = map(PurePath, filter(None, (job.source, job.cwd, *on_nodes)))
        return not self._folders or any(p.is_relative_to(f) for p in own for f in self._folders)


def _moment(option: str, text: str) -> float:
    if span := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", text):
        return time.time() - float(span[1]) * _SECONDS[span[2]]
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).timestamp()
    forms = "Write it as 2026-03-14, '2026-03-14 09:30', 30m, 12h or 7d"
    raise UserError(f"{option}: {text!r} is not a time. {forms}")


def _row(state: AttemptState) -> tuple[str, ...]:
    run, progress = own_facts(state), progress_of(state)
    loss = "-" if progress.loss is None else number(progress.loss)
    is_other = progress.loss is not None and progress.metric != "loss"
    command = words.command_line(run["command"])
    command += f" (task {run['array_index']})" if run["array_index"] is not None else ""
    if len(command) > _COMMAND_WIDTH:  # The runs of a sweep tend to differ at its end.
        command = f"{command[:19]}…{command[20 - _COMMAND_WIDTH :]}"
    return (
        state.folder.run.id,
        state_in_brief(state),
        str(state.folder.number),
        time.strftime("%b %d %H:%M", time.localtime(run["started"])),
        words.duration(run["elapsed"]),
        steps(progress) or "-",
        loss + f" ({progress.metric})" * is_other,
        str(run["world_size"] or "-"),
        name_some(run["hosts"], most=2),
        command,
    )


def state_in_brief(state: AttemptState) -> str:
    notes = [finding.kind for finding in state.findings() if finding.severity != "info"]
    if not state.end:
        unreachable = state.unreachable_hosts()
        notes += [f"{name_some(unreachable, most=1)} unreachable"] if unreachable else []
        notes += filter(None, [words.restart_wait(state)])
        old = state.hosts_with_old_readings()
        notes += [f"old readings of {name_some(old, most=1)}"] if old else []
        notes = ["out of date"] if outdated.silent_supervisor(state) else notes
        notes = ["disk full here"] if state.folder.run.trouble() else notes
    return state.interrupted or state.phase + (f" ({notes[0]})" if notes else "")
