"""The canary's trials and verdict, and the question before it stops a job."""

from __future__ import annotations

import time
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from ...launchers._store import records, requests
from ...launchers._store.state import AttemptState
from ...probes._diagnosis.canary.verdicts import ID
from ...probes._findings import Finding
from .._dialogs.dialog import WAYS_OUT, Body, Dialog, errors_shown
from .._dialogs.stop import StopQuestion, stop_keys
from .._render import canary_words, words
from .._render.finding import fix_sections
from .._widgets.marks import MUTED, mark, text
from .findings import on_screen

_REFRESH = 0.2


class StopForCanaryDialog(StopQuestion):
    BINDINGS: ClassVar[list[BindingType]] = stop_keys("stop the job, and test")

    def __init__(self, state: AttemptState) -> None:
        lines = [
            text(canary_words.STOP_WARNING),
            text(""),
            text(
                "It runs a real all_reduce on the job's nodes. If that fails, it looks for a "
                "setting that fixes it, or for the bad node.",
                MUTED,
            ),
        ]
        super().__init__(f"Stop {state.folder.run.id} for the canary?", state, lines)


class CanaryDialog(Dialog[str]):
    """Its result is the action that the run screen runs next."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "dismiss('retry')", "retry"),
        Binding("c", "dismiss('start_canary')", "run it again"),
        Binding("x", "cancel", "cancel"),
        *WAYS_OUT,
    ]

    def __init__(self, state: AttemptState) -> None:
        """The run screen keeps the state up to date."""
        super().__init__(f"Canary of attempt {state.folder.number}")
        self._state = state
        self._is_busy = requests.canary_is_busy(state)
        self._seen = state.seq

    def on_mount(self) -> None:
        self.set_interval(_REFRESH, self._refresh)

    def _refresh(self) -> None:
        was_busy, self._is_busy = self._is_busy, requests.canary_is_busy(self._state)
        self.redraw()
        if self._seen != self._state.seq:
            self._seen = self._state.seq
            self.query_one(Body).scroll_end(animate=False)
        if was_busy != self._is_busy:
            self.refresh_bindings()

    def lines(self) -> list[Content]:
        state = self._state
        search, request = state.canary, requests.waiting(state.folder, requests.RunCanary)
        if request and (not search or request.id != search.canary):
            return [mark("starting", " starting…" if state.end else " stopping the job…")]
        trials = canary_words.trials(state)
        lines = [line for trial in trials for line in _trial(trial, trial is trials[0])]
        finding = state.get(records.FindingRecord, ID)
        if search and search.state == "finished" and finding:
            return [*lines, *[text("")] * bool(lines), *_verdict(finding, self.text_width)]
        if not search or search.state != "running":
            return [*lines, text("It was cancelled.", MUTED)]
        waits = state.all(records.Allocation)[-1:] if not trials else ()
        lines += (text(words.preparation(record) or "") for record in waits)
        doing = "It keeps running if you close this." if request else "Cancelling…"
        return [*lines, text(""), text(doing, MUTED)]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "dismiss" and parameters:
            return not self._is_busy
        return action != "cancel" or self._is_busy

    def action_cancel(self) -> None:
        with errors_shown(self):
            requests.remove_all(self._state.folder, requests.RunCanary)


def _trial(trial: records.Canary, with_error: bool) -> list[Content]:
    line = text(f" {canary_words.trial_line(trial, time.time())}")
    lines = [Content.assemble(mark(canary_words.mark_of(trial)), line)]
    return [*lines, text(f"  {trial.error}", MUTED)] if with_error and trial.error else lines


def _verdict(finding: Finding, width: int) -> list[Content]:
    glyph = mark("succeeded" if finding.severity == "info" else finding.severity)
    head = Content.assemble(glyph, text(f" {finding.summary}", "bold"))
    return [head, *on_screen(fix_sections(finding.fixes), width)]
