"""Messages that mark readings as out of date, and logs as incomplete."""

from __future__ import annotations

import time

from ...launchers._store import heartbeat, records
from ...launchers._store.state import AttemptState
from ...probes._text import name_some
from .words import duration, size


def silent_supervisor(state: AttemptState) -> str | None:
    beat = None if state.end else heartbeat.last_beat(state.folder.run)
    if not beat or not beat.is_old:
        return None
    where = "" if beat.is_here else ", on another machine,"
    moment = time.strftime("%b %d %H:%M:%S", time.localtime(beat.time))
    return f"the run's supervisor{where} has not been heard from since {moment}"


def trouble(state: AttemptState) -> str | None:
    """Why everything that is shown of the run is out of date, if it is."""
    return state.folder.run.trouble() or silent_supervisor(state)


def backlog(state: AttemptState) -> str | None:
    if not (late := sorted(state.backlogs(), key=lambda each: -each.seconds)):
        return None
    hosts, unsent = name_some(each.host for each in late), sum(each.bytes for each in late)
    rest = f", with {size(unsent)} still to be sent" if unsent >= 1 << 20 else ""
    return f"the logs are {duration(late[0].seconds)} behind{rest}: {hosts}"


def old_readings(state: AttemptState, host: str) -> str | None:
    since = state.old_since(host)
    return f"last read {duration(abs(time.time() - since))} ago" if since else None


def stale(record: records.Stale) -> str:
    if record.since:
        return f"{record.host} sends no readings, so its last ones are out of date"
    return f"{record.host} sends readings again"


def gap(record: records.Gap) -> str:
    whose = "the launcher" if record.rank is None else f"rank {record.rank}"
    how = "removed from the run folder" if record.removed else f"dropped on {record.host}"
    return f"{size(record.bytes)} of {whose}'s log was {how}"


def missing_output(state: AttemptState, rank: int) -> str | None:
    missing = state.missing_bytes(rank)
    return f"gap of {size(missing)}" if missing else None
