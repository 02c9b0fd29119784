"""The keys, taken from the run screen's bindings, and what the glyphs mean."""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from .._widgets.marks import mark, text
from .dialog import WAYS_OUT, Dialog

_STATES = ("running", "waiting", "stalled", "succeeded", "failed", "stopped", "unknown")


class HelpDialog(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("question_mark", "dismiss", show=False),
        *WAYS_OUT,
    ]

    def __init__(self, bindings: Iterable[BindingType]) -> None:
        super().__init__("Keys")
        described = (b for b in bindings if isinstance(b, Binding) and b.tooltip)
        self._described = sorted(described, key=lambda binding: not binding.show)

    def lines(self) -> list[Content]:
        keys = [key_line(binding, 10) for binding in self._described]
        return [Content(" ").join(mark(state, f" {state}") for state in _STATES), text(""), *keys]


def key_line(binding: Binding, width: int) -> Content:
    keys = text(f"{binding.key_display or binding.key:>{width}}  ", "bold $text-accent")
    return Content.assemble(keys, text(binding.tooltip))
