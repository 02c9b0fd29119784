"""Keys that were meant for another window, and text of several lines that is pasted."""

import shlex
import time

import pytest
from textual import events

from ranktop.launchers._store import records
from ranktop.tui._app import RanktopApp
from ranktop.tui._dialogs.typed_keys import PAUSE, Typing
from ranktop.tui._picker.app import PickerApp
from ranktop.tui._picker.last_choices import Choices
from tests.tui.driver import (
    COMMAND,
    HOSTS,
    RESTART,
    RETRY,
    RETRY_FORM,
    RUN,
    SETUP,
    paste,
    press,
    sees,
)
from tests.tui.picker.test_picker import home  # noqa: F401


async def types(pilot, line):
    """As one burst, however slow this machine is."""
    began = time.monotonic()
    for character in line:
        key = events.Key("enter" if character == "\n" else character, character)
        key.time = began
        pilot.app.post_message(key)
        await pilot.pause()


def is_untouched(run):
    return not run.folder.stop_requested() and len(run.run.attempts()) == 1


@pytest.mark.parametrize(
    ("keys", "agrees"),
    [("y", True), ("xy", True), ("y\n", True), ("r\ny", True), ("xy\n", False), ("sexy", False),
     ("xylo", False), ("r\nyarn", False)],
)  # fmt: skip
def test_a_lone_y(keys, agrees):
    typing = Typing()
    typing.add("a", 10)
    for key in keys:
        typing.add(key, 20)
    assert typing.ends_in_a_lone_y() == agrees


@pytest.mark.parametrize("word", ["exit", "user", "error", "sorry", "sexy"])
async def test_a_word_and_enter_leave_a_healthy_job_alone(recording, word):
    run = recording(1, 2)
    async with RanktopApp(run.run).run_test() as pilot:
        await sees(pilot, "running")
        await types(pilot, f"{word}\n")
        await pilot.pause(PAUSE * 1.2 if word.endswith("y") else 0)
    assert is_untouched(run)


async def test_a_healthy_job_is_restarted_by_y_and_a_hung_one_by_enter(recording):
    run = recording(1, 2)
    async with RanktopApp(run.run).run_test() as pilot:
        await press(pilot, RUN, "r")
        await press(pilot, RETRY, "enter")
        await sees(pilot, "neither failed nor hung")
        assert is_untouched(run)
        await press(pilot, RESTART, "n")
        await press(pilot, RETRY, "escape")
        run.blames(1, "rank-stalled", "Rank 1 has stalled", "")
        await sees(pilot, "Rank 1 has stalled")
        await press(pilot, RUN, "r")
        await press(pilot, RETRY, "enter")
        await sees(pilot, "attempt 2")
    run = recording(1, 2)
    async with RanktopApp(run.run).run_test() as pilot:
        await press(pilot, RUN, "r")
        await press(pilot, RETRY, "enter")
        await press(pilot, RESTART, "y")
        await sees(pilot, "attempt 2")


LINES = (
    """--lr 0.1 \\\r  --note 'a\r# b' \\ \r  --tag "x \\\ry"\r# It's the last.\r--resume # now\r"""
)
WORDS = ["--lr", "0.1", "--note", "a\n# b", "--tag", "x y", "--resume"]


async def test_the_retry_form_keeps_every_pasted_line(recording):
    run = recording(1, 2)
    run.journal.add(records.End("failed", None))
    async with RanktopApp(run.run).run_test() as pilot:
        await press(pilot, RUN, "r")
        await press(pilot, RETRY, "e")
        await press(pilot, RETRY_FORM, *["tab"] * 4)
        await paste(pilot, RETRY_FORM, LINES)
        await sees(pilot, "--resume")
        await press(pilot, RETRY_FORM, "enter")
        await sees(pilot, "In all")
        await press(pilot, RETRY, "enter")
        await sees(pilot, "attempt 2")
    assert list(run.run.latest().job.command[3:]) == WORDS


async def test_the_picker_keeps_every_pasted_line():
    app = PickerApp(Choices())
    async with app.run_test() as pilot:
        await press(pilot, HOSTS, "tab")
        await paste(pilot, COMMAND, f"train.py \\\n{LINES}")
        await sees(pilot, "--resume")
        app.screen.query_one("#setup").focus()
        await paste(pilot, SETUP, "a # one\nb\n")
        await sees(pilot, "a # one⏎b")
        form = app.choices.form
    assert (shlex.split(form.command), form.setup) == (["train.py", *WORDS], "a # one\nb")
