"""`--notify`: runs the user's command, here, when the run needs attention or has ended."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...probes._findings import Finding
from ...probes._text import one_line
from .._background import log
from .._store import records, secrets
from .._store.journal import Journal

if TYPE_CHECKING:
    from ...probes._diagnosis.facts.attempt import AttemptFacts

_QUIET_AFTER_STALL = 600  # A job that pauses every minute must not ring every minute.
# Where healthy work looks the same, a stall never becomes an error unless the user gave a limit.
_UNSURE_STALL_AFTER = 300
_MOVING_AFTER = 2  # A finding may be missing for a moment, while it changes its kind.
_LEFT_AFTER = 60  # Whoever closes a prompt may be back in a moment.
_WORDS = {"stall": "has stalled", "resumed": "is making progress again", "breakpoint": "is paused"}
# It is not waited for, so its own shell logs a failure.
# The command comes in a variable, because `ps` would show an argument to every user.
_SHELL = '(eval "$RANKTOP_NOTIFY") || echo "ranktop: --notify ended with status $?"'
_commands: list[subprocess.Popen[bytes]] = []


class Notices:
    """Those of a running attempt. The journal has what was sent, for a later supervisor too."""

    def __init__(self, journal: Journal, facts: AttemptFacts) -> None:
        self._journal, self._facts = journal, facts
        self._job = journal.state.folder.job
        self._moved_at = self._hung_at = time.monotonic()

    def review(self, findings: Sequence[Finding], attended_at: float) -> None:
        """`attended_at` is when somebody last had a debugger's prompt open."""
        if not self._job.notify or self._journal.state.end:
            return
        present = [finding for finding in findings if finding.status == "open"]
        self._review_stall(present)
        paused = next((f for f in present if f.kind == "at-breakpoint"), None)
        is_left = _sent_at(self._journal, "breakpoint") <= attended_at < time.time() - _LEFT_AFTER
        if paused and paused.severity != "error" and is_left:
            _run(self._journal, "breakpoint", "running", paused, None)

    def _review_stall(self, findings: list[Finding]) -> None:
        journal, now = self._journal, time.monotonic()
        hang = next((f for f in findings if f.is_hang), None)
        down = next((f for f in findings if f.kind == "node-lost"), None)
        if not hang:
            self._moved_at = now
        if hang or down:
            self._hung_at = now
        is_long = self._job.stall_after is None and now >= self._moved_at + _UNSURE_STALL_AFTER
        overdue = hang if hang and (hang.severity == "error" or is_long) else None
        if stall := overdue or (down if down and down.confidence != "certain" else None):
            if time.time() > _sent_at(journal, "stall") + _QUIET_AFTER_STALL:
                _run(journal, "stall", "running", stall, None)
        elif now >= self._hung_at + _MOVING_AFTER and self._is_moving():
            _of_resumption(journal)

    def _is_moving(self) -> bool:
        """A stall also drops out of sight when its node does, or when a rank dies."""
        facts = self._facts
        running = [process for process in facts.ranks.values() if process.is_running]
        is_seen = bool(running) and all(process.reading for process in running)
        return is_seen and not (facts.waiting or facts.has_failure or facts.paused)


def _sent_at(journal: Journal, event: str) -> float:
    last = journal.state.get(records.Notified, event)
    return last.time if last else 0


def _of_resumption(journal: Journal) -> None:
    if _sent_at(journal, "stall") > _sent_at(journal, "resumed"):
        _run(journal, "resumed", "running", None, None)


def of_end(journal: Journal, has_failed: bool) -> None:
    end = journal.state.end
    if journal.state.folder.job.notify and end:
        if end.state == "succeeded":
            _of_resumption(journal)
        following = end.next.reason if end.next else None
        _run(journal, "failure" if has_failed else "end", end.state, end.cause, following)


def _run(
    journal: Journal, event: str, state: str, found: Finding | None, following: str | None
) -> None:
    """What a log said reaches the command only as data: in its variables and on its input."""
    folder = journal.state.folder
    journal.add(records.Notified(event))
    cause = secrets.of_attempt(folder).mask_fields(found and records.finding_json(found))
    interrupted = journal.state.interrupted
    happened = f"was {interrupted}" if interrupted else _WORDS.get(event, state)
    message = f"{folder.run.id} {happened}"
    message += f": {one_line(cause['summary'], 400)}" if cause else ""
    message += f" (next, {following})" if following else ""
    fields = {"run": folder.run.id, "attempt": folder.number, "event": event, "state": state}
    fields |= {"kind": cause["kind"] if cause else "", "message": message}
    fields |= {"interrupted": interrupted or ""}
    variables = {f"RANKTOP_{name.upper()}": str(value) for name, value in fields.items()}
    record = {"schema": 1, "type": "notice", "time": time.time(), **fields, "cause": cause}
    source = folder.job.source
    try:
        with tempfile.TemporaryFile() as given, open(folder.run.path / "notify.log", "ab") as out:
            given.write(json.dumps(record).encode() + b"\n")
            given.seek(0)
            command = subprocess.Popen(
                ["sh", "-c", _SHELL],
                env={**os.environ, **variables, "RANKTOP_NOTIFY": str(folder.job.notify)},
                cwd=source if source and os.path.isdir(source) else folder.run.path,
                stdin=given,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )
        _commands[:] = [*(known for known in _commands if known.poll() is None), command]
    except OSError as error:
        log.error("--notify could not be run: %s", error)


def await_commands(seconds: float) -> None:
    """For a process whose end would take them with it."""
    deadline = time.monotonic() + seconds
    while any(command.poll() is None for command in _commands) and time.monotonic() < deadline:
        time.sleep(0.05)
