"""Asks before a job is stopped."""

from __future__ import annotations

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from ...launchers._runs.folder import AttemptFolder
from .._stop_words import what_a_stop_does
from .._widgets.marks import MUTED, text
from .dialog import WAYS_OUT, Dialog


class StopDialog(Dialog[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y,enter", "dismiss(True)", "stop the job", key_display="y/enter"),
        Binding("n", "dismiss(False)", show=False),
        *WAYS_OUT,
    ]

    def __init__(self, attempt: AttemptFolder) -> None:
        super().__init__(f"Stop {attempt.run.id}?")
        self._grace = attempt.job.grace

    def lines(self) -> list[Content]:
        return [
            text(what_a_stop_does(self._grace)),
            text("To leave the job running and only close this screen, press q.", MUTED),
        ]
