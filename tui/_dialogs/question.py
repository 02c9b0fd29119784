"""A login's question, as when a dropped link needs a password again."""

from __future__ import annotations

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widgets import Input

from ...launchers._prompts import Question
from .._widgets.marks import text
from .dialog import Body, Dialog


class QuestionDialog(Dialog[str]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "don't answer")]

    def __init__(self, question: Question) -> None:
        super().__init__(f"Logging in to {question.host}", map(text, question.text.split("\n")))
        self._question = question

    async def on_mount(self) -> None:
        answer = Input(password=self._question.secret)
        await self.query_one(Body).mount(answer)
        answer.focus()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value)
