"""The latest readings of each GPU and rank, for the plots. A thousand ranks have 6,000 series."""

from __future__ import annotations

import math
from array import array
from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping, Sequence

LENGTH = 120


class History:
    def __init__(self, stored: Mapping[str, str | Sequence[float | None]] | None = None) -> None:
        """A stored series is unpacked only when it is used: `ls` and `status` use none."""
        self._stored = dict(stored or {})
        self._series: dict[str, array[float]] = {}

    def _unpacked(self, name: str) -> array[float]:
        stored = self._stored.pop(name, "")
        if isinstance(stored, str):
            series = array("f", a2b_base64(stored))
        else:
            series = array("f", (math.nan if value is None else value for value in stored))
        self._series[name] = series
        return series

    def add(self, name: str, value: float | None) -> None:
        series = self._series.get(name) or self._unpacked(name)
        series.append(math.nan if value is None else value)
        if len(series) > LENGTH:
            del series[0]

    def get(self, name: str) -> list[float | None]:
        series = self._series.get(name) or self._unpacked(name)
        return [None if math.isnan(value) else value for value in series]

    def packed(self) -> dict[str, str | Sequence[float | None]]:
        changed = self._series.items()
        return self._stored | {name: b2a_base64(s, newline=False).decode() for name, s in changed}
