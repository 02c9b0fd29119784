"""Decides which of a log's counters and losses are the training's own.

Many things count in a log: downloads, evaluations, settings. The reader follows one counter, and
changes to another only if that is more surely the training's.
"""

from __future__ import annotations

import re
import zlib
from enum import IntEnum

from msgspec import Struct, field

from ...probes._diagnosis.losses import lines
from ...probes._diagnosis.losses.lines import Name, Reading
from ...probes._text import visible
from .metric import Metric

_MOST_POINTS = 1000
_LONGEST = 1000
_MAY_MATTER = re.compile(
    r"(?i)loss|step|\bit|it/s|it \[|epoch|batch|update|%|━|_runtime|train metrics"
)


class Trust(IntEnum):
    NONE = 0
    GUESSED = 1  # A bar without a label, or a count of steps.
    LABELLED = 2
    WITH_LOSS = 3


class Counter(Struct):
    key: int = 0  # A checksum of its label, which may hold anything.
    trust: Trust = Trust.NONE
    is_bar: bool = False
    step: int | None = None
    total: int | None = None
    seconds_left: float | None = None
    speed: str | None = None

    @property
    def is_finished(self) -> bool:
        return bool(self.total) and self.step == self.total


class Reader(Struct):
    """It is stored as it is, so that nobody reads a log twice. Losses are text, for NaN's sake."""

    counter: Counter = field(default_factory=Counter)
    rival: Counter = field(default_factory=Counter)  # The latest counter that was not believed.
    epoch: int | None = None
    total_epochs: int | None = None
    laps: int = 0  # How often the steps have begun again.
    lap_length: int = 0
    spans_epochs: bool = False  # The steps have gone on into a new epoch.
    loss: str | None = None
    eval_loss: str | None = None
    name: int = 0
    rank: Name = Name.NONE
    loss_has_step: bool = False
    loss_has_moved: bool = False
    has_ended: bool = False
    points: list[tuple[int, int | None, str]] = []  # The epoch or lap, the step and the loss.
    losses_seen: int = 0
    stride: int = 1  # The losses that one point stands for.

    @property
    def lap(self) -> int:
        return self.laps if self.epoch is None else self.epoch

    def take(self, stroke: str, metric: Metric | None = None, is_nested: bool = False) -> None:
        line = visible(stroke[-4 * _LONGEST :])[:_LONGEST].strip()
        if not line or not (metric or _MAY_MATTER.search(line)):
            return
        reading = lines.read(line)
        if metric:
            metric.correct(reading, line)
        if reading.eval_loss is not None and not line.startswith("wandb:"):
            self.eval_loss = repr(reading.eval_loss)
        if reading.is_summary:
            self.has_ended |= "train_runtime" in line or "train metrics" in line
        elif reading.is_evaluation or (reading.eval_loss is not None and self._is_beside(reading)):
            self._take_evaluation()
        else:
            self._take_training(reading, is_nested)

    def _is_beside(self, reading: Reading) -> bool:
        """Whether a line with an evaluation's loss is another than the training's own line."""
        if reading.is_bar:
            return False
        is_other = self.loss_has_step and _key(reading.counter) != self.counter.key
        return reading.loss is None or is_other or reading.step == 0

    def _take_evaluation(self) -> None:
        counter = self.counter
        if counter.trust == Trust.GUESSED and counter.is_finished and not self.rival.key:
            self.counter, self.laps = Counter(), 0  # The bar that has just ended was its own.
        self.rival = Counter()

    def _take_training(self, reading: Reading, is_nested: bool) -> None:
        is_own = reading.step is not None and self._follow(reading, is_nested)
        if reading.epoch is not None and (is_own or self._is_epoch_line(reading)):
            is_new = is_own and self.epoch not in (None, reading.epoch)
            self.spans_epochs |= is_new and not self.laps and not reading.is_bar
            self.epoch, self.total_epochs = reading.epoch, reading.total_epochs
        if reading.loss is not None and (is_own or reading.step is None):
            self._take_loss(reading, reading.loss)

    def _is_epoch_line(self, reading: Reading) -> bool:
        is_marked = reading.is_bar or reading.loss is not None or reading.total_epochs is not None
        is_next = self.epoch is None or (reading.epoch or 0) >= self.epoch
        # A counter that names its epoch has the last word.
        return reading.step is None and is_marked and is_next and not self.loss_has_step

    def _follow(self, reading: Reading, is_nested: bool) -> bool:
        """Whether the line's step is the training's."""
        old, step = self.counter, reading.step or 0
        trust = Trust.LABELLED if reading.says_training else Trust.GUESSED
        # A setting such as `aux_loss=0.01` may share its line with `steps=400`.
        has_loss = reading.rank > (Name.PART if reading.is_setting else Name.NONE)
        new = Counter(
            _key(reading.counter),
            Trust.WITH_LOSS if has_loss else trust,
            reading.is_bar,
            step,
            reading.total if reading.total and step <= reading.total else None,
            reading.seconds_left,
            reading.speed,
        )
        is_same = new.key == old.key and (new.trust >= old.trust or self._goes_on(new))
        if old.is_bar and not new.is_bar and new.trust == Trust.WITH_LOSS and self._is_near(step):
            old.trust = Trust.WITH_LOSS  # The bar counts the same steps, and knows their total.
            return True
        if not is_same and not self._is_better(new, reading, is_nested):
            self.rival = new
            return False
        if is_same:
            new.trust = max(new.trust, old.trust)
            new.speed = new.speed or old.speed
            if step < (old.step or 0):
                self.laps, self.lap_length = self.laps + 1, old.total or old.step or 0
            elif not new.is_bar:
                new.total = new.total or (old.total if step <= (old.total or 0) else None)
        self.counter, self.rival = new, Counter()
        if reading.is_setting and new.trust == Trust.LABELLED:
            self._restamp()
        return True

    def _goes_on(self, new: Counter) -> bool:
        """A line such as "saved step 100" may share its word with the training's."""
        return new.is_bar or (new.step or 0) >= (self.counter.step or 0)

    def _is_near(self, step: int) -> bool:
        return abs(step - (self.counter.step or 0)) <= max(1, (self.counter.total or 0) // 50)

    def _is_better(self, new: Counter, reading: Reading, is_nested: bool) -> bool:
        old, rival = self.counter, self.rival
        if new.trust == Trust.WITH_LOSS:
            # An evaluation's bar may show a loss too, below the training's or in the middle of it.
            is_amid = old.trust == new.trust and old.is_bar and new.is_bar and not old.is_finished
            is_guest = is_amid and (is_nested or not reading.says_training)
            is_second = old.trust == new.trust and self.laps and old.is_bar and new.is_bar
            is_guest |= (
                old.trust == new.trust and not old.is_bar and bool(old.total) > bool(new.total)
            )
            return not (is_guest or (is_second and not reading.says_training)) and (
                reading.rank >= self.rank or not self.loss_has_step
            )
        if new.trust == Trust.LABELLED:
            return old.trust <= new.trust or (old.is_finished and not self.loss_has_step)
        if old.trust > new.trust or (is_nested and old.key):
            return False
        if reading.is_setting:  # Only its rise shows that it counts.
            return rival.key == new.key and (new.step or 0) > (rival.step or 0)
        return not old.key or (old.is_finished and not self.has_ended) or not old.is_bar

    def _take_loss(self, reading: Reading, loss: float) -> None:
        has_step, name = reading.step is not None, _key(reading.name)
        if not has_step and not self._believes_lone(reading, name):
            return
        if has_step and self.loss_has_step and name != self.name and reading.rank < self.rank:
            return
        if (name, has_step) != (self.name, self.loss_has_step) and self.losses_seen < 2:
            self.points, self.losses_seen, self.loss = [], 0, None
        self.name, self.rank, self.loss_has_step = name, reading.rank, has_step
        if not has_step:
            self._trust_open_bar(reading)
        self._add(loss)

    def _believes_lone(self, reading: Reading, name: int) -> bool:
        """Of a loss whose line has no step."""
        if self.loss_has_step or (self.has_ended and reading.name != "loss"):
            return False
        is_plain = reading.rank > Name.PART or reading.epoch is not None
        return is_plain and (name == self.name or reading.rank > self.rank)

    def _trust_open_bar(self, reading: Reading) -> None:
        """A bar that runs while a loss is printed is the training's."""
        if self.counter.trust != Trust.GUESSED:
            return
        if self.rival.is_bar and not self.rival.is_finished:
            self.counter, self.rival = self.rival, Counter()
        if self.counter.is_finished and reading.epoch is not None:
            self.counter = Counter()  # It ended before the epoch's result, as an evaluation does.
        elif self.counter.is_bar:
            self.counter.trust = Trust.LABELLED

    def _add(self, loss: float) -> None:
        step, text = self.counter.step, repr(loss)
        if self.counter.is_bar and text == self.loss:  # A bar repeats its last loss.
            return
        self.loss_has_moved |= self.loss not in (None, text)
        self.loss = text
        if self.losses_seen % self.stride and self.points:
            self.points.pop()  # The newest loss is always a point.
        self.points.append((self.lap, step, text))
        self.losses_seen += 1
        if len(self.points) > _MOST_POINTS:
            self.points, self.stride = self.points[::2], 2 * self.stride

    def _restamp(self) -> None:
        """In a table that is sorted by name, the step comes after its loss."""
        if self.points and not self.loss_has_step:
            lap, step, loss = self.points[-1]
            if step is None or (len(self.points) > 1 and step == self.points[-2][1]):
                self.points[-1] = (lap, self.counter.step, loss)


def _key(text: str) -> int:
    return zlib.crc32(text.encode()) or 1
