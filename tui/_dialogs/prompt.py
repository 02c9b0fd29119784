"""One line of input at the foot of the screen."""

from __future__ import annotations

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.screen import ModalScreen
from textual.widgets import Input, Label

from .._widgets.marks import text


class Prompt(ModalScreen[str]):
    DEFAULT_CSS = """
    Prompt { align-vertical: bottom; background: $background 0%; }
    Prompt Horizontal { height: 1; background: $panel; }
    Prompt Input { width: 1fr; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "cancel")]

    def __init__(self, label: str, value: str = "") -> None:
        super().__init__()
        self._label = label
        self._value = value

    def compose(self) -> ComposeResult:
        yield Horizontal(Label(text(f" {self._label} ", "bold")), Input(self._value, compact=True))

    def on_input_submitted(self, submitted: Input.Submitted) -> None:
        self.dismiss(submitted.value)
