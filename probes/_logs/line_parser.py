"""Turns each process's lines into remarks, and begins a new stretch where a new run may."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .._diagnosis.facts import stacks
from .._diagnosis.rules import Role, Weight
from .._diagnosis.rules.scan import LogMatch, Place, frames_of, match_line, most_telling, text_of
from .._observations import Raised
from . import prefixes as speakers
from .prefixes import Speaker
from .progress import Progress
from .segment import Remark, Strength, Stretch
from .tracebacks import Collector, Traceback

_PYTHON_WARNING = re.compile(r"\wWarning: ")
_WARNED = re.compile(r"(?:^|[\[\s])W(?:\d{3,4})? |WARNING|\b[Ww]arning\b")
_INFORMED = re.compile(r"\b(?:INFO|DEBUG)\b|(?:^|\[)I\d{3,4} ")
_SILENT = (Role.FACT, Role.WARNING)
_REST_OF_A_MESSAGE = 3  # Lines.
_OPEN_QUOTE = re.compile(r"""[:=(\[,] ?(?:'[^']*|"[^"]*)$""")
_HEADING = 120  # A logger's level stands this near the start of a line.
_STEPS_OF_A_NEW_RUN = 20
_MOST_STRETCHES = 5000
_MOST_SPEAKERS = 20_000
_BY_WEIGHT = {
    Weight.FATAL: Strength.FATAL,
    Weight.LOGGED: Strength.LOGGED,
    Weight.RAISED: Strength.BARE,
}


class Listener:
    def __init__(self, file: str, order: Iterator[int]) -> None:
        self.progress = Progress()
        self._order = order
        self._stretches = [Stretch(file)]
        self._collectors: dict[Speaker, Collector] = {}
        self._chains: dict[Speaker, Remark] = {}
        # Whom a launcher's next lines are about: a row of its table, or a spawned process.
        self._subjects: dict[Speaker, Speaker] = {}
        self._passing: list[Remark] = []

    def note_time(self, text: str) -> None:
        self._stretches[-1].note_time(text)

    def finish(self) -> list[Stretch]:
        self._stretches[-1].end = self.progress.mark
        return self._stretches

    def hear(self, speaker: Speaker, prefixes: str, text: str, place: Place) -> bool:
        """True while the lines that follow may continue a traceback."""
        if len(self._collectors) > _MOST_SPEAKERS:
            self._collectors.clear()
        collector = self._collectors.get(speaker) or self._collectors.setdefault(
            speaker, Collector()
        )
        if collector.take(text):
            return True
        if closed := collector.close(text):
            self._hear_exception(speaker, "[rank" in prefixes, place, *closed)
            return True
        match = match_line(text)
        if match and match.rule.role is Role.CAUSE and self._goes_on(speaker, match, place):
            return False
        if match and match.rule.role is not Role.NOISE:
            self._hear_match(speaker, match._replace(place=place))
            self.note_time(prefixes + text)
        elif not match:
            self.progress.count(text.encode())
        return False

    def _goes_on(self, speaker: Speaker, match: LogMatch, place: Place) -> bool:
        """Whether the line belongs to the message of an exception that said nothing known."""
        last = self._chains.get(speaker)
        if not last or last.match or place.line - last.place.line > _REST_OF_A_MESSAGE:
            return False
        last.match = match._replace(place=place)
        return True

    def _hear_exception(
        self,
        speaker: Speaker,
        is_from_excepthook: bool,
        place: Place,
        exception: Raised,
        traceback: Traceback,
    ) -> None:
        own = match_line(text_of(exception), frames_of(exception))
        if traceback.is_harmless or (own and own.rule.role is Role.NOISE):
            return
        own = own._replace(place=place) if own and own.rule.role not in _SILENT else None
        traceback.earlier.append(own)
        match = most_telling(reversed(traceback.earlier)) or own
        strength = _strength_of_exception(traceback, is_from_excepthook)
        if match and match.rule.weight is Weight.FATAL and strength is not Strength.ASIDE:
            strength = Strength.FATAL
        earlier = self._chains.pop(speaker, None)
        if traceback.is_chained and earlier:
            if own and own.rule.role is Role.ENDING and not most_telling(traceback.earlier):
                match = own  # A launcher's wrapper around the exception that matters.
            else:
                self._stretches[-1].discard([earlier])
            strength = min(strength, earlier.strength, key=lambda one: one.value)
        subject = speaker
        if traceback.is_chained and earlier:
            subject = speaker._replace(spawned=earlier.speaker.spawned)
        if not (match and match.rule.role is Role.ENDING):
            parent_named = self._subjects.get(speaker, speaker)
            if parent_named.spawned is not None:  # Its parent reports what it died of.
                subject, strength = parent_named, Strength.FATAL
        if match:
            subject = self._spoken_of(subject, match)
        key = match.rule if match else exception.name + stacks.at_place(exception.stack)
        if subject.spawned is not None:
            self._subjects.pop(speaker, None)
        self._chains[speaker] = self._add(subject, place, strength, match, exception, key)
        if is_from_excepthook and strength is Strength.FATAL and not traceback.is_chained:
            self._stretches[-1].dead.add(("raised", speaker.rank))

    def _hear_match(self, speaker: Speaker, match: LogMatch) -> None:
        assert match.place
        name = match.rule.name
        if name in ("job-began", "job-restarted"):
            self._hear_start(is_restart=name == "job-restarted")
        elif name == "barrier-passed" or (name == "nccl-init" and "COMPLETE" in match.line):
            if self._passing:
                self._stretches[-1].discard(self._passing)
                self._passing = []
        elif name in ("failure-table", "spawned-raised"):
            known = self._subjects.get(speaker, speaker) if "rank" in match.fields else speaker
            named = {"host": speaker.host} if speaker.host else {}  # One name for each host.
            self._subjects[speaker] = known.updated({**match.fields, **named})
            return
        subject = speakers.in_nccl_line(match.line, speaker)
        is_row = name == "rank-ended" and match.line.startswith(("exitcode", "=  "))
        if is_row:
            subject = self._subjects.pop(speaker, speaker)
        strength = _strength_of_match(match)
        if strength is None:
            return
        subject = self._spoken_of(subject, match)
        fields = tuple(
            text for name, text in match.fields.items() if name not in ("detail", "peer")
        )
        key = (match.rule, fields, "peer" in match.fields, name == "nccl-init" and match.line[-5:])
        remark = self._add(subject, match.place, strength, match, None, key)
        if is_row and subject.host:
            self._stretches[-1].dead.add(("launcher", (subject.host, subject.rank)))
        if strength is Strength.LOGGED and _INFORMED.search(match.line[:_HEADING]):
            self._passing = [*self._passing[-_MOST_SPEAKERS:], remark]

    @staticmethod
    def _spoken_of(speaker: Speaker, match: LogMatch) -> Speaker:
        if match.rule.role is Role.ENDING:
            return speaker.updated(dict(match.fields))
        if speaker.rank is not None or match.rule.role is Role.VERDICT:
            return speaker
        rank = match.number("rank")
        if rank is None and match.rule.role is not Role.FACT and speaker.pid is None:
            rank = speakers.rank_before(match.line[: match.start])
        return speaker._replace(rank=rank)

    def _hear_start(self, is_restart: bool) -> None:
        stretch = self._stretches[-1]
        stretch.was_restarted |= is_restart
        self._subjects.clear()
        if stretch.failed_at or is_restart:
            self._begin_stretch()
        self._stretches[-1].has_a_start = True

    def _begin_stretch(self) -> None:
        self._stretches[-1].end = self.progress.mark
        self._stretches.append(Stretch(self._stretches[-1].file))
        del self._stretches[1:-_MOST_STRETCHES]
        self._passing = []

    def _add(
        self,
        speaker: Speaker,
        place: Place,
        strength: Strength,
        match: LogMatch | None,
        exception: Raised | None,
        key: object,
    ) -> Remark:
        stretch, mark = self._stretches[-1], self.progress.mark
        at = next(self._order)
        remark = Remark(speaker, place, at, mark, strength, match, exception, (speaker, key))
        is_ending = remark.role in (Role.ENDING, Role.VERDICT)
        went_on = stretch.failed_at and mark.since(stretch.failed_at).steps >= _STEPS_OF_A_NEW_RUN
        if went_on or (stretch.has_exit_report and not is_ending):
            self._begin_stretch()
            stretch = self._stretches[-1]
        stretch.add(remark)
        if strength is Strength.FATAL:
            stretch.failed_at = mark
        if match and match.rule.name == "rank-ended":
            stretch.has_exit_report = True
        if remark.role is not Role.FACT or (match and match.rule.name == "nccl-bootstrap"):
            self.progress.watch()
        return remark


def _strength_of_exception(traceback: Traceback, is_from_excepthook: bool) -> Strength:
    heading = traceback.lead
    if traceback.is_in_thread or _WARNED.search(heading) or _INFORMED.search(heading):
        return Strength.ASIDE
    if not traceback.frames:
        return Strength.BARE
    # Either sign may mislead: a logger can imitate the tag, and a whole script can be caught.
    signs = is_from_excepthook + traceback.is_whole
    return (Strength.CAUGHT, Strength.UNCAUGHT, Strength.FATAL)[signs]


def _strength_of_match(match: LogMatch) -> Strength | None:
    """None for words that only quote an error."""
    if match.rule.role in _SILENT:
        return Strength.NONE
    heading = match.line[: match.start]
    if _PYTHON_WARNING.search(heading) or heading.startswith("+ "):  # Or a shell's trace.
        return None
    if _OPEN_QUOTE.search(heading) and match.rule.name != "rank-ended":
        return Strength.ASIDE  # A record in JSON, or text that a model wrote.
    if match.rule.weight is not Weight.RAISED or "NCCL WARN" in match.line:
        return _BY_WEIGHT[Weight.FATAL if match.rule.weight is Weight.FATAL else Weight.LOGGED]
    if _INFORMED.search(heading[:_HEADING]):
        return None
    return Strength.ASIDE if _WARNED.search(heading[:_HEADING]) else Strength.BARE
