"""The latest readings of each GPU and rank, for the plots. A thousand ranks have 6,000 series."""

from __future__ import annotations

import math
from array import array
from binascii import a2b_base64, b2a_base64

LENGTH = 120


class History:
    def __init__(self, stored: dict[str, str]) -> None:
        """A stored series is unpacked only when it is used: `ls` and `status` use none."""
        self._stored = stored
        self._series: dict[str, array[float]] = {}

    def _unpacked(self, name: str) -> array[float]:
        series = self._series[name] = array("f", a2b_base64(self._stored.pop(name, "")))
        return series

    def add(self, name: str, value: float | None) -> None:
        series = self._series.get(name) or self._unpacked(name)
        series.append(math.nan if value is None else value)
        if len(series) > LENGTH:
            del series[0]

    def get(self, name: str) -> list[float | None]:
        series = self._series.get(name) or self._unpacked(name)
        return [None if math.isnan(value) else value for value in series]

    def packed(self) -> dict[str, str]:
        changed = self._series.items()
        return self._stored | {name: b2a_base64(s, newline=False).decode() for name, s in changed}
