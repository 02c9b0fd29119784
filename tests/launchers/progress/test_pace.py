import os

import pytest

from ranktop.launchers._progress.attempts import Curve, Training
from ranktop.launchers._store import records
from ranktop.tui._render.words import moment
from ranktop.tui._widgets.plots import training_plots
from tests.launchers.progress.test_reader import recording, state_of  # noqa: F401

BEGAN = 1_800_000_000


def follow(run, timed):
    """As supervisors that are replaced after each look."""
    for at, text in timed:
        run.prints(0, text)
        os.utime(run.folder.log(0, 0), (BEGAN + at, BEGAN + at))
        Training(state_of(run)).keep_stored(is_last=True)
    curve = Curve()
    curve.follow([Training(state_of(run))])
    return curve


def test_a_step_is_timed_by_the_lines_that_count_it(recording):  # noqa: F811
    lines = [(2 * n, f"step {10 * n} loss {1 / n}\n") for n in range(1, 5)]
    later = [(11, "saving\n"), (14, "step 45 loss 0.2\nstep 50 loss 0.1\n")]
    curve = follow(recording(), [(0, "Downloading:  50%|##| 5/10 [00:01<00:01]\n"), *lines, *later])
    assert [(p.step, p.value) for p in curve.step_times] == [
        (20, 0.2),
        (30, 0.2),
        (40, 0.2),
        (50, 0.6),
    ]
    assert [p.time - BEGAN for p in curve.points] == [2, 4, 6, 8, 11, 14]


def test_steps_are_timed_across_epochs(recording):  # noqa: F811
    timed = [(2 * n, f"epoch {n // 4} step {n % 4 * 5 + 5}/20 loss {9 - n}\n") for n in range(8)]
    points = follow(recording(), timed).step_times
    assert [(p.step, p.value) for p in points] == [(5 * n, 0.4) for n in range(2, 9)]


def test_a_log_that_was_read_at_once_has_no_times(recording):  # noqa: F811
    curve = follow(recording(), [(5, "step 1 loss 2.0\nstep 2 loss 1.0\n")])
    assert [p.time for p in curve.points] == [0, 0] and not curve.step_times


def test_a_long_run_keeps_its_whole_pace_in_few_marks(recording):  # noqa: F811
    log = Training(state_of(recording()))._log
    for step in range(1, 3001):
        log.reader.take(f"step {step} loss {1 / step}")
        log.pace.note(log.reader, 2 * step + 2 * max(0, step - 2000))
    times = list(log.pace.step_times())
    assert 150 < len(times) <= 400 and times[0][0].step < 50
    assert {took for mark, took in times if not 2000 < mark.step < 2050} == {2, 4}
    assert log.pace.time_of(1000) == pytest.approx(2000)


@pytest.mark.parametrize("by_time", [True, False])
def test_the_step_time_is_plotted_beside_the_loss(recording, by_time):  # noqa: F811
    curve = follow(recording(), [(2 * n, f"step {10 * n} loss {1 / n}\n") for n in range(1, 9)])
    title, top, *_, labels, _ = (row.plain for row in training_plots(curve, by_time, (80, 12)))
    axis, last = ("time", moment(BEGAN + 16)[-8:]) if by_time else ("step", "80")
    assert title.split("  ")[0] == f"loss by {axis}" and f"step time by {axis}" in title
    assert " 1┤" in top and "200 ms┤" in top and labels.count(last) == 2


def test_a_log_without_steps_has_the_hooks_step_time(recording):  # noqa: F811
    run = recording()
    run.journal.add(records.Load("gpu0", None, (records.RankLoad(0, 1, 1, (), step_seconds=0.3),)))
    curve = follow(run, [(2 * n, f"loss {1 / n}\n") for n in range(1, 4)])
    assert [(p.value, p.time - BEGAN) for p in curve.step_times] == [(0.3, 2), (0.3, 4), (0.3, 6)]
