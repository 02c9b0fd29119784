"""Every finding in full: its evidence, with any stack, and its fixes."""

from __future__ import annotations

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from ...launchers._store.state import AttemptState, Record
from ...probes._diagnosis.canary.verdicts import PROVEN
from .._dialogs.dialog import WAYS_OUT, Dialog, copy
from .._render import words
from .._widgets.marks import MUTED, mark, text
from .page import is_watched

_MOST_STACK_LINES = 500


class FindingsDialog(Dialog[str]):
    """It answers "canary", "stacks" or "evidence" if one of those is wanted."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "dismiss('evidence')", "evidence"),
        Binding("c", "dismiss('canary')", "canary"),
        Binding("y", "copy", "copy"),
        Binding("p", "dismiss('stacks')", "stacks"),
        Binding("f", "dismiss", show=False),
        *WAYS_OUT,
    ]

    def __init__(self, state: AttemptState, offers_canary: bool) -> None:
        whose = state.folder.run.id if is_watched(state) else f"attempt {state.folder.number}"
        super().__init__(f"Findings of {whose}")
        self._state = state
        self._offers_canary = offers_canary

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self._offers_canary or (action, parameters) != ("dismiss", ("canary",))

    def action_copy(self) -> None:
        copy(self, self._state.folder.run, [line.plain for line in self.lines()], "the findings")

    def lines(self) -> list[Content]:
        state = self._state
        lines = [line for finding in state.findings() for line in _in_full(finding, state)]
        resolved = [f for f in self._state.all("finding") if f["status"] == "resolved"]
        lines += (text(f"resolved: {finding['summary']}", MUTED) for finding in resolved)
        if stacks := self._state.folder.saved_stacks():
            lines += [text("")] * bool(resolved)
            lines.append(text("All stacks in the latest hang, innermost frame first", "bold"))
            lines += map(text, stacks[:_MOST_STACK_LINES])
            saved = text(f"They are saved in {state.folder.stacks}", MUTED)
            return lines if is_watched(state) else [*lines, saved]
        return lines if resolved else lines[:-1]


def _in_full(finding: Record, state: AttemptState) -> list[Content]:
    notes = [finding["confidence"], words.victims(finding)]
    notes.append("follows from the first" if finding["caused_by"] else "")
    head = mark(finding["severity"], f" {finding['kind']}  ")
    lines = [
        Content.assemble(head, text("; ".join(filter(None, notes)), MUTED)),
        text(finding["summary"], "bold"),
        *(text(f"  {line}") for line in words.evidence_lines(finding)),
    ]
    for fix in finding["fixes"]:
        lines += fix_lines(fix, state.is_disproved(fix))
    return [*lines, text("")]


def fix_lines(fix: Record, is_disproved: bool = False) -> list[Content]:
    if is_disproved:
        return [text(f"→ {fix['title']}: the canary speaks against it", MUTED)]
    notes = fix["class"] + f", {PROVEN}" * bool(fix.get("proven"))
    return [
        text(f"→ {fix['title']} [{notes}]", "$text-success"),
        text(f"  {fix.get('instructions') or 'cost: ' + fix['cost']}", MUTED),
    ]
