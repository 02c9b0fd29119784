"""A run's attempts as columns, for the terminal and for the full screen."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from itertools import zip_longest

from ...launchers._client import comparison
from ...launchers._store.state import AttemptState
from ...probes._text import count, visible
from . import words

_LABELS = ("", "Changed", "Outcome", "Got to", "Cause")
_LABEL_WIDTH = 9
_NARROWEST = 22
_WIDEST = 48
_MOST_CHANGES = 6


def side_by_side(states: Sequence[AttemptState], width: int) -> list[str]:
    """Those that don't fit beside each other continue below."""
    room = max(_NARROWEST, width - _LABEL_WIDTH)
    per_row = min(len(states), room // _NARROWEST)
    size = min(_WIDEST, room // per_row)
    lines: list[str] = []
    for first in range(0, len(states), per_row):
        columns = [_cells(state) for state in states[first : first + per_row]]
        lines += [""] * bool(first)
        for row, label in enumerate(_LABELS):
            wrapped = [_wrapped(cells[row], size - 2) for cells in columns]
            for number, parts in enumerate(zip_longest(*wrapped, fillvalue="")):
                head = (label if not number else "").ljust(_LABEL_WIDTH)
                lines.append((head + "".join(part.ljust(size) for part in parts)).rstrip())
    return lines


def _wrapped(paragraphs: list[str], width: int) -> list[str]:
    return [
        line for text in paragraphs for line in textwrap.wrap(visible(text), width, max_lines=6)
    ]


def _cells(state: AttemptState) -> list[list[str]]:
    facts, number = comparison.summary(state), state.folder.number
    changes = list(facts.changes) or ["nothing" if number > 1 else "–"]
    if len(changes) > _MOST_CHANGES:
        changes = [*changes[:_MOST_CHANGES], f"and {len(changes) - _MOST_CHANGES} more"]
    progress = [facts.step, count(facts.collectives, "collective") if facts.collectives else None]
    cause = facts.cause
    return [
        [f"Attempt {number}" + ("" if facts.by == "user" else f", {facts.by}")],
        changes,
        [f"{words.GLYPHS[state.phase]} {state.phase}, {words.duration(facts.elapsed)}"],
        [*filter(None, progress)] or ["no step in its log" if facts.launched else "not launched"],
        [f"{cause.kind}: {cause.summary}"] if cause else [],
    ]
