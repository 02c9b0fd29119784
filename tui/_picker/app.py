"""The picker's wiring. It exits with the arguments of the command that is to follow."""

from __future__ import annotations

import asyncio
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass

from textual.message import Message

from ...launchers._preflight.host_monitor import HostMonitor
from ...launchers._prompts import Question
from .._base_app import BaseApp
from .._dialogs.question import QuestionDialog
from .._widgets.marks import mark
from .dialogs import Notice
from .last_choices import Choices
from .screen import PickerScreen


class PickerApp(BaseApp[list[str]]):
    CSS_PATH = ["../ranktop.tcss", "picker.tcss"]  # noqa: RUF012

    @dataclass
    class Asked(Message):
        question: Question
        answer: Future[str | None]

    def __init__(self, choices: Choices, refusal: str | None = None) -> None:
        """`refusal` is why the last command did not start."""
        super().__init__()
        self._monitor = HostMonitor(self._ask)
        self._choices = choices
        self._picker: PickerScreen | None = None
        self._refusal = refusal
        self._has_declined = False

    @property
    def choices(self) -> Choices:
        return self._picker.choices if self._picker else self._choices

    def get_default_screen(self) -> PickerScreen:
        self._picker = PickerScreen(self._choices, self._monitor)
        return self._picker

    def on_mount(self) -> None:
        if self._refusal:
            lines = (mark("error", f" {line}") for line in self._refusal.split("\n"))
            self.call_after_refresh(self.push_screen, Notice("Nothing was started", lines))

    async def on_unmount(self) -> None:
        await asyncio.to_thread(self._monitor.close)

    def _ask(self, question: Question) -> Future[str | None]:
        """Called on the monitor's thread."""
        answer: Future[str | None] = Future()
        self.post_message(self.Asked(question, answer))
        return answer

    def on_picker_app_asked(self, event: Asked) -> None:
        def answered(text: str | None) -> None:
            self._has_declined = text is None
            with suppress(InvalidStateError):  # The login has given up meanwhile.
                event.answer.set_result(text)

        if self._has_declined:  # One Esc answers for all the hosts that wait with their question.
            answered(None)
        else:
            self.push_screen(QuestionDialog(event.question), answered)

    def on_picker_screen_contacting(self) -> None:
        self._has_declined = False

    def action_help_quit(self) -> None:
        self.exit()
