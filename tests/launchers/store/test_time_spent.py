"""A run's wall time is divided with nothing left over, whoever reads it and when."""

import json
from contextlib import closing

import pytest
from msgspec.structs import replace

from ranktop.launchers._client import time_spent
from ranktop.launchers._spec.job import Job
from ranktop.launchers._store import records
from ranktop.launchers._store.folder import Request, RunFolder
from ranktop.launchers._store.journal import Journal
from ranktop.launchers._store.recorder import Recorder
from ranktop.launchers._store.state import AttemptState
from ranktop.probes._findings import Finding
from ranktop.probes._observations import Progress, RankReading, Readings, Timing
from ranktop.tui._cli.viewing.status import summary
from ranktop.tui._render.report import report
from ranktop.tui._render.side_by_side import side_by_side

HOUR = 3600
JOB = Job(("train.py",), "/p")
BEGIN = records.Run(None, JOB.command, ("a",), None, None, ())
PLAN = records.Plan("direct", 2, nodes=(records.PlannedNode("a", (0, 1), gpus=(0, 1, 2, 3)),))
RANKS = [records.Rank(rank, "a", "running", 7, None, None) for rank in (0, 1)]
END = records.End("failed", None)


def loads(still_for=0, gpus=True):
    each = (records.RankLoad(r, 1, 1, (r,) * gpus, 5, still_for + r) for r in (0, 1))
    return records.Load("a", None, tuple(each))


def hang(status="open", kind="rank-stalled"):
    finding = Finding(id=kind, kind=kind, summary="", detector="stalls", status=status)
    return records.FindingRecord.of(finding, 0)


def slurm(state, job="7"):
    return records.Allocation(job, state, None, None)


def write(attempt, *timed):
    with closing(Journal(attempt, 1)) as journal:
        for at, *each in timed:
            journal.add(*(replace(record, time=1e9 + at) for record in each))
    return AttemptState.load(attempt)


@pytest.fixture
def run(tmp_path):
    return RunFolder.create(JOB, root=tmp_path)


def seconds(state):
    return {part: took for part, took in time_spent.up_to(state).seconds.items() if took}


def test_a_stall_counts_from_the_last_move_until_the_ranks_are_gone(run):
    write(run.latest(), (0, BEGIN), (1, slurm("pending")), (61, slurm("running")), (70, PLAN))
    write(run.latest(), (70, *RANKS), (110, loads(10), hang()), (130, hang("resolved")))
    state = write(
        run.latest(),
        (150, hang(kind="rank-busy")),
        (260, loads(60), hang()),
        (270, records.Stopping("failure")),
        (271, hang("resolved")),
        (300, END),
    )
    expected = {"queued": 60, "starting": 10, "running": 100, "stalled": 130}
    assert seconds(state) == expected and sum(expected.values()) == state.elapsed(0)
    assert time_spent.up_to(state).gpu_hours_lost == pytest.approx(4 * 140 / HOUR)
    state.folder.snapshot.unlink()
    assert seconds(AttemptState.load(state.folder)) == expected


def test_a_snapshot_of_an_earlier_release_is_divided_too(run):
    timed = ((0, BEGIN, slurm("pending")), (60, slurm("running")), (70, PLAN), (90, hang()))
    folder = write(run.latest(), *timed, (100, END)).folder
    stored = json.loads(folder.snapshot.read_text())
    del stored["timeline"]
    folder.snapshot.write_text(json.dumps(stored))
    expected = {"queued": 60, "starting": 10, "running": 20, "stalled": 10}
    assert seconds(AttemptState.load(folder)) == expected


def test_the_ranks_are_starting_until_their_first_backward_pass(run, monkeypatch):
    write(run.latest(), (0, BEGIN), (10, PLAN, *RANKS))
    reading = RankReading(0, progress=Progress(timing=Timing(seconds=30)))
    with closing(Journal(run.latest(), 1)) as journal:
        for now in (100, 200):
            monkeypatch.setattr(time_spent.time, "time", lambda now=now: 1e9 + now)
            Recorder(journal, "a").add_readings(Readings(ranks=(reading,)))
        assert seconds(journal.state) == {"starting": 70, "running": 130}


def test_a_live_attempt_counts_until_now(run, monkeypatch):
    state = write(run.latest(), (0, BEGIN), (5, records.GpuChoice("waiting", {}, "in use")))
    monkeypatch.setattr(time_spent.time, "time", lambda: 1e9 + 50)
    assert seconds(state) == {"starting": 5, "queued": 45}
    assert time_spent.up_to(state).gpu_hours_lost is None


@pytest.mark.parametrize(
    ("by", "jobs", "lost"),
    [
        ("restart", "", 2),
        ("user", "", 0),
        ("user", "77", 4),
        ("restart", "78", 0),
        ("requeue", "77", 0),
    ],
)
def test_the_time_between_attempts_loses_only_the_gpus_that_were_kept(run, by, jobs, lost):
    held = [[slurm("running", job)] for job in jobs] or [[], []]
    first = write(run.latest(), (0, BEGIN, *held[0], PLAN, *RANKS, loads()), (HOUR, END))
    attempt = run.add_attempt(2, Request(JOB, by=by))
    last = write(attempt, (2 * HOUR, BEGIN, *held[1], PLAN, *RANKS, loads()), (3 * HOUR, END))
    facts = summary(last)
    assert facts["time_spent"] == {
        "queued": 0, "starting": 0, "running": 2 * HOUR, "stalled": 0, "between_attempts": HOUR,
    }  # fmt: skip
    assert facts["gpu_hours_lost"] == lost
    said = "running 2:00:00, between attempts 1:00:00" + f"; {lost}.00 GPU-hours lost" * bool(lost)
    assert side_by_side([first, last], 120)[-1] == f"In all: {said}"
    assert f"**Time:** {said}." in report([first, last], last)


def test_a_job_that_uses_none_of_a_hosts_gpus_loses_none(run):
    state = write(run.latest(), (0, BEGIN), (HOUR, PLAN, *RANKS, loads(gpus=False), END))
    assert summary(state)["gpu_hours_lost"] is None
