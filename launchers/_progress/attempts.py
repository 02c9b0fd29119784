"""Follows the logs of an attempt, and joins the attempts' losses into one curve."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, field

from ...probes._bars import BAR, FRAME_CLOSE, FRAME_OPEN, NEXT_ROW, settled_length
from .._errors import UserError
from .._store import records
from .._store.folder import AttemptFolder, write_whole
from .._store.logs.cuts import opened
from .._store.state import AttemptState
from .metric import Metric
from .pace import Pace
from .reader import Reader
from .values import Point, Progress

_FORMAT = 1
# Of more than this only samples are read, so that no flood of output slows a reader down.
_AT_ONCE = 256 << 10
_SAMPLES = 16
_MOST_LINES = 600
_LAST_LINES = 20
_SHORTEST_TIMING = 3.0
_REST_PER_WORK = 25
_STORE_EVERY = 2.0
_BREAKS = "|".join(re.escape(code.decode()) for code in (FRAME_OPEN, NEXT_ROW, FRAME_CLOSE))
_STROKE_END = re.compile(rf"[\r\n]+|{_BREAKS}|(?<=\x1b\[A)(?!\x1b\[A)")
_Placed = tuple[tuple[int, int], float, float]  # The lap and the step, a value and its time.


class _Log(Struct):
    reader: Reader = field(default_factory=Reader)
    pace: Pace = field(default_factory=Pace)
    offset: int = 0
    size: int = 0
    # The counter, its step and the time: when it was first seen, and when it last moved.
    first: tuple[int, int, float] | None = None
    last: tuple[int, int, float] | None = None

    def catch_up(self, path: Path, metric: Metric | None, step_seconds: float | None) -> bool:
        with suppress(OSError), opened(path) as log:
            if (size := log.size()) == self.size:
                return False
            self.offset = self.offset if size > self.size else 0  # It was emptied.
            self.size = size
            for first, length, most in self._places():
                for start, end in log.kept(first, first + length):
                    self._read(log.read(start, end), start, most, metric)
            self._note_time(os.fstat(log.descriptor).st_mtime, step_seconds)
            return True
        return False

    def _places(self) -> Iterator[tuple[int, int, int]]:
        """The start, the length and the most lines of each part that is to be read."""
        start, tail = self.offset, max(self.offset, self.size - _AT_ONCE)
        for sample in range(_SAMPLES if tail > start else 0):
            at = start + (tail - start) * sample // _SAMPLES
            if at >= self.offset:
                yield at, min(_AT_ONCE // _SAMPLES, tail - at), _MOST_LINES // _SAMPLES
        tail = max(tail, self.offset) if tail - self.offset > _AT_ONCE // _SAMPLES else self.offset
        yield tail, self.size - tail, _MOST_LINES

    def _read(self, data: bytes, start: int, most: int, metric: Metric | None) -> None:
        whole = settled_length(data)
        strokes = _STROKE_END.split(data[:whole].decode("utf-8", "replace"))[start > self.offset :]
        # A bar's last state has no end until the next one comes, which in a hang is never.
        rest = data[whole:].decode("utf-8", "replace")
        if BAR.search(rest) and rest.removesuffix("\x1b[A").rstrip().endswith("]"):
            strokes.append(rest)
        for stroke in _chosen(strokes, most, metric.word if metric else "loss"):
            self.reader.take(stroke, metric, is_nested=stroke.endswith("\x1b[A"))
        self.offset = start + whole

    def _note_time(self, now: float, step_seconds: float | None) -> None:
        self.pace.note(self.reader, now, step_seconds)
        counter = self.reader.counter
        mark = (counter.key + self.reader.laps, counter.step or 0, now)
        if not self.first or self.first[0] != mark[0]:
            self.first = self.last = mark
        elif self.last and self.last[1] != mark[1]:
            self.last = mark

    def estimate(self) -> float | None:
        """The seconds that the remaining steps take at the pace that has been seen."""
        if not (self.first and self.last and (total := self.reader.counter.total)):
            return None
        steps, seconds = self.last[1] - self.first[1], self.last[2] - self.first[2]
        is_timed = steps > 0 and seconds >= _SHORTEST_TIMING
        return round((total - self.last[1]) * seconds / steps) if is_timed else None


def _chosen(strokes: list[str], most: int, word: str) -> list[str]:
    """Of too many: the last, and some with a loss, each with the one before it for its step."""
    if len(strokes) <= most:
        return strokes
    third = most // 3
    losses = [n for n, stroke in enumerate(strokes) if word in stroke.lower()]
    some = losses[:: -(len(losses) // third + 1)]
    chosen = {*some, *(max(0, n - 1) for n in some), *range(len(strokes) - third, len(strokes))}
    return [strokes[n] for n in sorted(chosen)]


class _Stored(Struct):
    format: int = _FORMAT
    logs: dict[str, _Log] = {}


class Training:
    """One attempt's. It goes on from what the supervisor has stored."""

    def __init__(self, state: AttemptState) -> None:
        self._state = state
        self._path = state.folder.path / "progress.json"
        self._stored = _Stored()
        self._due = self._store_at = 0.0
        self._metric = _metric_of(state.folder)
        with suppress(OSError, msgspec.MsgspecError):
            stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored)
            self._stored = stored if stored.format == _FORMAT else self._stored

    def catch_up(self, is_last: bool = False) -> bool:
        """Most scripts print from their first rank, and a pipeline from its last."""
        began = time.monotonic()
        if began < self._due and not is_last:
            return False
        ranks = [rank.rank for rank in self._state.all(records.Rank)]
        is_news = False
        for rank in dict.fromkeys((min(ranks), max(ranks), None) if ranks else (None,)):
            path = self._state.folder.log(rank, 0)
            log, load = (
                self._stored.logs.setdefault(path.name, _Log()),
                self._state.last_load(rank or 0),
            )
            is_news |= log.catch_up(path, self._metric, load.step_seconds if load else None)
        self._due = began + _REST_PER_WORK * (time.monotonic() - began)
        return is_news

    def keep_stored(self, is_last: bool = False) -> None:
        if is_last or time.monotonic() >= self._store_at:
            self._store_at = time.monotonic() + _STORE_EVERY
            if self.catch_up(is_last):
                with suppress(OSError):  # The logs have all that it has.
                    write_whole(self._path, msgspec.json.encode(self._stored), durable=False)

    @property
    def _log(self) -> _Log:
        """The stages of a pipeline that have no loss may print a constant in its place."""

        def worth(name: str) -> tuple[object, ...]:
            reader = self._stored.logs[name].reader
            facts = (reader.loss_has_moved, reader.loss is not None, reader.counter.trust)
            return (*facts, reader.epoch is not None, name.startswith("rank"))

        names = sorted(self._stored.logs, key=lambda name: (len(name), name))
        return self._stored.logs[max(names, key=worth)] if names else _Log()

    @property
    def progress(self) -> Progress:
        log = self._log
        reader, counter = log.reader, log.reader.counter
        is_running = self._state.phase == "running" and not counter.is_finished
        is_estimate = counter.seconds_left is None
        left = (log.estimate() if is_estimate else counter.seconds_left) if is_running else None
        is_per_epoch = reader.laps > 0 or reader.epoch is not None
        return Progress(
            counter.step,
            counter.total,
            reader.epoch,
            reader.total_epochs,
            None if reader.loss is None else float(reader.loss),
            self._metric.name if self._metric else "loss",
            None if reader.eval_loss is None else float(reader.eval_loss),
            counter.speed,
            left,
            is_estimate,
            is_per_epoch and (counter.is_bar or is_estimate) and not reader.spans_epochs,
        )

    def losses(self, steps_before: int) -> Iterator[_Placed]:
        reader, pace = self._log.reader, self._log.pace
        for n, (lap, step, loss) in enumerate(reader.points):
            place = (lap, (steps_before + n * reader.stride) if step is None else step)
            yield place, float(loss), pace.time_of((n + 1) * reader.stride)

    def step_times(self, _: int) -> Iterator[_Placed]:
        return (((m.lap, m.step), took, m.time) for m, took in self._log.pace.step_times())

    @staticmethod
    def curve(
        trainings: Sequence[Training], of: Callable[[Training, int], Iterator[_Placed]] = losses
    ) -> list[Point]:
        """Steps that a resumed attempt did again appear once."""
        joined: list[tuple[tuple[int, int], float, float, int]] = []  # With the attempt.
        for training in trainings:
            attempt, before = training._state.folder.number, len(joined)
            own = [(*point, attempt) for point in of(training, before)]
            began = max((n for n in range(1, before) if joined[n][0] < joined[n - 1][0]), default=0)
            if own and joined and own[0][0] > joined[began][0]:
                joined[began:] = [point for point in joined[began:] if point[0] < own[0][0]]
            joined += own
        readers = [training._log.reader for training in trainings]
        length = max((reader.lap_length for reader in readers), default=0)
        laps = [point[0] for reader in readers for point in reader.points[:1]]
        first_lap = min([*laps, *(point[0][0] for point in joined)], default=0)
        return [
            Point(attempt, (lap - first_lap) * length + step, value, at)
            for (lap, step), value, at, attempt in joined
        ]


