"""Real jobs that are slow, and their healthy twins. `tests.benchmarks.slow` records them."""

import pytest

from tests.benchmarks.jobs.slow.cases import CASES
from tests.recordings.replay import RUNS, Replay, path_of

SLOW = [name for name, case in CASES.items() if case.kind]
HEALTHY = [name for name in CASES if name not in SLOW]
HEALTHY += sorted({case.twin_of(name) for name, case in CASES.items() if case.mended})


@pytest.mark.parametrize("name", SLOW)
def test_a_slow_job_gets_its_finding_with_the_advice_that_mends_it(name):
    case, replay = CASES[name], Replay(name, "slow")
    *_, found = (each for each in replay.raised if each.kind == case.kind)
    assert all(words in found.summary for words in case.shows), found
    assert case.fix in (None, *(fix.id for fix in found.fixes))
    if case.mended:
        assert {each.kind for each in replay.raised if each.detector == "speed"} == {case.kind}
        assert found in replay.final


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_gets_no_finding_about_its_speed(name):
    assert [each for each in Replay(name, "slow").raised if each.detector == "speed"] == []


def test_each_recording_has_a_case():
    assert set(RUNS.glob("slow/*")) == {path_of(name, "slow") for name in SLOW + HEALTHY}
