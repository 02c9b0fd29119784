"""From inside a rank: where it is, and since when."""

from __future__ import annotations

import sys
from _thread import get_ident  # gevent and its like replace it later.
from types import FrameType

from ..common import frame_patterns
from ..common.frames import describe, is_own, polling_loop
from ..common.light import Any, Callable, suppress
from ..common.spool import now
from . import calls, threads
from .recorder.first_call import FIRST_CALL
from .recorder.groups import backend_names
from .recorder.reader import Recorder
from .timing.totals import Totals
from .training.blocks import with_rank_tests
from .training.counts import COUNTS
from .uncaught import being_handled
from .wait_share import WaitShare, communicates, looks_waiting
from .waiting.awaited import Awaited
from .wrapping import C10D, after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..common.frames import Places

_OTHER_THREADS = 4
_PLACES_KEPT = 4096
_STEADY_EVERY, _FIRST_SAMPLES, _PAUSE = 0.2, 300, 2.0
_JOINS = {("threading.py", "join"), ("threading.py", "_shutdown"), ("_base.py", "result")}


class _Unchanged:
    """Since when a value has been the same."""

    def __init__(self) -> None:
        self._value: object = None
        self.began = now()

    def since(self, value: object, at: float) -> float:
        if value != self._value:
            self._value, self.began = value, at
        return self.began


class Position:
    def __init__(self) -> None:
        self._main_thread = get_ident()
        self._recorder = Recorder()
        self._wait_share, self.totals = WaitShare(), Totals()
        self._awaited = Awaited(self._main_thread)
        self._stack = _Unchanged()
        self._counters = _Unchanged()
        self._line = _Unchanged()  # The main thread's innermost, in the samples too.
        self._visited: set[int] = set()  # The user's places since the counters last moved.
        self._novelty_at = now()
        self._calls_seen = self._samples = 0
        self._backend: str | None = None
        self._main_greenlet: object = None
        after_import("greenlet", self._on_greenlet)

    def _on_greenlet(self, module: Any) -> None:
        if get_ident() == self._main_thread:
            self._main_greenlet = module.getcurrent()

    @property
    def sample_every(self) -> float:
        """Each wake-up costs the job. More are worth it at its start, and in a pause."""
        is_paused = now() >= self._counters.began + _PAUSE
        is_steady = self._samples > _FIRST_SAMPLES and not (self._backend and is_paused)
        return _STEADY_EVERY if is_steady else _STEADY_EVERY / 2

    def sample(self) -> None:
        self._samples += 1
        is_due = self._samples % 2 or self.sample_every == _STEADY_EVERY
        is_timed = is_due and self.totals.is_training
        places = threads.places(self._main_thread, None if is_timed else 1)
        if is_timed:
            self.totals.sample(places)
        for place in places[-1:] if self._backend else ():
            self._wait_share.sample(looks_waiting(*place))
            self._line.since((id(place[0]), place[1]), now())

    def read(self, announce: Callable[[], None]) -> dict[str, Any]:
        """`announce` is called before anything that queries CUDA."""
        at = now()
        thread, places = self._main_stack()
        self.totals.sample(places)
        places, polls = _up_to_polling_loop(places)
        counters, self._backend = self._recorder.read(), backend_names()
        counts = counters[0]
        if counts and not self._recorder.counts_every_call:
            self._calls_seen += _is_new_call(_frames_in_torch(thread, places))
        counters_since = self._counters.since((counters, self._calls_seen), at)
        stack_since = self._stack.since([(id(code), line) for code, line in places], at)
        is_still = counters_since < at
        if not is_still:
            self._wait_share.moved(at, sum(filter(None, counts)))
            self._visited.clear()
        self._visit(places, at)
        is_paused = is_still and stack_since < at
        others = list(self._others(thread).values())[:_OTHER_THREADS] if is_paused else []
        stack = describe(places, with_source=is_still and self._has_begun(places))
        is_first = self._is_first(counts)
        return {
            "at": at,
            "stack": with_rank_tests(stack) if is_paused else stack,
            "counts": COUNTS.read(is_paused),
            "threads": [describe(other, with_source=True) for other in others],
            "stack_since": stack_since,
            "counters_since": counters_since,
            "novelty_at": self._novelty_at,
            "line_since": max(stack_since, self._line.began),
            **self._recorder.describe(at, counters_since, stack_since, announce),
            "backend": self._backend,
            "polls": polls,
            "awaited": self._awaited.read(counters_since, at) if C10D in sys.modules else [],
            "is_first": is_first,
            "first_reached_for": FIRST_CALL.reached_for(at, counters_since, announce)
            if is_first and is_paused
            else None,
            "has_torch": C10D in sys.modules,
            "has_mpi": "mpi4py.MPI" in sys.modules,
            "wait_share": self._wait_share.read(),
            "timing": self.totals.read(),
            "handles": _exception(thread) if is_paused else None,
            **(_call(thread, places) if is_paused else {}),
        }

    def _has_begun(self, places: Places) -> bool:
        """An import passes through thousands of files, whose source is not worth reading."""
        importing = any(frame_patterns.is_import(code.co_filename) for code, _ in places)
        return bool(self._backend) or not importing

    def _main_stack(self) -> tuple[int, Places]:
        """The main thread's, carried on into a thread that it joins; and where it ends."""
        main = threads.places(self._main_thread)
        if self._main_greenlet is not None and not _own(main):
            # Under gevent the thread is in the hub, and the script waits in a greenlet.
            main = threads.places_from(self._main_greenlet, "gr_frame") + main
        codes = (code for code, _ in main[-3:])
        if any((code.co_filename.rpartition("/")[2], code.co_name) in _JOINS for code in codes):
            others = list(self._others(self._main_thread).items())
            joined = [other for other in others if looks_waiting(*other[1][-1])] or others
            if len(joined) == 1:
                return joined[0][0], main + joined[0][1]
        return self._main_thread, main

    def _others(self, shown: int) -> dict[int, Places]:
        """The threads that are in the user's code."""
        known = (self._main_thread, shown, get_ident())
        stacks = {ident: threads.places(ident) for ident in threads.idents() if ident not in known}
        return {ident: places for ident, places in stacks.items() if _own(places)}

    def _visit(self, places: Places, at: float) -> None:
        place = hash(tuple((id(code), line) for code, line in _own(places)))
        if place not in self._visited:
            self._novelty_at = at
            if len(self._visited) < _PLACES_KEPT:
                self._visited.add(place)

    def _is_first(self, counts: list[int | None]) -> bool:
        """Whether no collective is known to have finished yet."""
        finished = self._recorder.has_finished_any()
        if finished is None:
            return max(sum(filter(None, counts)), self._calls_seen) <= 1
        return not finished


