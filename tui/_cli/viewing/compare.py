"""`ranktop compare`."""

from __future__ import annotations

import math
import os
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Iterator

from ....launchers._client import control
from ....launchers._errors import UserError
from ....launchers._progress.attempts import curve_of, progress_of
from ....launchers._progress.values import Point
from ....launchers._progress.words import number, steps
from ....launchers._store.folder import runs_named
from ....launchers._store.state import AttemptState
from ....probes._text import count, visible
from ..._render import words
from ..._render.json_output import print_json
from . import curves
from .differences import Differences, differences
from .ls import loss_order, state_in_brief
from .status import summary

_MOST_OF_CODE = 10
_WIDEST_PLOT = 120


def compare(options: Namespace) -> int:
    runs = {run.id: run for name in options.runs for run in runs_named(name)}
    if len(runs) < 2:
        raise UserError(f"that is only {next(iter(runs))}. Name another run to compare it with")
    states = [control.present_state(run.latest(), timeout=2) for run in runs.values()]
    differing = differences(states)
    if options.json:
        for at, state in enumerate(states):
            own = {g: {k: row[at] for k, row in rows.items()} for g, rows in differing.items()}
            curve = [[p.step, p.value if math.isfinite(p.value) else None] for p in _curve(state)]
            print_json(summary(state) | {"differs": own, "curve": curve}, state)
        return 0
    width = shutil.get_terminal_size((120, 24)).columns
    rows = [["", *runs], *_results(states), *_differing_rows(differing)]
    print(*_fitted(rows, width), sep="\n")
    if (more := len(differing["code"]) - _MOST_OF_CODE) > 0:
        print(f"{count(more, 'more file')} differed. --json lists them all.")
    if not any(differing.values()):
        print("No difference was recorded in their arguments, variables, code or hosts.")
    print("", *_plot(states, min(width, _WIDEST_PLOT)), sep="\n")
    return 0


def _curve(state: AttemptState) -> list[Point]:
    earlier = state.folder.run.attempts()[: state.folder.number - 1]
    return curve_of([*map(AttemptState.load, earlier), state])


def _results(states: list[AttemptState]) -> Iterator[list[str]]:
    yield ["state", *map(state_in_brief, states)]
    if any(state.folder.number > 1 for state in states):
        yield ["attempt", *(str(state.folder.number) for state in states)]
    yield ["time", *(words.duration(state.elapsed(time.time())) for state in states)]
    progress = list(map(progress_of, states))
    yield ["step", *(steps(each) or "-" for each in progress)]
    for metric in dict.fromkeys(each.metric for each in progress):
        losses = [each.loss if each.metric == metric else None for each in progress]
        yield [metric, *_losses(losses, marks_lowest=metric == "loss")]
    if any(each.eval_loss is not None for each in progress):
        yield ["eval loss", *_losses([each.eval_loss for each in progress], marks_lowest=True)]


def _losses(losses: list[float | None], marks_lowest: bool) -> Iterator[str]:
    finite = {loss for loss in losses if loss is not None and math.isfinite(loss)}
    lowest = min(finite) if marks_lowest and len(finite) > 1 else None
    return (
        "-" if loss is None else number(loss) + " (lowest)" * (loss == lowest) for loss in losses
    )


def _differing_rows(differing: Differences) -> Iterator[list[str]]:
    for group, rows in differing.items():
        empty = "given" if group == "arguments" else "''"
        for name, row in list(rows.items())[: _MOST_OF_CODE if group == "code" else None]:
            cells = [name, *("-" if value is None else value or empty for value in row)]
            yield [visible(cell.replace("\n", "\\n").replace("\r", "\\r")) for cell in cells]


def _fitted(rows: list[list[str]], width: int) -> list[str]:
    """A column for each run; or else a row for each; or else one run below the other."""
    labels, *columns = zip(*rows, strict=True)
    for layout in (rows, [labels, *columns]):
        lines = words.table(layout)
        if max(map(len, lines)) <= width:
            return lines
    pairs = (pair for column in columns for pair in (*zip(labels, column, strict=True), ("", "")))
    return words.table(list(pairs)[:-1])


def _plot(states: list[AttemptState], width: int) -> list[str]:
    known = {state: curve for state in states if (curve := curves.drawable(_curve(state)))}
    if not known:
        return ["No loss was found in their logs, so there are no curves."]
    best = sorted(known, key=loss_order)[: curves.MOST_CURVES]
    shown = {state.folder.run.id: curve for state, curve in known.items() if state in best}
    metric = visible(" or ".join(dict.fromkeys(progress_of(state).metric for state in best)))
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    lines = curves.plot(shown, metric, width, has_colour and os.environ.get("TERM") != "dumb")
    return lines + [f"These are the {len(best)} that ended lowest."] * (len(known) > len(best))
