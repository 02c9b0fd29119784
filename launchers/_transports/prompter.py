"""Puts the logins' questions to the user one at a time, and as seldom as it can."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable

from .._questions import Question

Ask = Callable[[Question], Awaitable[str | None]]


class Prompter:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._turn = asyncio.Lock()
        self._remembered: dict[str, str] = {}
        self.has_answered = False
        self.went_unanswered = False  # Of the latest question.

    async def answer(self, question: Question, tried: set[str]) -> str | None:
        """`tried` are the answers that this login has already given, and so are wrong."""
        key = _reusable_as(question.text)
        async with self._turn:
            answer = self._remembered.get(key) if key else None
            if answer is None or answer in tried:
                answer = await self._ask(question)
                self.went_unanswered = answer is None
                self.has_answered |= answer is not None and question.secret
            if key and answer is not None:
                self._remembered[key] = answer
                tried.add(answer)
            return answer


def _reusable_as(text: str) -> str | None:
    """A password serves every host of a cluster, and a passphrase its key. A code serves once."""
    if re.search(r"one.time|otp|code|token|oath|new password", text, re.IGNORECASE):
        return None
    if "passphrase" in text.lower():
        return text
    return "password" if "password" in text.lower() else None


class Login:
    """The questions of one attempt to log in."""

    def __init__(self, prompter: Prompter, host: str) -> None:
        self._prompter = prompter
        self._host = host
        self._tried: set[str] = set()
        self.is_asking = False
        self.unanswered: str | None = None

    async def ask(self, text: str, secret: bool = True) -> str | None:
        self.is_asking = True
        try:
            answer = await self._prompter.answer(Question(self._host, text, secret), self._tried)
        finally:
            self.is_asking = False
        if answer is None:
            self.unanswered = self.unanswered or text.strip().split("\n")[-1].rstrip(": ")
        return answer

    def explain_silence(self) -> str:
        return (
            f'it asks "{self.unanswered}", and no terminal answered. '
            "Run ranktop in a terminal, or load a key with `ssh-add`"
        )
