"""Where the job's time goes: a stacked bar for each group of ranks, and the largest loss."""

from __future__ import annotations

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from ...launchers._profiling.asking import Asked
from ...launchers._store import requests
from ...launchers._store.state import AttemptState
from ...probes._diagnosis.profile import losses
from .._dialogs.dialog import WAYS_OUT, copy, errors_shown
from .._render.profile import layout
from .._widgets.marks import MUTED, text
from .page import TextPage

_MOST_LINES = 200
_STYLES = {
    "input": "$text-warning",
    "compute": "$success",
    "unsplit": "$text-success",
    "communication": "$text-primary",
    "checkpoint": "$text-accent",
    "gc": "$text-error",
    "other": MUTED,
    "muted": MUTED,
    "warning": "bold $text-warning",
}


class ProfilePage(TextPage):
    NAME = "profile"
    REFRESH = 0.5
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "again", "profile again"),
        Binding("y", "copy", "copy"),
        *WAYS_OUT,
    ]

    def __init__(self, state: AttemptState) -> None:
        super().__init__(state)
        self._asked = self._ask()
        self._lines: list[Content] = []
        self._drawn: object = None

    def _ask(self) -> Asked:
        return Asked(self.state, requests.TakeProfile(id=requests.new_id()))

    def _draw(self) -> None:
        asked = self._asked
        if asked.poll():
            asked.close()
        profile, width = asked.result(), self.size.width - 3
        drawn = (profile, width, asked.is_over, self.state.phase)
        if drawn == self._drawn:
            return
        self._drawn = drawn
        note = "" if profile else "No profile came"
        if not asked.is_over:
            note = f"Sampling every rank for {asked.request.seconds:g} s…"
        self.status.show(text(note, MUTED))
        found = losses.findings(profile.ranks, self.state.findings()) if profile else []
        self._lines = [
            Content.assemble(*(text(piece, _STYLES.get(style, style)) for piece, style in row))
            for row in (layout.rows(profile, found, width, key="●") if profile else ())
        ]
        self.show_lines(self._lines, _MOST_LINES)
        self.refresh_bindings()

    def on_unmount(self) -> None:
        self._asked.close()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "again" or (self._asked.is_over and self.state.phase == "running")

    def action_again(self) -> None:
        with errors_shown(self):
            self._asked = self._ask()

    def action_copy(self) -> None:
        copy(self, self.state.folder.run, (line.plain for line in self._lines), "the profile")
