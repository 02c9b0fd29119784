"""All ranks' stacks, grouped: as they are now, or as they were in the latest hang."""

from __future__ import annotations

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from ...launchers._store.requests import present_stacks
from ...launchers._store.state import AttemptState
from .._dialogs.dialog import WAYS_OUT, copy
from .._widgets.marks import MUTED, text
from .page import TextPage, tabs

_TABS = ("now", "latest hang")
_MOST_LINES = 600


class StacksPage(TextPage):
    NAME = "stacks"
    REFRESH = 0.25
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab,shift+tab", "turn", "now or hang", key_display="tab", priority=True),
        Binding("space", "pause", "pause"),
        Binding("o", "own", "own frames"),
        Binding("y", "copy", "copy"),
        Binding("p", "dismiss", show=False),
        *WAYS_OUT,
    ]

    def __init__(self, state: AttemptState) -> None:
        super().__init__(state)
        self._wants_hang = False
        self._only_own = False
        self._is_paused = False
        self._stacks: list[str] = []
        self._can: object = None

    @property
    def _shows_hang(self) -> bool:
        return self._wants_hang or bool(self.state.end)

    def _draw(self) -> None:
        if not self._is_paused:
            folder = self.state.folder
            self._stacks = folder.saved_stacks() if self._shows_hang else present_stacks(folder)
        can = (self.check_action("turn", ()), self._shows_hang)
        if can != self._can:
            self._can = can
            self.refresh_bindings()
        which = tabs(_TABS, self._shows_hang) if can[0] else tabs((_TABS[self._shows_hang],), 0)
        note = "paused; space resumes" if self._is_paused else "innermost first; > is your code"
        self.status.show(Content.assemble(which, text(f"  {note}", MUTED)))
        lines = _own(self._stacks) if self._only_own else self._stacks
        self.show_lines(list(map(_styled, lines or [self._why_none()])), _MOST_LINES)

    def _why_none(self) -> str:
        if self._shows_hang:
            return "The attempt has ended, and it had no hang whose stacks were saved."
        return "Asking the nodes…"

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "turn":
            return not self.state.end and self.state.folder.stacks.exists()
        return action != "pause" or self._is_paused or not self._shows_hang

    def action_turn(self) -> None:
        self._wants_hang, self._is_paused = not self._wants_hang, False
        self._draw()

    def action_pause(self) -> None:
        self._is_paused = not self._is_paused
        self._draw()

    def action_own(self) -> None:
        self._only_own = not self._only_own
        self._draw()

    def action_copy(self) -> None:
        copy(self, self.state.folder.run, self._stacks, "the stacks")


def _is_library_frame(line: str) -> bool:
    return line.startswith("    ") and not line.startswith("     ")


def _own(lines: list[str]) -> list[str]:
    """Without the libraries' frames and their source lines, except each stack's innermost."""
    kept: list[str] = []
    keeps = is_innermost = True
    for line in lines:
        if not line.startswith("     "):
            keeps = is_innermost or not _is_library_frame(line)
            is_innermost = not line.startswith(("    ", "  > "))
        if keeps:
            kept.append(line)
    return kept


def _styled(line: str) -> Content:
    if line.startswith("  > "):
        return text(line, "$text-accent")
    return text(line, MUTED if _is_library_frame(line) else "" if line[:1] == " " else "bold")
