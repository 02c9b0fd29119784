"""Ends an attempt, and does what follows: an automatic retry, known fixes and --notify."""

from __future__ import annotations

import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from .._errors import UserError
from .._retry import known_fixes, policy
from .._store import records, secrets, shell_secrets
from .._store.batch import script_secrets, tickets
from .._store.folder import AttemptFolder, Request
from .._store.journal import Journal
from .._store.state import AttemptState
from . import notify


def was_stalled_out(state: AttemptState) -> bool:
    return bool((stopping := state.get(records.Stopping)) and stopping.on_stall)


def end(journal: Journal, end: records.End) -> None:
    """The next attempt is asked for first, so that whoever sees the end knows to follow on."""
    state = journal.state
    has_failed = end.state == "failed" or was_stalled_out(state)
    if end.state == "failed":
        end = replace(end, interrupted=_interruption(state.folder, end))
    if has_failed and not state.folder.stop_requested():
        end = _recover(state, end)
    if state.folder.request.fixes and _have_worked(state, end):
        known_fixes.record(state.folder)
    secrets.wipe_events(state.folder)
    if not end.next:
        shell_secrets.remove(state.folder)
        script_secrets.remove(state.folder)
    journal.add(end)
    is_on_terminal = end.error and state.folder.request.by == "user"
    if not is_on_terminal or tickets.read(state.folder):
        notify.of_end(journal, has_failed)


def _interruption(folder: AttemptFolder, end: records.End) -> str | None:
    ticket = tickets.read(folder)
    said = end.cause.scheduler_state if end.cause else None
    states = (said, ticket.end.state if ticket and ticket.end else None)
    if "PREEMPTED" in states or (tickets.REQUEUED in states and ticket and ticket.was_preempted):
        return "preempted"
    return "requeued" if tickets.REQUEUED in states else None


def _past(state: AttemptState, end: records.End) -> policy.Past:
    folder = state.folder
    return policy.Past(
        folder.request,
        folder.job,
        folder.plan(),
        end.cause,
        state.elapsed(time.time()),
        end.most_collectives or 0,
        end.unconfirmed or (),
    )


@lru_cache(1)
def _already_read(_run: Path, _token: str) -> dict[int, policy.Past]:
    """An attempt that has ended stays as it is, and a supervisor may see a thousand."""
    return {}


def _earlier(folder: AttemptFolder) -> list[policy.Past]:
    known, numbers = _already_read(folder.run.path, folder.run.info.token), range(1, folder.number)
    for number in (number for number in numbers if number not in known):
        if (state := AttemptState.load(AttemptFolder(folder.run, number))).end:
            known[number] = past = _past(state, state.end)
            if (before := known.get(number - 1)) and policy.stands_in_for(past, before):
                known[number - 1] = before._replace(plan=None)  # It can take megabytes.
    return [known[number] for number in numbers if number in known]


def _recover(state: AttemptState, end: records.End) -> records.End:
    folder = state.folder
    decision: Request | policy.Declined | None
    if (ticket := tickets.read(folder)) and ticket.end and ticket.end.state == tickets.REQUEUED:
        decision = policy.after_requeue(folder.request, folder.job)
    elif folder.job.auto_fix or folder.job.max_restarts:
        decision = policy.decide([*_earlier(folder), _past(state, end)])
    else:
        return end
    if isinstance(decision, Request):
        with suppress(UserError):  # It was asked for already, by the user or before a crash.
            folder.run.add_attempt(folder.number + 1, decision)
    following = AttemptFolder(folder.run, folder.number + 1)
    if following.path.is_dir():
        request = following.request
        if request.reason:
            return replace(end, next=records.NextAttempt(request.by, request.reason, request.wait))
        return end
    return replace(end, no_retry=decision.reason) if decision and not end.error else end


def _have_worked(state: AttemptState, end: records.End) -> bool:
    if end.state == "succeeded":
        return True
    earlier, now = _earlier(state.folder), _past(state, end)
    fixed_kinds = {applied.against for applied in state.folder.request.fixes}
    has_returned = now.cause and now.cause.kind in fixed_kinds
    return bool(earlier) and not has_returned and policy.got_further(earlier[-1], now)
