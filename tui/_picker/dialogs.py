"""The picker's small dialogs: a line to type, a run to confirm, a refusal, and the keys."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import ClassVar, TypeVar

from textual.binding import Binding, BindingType
from textual.content import Content

from ...launchers._errors import UserError
from .._dialogs.dialog import Body, Dialog
from .._dialogs.help import key_line
from .._widgets.marks import MUTED, mark, text
from .._widgets.text_field import TextField

_Answer = TypeVar("_Answer")
BACK = Binding("escape", "dismiss", "back")


class _Telling(Dialog[_Answer]):
    """Its lines are known from the start."""

    def __init__(self, heading: str, lines: Iterable[Content]) -> None:
        super().__init__(heading)
        self._lines = list(lines)

    def lines(self) -> list[Content]:
        return self._lines


class Prompt(_Telling[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "accept", "accept", key_display="enter", priority=True),
        BACK,
    ]

    def __init__(
        self, heading: str, hint: str, accept: Callable[[str], None], value: str = ""
    ) -> None:
        """`accept` raises UserError for what it can't take."""
        super().__init__(heading, [text(hint, MUTED)])
        self._accept = accept
        self._field = TextField(value, compact=False)

    async def on_mount(self) -> None:
        await self.query_one(Body).mount(self._field)
        self._field.focus()

    def action_accept(self) -> None:
        try:
            self._accept(self._field.text.strip())
        except UserError as error:
            self._lines[1:] = [mark("error", f" {error}")]
            self.redraw()
        else:
            self.dismiss()


class Notice(_Telling[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,question_mark", "dismiss", show=False),
        BACK,
    ]


class Confirmation(_Telling[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "dismiss(True)", "start", key_display="enter"),
        BACK,
    ]


def keys(bindings: Iterable[BindingType]) -> Notice:
    described = (b for b in bindings if isinstance(b, Binding) and b.tooltip)
    lines = [key_line(binding, 8) for binding in described]
    legend = "[x] ticked   [-] partly   ▁▅█ each GPU's load   ? unknown, with its reason"
    return Notice("Keys", [*lines, text(""), text(legend, MUTED)])
