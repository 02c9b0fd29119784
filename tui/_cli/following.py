"""Follows an attempt to its end, in whichever view was asked for."""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from ...launchers._errors import UserError
from ...launchers._runs.control import Watchdog
from ...launchers._runs.feed import Feed
from ...launchers._runs.folder import AttemptFolder
from ...launchers._runs.state import AttemptState
from ...probes._text import name_some
from .._words import how_to_attach
from .json_output import JsonOutput
from .plain_output import PlainOutput, verdict

EXIT_STATUS = {"succeeded": 0, "failed": 1, "stopped": 1, "unknown": 3}
_POLL = 0.03


def wants_screen(options: Namespace) -> bool:
    capable = sys.stdout.isatty() and sys.stdin.isatty() and os.environ.get("TERM") != "dumb"
    return capable and not options.plain and not options.json


def follow(attempt: AttemptFolder, options: Namespace, ours: bool) -> int:
    """`ours`: this command started the attempt, so Ctrl-C stops it and a refusal is our error."""
    detach = getattr(options, "detach", False)
    if wants_screen(options) and not detach:
        launched = not ours or _await_launch(attempt)
        return _on_screen(attempt) if launched else 1
    return _as_lines(attempt, JsonOutput() if options.json else PlainOutput(), ours, detach)


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Signals are acted on between events, so that none cuts a line in two."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, carry on.
        numbers.append(signal.SIGHUP)
    before = [signal.signal(number, lambda n, _: received.append(n)) for number in numbers]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


def _as_lines(
    attempt: AttemptFolder, out: JsonOutput | PlainOutput, ours: bool, detach: bool
) -> int:
    feed, stopping = Feed(attempt), False
    state = feed.state
    with _noting_signals() as signals:
        while not state.end:
            for record in feed.poll():
                if record["type"] != "output":
                    out.event(record, state)
                elif not detach:
                    out.lines(record, feed.lines(record), state)
                if signals:
                    break
            sys.stdout.flush()
            if ours and not stopping and signals == [signal.SIGINT]:
                signals.clear()
                stopping = True
                attempt.request_stop()
                out.note("stopping the job; press Ctrl-C again to leave it to that")
            elif signal.SIGHUP in signals or _reader_has_left():
                return 0
            elif not state.end and (signals or (detach and state.get("plan"))):
                out.note(
                    f"{attempt.run.id} is being stopped"
                    if stopping
                    else how_to_attach(attempt.run.id)
                )
                return int(stopping)
    if ours:
        _raise_if_refused(state)
    return EXIT_STATUS[state.phase]


def _reader_has_left() -> bool:
    """Noticed even while the job is silent, when no write would fail."""
    poller = select.poll()
    poller.register(1, 0)
    return any(flags & (select.POLLERR | select.POLLHUP) for _, flags in poller.poll(0))


def _raise_if_refused(state: AttemptState) -> None:
    if state.end and "error" in state.end:
        if state.folder.number == 1:  # Or a typing mistake would become "the latest run".
            state.folder.run.remove()
        raise UserError(state.end["error"])


def _await_launch(attempt: AttemptFolder) -> bool:
    """Stays on the ordinary terminal until the job starts, so that a refusal is left readable."""
    state, watchdog = AttemptState(attempt), Watchdog(attempt.run)
    hosts = name_some(host.name for host in attempt.request.job.hosts)
    print(f"Starting {attempt.run.id} on {hosts}…", flush=True)
    try:
        while not state.get("plan") and not state.end:
            time.sleep(_POLL)
            watchdog.check()
            state.catch_up()
    except KeyboardInterrupt:
        attempt.request_stop()
        return False
    _raise_if_refused(state)
    return True


def _on_screen(attempt: AttemptFolder) -> int:
    from .._app import RanktopApp

    app = RanktopApp(attempt.run)
    if lost := app.run():
        raise lost
    state = AttemptState.load(attempt.run.latest())
    print("\n".join(verdict(state)) if state.end else how_to_attach(attempt.run.id))
    return EXIT_STATUS[state.phase] if state.end else 3 if app.return_code else 0
