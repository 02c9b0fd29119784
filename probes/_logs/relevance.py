"""Which complaints of a stretch count: not those that the job outlived, nor the fallout."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._diagnosis.failures import logged_exits, signals
from .._diagnosis.rules import Role
from .progress import Mark
from .segment import Remark, Strength, Stretch

# So many steps, or other lines, after a complaint show that the job outlived it.
_BEFORE_A_FAILURE = {
    Strength.UNCAUGHT: (20, 2000),
    Strength.LOGGED: (3, 2000),
    Strength.CAUGHT: (3, 60),
    Strength.BARE: (3, 25),
    Strength.ASIDE: (3, 25),
}
_BEFORE_THE_END = {
    Strength.UNCAUGHT: (3, 200),
    Strength.LOGGED: (2, 30),
    Strength.CAUGHT: (2, 15),
    Strength.BARE: (1, 5),
    Strength.ASIDE: (0, 0),
}
_BEFORE_AN_EXCEPTION = 3  # Lines, after which an exception's mere words yield to a real one.


def not_outlived(stretch: Stretch) -> list[Remark]:
    complaints = [remark for remark in stretch.remarks if remark.strength is not Strength.NONE]
    kept: list[Remark] = []
    failure: Mark | None = None
    raised: Mark | None = None
    for remark in reversed(complaints):
        is_weak = remark.strength in (Strength.BARE, Strength.ASIDE)
        if is_weak and raised and raised.since(remark.mark).lines >= _BEFORE_AN_EXCEPTION:
            continue
        if remark.strength is Strength.FATAL or not _was_outlived(remark, failure, stretch.end):
            kept.append(remark)
            if remark.strength in (Strength.FATAL, Strength.UNCAUGHT):
                failure = remark.mark
                raised = remark.mark if remark.exception and remark.is_a_cause else raised
    kept.reverse()
    weighty = [remark for remark in kept if remark.strength is not Strength.ASIDE]
    if any(remark.role is not Role.ENDING or remark.is_a_cause for remark in weighty):
        return weighty
    # Only statuses are left. The other ranks may have gone on until the launcher noticed.
    whole = [r for r in complaints if r.strength is Strength.UNCAUGHT and r not in kept]
    exited = any(remark.match and remark.match.number("code") for remark in kept)
    return [*whole[-1:], *kept] if exited else weighty


def _was_outlived(remark: Remark, failure: Mark | None, end: Mark) -> bool:
    since = (failure or end).since(remark.mark)
    steps, lines = (_BEFORE_A_FAILURE if failure else _BEFORE_THE_END)[remark.strength]
    finished = not failure and since.finishes > 0
    if remark.strength is Strength.UNCAUGHT:
        finished = finished and since.steps > 0
    return finished or since.steps >= steps or since.lines >= lines


def without_fallout(
    remarks: Sequence[Remark], rank_of: Callable[[Remark], int | None]
) -> list[Remark]:
    """A job that is stuck or told to end raises and crashes in all manner of ways."""
    kept: list[Remark] = []
    past = _Past()
    for remark in remarks:
        rank = rank_of(remark)
        if not past.explains(remark, rank):
            kept.append(remark)
        past.add(remark, rank)
    return kept


class _Past:
    def __init__(self) -> None:
        self._was_told_to_end = False
        self._has_failed = False
        self._timed_out: set[int | None] = set()
        self._complained: set[int | None] = set()

    def add(self, remark: Remark, rank: int | None) -> None:
        match = remark.match
        if match and remark.role is Role.ENDING:
            self._was_told_to_end |= logged_exits.is_from_outside(match)
            return
        self._complained.add(rank)
        self._has_failed |= remark.role is not Role.VICTIM
        if match and match.rule.kind == "collective-timeout":
            self._timed_out.add(rank)

    def explains(self, remark: Remark, rank: int | None) -> bool:
        match = remark.match
        if remark.role in (Role.CAUSE, Role.VERDICT):
            return False
        if match and remark.role is Role.ENDING:
            if not logged_exits.is_a_cause(match):
                return False
            if logged_exits.is_from_outside(match):
                return bool(self._timed_out) or self._has_failed
            if signals.named_in(match) == "SIGABRT":  # How a C++ thread's exception ends a process.
                return bool(self._complained) or self._was_told_to_end
            is_own_end = self._has_failed if rank is None else rank in self._complained
            return bool(self._timed_out) or self._was_told_to_end or is_own_end
        if self._was_told_to_end:
            return True
        if match or not remark.exception:
            return False
        if self._timed_out and (rank is None or rank in self._timed_out):
            return True
        # A framework's word that its workers failed.
        is_own = any(frame.own for frame in remark.exception.stack)
        return not is_own and bool(self._complained) and (rank is None or rank in self._complained)
