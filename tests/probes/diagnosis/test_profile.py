"""Folding, and the gain that a profile predicts, on made-up measurements."""

import random

import pytest
from msgspec.structs import replace

from ranktop.probes._diagnosis.profile import folding, losses
from ranktop.probes._diagnosis.profile.measured import Line, Measured, RankProfile
from ranktop.probes._diagnosis.slow import wording


def measured(pauses=(), **shares):
    spent = {part: 10 * share for part, share in shares.items()}
    lines = tuple(Line("/p/train.py", 7, "", part, seconds) for part, seconds in spent.items())
    return Measured("1", spent, lines, samples=400, step_seconds=0.5, pauses=pauses, is_done=True)


def by_chance(chance, **shares):
    """As 400 samples would find them."""
    drawn = chance.choices(list(shares), list(shares.values()), k=400)
    return measured(**{part: drawn.count(part) / 400 for part in shares})


def thousand_ranks():
    chance = random.Random(1)
    ranks = {rank: by_chance(chance, compute=0.5, communication=0.5) for rank in range(1024)}
    ranks[0] = by_chance(chance, compute=0.5, communication=0.25, checkpoint=0.25)
    ranks[700] = by_chance(chance, compute=0.7, communication=0.05, gc=0.25)
    return ranks | {r: by_chance(chance, compute=0.5, input=0.5) for r in range(40, 48)}


def found(*ranks):
    profiles = [RankProfile(rank, "n1", each) for rank, each in enumerate(ranks)]
    return [(f.kind, f.ranks, f.summary.split()[3]) for f in losses.findings(profiles)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("size", [2, 8, 1024])
def test_equal_ranks_are_one_group(size, seed):
    chance = random.Random(seed)
    ranks = {rank: by_chance(chance, compute=0.5, communication=0.5) for rank in range(size)}
    assert len(folding.folded(ranks)) == 1


def test_a_thousand_ranks_read_like_four():
    first, many, node, one = (group.ranks for group in folding.folded(thousand_ranks()))
    assert (first, len(many), node, one) == ((0,), 1014, tuple(range(40, 48)), (700,))


def test_a_healthy_job_has_no_finding():
    assert not found(*[measured(compute=0.8, communication=0.13, input=0.05, gc=0.02)] * 4)


def test_the_largest_loss_comes_first():
    each = measured(compute=0.3, input=0.25, checkpoint=0.45)
    assert found(each, each) == [("slow-checkpoint", (0, 1), "45%"), ("slow-input", (0, 1), "25%")]


def test_the_runs_own_findings_take_their_place_by_size():
    starved = wording.finding(wording.Loss("cpu", 0.4, (0,)), {0: "n1"})
    rank = RankProfile(0, "n1", measured(compute=0.3, input=0.25, checkpoint=0.45))
    kinds = [finding.kind for finding in losses.findings([rank], [starved])]
    assert kinds == ["slow-checkpoint", "cpu-starved", "slow-input"]


def test_one_ranks_loss_is_the_jobs():
    waits = measured(compute=0.4, communication=0.6)
    slow = measured(compute=0.4, communication=0.1, input=0.5)
    assert found(waits, slow, waits) == [("slow-input", (1,), "50%")]


def test_a_loss_behind_a_slower_rank_gains_nothing():
    assert not found(measured(compute=0.6, input=0.4), measured(compute=1))


def test_a_rank_that_computes_longer_is_a_straggler():
    waits = measured(compute=0.5, communication=0.5)
    assert found(waits, waits, measured(compute=0.9, communication=0.1)) == [
        ("straggler", (2,), "40%")
    ]


def test_a_wait_that_looks_like_compute_is_still_gained():
    assert found(measured(unsplit=1), measured(unsplit=0.4, input=0.6)) == [
        ("slow-input", (1,), "60%")
    ]


@pytest.mark.parametrize(("apart", "losses"), [(0, []), (1, [("gc-pauses", (0, 1, 2, 3), "24%")])])
def test_pauses_add_up_only_if_the_ranks_make_them_in_turn(apart, losses):
    def rank(number):
        pauses = tuple(("gc", 10 * turn + apart * number, 0.2) for turn in range(3))
        return measured(pauses, compute=0.7, communication=0.24, gc=0.06)

    assert found(*map(rank, range(4))) == losses


def test_a_job_that_makes_no_steps_loses_time_only_in_a_dataloader():
    def starting(has_workers=None, **shares):
        return replace(measured(**shares), step_seconds=None, has_workers=has_workers)

    assert not found(*[starting(other=0.5, gc=0.2, input=0.3)] * 2)
    assert not found(starting(other=1), starting(communication=1))
    assert found(starting(False, compute=0.5, input=0.5)) == [("slow-input", (0,), "50%")]
