"""Asks before a job is stopped."""

from __future__ import annotations

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from ...launchers._runs.folder import AttemptFolder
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
            text(f"Every rank gets SIGTERM, and SIGKILL if it is left after {self._grace:g} s."),
            text("To leave the job running and only close this screen, press q.", MUTED),
        ]
