"""A loss that is not finite, in a live job and in its saved log."""

import pytest

from tests.probes.diagnosis.job import Job
from tests.probes.logs.lines import explain

FORMS = (
    "step {step} loss {loss}",
    "Epoch 2 | Iter {step}/900 | Train Loss: {loss} | lr 0.001",
    "iteration {step}/ 900 | lm loss: {loss} | grad norm: {loss} |",
    '{{"step": {step}, "train/loss": {loss}}}',
    "step={step} loss=tensor({loss}, grad_fn=<MeanBackward0>)",
    "step {step} \x1b[32mloss:\x1b[0m \x1b[1m{loss}\x1b[0m",
    "\rEpoch 2:   1%|#   | {step}/900 [00:02<03:00,  4.00it/s, v_num=0, train_loss={loss}]",
    "\x1b7\x1b[?7lEpoch 2/9 ━━━╸━━ {step}/900 0:00:01 • 0:00:07 loss: {loss}\x1b[J\x1b[?7h\x1b8",
    "step {step}\nloss: {loss}",
)


def log(first_bad, form=FORMS[0], bad="nan", last=40, good_again=99):
    losses = {n: bad if first_bad <= n < good_again else f"{9 / n:.3f}" for n in range(1, last + 1)}
    return [form.format(step=step, loss=loss) for step, loss in losses.items()]


def trainer(*rows):
    def bar(step):
        return f"\r {step}%|#  | {step}/100 [00:02<03:00,  4.00it/s]"

    return [
        f"{bar(n - 1)}\r   \r{{'loss': {loss}, 'grad_norm': {norm}, 'epoch': 0.1}}\n{bar(n)}"
        for n, (loss, norm) in enumerate(rows, 1)
    ]


def live(lines):
    job = Job()
    for line in "\n".join(lines).split("\n"):
        job.prints(0, line)
    return job.end()


def saved(lines):
    return [f for f in explain("\n".join(lines) + "\n") if f.kind == "loss-not-finite"]


each_way = pytest.mark.parametrize("read", [live, saved])


def losses(found):
    return [finding for finding in found if finding.kind == "loss-not-finite"]


@each_way
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bad", ["nan", "NaN", "-inf", "Infinity"])
def test_the_first_step_is_named(read, form, bad):
    (found,) = losses(read(log(7, form, bad)))
    assert f"{'NaN' if bad.lower() == 'nan' else 'infinite'} since step 7" in found.summary
    assert found.summary.endswith("it was 1.5") and found.severity == "warning"


@pytest.mark.parametrize("together", [1, 40])
def test_the_first_rank_is_named_whichever_log_comes_first(together):
    job = Job()
    for start in range(0, 40, together):
        for rank in range(4):
            job.prints(rank, "\n".join(log(7 if rank == 2 else 8)[start : start + together]))
    (found,) = job.findings()
    assert (found.ranks, found.affected_ranks, found.hosts) == ((2,), (0, 1, 3), ("b",))
    assert "since step 7, first on rank 2" in found.summary
    for rank in range(4):  # As after a return to a checkpoint.
        job.prints(rank, "step 5 loss 1.8")
    assert not job.findings()


@pytest.mark.parametrize("prefix", ["[rank{}]: ", "{}: ", "rank {} ", ""])
def test_the_ranks_in_one_saved_log_are_told_apart(prefix):
    logs = [[prefix.format(r) + line for line in log(7 if r == 2 else 8)] for r in range(4)]
    (found,) = saved([line for step in zip(*logs, strict=True) for line in step])
    assert found.ranks == ((2,) if prefix else ()) and "since step 7" in found.summary
    assert found.evidence[-1].line == 6 * 4 + 3


@each_way
@pytest.mark.parametrize("first", [(1.1, "nan"), ("'0'", "'nan'")])
def test_trainers_zero_beside_a_nan_norm_is_a_hidden_nan(read, first):
    rows = trainer((2.5, 1.0), (2.4, 1.0), first, *[(0.0, "nan")] * 4)
    (found,) = losses(read(["".join(rows)]))
    assert "since step 3" in found.summary and "logging_nan_inf_filter" in found.summary


def test_a_short_streak_counts_only_if_the_job_ends_in_it():
    job = Job()
    job.prints(1, "\n".join(log(7, last=8)))
    assert not job.findings()
    assert [finding.ranks for finding in losses(job.end())] == [(1,)]


def test_two_losses_that_are_far_apart_are_enough():
    job = Job()
    job.prints(1, "step 100 loss 2.5\nstep 200 loss nan\nstep 300 loss nan")
    assert "since step 200" in job.findings()[0].summary


@each_way
def test_frames_of_a_bar_share_one_line(read):
    (found,) = losses(read(["".join(log(7, FORMS[-2]))]))
    assert "since step 7 of epoch 2" in found.summary


@each_way
def test_a_scaler_that_never_gets_over_it_is_no_excuse(read):
    (found,) = losses(read(log(7, "step {step} loss {loss} scale 1024")))
    assert "since step 7" in found.summary


def test_a_scalers_skipped_steps_raise_nothing_at_any_moment():
    job = Job()
    for line in log(3, "step {step} loss {loss} scale 1024", good_again=12):
        job.prints(0, line)
        assert not job.findings()


@each_way
@pytest.mark.parametrize(
    "lines",
    [
        log(7, good_again=9),
        log(7, "step {step} loss 1.5 grad_norm {loss}"),
        log(1, "step {step} loss 1.5 (nan) best_loss={loss}", "inf"),
        log(1, "step {step} best_val_loss={loss}", "inf"),
        log(1, "step {step} scaled_loss {loss}", "inf"),
        log(1, "Validation step {step} loss {loss}"),
        log(1, "step {step} aux_loss {loss} loss 1.5"),
        log(1, "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: {loss}", "inf"),
        log(1, "iteration {step}/ 90 | loss scale: 512.0 | grad norm: {loss} |"),
        log(1, "step {step} loss info is in loss_nan.txt"),
        ["stop_loss: inf"] * 8,
        ["loss: inf"],
        ['    raise ValueError("the loss is nan")'] * 8,
        ["Epoch 0:   0%|  | 0/90 [00:00<?, ?it/s, loss=nan, v_num=0]"] * 8,
        ["".join(trainer(*[(2.5, "nan")] * 30))],
        ["".join(trainer(*[(0.0, 0.0)] * 30))],
    ],
    ids=lambda lines: lines[-1][:40],
)
def test_a_healthy_log_has_none(read, lines):
    assert not losses(read(lines))


@each_way
def test_an_earlier_launch_in_the_same_log_does_not_count(read):
    assert not losses(read([*log(7), *log(99)]))


def test_a_flood_does_not_hide_its_start_or_its_end():
    job = Job()
    job.prints(3, "\n".join(log(5000, last=20_000, good_again=10**6)))
    assert "since step 5,000" in job.findings()[0].summary
    job.prints(3, "\n".join(log(1, last=20_000, good_again=19_000)))
    assert not job.findings()
