"""The pauses that have ended by themselves before, so that they are not reported again."""

from __future__ import annotations

from collections.abc import Hashable

_MIN_SECONDS = 2.0
_MOST_PLACES = 64  # A job without collectives is one endless pause, through all of its code.


class UsualPauses:
    """Each owner, such as a rank, has one pause at a time. Its seconds are counted by place."""

    def __init__(self) -> None:
        self._longest: dict[Hashable, float] = {}
        self._pauses: dict[Hashable, dict[Hashable, float]] = {}
        self._lengths: dict[Hashable, float] = {}

    def record(self, owner: Hashable, place: Hashable, paused_for: float) -> None:
        if paused_for < self._length(owner) - 1:
            self.end(owner)
        length = self._length(owner)
        self._lengths[owner] = max(length, paused_for)
        pause = self._pauses.setdefault(owner, {})
        pause[place] = pause.pop(place, 0) + self._lengths[owner] - length
        if len(pause) > _MOST_PLACES:
            del pause[min(list(pause)[:-1], key=pause.__getitem__)]

    def end(self, owner: Hashable) -> None:
        for place, seconds in self._pauses.pop(owner, {}).items():
            if seconds >= _MIN_SECONDS:
                self._longest[place] = max(seconds, self._longest.get(place, 0))

    def drop(self, owner: Hashable) -> None:
        """The pause did not end by itself."""
        self._pauses.pop(owner, None)

    def drop_all(self) -> None:
        self._pauses.clear()

    def longest_before(self, owner: Hashable) -> float:
        """The longest that any rank has paused before at the owner's present place."""
        return self._longest.get(self._current_pause(owner)[0], 0)

    def is_usual(self, owner: Hashable) -> bool:
        return self._current_pause(owner)[1] < 2 * self.longest_before(owner)

    def _length(self, owner: Hashable) -> float:
        return self._lengths[owner] if owner in self._pauses else 0

    def _current_pause(self, owner: Hashable) -> tuple[Hashable, float]:
        """The latest place, unless it is only passing through, as a loop that polls does."""
        latest_first = reversed(self._pauses.get(owner, {}).items())
        return next((entry for entry in latest_first if entry[1] >= _MIN_SECONDS), (None, 0))
