"""Shows what a retry will change, before it starts."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

from textual.binding import Binding, BindingType
from textual.content import Content

from ...launchers._job import describe_changes
from ...launchers._runs.control import next_job
from ...launchers._runs.state import AttemptState, Record
from ...probes._text import name_some
from .._widgets.marks import MUTED, text
from .._words import OVERWRITE_WARNING
from .dialog import WAYS_OUT, Dialog

_MOST_CHANGES = 64


class Choice(NamedTuple):
    fix: Record | None


class RetryDialog(Dialog[Choice]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r,enter", "start", "start", key_display="r/enter"),
        Binding("tab", "choose(1)", "next choice", priority=True),
        Binding("shift+tab", "choose(-1)", show=False, priority=True),
        *WAYS_OUT,
    ]

    def __init__(self, state: AttemptState) -> None:
        super().__init__(f"Retry {state.folder.run.id} as attempt {state.folder.number + 1}")
        self._state = state
        self._fixes = state.fixes()
        self._choices = [*(fix for fix in self._fixes if fix["applicable"]), None]
        self._chosen = 0

    def lines(self) -> list[Content]:
        lines = []
        for position, fix in enumerate(self._choices):
            name = f"{fix['title']} [{fix['class']}]" if fix else "Run it again unchanged"
            chosen = position == self._chosen
            lines.append(text(f"▶ {name}", "bold $text-success") if chosen else text(f"  {name}"))
            if chosen and fix:
                lines += self._changes(fix)
        for fix in self._fixes:
            if not fix["applicable"]:
                lines += [
                    text(""),
                    text(f"By hand: {fix['title']}", "bold"),
                    text(fix["instructions"]),
                ]
        warnings = [OVERWRITE_WARNING]
        if not self._state.end:
            warnings.insert(
                0, f"Attempt {self._state.folder.number} is running, and is stopped first."
            )
        elif hosts := self._state.folder.unsettled_hosts():
            warnings.insert(0, f"It starts only if {name_some(hosts)} can be reached again.")
        return [*lines, text(""), *(text(warning, "$text-warning") for warning in warnings)]

    def _changes(self, fix: Record) -> list[Content]:
        folder = self._state.folder
        changes = describe_changes(folder.job, next_job(folder, fix)) or ["nothing new"]
        if len(changes) > _MOST_CHANGES:
            changes[_MOST_CHANGES:] = [f"and {len(changes) - _MOST_CHANGES} more"]
        shown = [text(f"    {change}", "$text-accent") for change in changes]
        return [*shown, text(f"    cost: {fix['cost']}", MUTED)]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "choose" or len(self._choices) > 1

    def action_choose(self, step: int) -> None:
        self._chosen = (self._chosen + step) % len(self._choices)
        self.redraw()

    def action_start(self) -> None:
        self.dismiss(Choice(self._choices[self._chosen]))
