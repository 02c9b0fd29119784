"""Ends an attempt, and does what follows from that: recovery, memory and word to the user."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

import msgspec

from ...probes._findings import Finding
from .._errors import UserError
from .._retry import known_fixes, policy
from .._store import secrets, shell_secrets
from .._store.folder import AttemptFolder, Request
from .._store.journal import Journal
from .._store.state import AttemptState, Record
from . import notify


def was_stalled_out(state: AttemptState) -> bool:
    return bool((state.get("stopping") or {}).get("on_stall"))


def end(journal: Journal, outcome: str, cause: Record | None, **more: Any) -> None:
    """The next attempt is asked for first, so that whoever sees the end knows to follow on."""
    state = journal.state
    fields = {"state": outcome, "cause": cause, **more}
    has_failed = outcome == "failed" or was_stalled_out(state)
    if has_failed and not state.folder.stop_requested():
        fields |= _recover(state, fields)
    if state.folder.request.fixes and _have_worked(state, fields):
        known_fixes.record(state.folder)
    secrets.wipe_events(state.folder)
    if "next" not in fields:
        shell_secrets.remove(state.folder)
    journal.add("end", **fields)
    if "error" not in fields or state.folder.request.by != "user":  # Else it is on their terminal.
        notify.of_end(journal, has_failed)


def _past(state: AttemptState, fields: Record) -> policy.Past:
    folder, cause = state.folder, fields["cause"]
    return policy.Past(
        folder.request,
        folder.job,
        folder.plan(),
        msgspec.convert(cause, Finding) if cause else None,
        state.elapsed(time.time()),
        fields.get("collectives") or 0,
        tuple(fields.get("unconfirmed", ())),
    )


def _earlier(folder: AttemptFolder) -> list[policy.Past]:
    states = map(AttemptState.load, folder.run.attempts()[: folder.number - 1])
    return [_past(state, state.end) for state in states if state.end]


def _recover(state: AttemptState, fields: Record) -> Record:
    folder = state.folder
    if not folder.job.auto_fix and not folder.job.max_restarts:
        return {}
    decision = policy.decide([*_earlier(folder), _past(state, fields)])
    if isinstance(decision, Request):
        with suppress(UserError):  # It was asked for already, by the user or before a crash.
            folder.run.add_attempt(folder.number + 1, decision)
    following = AttemptFolder(folder.run, folder.number + 1)
    if following.path.is_dir():
        request = following.request
        told = {"by": request.by, "reason": request.reason, "wait": request.wait}
        return {"next": told} if request.reason else {}
    return {"no_retry": decision.reason} if decision and "error" not in fields else {}


def _have_worked(state: AttemptState, fields: Record) -> bool:
    if fields["state"] == "succeeded":
        return True
    earlier, now = _earlier(state.folder), _past(state, fields)
    mended = {applied.against for applied in state.folder.request.fixes}
    has_returned = now.cause and now.cause.kind in mended
    return bool(earlier) and not has_returned and policy.got_further(earlier[-1], now)
