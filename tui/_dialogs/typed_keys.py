"""Tells a key that answers a question from a letter of a word that is being typed."""

from __future__ import annotations

import re
from functools import cached_property
from typing import TypeVar

from textual import events

from .._base_app import BaseApp

_Result = TypeVar("_Result")
PAUSE = 0.8  # Seconds. The letters of a word follow each other more closely.
# A y after at most the key that asked the question, or a y and Enter with nothing before them.
_LONE_Y = re.compile(r"(^|\n).?y\Z|^y\n\Z")


class Typing:
    def __init__(self) -> None:
        self._keys = ""  # The last few since a pause. One that is no character counts as Enter.
        self._last_at = 0.0

    def add(self, character: str | None, at: float) -> None:
        earlier = self._keys[-2:] if at < self._last_at + PAUSE else ""
        self._keys = earlier + (character if character and character.isprintable() else "\n")
        self._last_at = at

    def ends_in_a_lone_y(self) -> bool:
        return bool(_LONE_Y.search(self._keys))


class TypingApp(BaseApp[_Result]):
    @cached_property
    def typing(self) -> Typing:
        return Typing()

    async def on_event(self, event: events.Event) -> None:
        # In the app, because the keys of a burst may go to a screen that is about to be covered.
        if isinstance(event, events.Key) and not event.is_forwarded:
            self.typing.add(event.character, event.time)
        await super().on_event(event)
