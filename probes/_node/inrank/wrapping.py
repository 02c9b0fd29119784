"""Lets the hook hear of a call, which then goes ahead as it would have."""

from __future__ import annotations

from contextlib import suppress
from functools import wraps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


def listen(owner: Any, name: str, listener: Callable[..., None]) -> None:
    """The listener gets the arguments first, so that it knows of a call that fails."""
    function = getattr(owner, name, None)
    if function is None:
        return

    @wraps(function)
    def announced(*arguments: Any, **named: Any) -> Any:
        with suppress(Exception):
            listener(*arguments, **named)
        return function(*arguments, **named)

    if type(function) is type(len):  # Written in C: pickle must look for it where it is now.
        announced.__module__ = owner.__name__
    setattr(owner, name, announced)
