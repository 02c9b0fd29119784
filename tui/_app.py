"""The full screen's wiring."""

from __future__ import annotations

import asyncio
import signal

from textual.app import App

from ..launchers._errors import ContactLost
from ..launchers._runs.folder import RunFolder
from ._screens.run import RunScreen


class RanktopApp(App[ContactLost]):
    TITLE = "ranktop"
    CSS_PATH = "ranktop.tcss"
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, run: RunFolder) -> None:
        super().__init__()
        self._run = run

    def get_default_screen(self) -> RunScreen:
        return RunScreen(self._run)

    def on_mount(self) -> None:
        self.theme = "tokyo-night"
        if not self.is_headless:  # Give the terminal back in order.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.exit)

    def action_help_quit(self) -> None:
        self.notify("q detaches and leaves the job running; x stops the job.")
