"""One rank: its state, its gauge and its log."""

from __future__ import annotations

from typing import NamedTuple

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.message import Message
from textual.widgets import Static

from .gauge import Gauge
from .log_view import LogView, Viewpoint
from .marks import MUTED, mark, text


class PaneContent(NamedTuple):
    name: str
    state: str
    state_words: str
    gauge: Gauge | None
    view: Viewpoint
    blamed: bool


class Pane(Vertical):
    class Clicked(Message):
        def __init__(self, pane: Pane) -> None:
            super().__init__()
            self.pane = pane

    def __init__(self) -> None:
        super().__init__()
        self.log_view = LogView()
        self._gauge = Static(classes="gauge")
        self._shown: object = None

    def compose(self) -> ComposeResult:
        yield self._gauge
        yield self.log_view

    def show(self, content: PaneContent, selected: bool, wrap: bool) -> None:
        self.log_view.show(content.view, wrap)
        shown = (content, content.view.top is None, selected, self.size.width)
        if shown == self._shown:
            return
        self._shown = shown
        self.set_class(selected, "-selected")
        self.set_class(content.blamed, "-blamed")
        state = mark(content.state, f" {content.state_words}")
        self.border_title = Content.assemble(text(content.name, "bold $text"), " ", state)
        note = text(content.gauge.note if content.gauge else "", MUTED)
        scrolled = text("scrolled; G follows", "bold $text-warning")
        self.border_subtitle = note if content.view.top is None else scrolled
        self._gauge.display = content.gauge is not None
        if content.gauge:
            self._gauge.update(content.gauge.render(self.size.width), layout=False)

    def on_click(self) -> None:
        self.post_message(self.Clicked(self))
