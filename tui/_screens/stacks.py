"""All ranks' stacks, grouped: as they are now, or as they were in the latest hang."""

from __future__ import annotations

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Static

from ...launchers._store.requests import present_stacks
from ...launchers._store.state import AttemptState
from .._dialogs.dialog import WAYS_OUT, Body, copy
from .._widgets.marks import MUTED, text
from .page import Page, tabs

_TABS = ("now", "latest hang")
_REFRESH = 0.25
_MOST_LINES = 600


class StacksPage(Page[None]):
    DEFAULT_CSS = "StacksPage Body { height: 1fr; padding: 0 1; scrollbar-size-vertical: 1; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab,shift+tab", "turn", "now or hang", key_display="tab", priority=True),
        Binding("space", "pause", "pause"),
        Binding("o", "own", "own frames"),
        Binding("y", "copy", "copy"),
        Binding("p", "dismiss", show=False),
        *WAYS_OUT,
    ]

    def __init__(self, state: AttemptState) -> None:
        self._text = Static()
        super().__init__(state, Body(self._text))
        self._wants_hang = False
        self._only_own = False
        self._is_paused = False
        self._stacks: list[str] = []
        self._shown: list[str] | None = None
        self._can: object = None

    def on_mount(self) -> None:
        self.set_interval(_REFRESH, self._draw)
        self.call_after_refresh(self._draw)

    @property
    def _shows_hang(self) -> bool:
        return self._wants_hang or bool(self.state.end)

    def _read(self) -> list[str]:
        folder = self.state.folder
        return folder.saved_stacks() if self._shows_hang else present_stacks(folder)

    def _draw(self) -> None:
        self.show_heading("stacks")
        if not self._is_paused:
            self._stacks = self._read()
        can = (self.check_action("turn", ()), self._shows_hang)
        if can != self._can:
            self._can = can
            self.refresh_bindings()
        which = tabs(_TABS, self._shows_hang) if can[0] else tabs((_TABS[self._shows_hang],), 0)
        note = "paused; space resumes" if self._is_paused else "innermost first; > is your code"
        self.status.show(Content.assemble(which, text(f"  {note}", MUTED)))
        lines = _own(self._stacks) if self._only_own else self._stacks
        if len(lines) > _MOST_LINES:
            lines = [*lines[:_MOST_LINES], "", f"and {len(lines) - _MOST_LINES} more; y copies all"]
        lines = lines or [self._why_none()]
        if lines != self._shown:
            self._shown = lines
            self._text.update(Content("\n").join(map(_styled, lines)))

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
