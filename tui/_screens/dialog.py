"""What the dialogs share: a titled box that scrolls, over the run."""

from __future__ import annotations

from typing import ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Footer, Static

from .._widgets.marks import text

_Answer = TypeVar("_Answer")
# Each dialog lists these after its own keys, which is their order in the footer.
WAYS_OUT = (Binding("escape", "dismiss", "back"), Binding("q", "app.quit", "detach"))


class Body(VerticalScroll):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "scroll_down", show=False),
        Binding("k", "scroll_up", show=False),
    ]


class Dialog(ModalScreen[_Answer]):
    def __init__(self, heading: str) -> None:
        super().__init__()
        self._heading = heading

    def lines(self) -> list[Content]:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        with Body() as body:
            body.border_title = text(self._heading, "bold")
            yield Static(Content("\n").join(self.lines()))
        yield Footer(compact=True)

    def redraw(self) -> None:
        self.query_one("Body > Static", Static).update(Content("\n").join(self.lines()))
