"""The picker's small dialogs: a line to type, a run to confirm, a notice, trust, and the keys."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import ClassVar

from textual.binding import Binding, BindingType

from ...launchers._config import trust
from ...launchers._errors import UserError
from .._dialogs.dialog import Dialog
from .._dialogs.help import key_lines
from .._widgets.marks import MUTED, mark, text
from .._widgets.text_field import TextField

BACK = Binding("escape", "dismiss", "back")


class Prompt(Dialog[None]):
    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [BACK]

    def __init__(
        self, heading: str, hint: str, accept: Callable[[str], None], value: str = ""
    ) -> None:
        """`accept` raises UserError for what it can't take."""
        self._field = TextField(value, compact=False)
        super().__init__(heading, [text(hint, MUTED)], self._field)
        self._accept = accept

    def on_input_submitted(self) -> None:
        try:
            self._accept(self._field.text.strip())
        except UserError as error:
            self._lines[1:] = [mark("error", f" {error}")]
            self.redraw()
        else:
            self.dismiss()


class Notice(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,question_mark", "dismiss", show=False),
        BACK,
    ]


class Confirmation(Dialog[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "dismiss(True)", "start", key_display="enter"),
        BACK,
    ]


class TrustDialog(Dialog[bool]):
    # Not Enter, which leads here and may be pressed once too often.
    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "dismiss(True)", "agree"), BACK]

    def __init__(self, tables: list[trust.Table]) -> None:
        settings = (text(line, "$text-accent") for line in trust.described(tables))
        effect = text("If you agree, its commands are run and its hosts are contacted.", MUTED)
        lines = [text(trust.heading(tables)), *settings, effect]
        super().__init__("Trust this ranktop.toml?", lines)


def keys(bindings: Iterable[BindingType]) -> Notice:
    legend = "[x] ticked   [-] partly   ▁▅█ each GPU's load   ? unknown, with its reason"
    return Notice("Keys", [*key_lines(bindings, 8), text(""), text(legend, MUTED)])
