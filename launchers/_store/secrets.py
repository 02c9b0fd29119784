"""The secrets that an attempt's ranks were given or found on their nodes, and so may print."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...probes._masking import Secrets
from .._errors import UserError
from .._spec.secrets import secrets_in_variables
from . import shell_secrets
from .folder import AttemptFolder, RunFolder
from .known_fingerprints import FILE, stored

_OUTPUT = (".log", ".events")
_MOST_SEARCHED = 64 << 20  # Of all logs, for one finding.
_OVERLAP = 4096  # A value may have been half written at the last search.


class _OfRun(Secrets):
    """It takes up fingerprints as they are stored, for a viewer is there before the nodes are."""

    def __init__(self, values: Iterable[str], attempt: AttemptFolder) -> None:
        super().__init__(values)
        self._attempt = attempt
        self._file = str(attempt.run.path / FILE)
        self._size = 0
        self._searched: dict[str, int] = {}

    def _catch_up(self) -> None:
        if os.access(self._file, os.F_OK):
            with suppress(OSError):
                if self._size != (size := os.stat(self._file).st_size):
                    self._size = size
                    self.expect(stored(self._attempt.run))

    def mask_fields(self, fields: Any) -> Any:
        if isinstance(fields, dict) and "summary" in fields:
            self._search_output()
        return super().mask_fields(fields)

    def _search_output(self) -> None:
        """A finding may quote only a part of a value, which is recognised once the whole is."""
        self._catch_up()
        if not self._unseen:
            return
        with suppress(OSError):
            files = [e for e in os.scandir(self._attempt.path) if e.name.endswith(_OUTPUT)]
            for entry in files:
                size, searched = entry.stat().st_size, self._searched.get(entry.name, 0)
                searched *= size >= searched  # It was trimmed or emptied.
                start = max(0, searched - _OVERLAP, size - _MOST_SEARCHED // len(files))
                if size != searched:
                    with open(entry, "rb", buffering=0) as file:
                        self.recognise(os.pread(file.fileno(), max(0, size - start), start))
                    self._searched[entry.name] = size


def values_of(attempt: AttemptFolder) -> Iterator[str]:
    with suppress(UserError):
        yield from attempt.request.job.secret_values()
    try:
        inherited = shell_secrets.environment_of(attempt) or {}
    except UserError:  # It is a job that `watch` found. This shell may well have started it.
        inherited = dict(os.environ)
    yield from secrets_in_variables(inherited)


def of_attempt(attempt: AttemptFolder, others: Iterable[str] = ()) -> Secrets:
    return _OfRun((*values_of(attempt), *others), attempt)


def of_log(path: Path) -> Secrets:
    number = path.parent.name.removeprefix("attempt-")
    if not number.isdecimal():
        return Secrets()
    return of_attempt(AttemptFolder(RunFolder(path.parent.parent), int(number)))


def wipe_events(attempt: AttemptFolder) -> None:
    """A node's events quote a rank's exception. They keep their size, which is an offset."""
    known = of_attempt(attempt)
    for path in attempt.path.glob("node-*.events"):
        with suppress(OSError), open(path, "r+b") as file:
            data = file.read()
            if (wiped := known.wipe(data)) != data:
                file.seek(0)
                file.write(wiped)
