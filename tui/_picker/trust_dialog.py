"""Asks whether the project's ranktop.toml may be obeyed."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content
from textual.screen import Screen

from ...launchers._config.trust import Table, agree, described, heading
from ...launchers._errors import UserError
from .._dialogs.dialog import Dialog
from .._widgets.marks import MUTED, text
from .dialogs import BACK

UNAGREED = "This folder's ranktop.toml is new or has changed. Press v on a host to review it."


class AgreementDialog(Dialog[bool]):
    # Not Enter, which leads here and may be pressed once too often.
    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "dismiss(True)", "agree"), BACK]

    def __init__(self, tables: list[Table]) -> None:
        super().__init__("Trust this ranktop.toml?")
        self._tables = tables

    def lines(self) -> list[Content]:
        return [
            text(heading(self._tables)),
            *(text(line, "$text-accent") for line in described(self._tables)),
            text("If you agree, its commands are run and its hosts are contacted.", MUTED),
        ]


def seek_agreement(screen: Screen[None], tables: list[Table], then: Callable[[], object]) -> None:
    def decided(has_agreed: bool | None) -> None:
        if has_agreed:
            try:
                agree(tables)
            except UserError as error:
                screen.notify(str(error), severity="error", markup=False)
            else:
                then()

    if not isinstance(screen.app.screen, AgreementDialog):
        screen.app.push_screen(AgreementDialog(tables), decided)
