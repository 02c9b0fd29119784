"""A profile in a rank, on a made-up clock."""

import threading
from types import SimpleNamespace

import pytest

from ranktop.probes._node.inrank.profiling import profile, trace
from ranktop.probes._node.inrank.training import engine
from ranktop.probes._node.inrank.training.steps import Steps


class Rank:
    def __init__(self, monkeypatch):
        self.steps, self.now, self.part = Steps(), 1.0, "other"
        monkeypatch.setattr(profile.COUNTS, "steps", self.steps)
        monkeypatch.setattr(engine, "LISTENERS", [])
        monkeypatch.setattr(profile, "OPEN", traces := [])
        monkeypatch.setattr(trace, "OPEN", traces)
        monkeypatch.setattr(profile, "monotonic", lambda: self.now)
        monkeypatch.setattr(trace, "now", lambda: self.now)
        monkeypatch.setattr(profile, "part_of", lambda places: self.part)
        monkeypatch.setattr(profile.COLLECTOR, "start", lambda: None)
        self.profile = None

    def begins(self, seconds):
        if self.profile:
            self.profile.close()
        self.profile = profile.Profile("id", seconds, threading.get_ident())

    def spends(self, seconds, part, trains=True, is_asked=True):
        self.part, until = part, self.now + seconds
        while self.now < until:
            self.now += self.profile.gap if self.profile else 0.1
            if trains:
                self.steps.on_pass(self.now, True)
            if self.profile:
                self.profile.on_wakeup()
                if is_asked and self.profile.is_sampling and self.now % 1 < 0.05:
                    self.profile.answer({})


@pytest.fixture
def rank(monkeypatch):
    return Rank(monkeypatch)


def test_a_profile_begins_anew_when_the_training_does(rank):
    rank.begins(10)
    rank.spends(6, "input", trains=False)
    rank.spends(11, "compute")
    answer = rank.profile.answer({})
    assert answer["is_done"] and answer["spent"] == {"compute": pytest.approx(10, abs=0.1)}


def test_a_job_that_never_trains_is_profiled_for_the_given_time(rank):
    rank.begins(10)
    rank.spends(11, "input", trains=False)
    assert rank.profile.answer({})["spent"] == {"input": pytest.approx(10, abs=0.1)}


def test_sampling_ends_once_nobody_asks(rank):
    rank.begins(3600)
    rank.spends(45, "compute")
    assert rank.profile.is_sampling
    rank.spends(45, "compute", is_asked=False)
    assert not rank.profile.is_sampling and not engine.LISTENERS


def test_a_recording_is_stopped_in_an_evaluation_although_a_new_profile_has_begun(rank):
    rank.spends(1, "compute")
    rank.begins(1)
    rank.spends(2, "compute")
    rank.profile.answer({"folder": "unused", "trace": [0, 3, 60]})
    recording, stops = rank.profile._trace, []
    recording.state, recording._profiler = {"state": "recording"}, SimpleNamespace()
    recording._stop_on_main_thread = lambda: stops.append(recording._end("done", ""))
    rank.begins(1)
    rank.spends(60, "compute", trains=False)
    assert len(stops) == 1
