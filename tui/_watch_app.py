"""The full screen's wiring for `ranktop watch`."""

from __future__ import annotations

import asyncio

from ..launchers._prompts import Question
from ..launchers._watch.watcher import Watcher
from ._base_app import BaseApp
from ._dialogs.question import QuestionDialog
from ._screens.watch import WatchScreen


class WatchApp(BaseApp[None]):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def get_default_screen(self) -> WatchScreen:
        return WatchScreen(self._watcher)

    def on_mount(self) -> None:
        self._watcher.ask = self._ask
        self.run_worker(self._listen())

    async def _listen(self) -> None:
        while True:
            await self._watcher.tick()

    async def _ask(self, question: Question) -> str | None:
        answer: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self.call_later(self.push_screen, QuestionDialog(question), answer.set_result)
        return await asyncio.shield(answer)

    def action_help_quit(self) -> None:
        self.notify("q leaves. The jobs are never touched.")
