"""The diagnosis of real runs, replayed. `python -m tests.recordings` records them again."""

import lzma
import re

import pytest

from tests.recordings.cases import CASES, FAULTS, HEALTHY
from tests.recordings.replay import RUNS, Replay, path_of

PLACE_AND_SOURCE = re.compile(r"(\w+\.py:\d+).*\n    (.*)")


def named_lines(finding):
    """The source of each line that the summary names, as the evidence shows it."""
    shown = (pair for item in finding.evidence for pair in PLACE_AND_SOURCE.findall(item.text))
    return [source for place, source in shown if re.search(rf"{place}\b", finding.summary)]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_the_root_cause_and_no_other_rank_is_ever_blamed(name):
    case, replay = FAULTS[name], Replay(name)
    cause = replay.final[0]
    assert (cause.kind, cause.ranks, cause.fixes[0].id) == (case.kind, case.ranks, case.fix)
    if case.line:
        assert any(case.line in text for text in (*named_lines(cause), cause.summary)), cause
    assert "disable-p2p" not in [fix.id for fix in cause.fixes[1:]]
    alarms = [finding for finding in replay.raised if finding.severity != "info"]
    assert {rank for finding in alarms for rank in finding.ranks} == set(case.ranks), alarms


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_gets_no_warning_and_ends_with_no_finding(name):
    case, replay = HEALTHY[name], Replay(name)
    assert [finding for finding in replay.raised if finding.severity != "info"] == []
    assert replay.final == []
    assert {replay.diagnosis.rank_state(rank) for rank in range(4)} == {"succeeded"}
    if case.kind:
        assert case.kind in {finding.kind for finding in replay.raised}
    else:
        assert replay.longest_pause > 5  # Long enough for a warning, had it been a hang.


def test_a_hang_becomes_an_error_at_the_limit_that_the_user_gave():
    assert {finding.severity for finding in Replay("sleeps").raised} == {"warning"}
    assert Replay("sleeps", stall_after=6).final[0].severity == "error"


def test_the_ranks_that_wait_or_lose_a_peer_are_affected():
    for name in ("sleeps", "stray_barrier", "raises", "peers_time_out"):
        assert Replay(name).final[0].affected_ranks == (0, 1, 3), name


def test_a_straggler_is_the_rank_that_lags():
    assert {f.ranks for f in Replay("one_lags").raised if f.kind == "straggler"} == {(1,)}


def test_the_evidence_for_throttling_has_the_temperature():
    assert "91 °C" in Replay("throttled").final[0].evidence[0].text


def test_an_exception_that_a_rank_caught_before_it_exited_is_evidence():
    cause = Replay("swallows_an_exception").final[0]
    assert any(item.rank == 1 and "KeyError" in item.text for item in cause.evidence)


def test_each_recording_has_a_case_and_no_path_of_the_machine_that_made_it():
    assert set(RUNS.iterdir()) == set(map(path_of, CASES))
    for path in RUNS.iterdir():
        text = lzma.decompress(path.read_bytes()).decode()
        assert not re.findall(r"(?<![\w.])/(?:home|opt|root|tmp|var|work)/[\w/.-]*", text), path