def _own(places: Places) -> Places:
    return [place for place in places if is_own(place[0].co_filename)]


def _up_to_polling_loop(places: Places) -> tuple[Places, bool]:
    """A loop that polls a collective is one place, whichever of its lines is running."""
    if C10D in sys.modules:
        for depth in range(len(places) - 1, max(-1, len(places) - 4), -1):
            code, line = places[depth]
            file = code.co_filename
            if file.endswith(frame_patterns.C10D_FILE):
                break
            start = is_own(file) and polling_loop(file, line)
            if start:
                return [*places[:depth], (code, start)], True
    return places, False


def _seen(*_: object) -> None:
    """As a frame's trace function it does nothing, and marks the frame without keeping it."""


def _frames_in_torch(thread: int, places: Places) -> list[FrameType]:
    """Frames are taken only from a thread that is in a call which they can tell more of."""
    is_in_call = any("/torch/distributed/" in c.co_filename or communicates(c) for c, _ in places)
    return threads.frames(thread) if is_in_call else []


def _is_new_call(frames: list[FrameType]) -> bool:
    """Where torch counts nothing: tells one long call from many short ones at the same line."""
    for frame in frames:
        if communicates(frame.f_code):
            is_new = frame.f_trace is None
            if is_new:
                frame.f_trace = _seen
            return is_new
    return False


def _call(thread: int, places: Places) -> dict[str, Any]:
    with suppress(Exception):
        frames = _frames_in_torch(thread, places) if threads.MAY_READ_VARIABLES else []
        return {"arguments": calls.arguments(frames), "rendezvous": calls.rendezvous(frames)}
    return {}


def _exception(thread: int) -> dict[str, Any] | None:
    with suppress(Exception):
        return being_handled(thread) if threads.MAY_READ_VARIABLES else None
    return None