class Curve:
    """For a screen: the last attempt's progress, and the losses of all attempts."""

    def __init__(self) -> None:
        self.progress = Progress()
        self.points: list[Point] = []
        self._trainings: Sequence[Training] = ()

    def follow(self, trainings: Sequence[Training]) -> None:
        has_news = [training.catch_up() for training in trainings]
        if any(has_news) or trainings != self._trainings:
            self.points, self._trainings = Training.curve(trainings), trainings
        self.progress = trainings[-1].progress if trainings else Progress()

    @property
    def step_times(self) -> list[Point]:
        return Training.curve(self._trainings, Training.step_times)


def _metric_of(folder: AttemptFolder) -> Metric | None:
    with suppress(UserError):  # Others report a folder that can't be read.
        if pattern := folder.job.metric:
            return Metric(pattern)
    return None


def _caught_up(state: AttemptState) -> Training:
    training = Training(state)
    if state.end:  # An older version may have run it.
        training.keep_stored(is_last=True)
    else:
        training.catch_up()
    return training


def progress_of(state: AttemptState) -> Progress:
    return _caught_up(state).progress


def progress_in(ends: Iterable[bytes]) -> Progress:
    """From the last bytes of a job's logs."""
    reader = Reader()
    for data in ends:
        for stroke in _STROKE_END.split(data.decode("utf-8", "replace"))[-_LAST_LINES:]:
            reader.take(stroke)
    loss, counter = None if reader.loss is None else float(reader.loss), reader.counter
    return Progress(counter.step, counter.total, reader.epoch, reader.total_epochs, loss)


def curve_of(states: Sequence[AttemptState]) -> list[Point]:
    return Training.curve([_caught_up(state) for state in states])
