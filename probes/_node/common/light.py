"""In place of `contextlib` and `typing`, which would be a third of an agent's start."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import suppress
    from typing import NamedTuple
else:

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


__all__ = ["NamedTuple", "suppress"]
