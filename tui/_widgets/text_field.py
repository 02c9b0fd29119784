"""A field of one line that keeps all the lines that are pasted into it."""

from __future__ import annotations

import re
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.widgets import Input

_BREAK = "⏎"  # Shown in place of a line break that matters.
_SHELL_PART = re.compile(
    r"""(?P<continuation>\\[ \t]*\n)|(?P<comment>(?<!\S)\#.*)|(?P<newline>\n)"""
    r"""|\\.|'[^']*'|(?P<quoted>"(?:\\[\s\S]|[^"\\])*")"""
)


def _as_words(lines: str) -> str:
    """One line with the words that a shell would read in them."""

    def replacement(part: re.Match[str]) -> str:
        if part.lastgroup == "quoted":
            return re.sub(r"\\([\s\S])", lambda pair: "" if pair[1] == "\n" else pair[0], part[0])
        return {"continuation": "", "comment": "", "newline": " "}.get(
            part.lastgroup or "", part[0]
        )

    return _SHELL_PART.sub(replacement, lines)


class TextField(Input):
    # A priority binding of a dialog's would overtake the letters that were typed just before it.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "submit", "accept", key_display="enter")
    ]

    def __init__(
        self,
        text: str = "",
        example: str = "",
        *,
        is_script: bool = False,
        compact: bool = True,
        id: str | None = None,
    ) -> None:
        """In a script, each line is a command of its own. Otherwise the lines are joined."""
        shown = text.replace("\n", _BREAK)
        super().__init__(shown, example, compact=compact, select_on_focus=False, id=id)
        self._is_script = is_script

    @property
    def text(self) -> str:
        return self.value.replace(_BREAK, "\n")

    def on_paste(self, event: events.Paste) -> None:
        event.prevent_default()  # Input keeps only the first line.
        event.stop()
        lines = re.sub(r"\r\n?", "\n", event.text).strip("\n")
        kept = lines if self._is_script else _as_words(lines)
        self.replace(kept.replace("\n", _BREAK), *self.selection)
