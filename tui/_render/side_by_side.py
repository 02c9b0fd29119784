"""A run's attempts as columns, for the terminal and for the full screen."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from itertools import zip_longest

from ...launchers._client import comparison, time_spent
from ...launchers._store.folder import AttemptFolder, RunFolder
from ...launchers._store.state import AttemptState
from ...probes._text import count, one_line, visible
from . import words
from .sync_words import edits

_LABELS = ("", "Started", "Code", "Changed", "Outcome", "Time", "Got to", "Cause")
_LABEL_WIDTH = 9
_NARROWEST = 22
_WIDEST = 48
_MOST_CHANGES = 6
_MOST_EARLIER = 3
_ENDINGS: dict[object, str] = {}


def side_by_side(states: Sequence[AttemptState], width: int) -> list[str]:
    """Those that don't fit beside each other continue below."""
    room = max(_NARROWEST, width - _LABEL_WIDTH)
    per_row = min(len(states), room // _NARROWEST)
    size = min(_WIDEST, room // per_row)
    lines: list[str] = []
    every = list(map(_cells, states, time_spent.of_each(states)))
    for first in range(0, len(states), per_row):
        columns = every[first : first + per_row]
        lines += [""] * bool(first)
        for row, label in enumerate(_LABELS):
            wrapped = [_wrapped(cells[row], size - 2) for cells in columns]
            for number, parts in enumerate(zip_longest(*wrapped, fillvalue="")):
                head = (label if not number else "").ljust(_LABEL_WIDTH)
                lines.append((head + "".join(part.ljust(size) for part in parts)).rstrip())
    if len(states) > 1:
        in_all = "In all: " + "; ".join(words.time_spent(time_spent.total(states)))
        lines += ["", *textwrap.wrap(in_all, room + _LABEL_WIDTH)]
    return lines


def code(state: AttemptState) -> str:
    edited = state.start.edited if state.start else ()
    later = f"; {edits(edited)}" if edited else ""
    if not (git := state.start.git if state.start else None):
        return f"no commit is recorded{later}"
    is_dirty = (git.dirty and not edited) or bool(comparison.uncommitted_diff(state))
    said = "launched at " * bool(edited) + f"commit {git.commit[:12]}"
    return said + ", with uncommitted changes" * is_dirty + later


def how_it_ended(run: RunFolder, number: int) -> str | None:
    """One line about an earlier attempt. The screen asks several times a second."""
    key = (run.path, run.info.token, number)
    if key not in _ENDINGS and (
        end := (state := AttemptState.load(AttemptFolder(run, number))).end
    ):
        took = words.duration(state.elapsed(end.time))
        cause = f": {end.cause.summary}" if end.cause else ""
        outcome = f"was {end.interrupted}" if end.interrupted else end.state
        _ENDINGS[key] = f"attempt {number} {outcome} after {took}{cause}"
    return _ENDINGS.get(key)


def earlier_attempts(state: AttemptState) -> list[str]:
    """For the verdict, whose own time is only the last attempt's."""
    run, number = state.folder.run, state.folder.number
    if not state.end:
        return []
    by = [attempt.request.by for attempt in run.attempts()[:number]]
    restarts, requeues = by.count("restart") + by.count("auto-fix"), by.count("requeue")
    counts = ((restarts, "automatic restart"), (requeues, "requeue"))
    automatic = " and ".join(count(n, what) for n, what in counts if n)
    total = f"{number} in the {words.duration(max(0, state.end.time - run.info.created))}"
    total += " since the launch"
    total += f", with {automatic}" * bool(automatic)
    latest = (how_it_ended(run, n) for n in range(max(1, number - _MOST_EARLIER), number))
    return [total, *(one_line(line, 300) for line in latest if line)]


def _wrapped(paragraphs: list[str], width: int) -> list[str]:
    return [
        line for text in paragraphs for line in textwrap.wrap(visible(text), width, max_lines=6)
    ]


def _cells(state: AttemptState, spent: time_spent.TimeSpent) -> list[list[str]]:
    facts, number = comparison.summary(state), state.folder.number
    changes = list(facts.changes) or ["nothing" if number > 1 else "–"]
    if len(changes) > _MOST_CHANGES:
        changes = [*changes[:_MOST_CHANGES], f"and {len(changes) - _MOST_CHANGES} more"]
    progress = [facts.step, count(facts.collectives, "collective") if facts.collectives else None]
    cause = facts.cause
    return [
        [f"Attempt {number}" + ("" if facts.by == "user" else f", {facts.by}")],
        [words.moment(facts.started)] if facts.started else [],
        [code(state)] if facts.launched else [],
        changes,
        [f"{words.GLYPHS[state.shown_phase]} {state.shown_phase}, {words.duration(facts.elapsed)}"],
        words.time_spent(spent),
        [*filter(None, progress)] or ["no step in its log" if facts.launched else "not launched"],
        [f"{cause.kind}: {cause.summary}"] if cause else [],
    ]
