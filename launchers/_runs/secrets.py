"""The secrets that an attempt's ranks were given, and so may print."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...probes._masking import Secrets
from .._errors import UserError
from .._secrets import secrets_in_variables
from .folder import AttemptFolder, RunFolder


def values_of(attempt: AttemptFolder) -> Iterator[str]:
    with suppress(UserError):
        yield from attempt.request.job.secret_values()
    try:
        inherited = attempt.run.info.environment or {}
    except UserError:  # It is a job that `watch` found. This shell may well have started it.
        inherited = dict(os.environ)
    yield from secrets_in_variables(inherited)


def of_attempt(attempt: AttemptFolder) -> Secrets:
    return Secrets(values_of(attempt))


def of_log(path: Path) -> Secrets:
    number = path.parent.name.removeprefix("attempt-")
    if not number.isdecimal():
        return Secrets()
    return of_attempt(AttemptFolder(RunFolder(path.parent.parent), int(number)))
