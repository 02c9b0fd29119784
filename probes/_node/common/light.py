"""In place of `contextlib`, `signal` and `typing`, which would be a third of an agent's start."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from contextlib import suppress
    from typing import Any, Callable, Container, Iterable, Iterator, NamedTuple, NoReturn
else:
    import _signal as signal  # The same, without the time that `enum` takes to load.

    Any = Callable = Container = Iterable = Iterator = NoReturn = None  # Only for annotations.

    class suppress:
        def __init__(self, *kinds):
            self._kinds = kinds

        def __enter__(self):
            pass

        def __exit__(self, kind, error, trace):
            return kind is not None and issubclass(kind, self._kinds)

    class _FromAnnotations(type):
        def __new__(cls, name, bases, fields):
            if not bases:
                return super().__new__(cls, name, bases, fields)
            from collections import namedtuple

            return namedtuple(name, fields["__annotations__"], module=fields["__module__"])

    class NamedTuple(metaclass=_FromAnnotations):
        """With neither defaults nor methods."""


__all__ = [
    "Any",
    "Callable",
    "Container",
    "Iterable",
    "Iterator",
    "NamedTuple",
    "NoReturn",
    "signal",
    "suppress",
]
