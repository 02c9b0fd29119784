"""The latest readings of each GPU and rank, for the plots: a row of numbers for each second."""

from __future__ import annotations

import math
from array import array
from binascii import a2b_base64, b2a_base64

LENGTH = 120
_COLUMNS = {
    "gpu": ("utilization", "memory_used", "power", "temperature", "time"),
    "node": ("time",),
    "rank": ("cpu", "memory"),
}


class History:
    def __init__(self, stored: dict[str, str]) -> None:
        """A stored table is unpacked only when it is used: `ls` and `status` use none."""
        self._stored = stored
        self._tables: dict[str, array[float]] = {}

    def _unpacked(self, name: str) -> array[float]:
        table = self._tables[name] = array("f", a2b_base64(self._stored.pop(name, "")))
        return table

    def add(self, name: str, row: list[float | None]) -> None:
        """`name` is as "gpu HOST INDEX", "node HOST" or "rank RANK"."""
        table = self._tables.get(name) or self._unpacked(name)
        try:
            table.fromlist(row)  # type: ignore[arg-type]
        except TypeError:
            table.fromlist([math.nan if value is None else value for value in row])
        if len(table) > LENGTH * len(row):
            del table[: len(row)]

    def get(self, column: str, whose: str) -> list[float | None]:
        # An earlier release stored each column by itself.
        series = array("f", a2b_base64(self._stored.get(f"{column} {whose}", "")))
        for kind, columns in _COLUMNS.items():
            if column in columns:
                table = self._tables.get(name := f"{kind} {whose}") or self._unpacked(name)
                series += table[columns.index(column) :: len(columns)]
        return [None if math.isnan(value) else value for value in series[-LENGTH:]]

    def packed(self) -> dict[str, str]:
        changed = self._tables.items()
        return self._stored | {name: b2a_base64(t, newline=False).decode() for name, t in changed}
