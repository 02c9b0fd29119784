"""Work that nobody waits for. Its failure is logged at once, so that it can't go unseen."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

log = logging.getLogger("ranktop")
_running: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references.


def background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    def on_done(task: asyncio.Task[None]) -> None:
        _running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a task has failed", exc_info=error)

    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(on_done)
    return task
