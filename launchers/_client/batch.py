"""A command's part in a batch run: now and then it has Slurm asked, by a process that soon ends."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path

from .._errors import UserError
from .._store.batch import sharing, tickets
from .._store.folder import Request, RunFolder, load
from .._store.heartbeat import Beat, last_beat
from .._store.state import AttemptState

_SOONEST, _LATEST = 2.0, 30.0  # Seconds between two questions to Slurm, for all viewers together.
_ENDS_WITHIN = 150  # Seconds from a job's SIGTERM. Slurm's KillWait is 30 by default.


def is_batch(run: RunFolder) -> bool:
    with suppress(UserError, OSError):
        request = run.latest().path / "request.json"
        return _asks_for_batch(request, request.stat().st_mtime_ns)
    return False


@lru_cache(1)
def _asks_for_batch(request: Path, _written: int) -> bool:
    """A viewer asks each second, and a request may name a thousand hosts."""
    return bool(load(request, Request).job.batch)


def tend_live(runs: Iterable[RunFolder], wait: float) -> None:
    """For a list of runs, of which few may be batch runs. Only those have owners."""

    def is_live(run: RunFolder) -> bool:
        with suppress(UserError):
            return (run.path / "owners").exists() and not AttemptState.load(run.latest()).end
        return False

    with suppress(OSError):
        tend(filter(is_live, runs), wait)


def tend(runs: Iterable[RunFolder], wait: float = 0) -> None:
    """One process serves all that are due. The locks only keep this host from starting two."""
    with ExitStack() as held:
        due = {}
        for run in filter(_is_due, runs):
            if (lock := held.enter_context(run.try_lock())) is not None:
                _mark(run).touch(0o600)
                due[run] = lock
        if due:
            from .. import _spawning

            log = next(iter(due)).supervisor_log
            _spawning.start_tender([run.path for run in due], list(due.values()), log, wait)


def _mark(run: RunFolder) -> Path:
    return run.path / "slurm-asked"


def _changed(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0


def _may_be_killed(run: RunFolder, beat: Beat) -> bool:
    """Slurm's SIGKILL takes the supervisor too, and leaves a heartbeat that looks fresh."""
    ticket = tickets.read(last := run.latest())
    return bool(ticket and beat.time - _changed(ticket.turn(last) / tickets.ENDING) < _ENDS_WITHIN)


def _is_due(run: RunFolder) -> bool:
    sharing.refresh(run)
    if (beat := last_beat(run)) and not beat.is_old and not _may_be_killed(run, beat):
        return False
    last, asked = run.latest().path, _changed(_mark(run))
    wanted = max(_changed(last / "request.json"), _changed(last / "stop"))
    pause = min(_LATEST, max(_SOONEST, asked - max(wanted, beat.time if beat else 0)))
    return wanted > asked or abs(time.time() - asked) >= pause
