"""Tasks that run beside their caller."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")
log = logging.getLogger("ranktop")
_running: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references.


def background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """For work that nobody waits for. Its failure is logged at once, so it can't go unseen."""

    def on_done(task: asyncio.Task[None]) -> None:
        _running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a task has failed", exc_info=error)

    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(on_done)
    return task


async def run_while(is_wanted: Callable[[], object], work: Coroutine[Any, Any, _T]) -> _T | None:
    """None if the work had to be cancelled. It has cleaned up by then."""
    task = asyncio.create_task(work)
    while not task.done() and is_wanted():
        await asyncio.wait([task], timeout=0.1)
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()
