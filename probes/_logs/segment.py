"""What was said in a stretch of a log, and which stretches belong to one run."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from .._diagnosis.failures import logged_exits
from .._diagnosis.rules import Role
from .._diagnosis.rules.scan import LogMatch, Place
from .._findings import Finding
from .._observations import Raised
from .prefixes import Speaker
from .progress import Mark

_MOST_REMARKS = 20_000
_STAMP = re.compile(
    r"(?:\d{4}-(\d\d)-(\d\d)[ T_]|\b[IWEF](\d\d?)(\d\d) )(\d\d):(\d\d):(\d\d)", re.ASCII
)
_DAYS_BEFORE = (0, 0, 31, 60, 91, 121, 152, 182, 213, 244, 274, 305, 335)
_APART = 3 * 3600
_TEARDOWN = 60
_A_WHILE = 3  # Steps, or lines.
_LINES_OF_A_START = 10


class Strength(Enum):
    """What a complaint shows, taken alone."""

    FATAL = auto()
    UNCAUGHT = auto()  # A whole traceback, though perhaps a helper process's.
    LOGGED = auto()
    CAUGHT = auto()
    BARE = auto()  # An exception's words, without a traceback.
    ASIDE = auto()  # A thread's exception, or a logger's warning.
    NONE = auto()  # A fact.


@dataclass(eq=False)
class Remark:
    speaker: Speaker
    place: Place
    at: int
    mark: Mark
    strength: Strength
    match: LogMatch | None
    exception: Raised | None = None
    key: object = None  # Equal for those that repeat each other.

    @property
    def role(self) -> Role | None:
        return self.match.rule.role if self.match else None

    @property
    def is_a_cause(self) -> bool:
        if self.match and self.role is Role.ENDING:
            return logged_exits.is_a_cause(self.match) and "ABRT" not in self.match.line
        return self.strength is not Strength.ASIDE and self.role in (None, Role.CAUSE, Role.VERDICT)


@dataclass(eq=False)
class Stretch:
    """It ends with its file, or where a job that has failed seems to begin anew."""

    file: str
    has_a_start: bool = False
    was_restarted: bool = False
    has_exit_report: bool = False
    failed_at: Mark | None = None
    end: Mark = field(default_factory=Mark)
    times: tuple[int, int] | None = None
    verdict: Finding | None = None  # ranktop's own, with which the file ends.
    # Each of these can die only once in a run.
    dead: set[tuple[str, object]] = field(default_factory=set)
    _remarks: dict[object, Remark] = field(default_factory=dict)

    @property
    def remarks(self) -> list[Remark]:
        return sorted(self._remarks.values(), key=lambda remark: remark.at)

    def add(self, remark: Remark) -> None:
        """Of those with one key, the first is kept, unless the job has gone on since."""
        key = remark.key
        known = self._remarks.get(key)
        if known and remark.strength is not Strength.NONE:
            since = remark.mark.since(known.mark)
            is_stale = since.steps >= _A_WHILE or (
                known.strength is not Strength.FATAL and (since.lines >= _A_WHILE or since.finishes)
            )
            if is_stale or remark.strength.value < known.strength.value:
                self._remarks[key] = remark
        elif not known:
            if len(self._remarks) >= _MOST_REMARKS:
                self._forget_middle()
            self._remarks[key] = remark

    def _forget_middle(self) -> None:
        keys = list(self._remarks)
        for key in keys[_MOST_REMARKS // 2 : -_MOST_REMARKS // 4]:
            del self._remarks[key]

    def discard(self, unwanted: Iterable[Remark]) -> None:
        for remark in unwanted:
            if self._remarks.get(remark.key) is remark:
                del self._remarks[remark.key]

    def note_time(self, text: str) -> None:
        """Launchers leave the year out, so it is ignored."""
        if match := _STAMP.search(text):
            month, day, hour, minute, second = map(int, filter(None, match.groups()))
            if 1 <= month <= 12:
                at = (((_DAYS_BEFORE[month] + day) * 24 + hour) * 60 + minute) * 60 + second
                first, last = self.times or (at, at)
                self.times = (min(first, at), max(last, at))


def runs_of(stretches: Iterable[Stretch]) -> list[list[Stretch]]:
    """One job's logs come as several files, or one after the other in one file."""
    runs: list[list[Stretch]] = []
    dead: set[tuple[str, object]] = set()
    for stretch in stretches:
        if not runs or dead & stretch.dead or not _continues(runs[-1], stretch):
            runs.append([])
            dead = set()
        runs[-1].append(stretch)
        dead |= stretch.dead
    return runs


def _continues(run: list[Stretch], later: Stretch) -> bool:
    earlier = run[-1]
    if earlier.was_restarted and earlier.file == later.file:
        return False
    gap = None
    if later.times and (times := next((s.times for s in reversed(run) if s.times), None)):
        gap = max(later.times[0] - times[1], times[0] - later.times[1])
    if gap is not None and gap > _APART:
        return False
    if earlier.file != later.file:
        return True
    if gap is not None and gap <= (0 if later.has_a_start else _TEARDOWN):
        return True
    # One node's log often has only victims, and another's the cause.
    if not _has_cause([later]) or not _has_cause(s for s in run if s.file == later.file):
        return True
    between = later.remarks[0].mark.since(earlier.failed_at or earlier.end)
    has_output = between.steps or between.lines >= _LINES_OF_A_START
    if not (later.has_a_start or later.has_exit_report or has_output):
        return True
    hosts, later_hosts = _hosts(earlier), _hosts(later)
    return gap is None and bool(hosts and later_hosts) and not hosts & later_hosts


def _has_cause(stretches: Iterable[Stretch]) -> bool:
    return any(remark.is_a_cause for stretch in stretches for remark in stretch.remarks)


def _hosts(stretch: Stretch) -> set[str]:
    return {remark.speaker.host for remark in stretch.remarks if remark.speaker.host}
