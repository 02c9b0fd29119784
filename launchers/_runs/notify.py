"""`--notify`: runs the user's command, here, on a stall, a failure or the end."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import time

from ...probes._findings import Finding
from ...probes._text import one_line
from .._background import log
from .._store import records, secrets
from .._store.journal import Journal

_QUIET_AFTER_STALL = 600  # A job that pauses every minute must not ring every minute.
# It is not waited for, so its own shell logs a failure.
# The command comes in a variable, because `ps` would show an argument to every user.
_SHELL = '(eval "$RANKTOP_NOTIFY") || echo "ranktop: --notify ended with status $?"'


def of_stall(journal: Journal, hang: Finding) -> None:
    last = journal.state.get(records.Notified, "stall")
    if journal.state.folder.job.notify and (
        not last or time.time() > last.time + _QUIET_AFTER_STALL
    ):
        _run(journal, "stall", "running", hang, None)


def of_end(journal: Journal, has_failed: bool) -> None:
    end = journal.state.end
    if journal.state.folder.job.notify and end:
        following = end.next.reason if end.next else None
        _run(journal, "failure" if has_failed else "end", end.state, end.cause, following)


def _run(
    journal: Journal, event: str, state: str, found: Finding | None, following: str | None
) -> None:
    """What a log said reaches the command only as data: in its variables and on its input."""
    folder = journal.state.folder
    journal.add(records.Notified(event))
    cause = secrets.of_attempt(folder).mask_fields(found and records.finding_json(found))
    message = f"{folder.run.id} {'has stalled' if event == 'stall' else state}"
    message += f": {one_line(cause['summary'], 400)}" if cause else ""
    message += f" (next, {following})" if following else ""
    fields = {"run": folder.run.id, "attempt": folder.number, "event": event, "state": state}
    fields |= {"kind": cause["kind"] if cause else "", "message": message}
    variables = {f"RANKTOP_{name.upper()}": str(value) for name, value in fields.items()}
    record = {"schema": 1, "type": "notice", "time": time.time(), **fields, "cause": cause}
    source = folder.job.source
    try:
        with tempfile.TemporaryFile() as given, open(folder.run.path / "notify.log", "ab") as out:
            given.write(json.dumps(record).encode() + b"\n")
            given.seek(0)
            subprocess.Popen(
                ["sh", "-c", _SHELL],
                env={**os.environ, **variables, "RANKTOP_NOTIFY": str(folder.job.notify)},
                cwd=source if source and os.path.isdir(source) else folder.run.path,
                stdin=given,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )
    except OSError as error:
        log.error("--notify could not be run: %s", error)
