"""Every finding in full: its evidence, with any stack, and its fixes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from ...launchers._store import records
from ...launchers._store.state import AttemptState
from ...probes._findings import Finding
from .._dialogs.dialog import WAYS_OUT, Dialog, copy
from .._render.finding import Section, as_text, sections
from .._widgets.marks import MUTED, mark, text
from .page import is_watched

_MOST_STACK_LINES = 500


class FindingsDialog(Dialog[str]):
    """Its result is the action that the run screen runs next."""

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
        self._offers_canary = offers_canary and not is_watched(state)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self._offers_canary or (action, parameters) != ("dismiss", ("canary",))

    def action_copy(self) -> None:
        copy(self, self._state.folder.run, [line.plain for line in self.lines()], "the findings")

    def lines(self) -> list[Content]:
        state, width = self._state, self.text_width
        lines = [line for finding in state.findings() for line in _in_full(finding, state, width)]
        resolved = [f for f in self._state.all(records.FindingRecord) if f.status == "resolved"]
        lines += (text(f"resolved: {finding.summary}", MUTED) for finding in resolved)
        if stacks := self._state.folder.saved_stacks():
            lines += [text("")] * bool(resolved)
            lines.append(text("All stacks in the latest hang, innermost frame first", "bold"))
            lines += map(text, stacks[:_MOST_STACK_LINES])
            saved = text(f"They are saved in {state.folder.stacks}", MUTED)
            return lines if is_watched(state) else [*lines, saved]
        return lines if resolved else lines[:-1]


def _in_full(finding: Finding, state: AttemptState, width: int) -> list[Content]:
    notes = finding.confidence + "; it follows from the first" * bool(finding.caused_by)
    ruled_out = [fix.title for fix in finding.fixes if state.is_disproved(fix)]
    fixes = [fix for fix in finding.fixes if not state.is_disproved(fix)]
    shown = sections(finding, fixes, lambda _: [])
    shown.append(Section("No help", [f"{title}, as the canary found" for title in ruled_out]))
    return [
        Content.assemble(mark(finding.severity, f" {finding.kind}  "), text(notes, MUTED)),
        text(finding.summary, "bold"),
        *on_screen(shown, width),
        text(""),
    ]


def on_screen(shown: Iterable[Section], width: int | None = None) -> Iterator[Content]:
    for section in shown:
        for position, line in enumerate(as_text([section], width)):
            is_fix = not position and section.label in ("Fix", "Or")
            yield text(line, "$text-success" if is_fix else "")
