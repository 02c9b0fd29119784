import math
import os

import pytest

from ranktop.launchers._progress.attempts import Training, curve_of, progress_of
from ranktop.launchers._progress.words import in_a_line
from ranktop.launchers._store import records
from ranktop.launchers._store.state import AttemptState
from tests.launchers.progress.trainers import LOGS, SAME, bar
from tests.tui.runs import Recording


@pytest.fixture
def recording(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKTOP_HOME", str(tmp_path))
    made = []
    yield lambda **settings: made.append(Recording(1, 2, **settings)) or made[-1]
    for run in made:
        run.journal.close()


def state_of(run):
    return AttemptState.load(run.folder)


def steps(first, last, form="step {n} loss {loss}\n"):
    return "".join(form.format(n=n, loss=1 / n) for n in range(first, last + 1))


@pytest.mark.parametrize("trainer", LOGS)
def test_only_the_trainings_own_numbers_are_shown(recording, trainer):
    run, right = recording(), None
    for text, expected in LOGS[trainer]:
        run.prints(0, text)
        Training(state_of(run)).keep_stored(is_last=True)  # Each goes on from the stored file.
        progress, right = progress_of(state_of(run)), right if expected is SAME else expected
        assert (progress.step, progress.total_steps, progress.loss) == right, text
    (run.folder.path / "progress.json").unlink()
    at_once = progress_of(state_of(run))
    assert (at_once.step, at_once.total_steps, at_once.loss) == right


@pytest.mark.parametrize(
    ("trainer", "lines", "words"),
    [
        ("Hugging Face Trainer", 7, "step 40/300, 30 s left, loss 2.75, eval loss 2.5, 4.00it/s"),
        ("Hugging Face Trainer", 99, "step 300/300, loss 2.75, eval loss 2.5, 4.00it/s"),
        (
            "Lightning with rich",
            2,
            "epoch 2, step 9/60, 5 s left in the epoch, loss 0.25, 9.00it/s",
        ),
        ("mmengine", 99, "epoch 3, step 20/400, 1 d 2 h left, loss 1.25"),
    ],
)
def test_progress_in_words(recording, trainer, lines, words):
    run = recording()
    run.prints(0, "".join(text for text, _ in LOGS[trainer][:lines]))
    assert in_a_line(progress_of(state_of(run))) == words


def test_the_time_left_is_estimated_if_the_log_has_none(recording):
    run = recording()
    for second, step in ((1000, 10), (1020, 20)):
        run.prints(0, f"step {step}/100 loss 1\n")
        os.utime(run.folder.log(0, 0), (second, second))
        Training(state_of(run)).keep_stored(is_last=True)
    assert "about 2 min 40 s left" in in_a_line(progress_of(state_of(run)))
    run.journal.add(records.End("failed", None))
    assert progress_of(state_of(run)).seconds_left is None


def test_the_last_stage_of_a_pipeline_has_the_loss(recording):
    run = recording()
    run.prints(0, steps(1, 4, "step: {n} loss: -1.0\n"))
    run.prints(1, steps(1, 4))
    assert progress_of(state_of(run)).loss == 0.25


def test_a_loss_that_is_no_number_is_null_in_json(recording):
    run = recording()
    run.prints(0, "step 1 loss 2\nstep 2 loss nan\nstep 3 loss nan\n")
    Training(state_of(run)).keep_stored(is_last=True)
    progress = progress_of(state_of(run))
    assert math.isnan(progress.loss)
    assert progress.to_json()["loss"] is None


def test_the_numbers_outlast_the_log(recording):
    run = recording()
    run.prints(0, steps(1, 4))
    run.journal.add(records.End("succeeded", None))
    progress_of(state_of(run))
    run.folder.log(0, 0).unlink()
    assert (progress_of(state_of(run)).step, len(curve_of([state_of(run)]))) == (4, 4)


def test_a_long_log_is_sampled_from_its_start_to_its_end(recording):
    run = recording()
    run.prints(0, steps(1, 100_000) + "tidying up\n" * 2000)
    points = curve_of([state_of(run)])
    assert points[0].step < 1000 and points[-1][1:3] == (100_000, 1e-5) and len(points) <= 1000
    assert all(point.value == 1 / point.step for point in points)


@pytest.mark.parametrize(
    ("second", "expected"), [((4, 7), [1, 2, 3, 4, 5, 6, 7]), ((1, 2), [1, 2, 3, 4, 5, 1, 2])]
)
def test_the_curve_goes_on_across_attempts(recording, second, expected):
    runs = [recording(), recording()]
    runs[0].prints(0, steps(1, 5))
    runs[1].prints(0, steps(*second))
    assert [point.step for point in curve_of([state_of(run) for run in runs])] == expected


def test_the_curve_counts_through_the_epochs(recording):
    run = recording()
    for epoch, step in ((1, 5), (1, 10), (2, 5), (3, 5)):
        run.prints(0, bar(step, 10, f"Epoch {epoch}: ", f", loss={epoch}.{step}"))
    assert [point.step for point in curve_of([state_of(run)])] == [5, 10, 15, 25]


def test_a_tables_loss_belongs_to_the_step_below_it(recording):
    run = recording()
    run.prints(0, steps(1, 2, "| loss | {loss} |\n| step | {n}0 |\n"))
    assert [point[1:3] for point in curve_of([state_of(run)])] == [(10, 1), (20, 0.5)]


@pytest.mark.parametrize(
    ("pattern", "line", "read"),
    [
        ("reward", "step 4/9 loss 2 best_reward=7 reward=1.5", ("reward", 4, 9, 1.5)),
        ("val/acc", "{'step': 4, 'val/acc': 0.75}", ("val/acc", 4, None, 0.75)),
        (
            "Round {step} of {total} ... got {gain}",
            "round  4 of 9: we got -2e1",
            ("gain", 4, 9, -20),
        ),
        ("mean\xa0gain", "step 4/9 mean gain: 3", ("mean\xa0gain", 4, 9, 3)),
        ("reward", "step 4/9 loss 2", ("reward", 4, 9, None)),
    ],
)
def test_a_pattern_names_the_jobs_own_metric(recording, pattern, line, read):
    run = recording(metric=pattern)
    run.prints(0, f"{line}\n")
    progress = progress_of(state_of(run))
    assert (progress.metric, progress.step, progress.total_steps, progress.loss) == read
