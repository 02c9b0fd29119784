"""The entries in a segment of a log."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto

from .._diagnosis.failures import logged_exits
from .._diagnosis.losses.streaks import Streak
from .._diagnosis.network.logged import Signs
from .._diagnosis.rules import Role
from .._diagnosis.rules.scan import LogMatch, Place
from .._findings import Finding
from .._observations import Raised
from .endings import Ending
from .prefixes import Source
from .progress import Mark
from .tracebacks import OF_RAY, script_of

_MOST_ENTRIES = 20_000
_STAMP = re.compile(
    r"(?:\d{4}-(\d\d)-(\d\d)[ T_]|\b[IWEF](\d\d?)(\d\d) )(\d\d):(\d\d):(\d\d)", re.ASCII
)
_DAYS_BEFORE = (0, 0, 31, 60, 91, 121, 152, 182, 213, 244, 274, 305, 335)
_REPEAT_GAP = 3  # Steps, or lines.
_HABIT = 2  # The times that a job must have outlived an error.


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
    exception: Raised | None
    key: tuple[Source, object]  # Equal for those that repeat each other.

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

    @property
    def may_be_of_teardown(self) -> bool:
        """NCCL logs such a line when a peer leaves first, and no process need die of it."""
        if not self.match or self.exception or self.match.rule.kind == "collective-timeout":
            return False
        is_nccls = "nccl" in f"{self.match.rule.name} {self.match.line}".lower()
        return is_nccls and self.role in (Role.VICTIM, Role.SYMPTOM)

    @property
    def ended_script(self) -> str | None:
        """The user's script that this exception has ended."""
        if not self.exception or self.strength > Strength.UNCAUGHT:
            return None
        is_own_end = self.is_a_cause or self.is_of("job-failed") or self.exception.name in OF_RAY
        return script_of(self.exception) if is_own_end else None


@dataclass(eq=False)
class Segment:
    """It ends with its file, or where a job that has failed seems to begin anew."""

    file: str
    start: Mark = field(default_factory=Mark)  # Where the segment before it failed, or ended.
    has_a_start: bool = False
    is_new_command: bool = False  # Its start is a line that no second node of a job prints.
    was_restarted: bool = False
    has_exit_report: bool = False
    has_trained: bool = False
    failed_at: Mark | None = None
    end: Mark = field(default_factory=Mark)
    times: tuple[int, int] | None = None
    verdict: Finding | None = None  # ranktop's own, with which the file ends.
    ending: Ending | None = None  # What the last lines say, if the file ends here.
    training: Callable[[], Ending] | None = None  # Whether those show the training's last step.
    losses: dict[Source, Streak] = field(default_factory=dict)  # The file ends in these NaNs.
    network: Signs = field(default_factory=dict)  # What the file shows of NCCL's choice.
    # Each of these can die only once in a run.
    dead: set[tuple[str, object]] = field(default_factory=set)
    _entries: dict[object, Entry] = field(default_factory=dict)
    # For each error, whoever printed it: how often the job outlived it, and where it last came.
    _outlived: dict[object, tuple[int, Mark]] = field(default_factory=dict)
    _last_fatal: Entry | None = None

    @property
    def has_lost_a_script(self) -> bool:
        return self._last_fatal is not None

    @property
    def has_errors(self) -> bool:
        return any(entry.strength is not Strength.NONE for entry in self._entries.values())

    @property
    def entries(self) -> list[Entry]:
        return sorted(self._entries.values(), key=lambda entry: entry.at)

    def add(self, entry: Entry) -> None:
        """Of those with one key, the first is kept, unless the job has gone on since."""
        known = self._entries.setdefault(entry.key, entry)
        since = entry.mark.since(known.mark)
        is_stale = since.steps >= _REPEAT_GAP or (
            known.strength is not Strength.FATAL and (since.lines >= _REPEAT_GAP or since.results)
        )
        if entry.ended_script:
            last, self._last_fatal = self._last_fatal, entry
            is_stale |= bool(last and last.source == entry.source and last.key != entry.key)
        elif entry.strength is not Strength.NONE:
            times, before = self._outlived.get(entry.key[1], (0, entry.mark))
            self._outlived[entry.key[1]] = times + (entry.mark.steps > before.steps), entry.mark
        if entry.strength is not Strength.NONE and (is_stale or entry.strength < known.strength):
            self._entries[entry.key] = entry
        if len(self._entries) > _MOST_ENTRIES:  # The first and the latest say the most.
            self.discard(list(self._entries.values())[_MOST_ENTRIES // 2 : -_MOST_ENTRIES // 4])
            self.forget_habits()

    def is_habit(self, entry: Entry) -> bool:
        """What a script catches in `main` has ended it, so each time was a launch of its own."""
        stack = entry.exception.stack if entry.exception else ()
        if entry.strength is Strength.FATAL or entry.ended_script:
            return False
        is_last_word = bool(stack) and stack[0].function == "main"
        return not is_last_word and self._outlived.get(entry.key[1], (0,))[0] >= _HABIT

    def forget_habits(self) -> None:
        self._outlived.clear()

    def part(self, entries: Iterable[Entry]) -> Segment:
        return replace(self, dead=set(self.dead), _entries={entry.key: entry for entry in entries})

    def discard(self, unwanted: Iterable[Entry]) -> None:
        for entry in unwanted:
            if self._entries.get(entry.key) is entry:
                del self._entries[entry.key]

    def note_last_time(self, text: str) -> None:
        """`text` is the file's end, which may begin in an earlier segment."""
        own = text.splitlines()[::-1][: self.end.since(self.start).lines]
        self.note_time(next(filter(_STAMP.search, own), ""))

    def note_time(self, text: str) -> None:
        """Launchers leave the year out, so it is ignored."""
        if match := _STAMP.search(text):
            month, day, hour, minute, second = map(int, filter(None, match.groups()))
            if 1 <= month <= 12:
                at = (((_DAYS_BEFORE[month] + day) * 24 + hour) * 60 + minute) * 60 + second
                first, last = self.times or (at, at)
                self.times = (min(first, at), max(last, at))
