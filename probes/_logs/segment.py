"""The entries in a segment of a log, and which segments belong to one run."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum, auto

from .._diagnosis.failures import logged_exits
from .._diagnosis.rules import Role
from .._diagnosis.rules.scan import LogMatch, Place
from .._findings import Finding
from .._observations import Raised
from .prefixes import Source
from .progress import Mark

_MOST_ENTRIES = 20_000
_STAMP = re.compile(
    r"(?:\d{4}-(\d\d)-(\d\d)[ T_]|\b[IWEF](\d\d?)(\d\d) )(\d\d):(\d\d):(\d\d)", re.ASCII
)
_DAYS_BEFORE = (0, 0, 31, 60, 91, 121, 152, 182, 213, 244, 274, 305, 335)
_SECONDS_BETWEEN_RUNS = 3 * 3600
_SECONDS_OF_SHUTDOWN = 60
_REPEAT_GAP = 3  # Steps, or lines.
_LINES_OF_A_START = 10


class Strength(IntEnum):
    """What a log entry shows, taken alone. The strongest comes first."""

    FATAL = auto()
    UNCAUGHT = auto()  # A whole traceback, though perhaps a helper process's.
    LOGGED = auto()
    CAUGHT = auto()
    BARE = auto()  # An exception's text, without a traceback.
    BACKGROUND = auto()  # A thread's exception, or a logger's warning.
    NONE = auto()  # A fact.


@dataclass(eq=False)
class Entry:
    source: Source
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

    def is_of(self, rule: str) -> bool:
        return self.match is not None and self.match.rule.name == rule

    @property
    def is_a_cause(self) -> bool:
        if self.match and self.role is Role.ENDING:
            return logged_exits.is_a_cause(self.match) and "ABRT" not in self.match.line
        says_why = self.role in (None, Role.CAUSE, Role.VERDICT)
        return says_why and self.strength is not Strength.BACKGROUND


@dataclass(eq=False)
class Segment:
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
    _entries: dict[object, Entry] = field(default_factory=dict)

    @property
    def entries(self) -> list[Entry]:
        return sorted(self._entries.values(), key=lambda entry: entry.at)

    def add(self, entry: Entry) -> None:
        """Of those with one key, the first is kept, unless the job has gone on since."""
        known = self._entries.setdefault(entry.key, entry)
        since = entry.mark.since(known.mark)
        is_stale = since.steps >= _REPEAT_GAP or (
            known.strength is not Strength.FATAL and (since.lines >= _REPEAT_GAP or since.finishes)
        )
        if entry.strength is not Strength.NONE and (is_stale or entry.strength < known.strength):
            self._entries[entry.key] = entry
        if len(self._entries) > _MOST_ENTRIES:  # The first and the latest say the most.
            self.discard(list(self._entries.values())[_MOST_ENTRIES // 2 : -_MOST_ENTRIES // 4])

    def discard(self, unwanted: Iterable[Entry]) -> None:
        for entry in unwanted:
            if self._entries.get(entry.key) is entry:
                del self._entries[entry.key]

    def note_time(self, text: str) -> None:
        """Launchers leave the year out, so it is ignored."""
        if match := _STAMP.search(text):
            month, day, hour, minute, second = map(int, filter(None, match.groups()))
            if 1 <= month <= 12:
                at = (((_DAYS_BEFORE[month] + day) * 24 + hour) * 60 + minute) * 60 + second
                first, last = self.times or (at, at)
                self.times = (min(first, at), max(last, at))


def runs_of(segments: Iterable[Segment]) -> list[list[Segment]]:
    """One job's logs come as several files, or one after the other in one file."""
    runs: list[list[Segment]] = []
    dead: set[tuple[str, object]] = set()
    for segment in segments:
        if not runs or dead & segment.dead or not _continues(runs[-1], segment):
            runs.append([])
            dead = set()
        runs[-1].append(segment)
        dead |= segment.dead
    return runs


def _continues(run: list[Segment], later: Segment) -> bool:
    earlier = run[-1]
    if earlier.was_restarted and earlier.file == later.file:
        return False
    gap = None
    if later.times and (times := next((s.times for s in reversed(run) if s.times), None)):
        gap = max(later.times[0] - times[1], times[0] - later.times[1])
    if gap is not None and gap > _SECONDS_BETWEEN_RUNS:
        return False
    if earlier.file != later.file:
        return True
    if gap is not None and gap <= (0 if later.has_a_start else _SECONDS_OF_SHUTDOWN):
        return True
    # One node's log often has only victims, and another's the cause.
    if not _has_cause([later]) or not _has_cause(s for s in run if s.file == later.file):
        return True
    between = later.entries[0].mark.since(earlier.failed_at or earlier.end)
    has_output = between.steps or between.lines >= _LINES_OF_A_START
    if not (later.has_a_start or later.has_exit_report or has_output):
        return True
    hosts, later_hosts = ({e.source.host for e in s.entries} - {""} for s in (earlier, later))
    return gap is None and bool(hosts and later_hosts) and not hosts & later_hosts


def _has_cause(segments: Iterable[Segment]) -> bool:
    return any(entry.is_a_cause for segment in segments for entry in segment.entries)
