"""Adds samples up by the part of a step, and by the user's own line."""

from __future__ import annotations

from functools import lru_cache

from ...common.frames import is_own, source
from ...common.light import Any

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...common.frames import Places

BACKWARD, GC = "backward", "gc"
UNSPLIT = "unsplit"  # Compute or communication.
_MOST_LINES = 12
_OURS = __file__.rpartition("/inrank/")[0]


@lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    """torch.compile's generated code lies outside site-packages too."""
    return is_own(file) and not file.startswith(("<", _OURS)) and "/torchinductor_" not in file


def own_line(places: Places) -> tuple[str, int] | None:
    """The innermost."""
    for code, line in reversed(places):
        if _is_users(code.co_filename):
            return code.co_filename, line
    return None


class Tally:
    def __init__(self) -> None:
        self._seconds: dict[tuple[str, tuple[str, int] | None], float] = {}

    def add(self, part: str, place: tuple[str, int] | None, seconds: float) -> None:
        self._seconds[part, place] = self._seconds.get((part, place), 0) + seconds

    def of(self, part: str) -> float:
        return sum(seconds for (kind, _), seconds in self._seconds.items() if kind == part)

    def read(self, division: dict[str, dict[str, float]]) -> dict[str, Any]:
        """`division` gives the shares in which some kinds of sample go to the parts."""
        spent: dict[str, float] = {}
        lines: dict[tuple[str, int, str], float] = {}
        for (kind, place), seconds in self._seconds.items():
            for part, share in division.get(kind, {kind: 1}).items():
                spent[part] = spent.get(part, 0) + seconds * share
                if place and share:
                    lines[(*place, part)] = lines.get((*place, part), 0) + seconds * share
        largest = sorted(lines.items(), key=lambda item: -item[1])[:_MOST_LINES]
        return {
            "spent": {part: round(seconds, 4) for part, seconds in spent.items()},
            "lines": [
                {"file": f, "line": n, "source": source(f, n), "part": p, "seconds": round(s, 4)}
                for (f, n, p), s in largest
            ],
        }
