"""The full screen's wiring."""

from __future__ import annotations

from ..launchers._errors import ContactLost
from ..launchers._prompts import Inbox
from ..launchers._store.folder import RunFolder
from ._dialogs.typed_keys import TypingApp
from ._screens.run import RunScreen


class RanktopApp(TypingApp[ContactLost]):
    LEAVING = "detach"

    def __init__(self, run: RunFolder, inbox: Inbox | None = None) -> None:
        super().__init__()
        self._run = run
        self._inbox = inbox

    def get_default_screen(self) -> RunScreen:
        return RunScreen(self._run)

    def on_mount(self) -> None:
        self.set_interval(0.2, self._answer_login)

    def _answer_login(self) -> None:
        if self._inbox and (asked := self._inbox.take()):
            from ._dialogs.question import QuestionDialog

            self.push_screen(QuestionDialog(asked.question), asked.answer)

    def action_help_quit(self) -> None:
        self.notify("q detaches and leaves the job running; x stops the job.")
