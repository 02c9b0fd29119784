"""Does something on all of a job's nodes at once, and reports their errors together."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from ...probes._text import name_some
from .._errors import NodeError, UserError

_T = TypeVar("_T")


class NodesError(UserError):
    """What went wrong on several nodes, with each problem said once."""

    def __init__(self, errors: Sequence[NodeError]) -> None:
        hosts: dict[str, list[str]] = {}
        for error in errors:
            hosts.setdefault(error.message, []).append(error.host)
        lines = [f"{name_some(names)}: {problem}" for problem, names in hosts.items()]
        more = [f"and {len(lines) - 4} more hosts"] if len(lines) > 5 else lines[4:]
        super().__init__("\n".join(lines[:4] + more))
        self.errors = errors


async def on_all_nodes(work: Iterable[Awaitable[_T]]) -> list[_T]:
    """Lets every node finish, so that one message names all that are wrong."""
    results = await asyncio.gather(*work, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException) and not isinstance(result, NodeError):
            raise result
    if errors := [result for result in results if isinstance(result, NodeError)]:
        raise NodesError(errors)
    return [result for result in results if not isinstance(result, BaseException)]


async def in_background(work: Callable[..., _T], *arguments: object) -> _T:
    """Keeps the links served meanwhile. Ctrl-C would have to wait for `asyncio.to_thread`."""
    answer: Future[_T] = Future()

    def run() -> None:
        try:
            answer.set_result(work(*arguments))
        except Exception as error:
            answer.set_exception(error)

    answer.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(answer)
