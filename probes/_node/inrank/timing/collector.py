"""Times the garbage collector. It holds the GIL, so no sample of a stack ever finds it.

The callbacks are made of C's parts alone. A signal that arrives during a collection would be
handled in a callback that is written in Python, and the collector would discard the
KeyboardInterrupt or SystemExit.
"""

from __future__ import annotations

import gc
from collections import deque
from functools import partial
from itertools import accumulate, repeat
from operator import getitem, sub
from time import monotonic

from ...common.light import Any, Callable, Iterator


class CollectorTimer:
    def __init__(self) -> None:
        self._total, self._began, self._ended = (deque([0.0], maxlen=1) for _ in range(3))
        self._is_started = False

    def start(self) -> None:
        if not self._is_started:
            self._is_started = True
            began, clock = self._began, iter(monotonic, None)
            totals = accumulate(map(sub, clock, map(getitem, repeat(began), repeat(0))))
            gc.callbacks += [
                _callback("start", began, clock),
                _callback("stop", self._total, totals),
                _callback("stop", self._ended, clock),
            ]

    def seconds(self) -> float:
        """With a collection that is under way, in which a finaliser has let us run."""
        total, began = self._total[0], self._began[0]
        return total + (monotonic() - began if began > self._ended[0] else 0)


def _callback(phase: str, last: deque[float], values: Iterator[Any]) -> Callable[..., None]:
    """It sets the attribute that is named like the phase, which moves the next value to `last`."""
    mover = type("CollectorTimer", (map,), {phase: property(None, next)})
    return partial(setattr, mover(last.append, values))
