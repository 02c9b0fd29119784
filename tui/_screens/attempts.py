"""The run's attempts side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from ...launchers._store.state import AttemptState
from .._dialogs.dialog import WAYS_OUT, Dialog
from .._render.side_by_side import side_by_side
from .._widgets.marks import text

_INNER_WIDTH = 105


class AttemptsDialog(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("a", "dismiss", show=False), *WAYS_OUT]

    def __init__(self, states: Sequence[AttemptState]) -> None:
        super().__init__(f"Attempts of {states[0].folder.run.id}")
        self._states = states

    def on_mount(self) -> None:
        self.set_interval(1, self.redraw)

    def lines(self) -> list[Content]:
        rows = side_by_side(self._states, min(_INNER_WIDTH, self.app.size.width - 5))
        return [text(row, "bold" if row.lstrip().startswith("Attempt ") else "") for row in rows]
