"""Drives the picker and the dialogs. Each key waits until the place that it is meant for has focus.

A dialog opens, and a field takes the focus, a moment after the key that asked for it. On a busy
machine, a key that is sent at once goes to the wrong place.
"""

import time
from typing import NamedTuple

import pytest
from textual import events

from tests.cluster.needs import until
from tests.tui.runs import text_of


class Place(NamedTuple):
    screen: str
    focus: str | None  # A selector. None where the screen itself takes the keys.
    footer: str  # A real terminal shows the focus only by the keys in its footer.


HOSTS = Place("PickerScreen", "HostList", "space tick")
COMMAND = Place("PickerScreen", "#command", "enter plan and checks")
SETUP = Place("PickerScreen", "#setup", "enter plan and checks")
SAVED_JOB = Place("PickerScreen", "#job", "space choose")
MENU = Place("PickerScreen", "SelectOverlay", "")
RECENT_RUNS = Place("PickerScreen", "RecentRuns", "enter attach")
PROMPT = Place("Prompt", "Input", "enter accept")
NOTICE = Place("Notice", None, "esc back")
CONFIRMATION = Place("Confirmation", None, "enter start")
REVIEW = Place("ReviewDialog", None, "enter launch")
TRUST = Place("TrustDialog", None, "y agree")
LOGIN = Place("QuestionDialog", "Input", "don't answer")
RUN = Place("RunScreen", None, "q detach")
RETRY = Place("RetryDialog", None, "r start")
RETRY_FORM = Place("RetryForm", "Input", "enter accept")
RESTART = Place("RestartDialog", None, "start it again")


async def waits_for(pilot, condition, wanted):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        await pilot.pause(0.02)
        if condition():
            return
    app = pilot.app
    pytest.fail(f"wanted {wanted}, but {app.focused} in {app.screen} has focus:\n{text_of(app)}")


async def sees(pilot, *present, absent=()):
    def is_shown():
        text = text_of(pilot.app)
        return all(part in text for part in present) and not any(part in text for part in absent)

    await waits_for(pilot, is_shown, f"{present} without {absent}")
    return text_of(pilot.app)


async def _arrives(pilot, place):
    def has_focus():
        screen = pilot.app.screen
        if type(screen).__name__ != place.screen or not screen.is_mounted:
            return False
        return not place.focus or screen.focused in screen.query(place.focus)

    await waits_for(pilot, has_focus, place)


async def press(pilot, place, *keys):
    for key in keys:
        await _arrives(pilot, place)
        await pilot.press(key)


async def paste(pilot, place, text):
    await _arrives(pilot, place)
    pilot.app.post_message(events.Paste(text))


async def click(pilot, row, part):
    lines = (await sees(pilot, row)).split("\n")
    y = next(y for y, line in enumerate(lines) if row in line)
    await pilot.click(offset=(lines[y].index(part), y))


def send(terminal, place, *keys, line=None):
    """As `press`, on a real terminal. A `line` is typed after the keys, and ended with Enter."""

    def has_focus():
        return place.footer in terminal.text().rstrip().rpartition("\n")[2]

    for key in (*keys, *[None] * bool(line)):
        until(has_focus, lambda: f"{place} in\n{terminal.text()}")
        terminal.press(key) if key else terminal.type(line)
