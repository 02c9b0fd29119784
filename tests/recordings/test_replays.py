"""The diagnosis of real runs, replayed. `python -m tests.recordings` records them again."""

import lzma
import re

import pytest

from tests.benchmarks.jobs.cases import FAULTS, PAUSES
from tests.recordings.cases import RECORDED
from tests.recordings.replay import RUNS, Replay, path_of

PLACE_AND_SOURCE = re.compile(r"(\w+\.py:\d+).*\n    (.*)")


def recorded(cases):
    return pytest.mark.parametrize(("backend", "name"), [r for r in RECORDED if r[1] in cases])


def places_then(case, finding):
    """The jobs may have been edited since. The evidence shows what each line was."""
    shown = [pair for item in finding.evidence for pair in PLACE_AND_SOURCE.findall(item.text)]
    places = [place for place, source in shown if any(line in source for line in case.lines)]
    return places or case.places()


@recorded(FAULTS)
def test_a_fault_is_the_root_cause_and_no_other_rank_is_ever_blamed(backend, name):
    case, replay = FAULTS[name], Replay(name, backend)
    cause = replay.final[0]
    assert not case.lacks(cause.to_json(), places_then(case, cause)), cause
    alarms = [finding for finding in replay.raised if finding.severity != "info"]
    assert {rank for finding in alarms for rank in finding.ranks} <= set(case.ranks), alarms
    assert alarms or "rank-busy" in case.kinds


@recorded(PAUSES)
def test_a_healthy_job_gets_no_warning_and_ends_with_no_finding(backend, name):
    case, replay = PAUSES[name], Replay(name, backend)
    assert [finding for finding in replay.raised if finding.severity != "info"] == []
    assert replay.final == []
    assert {replay.diagnosis.rank_state(rank) for rank in range(4)} == {"succeeded"}
    assert all(words in str(replay.raised) for words in case.shows)
    if case.kinds:
        assert {finding.kind for finding in replay.raised}.intersection(case.kinds)
    else:
        assert replay.longest_pause > 5  # Long enough for a warning, had it been a hang.


@pytest.mark.parametrize(("backend", "name"), RECORDED)
def test_summaries_lead_to_the_same_findings_in_about_the_same_time(backend, name):
    whole, summed = Replay(name, backend), Replay(name, backend, as_large_job=True)

    def verdicts(findings):
        return {(f.kind, f.severity, f.ranks) for f in findings if f.severity != "info"}

    assert verdicts(summed.raised) == verdicts(whole.raised)
    assert verdicts(summed.final) == verdicts(whole.final)
    for kind, _, _ in verdicts(whole.raised):
        assert summed.raised_at[kind] <= whole.raised_at[kind] + 3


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
    assert set(RUNS.glob("*/*")) - set(RUNS.glob("slow/*")) == {
        path_of(name, backend) for backend, name in RECORDED
    }
    for path in RUNS.glob("*/*"):
        text = lzma.decompress(path.read_bytes()).decode()
        assert not re.findall(r"(?<![\w.])/(?:home|opt|root|tmp|var|work)/[\w/.-]*", text), path
