"""Limits for the calls that may never return.

A sick driver, a hung network file system and the /proc files of a stuck process all block in the
kernel, where no signal reaches. So the call gets a thread, which is left behind if need be.
"""

from __future__ import annotations

import threading
from collections import deque
from functools import partial

from .spool import now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Hashable, Iterable
    from typing import Any, Callable, Generic, TypeVar

    _T = TypeVar("_T")
else:  # The agent starts the ranks sooner without `typing`.
    _T = None
    Generic = {_T: object}

PROC_LIMIT = 2.0  # For one process's files in /proc.
_LAUNCH_LIMIT = 30.0  # A Python on a cold network file system is slow to start.


class Call(Generic[_T]):
    def __init__(self, work: Callable[[], _T]) -> None:
        self.began = now()
        self._done = threading.Event()
        self._error: Exception | None = None
        threading.Thread(target=self._make, args=(work,), daemon=True).start()

    def _make(self, work: Callable[[], _T]) -> None:
        try:
            self._value = work()
        except Exception as error:
            self._error = error
        self._done.set()

    def wait(self, seconds: float = 0) -> bool:
        """True if it has returned."""
        return self._done.wait(max(0, seconds))

    def result(self) -> _T:
        if self._error:
            raise self._error
        return self._value


_left_behind: dict[Hashable, Call[Any]] = {}


def _still_blocks(subject: Hashable) -> bool:
    call = _left_behind.get(subject)
    if call and call.wait():
        _left_behind.pop(subject, None)
    return subject in _left_behind


def within(seconds: float, subject: Hashable, work: Callable[[], _T]) -> _T:
    """Raises TimeoutError. While one call blocks, others on its subject cost no time or thread."""
    if not _still_blocks(subject):
        call = Call(work)
        if call.wait(seconds):
            return call.result()
        _left_behind[subject] = call
    raise TimeoutError(f"no answer in {seconds:g} s")


def answer_or_exit(what: str, call: Callable[..., _T], *arguments: Any, **options: Any) -> _T:
    """For what a launch can't do without. The link's last output becomes the node's error."""
    try:
        return within(_LAUNCH_LIMIT, what, partial(call, *arguments, **options))
    except TimeoutError:
        raise SystemExit(f"{what} gave no answer in {_LAUNCH_LIMIT:g} s") from None


def of_each_process(pids: Iterable[int], read: Callable[[int], _T]) -> dict[int, _T]:
    """Without those that block. One thread serves until then, for a node may have thousands."""
    pending = deque(pid for pid in pids if not _still_blocks(pid))
    found: dict[int, _T] = {}

    def walk(own: deque[int]) -> None:
        while own and own is pending:  # Or another thread has taken over.
            found[own[0]] = read(own[0])
            own.popleft()

    while pending:
        call, left = Call(partial(walk, pending)), len(pending)
        while not call.wait(PROC_LIMIT) and len(pending) < left:
            left = len(pending)
        if call.wait():
            call.result()
        pending = pending.copy()
        if pending:
            _left_behind[pending.popleft()] = call
    return dict(found)
