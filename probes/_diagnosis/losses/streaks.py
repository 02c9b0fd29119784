"""Follows one log for losses that are NaN or infinite. A healthy log costs one quick search.

A finite loss after one that was not shows that the weights are unharmed: a gradient scaler or the
script has skipped that step. So only a streak that has not ended counts.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from itertools import islice, product

from ahocorasick_rs import BytesAhoCorasick

from ..._bars import FRAME_CLOSE, FRAME_OPEN, NEXT_ROW
from ..._text import visible
from ..rules.scan import Place
from . import lines
from .lines import Name, Reading

_IN_A_ROW = 3
_IN_A_ROW_WITH_EXCUSE = 20  # A scaler halves 65,536 to 1 in 16 steps.
_BEFORE = 1500  # Bytes in which a line's step and the last finite loss are looked for.
_LINES_BEFORE = 12
_LONGEST = 2000
_NAME = 24
_LAG = 3  # Steps by which the unlabelled ranks in one log may be apart.
_NOT_FINITE = rb"[-+]?(?:nan|inf(?:inity)?)\b"
_GAP = rb"""[\s"':=|\[\]]{1,80}(?:tensor\(\[?|np\.float\d+\()?"""
# Trainer leaves such losses out of its mean, and so logs 0.
_HIDDEN = rb"""["']: ["']?0(?:\.0+)?["']?, ["']grad_norm["']: ["']?nan"""
_LOSS = rb"loss(?<!best.loss)(?<!val.loss)"  # Those two may be in every line.
_SUSPECT = re.compile(
    rb"%b(?:(?:[/_ ][a-z]{2,10}){0,2}%b%b|%b)" % (_LOSS, _GAP, _NOT_FINITE, _HIDDEN)
)
_IS_HIDDEN = re.compile(f"loss{_HIDDEN.decode()}")
_NAN_NORM = re.compile(r"""grad_norm["']: ["']?nan""")
_OTHER_LOSS = re.compile(rb"(?<![a-z])(?:best|min|max|lowest|scaled|val|valid|eval|test)[\w/]*$")
_CODE = re.compile(r"\braise |\bassert |print\(|\w(?:error|exception): ")
# A scaler is at work. Or the first value stands in for none, as in Lightning 1 and in GRPO.
_EXCUSE = re.compile(rb"overflow|skip|scale|[ \[]loss=nan, v_num=|'reward")
_STROKE_END = re.compile(rb"[\r\n]")
_BAR = re.compile(rb"\s*(?:\x1b\[A)*([^\r\n]{0,200}%\|[^\r\n]{0,400})")
_COLOUR = re.compile(rb"\x1b\[[\d;]{0,20}m")


@cache
def _words() -> BytesAhoCorasick:
    """Not "inf" alone, which many logs have in each line as part of "info"."""
    infinite = map("".join, product(("inf", "Inf", "INF"), " \t\r\n\x1b,;)]}'\"|"))
    return BytesAhoCorasick(
        [w.encode() for w in ("nan", "NaN", "NAN", "Nan", "Infinity", *infinite)]
    )


@dataclass
class Streak:
    line: str  # The first.
    reading: Reading
    latest: tuple[int | None, int | None]  # The epoch and the step.
    needs: int
    before: str = ""  # The line with the last finite loss, if it is near.
    before_loss: float | None = None
    is_hidden: bool = False
    length: int = 1
    place: Place | None = None

    @property
    def is_long(self) -> bool:
        """Where few steps are logged, the second of them is enough."""
        first, latest = self.reading.step, self.latest[1]
        steps = latest - first if latest is not None and first is not None else 0
        return self.length >= self.needs or (self.length > 1 and steps >= _IN_A_ROW_WITH_EXCUSE)

    @property
    def counts_as_the_last_word(self) -> bool:
        """For a job that ends here. A setting such as `loss=inf` has no step, and none before."""
        has_trained = self.before_loss is not None or bool(self.reading.step) or self.is_hidden
        is_excused = self.needs > _IN_A_ROW > self.length
        return self.is_long or (has_trained and not is_excused)


class LossWatch:
    def __init__(self, who: Callable[[str], Hashable] | None = None, most_lines: int = 60) -> None:
        """`who` tells the processes in a shared log apart. `most_lines` are read in one feed."""
        self.streaks: dict[Hashable, Streak] = {}
        self._who = who
        self._most_lines = most_lines
        self._tail = b""
        self._awaits_bar: Streak | None = None

    def feed(self, data: bytes, first: Place | None = None) -> None:
        """`first` is the place of its first line, in a saved log."""
        tail, self._tail = self._tail, (self._tail + data[-_BEFORE:])[-_BEFORE:]
        if self._awaits_bar:
            self._take_bar(self._awaits_bar, data, 0)
        if self.streaks or _words().find_matches_as_indexes(data):
            self._search(tail, data, first)

    def _search(self, tail: bytes, data: bytes, first: Place | None) -> None:
        tail, data = _plain(tail), _plain(data)
        low, position = data.lower(), 0
        is_settled = bool(self.streaks) and all(s.is_long for s in self.streaks.values())
        # Then only the end can change anything, unless another rank's lines are yet to come.
        for _ in range(0 if is_settled and not self._who else self._most_lines):
            at = low.find(b"loss", position) if self.streaks else _next_suspect(low, position)
            if at < 0:
                return
            position = self._take(tail, data, at, first)
        at = low.rfind(b"loss", position)
        if at >= 0 and not (is_settled and _SUSPECT.search(low, low.rfind(b"\n", 0, at) + 1)):
            self._take(tail, data, at, first)

    def _take(self, tail: bytes, data: bytes, at: int, first: Place | None) -> int:
        """Reads the line around that offset, and returns its end."""
        earliest = max(0, at - _LONGEST)
        start = max(earliest, *(data.rfind(end, earliest, at) + 1 for end in (b"\n", b"\r")))
        ending = _STROKE_END.search(data, at, at + _LONGEST)
        end = ending.start() if ending else at + _LONGEST
        line, reading = _read(data[start:end])
        if reading.loss is None:
            return end
        key = self._who(line) if self._who else None
        streak, now = self.streaks.get(key), (reading.epoch, reading.step)
        is_hidden = bool(_IS_HIDDEN.search(line))
        if math.isfinite(reading.loss) and not is_hidden:
            if streak and self._ends(streak, reading):
                del self.streaks[key]
        elif streak:
            streak.length += now != streak.latest or reading.step is None
            streak.latest = now
        elif reading.rank > Name.PART or now != (None, None):
            before = (tail + data[max(0, start - _BEFORE) : start])[-_BEFORE:]
            has_excuse = _EXCUSE.search((before + data[start:end]).lower())
            needs = _IN_A_ROW_WITH_EXCUSE if has_excuse else _IN_A_ROW
            streak = self.streaks[key] = Streak(line, reading, now, needs, is_hidden=is_hidden)
            if first:
                streak.place = Place(first.file, first.line + data.count(b"\n", 0, start))
            if not self._look_back(streak, key, before) and now[1] is None:
                self._take_bar(streak, data, end)
        return end

    def _ends(self, streak: Streak, finite: Reading) -> bool:
        (epoch, step), own = streak.latest, streak.reading
        is_behind = step is not None and finite.step in range(step - _LAG, step + 1)
        if self._who and is_behind and finite.epoch == epoch:
            return False
        return finite.name == own.name or finite.rank >= max(own.rank, Name.WHOLE)

    def _look_back(self, streak: Streak, key: Hashable, before: bytes) -> bool:
        """For the step, and the last finite loss. True if the streak began at that loss's line."""
        step, is_earlier = None, False
        strokes = _STROKE_END.split(before)[len(before) == _BEFORE :]
        for stroke in islice(filter(bytes.strip, reversed(strokes)), _LINES_BEFORE):
            line, reading = _read(stroke)
            if self._who and reading.loss is not None and self._who(line) != key:
                continue
            if reading.loss is not None and math.isfinite(reading.loss):
                # At first only one rank's loss is left out of Trainer's mean.
                if streak.is_hidden and _NAN_NORM.search(line) and not is_earlier:
                    is_earlier, streak.line, streak.reading.step = True, line, step
                    streak.place = streak.place and streak.place._replace(
                        line=streak.place.line - 1
                    )
                    continue
                streak.before, streak.before_loss = line, reading.loss
                break
            if not reading.is_evaluation and reading.step is not None:
                if streak.reading.step is None and not streak.is_hidden:
                    streak.reading.step = reading.step
                step = reading.step
        return is_earlier

    def _take_bar(self, streak: Streak, data: bytes, at: int) -> None:
        """A line that is written above a bar is followed by that bar, which is then up to date."""
        self._awaits_bar = None if data[at : at + _LONGEST].strip() else streak
        if bar := _BAR.match(data, at):
            reading = _read(bar[1])[1]
            if reading.step is not None and not reading.is_evaluation:
                streak.reading.step = reading.step


def _plain(data: bytes) -> bytes:
    """Without colours, and with the rows of rich's frames as the states of a bar."""
    if b"\x1b" not in data:
        return data
    for code in (FRAME_OPEN, NEXT_ROW, FRAME_CLOSE):
        data = data.replace(code, b"\r")
    return _COLOUR.sub(b"", data)


def _next_suspect(low: bytes, position: int) -> int:
    for found in _SUSPECT.finditer(low, position):
        if not _OTHER_LOSS.search(low, max(0, found.start() - _NAME), found.start()):
            return found.start()
    return -1


def _read(stroke: bytes) -> tuple[str, Reading]:
    """The reading has a loss only if that is the training's."""
    line = visible(stroke.decode("utf-8", "replace")).strip()
    reading = lines.read(line.replace("Infinity", "inf"))
    is_other = reading.is_evaluation or reading.is_summary or _CODE.search(line.lower())
    if is_other or re.search("scaled|max|lowest", reading.name):
        reading.loss = None
    return line, reading
