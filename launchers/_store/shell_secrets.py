"""The secrets that ranks inherit from a shell. They are on disk only while the run needs them.

The launch's are in run.json, among the other variables, and a retry's in a file of its own.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._errors import UserError
from .._spec.job import Job
from .._spec.secrets import is_secret, secrets_in_line, secrets_in_variables
from . import known_fingerprints
from .folder import AttemptFolder, RunFolder, write_json
from .state import AttemptState

_RUN = "run.json"
_REMOVED = "secrets_removed"  # In run.json: the names of the variables.
_ATTEMPT_FOLLOWS_WITHIN = 60


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        document = json.loads(path.read_bytes())
        if isinstance(document, dict):
            return document
    return {}


def _secret(variables: dict[str, str]) -> dict[str, str]:
    """Also those that spell one out among other things, as a connection string does."""
    return {k: v for k, v in variables.items() if is_secret(k, v) or any(secrets_in_line(v))}


def _keep_fingerprints(run: RunFolder, variables: dict[str, str]) -> None:
    within = (secret for value in variables.values() for secret in secrets_in_line(value))
    known_fingerprints.store_for(run, (*secrets_in_variables(variables), *within))


def _file(run: RunFolder, number: int) -> Path:
    return run.path / f"shell-secrets-{number}.json"


def _files(run: RunFolder) -> dict[int, Path]:
    found = ((path.stem.rpartition("-")[2], path) for path in run.path.glob("shell-secrets-*.json"))
    return {int(number): path for number, path in found if number.isdecimal()}


def environment_of(attempt: AttemptFolder) -> dict[str, str] | None:
    """None if its ranks inherit nothing. Secrets that have left the disk are this process's."""
    run = attempt.run
    if run.info.environment is None:
        return None
    stored = _read(run.path / _RUN)
    environment, removed = stored.get("environment") or {}, stored.get(_REMOVED, ())
    files = _files(run)
    if retries := [number for number in files if number <= attempt.number]:
        return {**environment, **_read(files[max(retries)])}
    return {**environment, **_from_this_shell(removed)}


def _from_this_shell(names: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _names(run: RunFolder) -> list[str]:
    stored = _read(run.path / _RUN)
    return [*stored.get(_REMOVED, ()), *_secret(stored.get("environment") or {})]


def _for_retry(last: AttemptFolder) -> dict[str, str]:
    """A run that is still live has kept those that this shell lacks."""
    kept, names = environment_of(last) or {}, _names(last.run)
    return {name: kept[name] for name in names if name in kept} | _from_this_shell(names)


def lacking(last: AttemptFolder, job: Job) -> list[str]:
    """Those that the launch had, and that a retry from this shell would not have."""
    return sorted({*_names(last.run)} - {*_for_retry(last), *job.env})


def supply(last: AttemptFolder) -> None:
    """For the attempt after `last`, whose supervisor may have been started from another shell."""
    if _names(last.run):
        write_json(_file(last.run, last.number + 1), _for_retry(last))


def remove(ended: AttemptFolder) -> None:
    """Their fingerprints stay, to mask the logs. What fails here, a later command tries again."""
    run = ended.run
    with suppress(OSError, UserError):
        if run.info.environment is None:
            return
        for number, path in _files(run).items():
            is_abandoned = not AttemptFolder(run, number).path.exists() and (
                time.time() > path.stat().st_mtime + _ATTEMPT_FOLLOWS_WITHIN
            )
            if number <= ended.number or is_abandoned:
                _keep_fingerprints(run, _read(path))
                path.unlink()
        if _REMOVED not in _read(run.path / _RUN):
            # The canary's copies go first, because the run's own marks the work as done.
            for path in (*run.path.glob("attempt-*/canary-*/run.json"), run.path / _RUN):
                _remove_from(path, run)


def remove_once_ended(run: RunFolder) -> None:
    """For a run that ended without that: on a full disk, or under an earlier release."""
    with suppress(UserError):
        stored = _read(run.path / _RUN)
        is_due = stored.get("environment") and (_REMOVED not in stored or _files(run))
        end = AttemptState.load(last := run.latest()).end if is_due else None
        if end and not end.next:
            remove(last)


def _remove_from(path: Path, run: RunFolder) -> None:
    stored = _read(path)
    if stored.get("environment") and _REMOVED not in stored:
        secret = _secret(stored["environment"])
        _keep_fingerprints(run, secret)
        others = {k: v for k, v in stored["environment"].items() if k not in secret}
        write_json(path, {**stored, "environment": others, _REMOVED: list(secret)})
