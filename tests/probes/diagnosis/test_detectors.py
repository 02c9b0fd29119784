"""What the engine needs from every detector. A new detector needs a fault in FAULTS."""

from itertools import product

import pytest
from msgspec.structs import replace

from ranktop.probes._diagnosis.engine import Diagnosis
from ranktop.probes._findings import Finding
from ranktop.probes._kinds import KINDS
from ranktop.probes._observations import Counts, Pause, Unsynced
from tests.probes.diagnosis.gpu_job import GpuJob, of_rank
from tests.probes.diagnosis.job import Job
from tests.probes.diagnosis.test_speed import Training
from tests.probes.diagnosis.test_stalls import rank_2_at, still


def stall(is_wrong):
    job = Job()
    job.read(*rank_2_at(9 if is_wrong else 0))
    return job, lambda: job.read(*rank_2_at(0))


def shared_gpu(is_wrong):
    job, apart = GpuJob(), ([of_rank(0)], [of_rank(1)])
    job.read(*([[of_rank(0), of_rank(1)]] if is_wrong else apart))
    return job, lambda: job.read(*apart)


def at_breakpoint(is_wrong):
    job = Job()
    job.read(*rank_2_at(900 if is_wrong else 0), pauses=[Pause(102, 2)] * is_wrong)
    # The time that the others have waited must not count as a stall afterwards.
    return job, lambda: job.read(*rank_2_at(901))


def unsynced(is_wrong):
    def read(unsynced):
        counts = Counts(101, 100, unsynced)
        return job.read(*(still(rank, 0, (), {"0": 3}, counts=counts) for rank in range(4)))

    job = Job()
    read(Unsynced(100, True) if is_wrong else None)
    return job, lambda: read(None)


def slow_input(is_wrong):
    job = Training()
    job.train(60, input=0.1 if is_wrong else 0)
    return job, lambda: job.train(90)


# Each returns a job with or without the fault, and a function that ends the fault.
FAULTS = {
    "stalls": stall,
    "gpus": shared_gpu,
    "breakpoints": at_breakpoint,
    "gradients": unsynced,
    "speed": slow_input,
}
each_detector = pytest.mark.parametrize("name", [each.name for each in Diagnosis([]).detectors])


def detector_of(job, name):
    (detector,) = (each for each in job.diagnosis.detectors if each.name == name)
    return detector


@each_detector
def test_it_finds_nothing_in_a_healthy_job_or_before_any_reading(name):
    for job in (Job(), FAULTS[name](False)[0]):
        detector, facts = detector_of(job, name), job.diagnosis.facts
        assert detector.findings(facts, job.now) == detector.final(facts, job.now, []) == []


@each_detector
def test_its_finding_stays_the_same_until_the_fault_ends_and_is_then_resolved(name):
    job, end_fault = FAULTS[name](True)
    (found,) = job.findings()
    assert (found.detector, found.kind in KINDS, bool(found.fixes)) == (name, True, True)
    assert job.findings() == [found]
    end_fault()
    assert job.diagnosis.conclude(job.now) == [replace(found, status="resolved")]


@each_detector
def test_a_later_supervisor_keeps_its_finding_through_a_stop_without_any_reading(name):
    job, _ = FAULTS[name](True)
    known = job.findings()
    later = Diagnosis(list(job.diagnosis.facts.nodes.values()), hook=False, known=known)
    later.observe_stop_request()
    later.observe_end()
    assert later.conclude(0) == known


@each_detector
def test_it_keeps_the_id_and_ranks_of_a_finding_that_it_enriches(name):
    job, _ = FAULTS[name](True)
    for kind, ranks in product([*KINDS, "of-a-site"], [(), (0,), (99,)]):
        finding = Finding(id="other", kind=kind, ranks=ranks, summary="")
        enriched = detector_of(job, name).enrich(job.diagnosis.facts, finding)
        assert (enriched.id, enriched.ranks) == ("other", ranks)
