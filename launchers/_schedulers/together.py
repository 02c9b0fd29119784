"""Serves with one call what many nodes ask for at about the same time."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

_Wish = TypeVar("_Wish")
_Answer = TypeVar("_Answer")
_LOOK_EVERY = 0.005


class Together(Generic[_Wish, _Answer]):
    def __init__(
        self,
        serve: Callable[[list[_Wish]], Awaitable[_Answer]],
        patience: float = 0,
        is_complete: Callable[[list[_Wish]], bool] = lambda _: False,
    ) -> None:
        """A call waits for the one before, and until no wish has come for `patience` seconds."""
        self._serve, self._patience, self._is_complete = serve, patience, is_complete
        self._wishes: list[_Wish] = []
        self._next: asyncio.Task[_Answer] | None = None
        self._turn = asyncio.Lock()
        self._due = 0.0

    async def ask(self, wish: _Wish) -> _Answer:
        """The answer is never from a call that began earlier."""
        self._wishes.append(wish)
        self._due = time.monotonic() + self._patience
        self._next = self._next or asyncio.create_task(self._call())
        return await asyncio.shield(self._next)

    async def _call(self) -> _Answer:
        async with self._turn:
            while time.monotonic() < self._due and not self._is_complete(self._wishes):
                await asyncio.sleep(_LOOK_EVERY)
            wishes, self._wishes, self._next = self._wishes, [], None
            return await self._serve(wishes)
