"""The run screen's searches. They run in a thread, so that the screen never waits for one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from textual.widget import Widget
from textual.worker import get_current_worker

from .._logs import search
from .._logs.search import Hit, Matcher


class Finder:
    def __init__(self, screen: Widget) -> None:
        self._screen = screen
        self.text = ""
        self.note = ""

    def prepare(self, logs: Sequence[Path], after: Hit, forwards: bool) -> None:
        """Has the logs read from the disk while the text is still being typed."""

        def work() -> None:
            worker = get_current_worker()
            for log in search.first_logs(logs, after, forwards):
                if not worker.is_cancelled:
                    search.read_ahead(log, forwards)

        self.note = ""
        self._screen.run_worker(work, thread=True, exclusive=True, group="search")

    def start(
        self,
        what: str,
        match: Matcher,
        logs: Sequence[Path],
        after: Hit,
        forwards: bool,
        show: Callable[[Hit], None],
    ) -> None:
        def work() -> None:
            worker = get_current_worker()
            hit = search.find(logs, after, forwards, match, lambda: worker.is_cancelled)
            if not worker.is_cancelled:
                self._screen.app.call_from_thread(finish, hit)

        def finish(hit: Hit | None) -> None:
            self.note = "" if hit else f"{what} was not found in any log"
            if hit:
                show(hit)

        self.note = f"looking for {what}…"
        self._screen.run_worker(work, thread=True, exclusive=True, group="search")

    def cancel(self) -> None:
        self._screen.workers.cancel_group(self._screen, "search")
        self.note = ""
