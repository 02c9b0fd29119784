"""GPUs that are taken, full, broken or slow."""

import pytest

from ranktop.probes._devices import GpuProcess, Xid
from ranktop.probes._observations import Exited
from tests.probes.diagnosis.gpu_job import GIB, GpuJob, of_rank, of_the_host

APART = ([of_rank(0)], [of_rank(1)])
OTHER_PROCESS = GpuProcess(7, 60 * GIB, command="python serve.py", user="ann")
FULL = {
    "name": "OutOfMemoryError",
    "message": "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
    "79.15 GiB of which 1.02 GiB is free.",
}


def texts(finding):
    return "\n".join(item.text for item in finding.evidence)


def test_another_process_is_named_until_it_leaves():
    job = GpuJob(gpus=4)
    (found,) = job.read([of_rank(0), OTHER_PROCESS], [of_rank(1)], [OTHER_PROCESS])
    assert (found.kind, found.severity, found.ranks) == ("gpu-occupied", "warning", (0,))
    assert all(part in found.summary for part in ("pid 7", "serve.py", "ann"))
    assert found.fixes[0].env == {"a": {"CUDA_VISIBLE_DEVICES": "GPU-a1,GPU-a3"}}
    assert job.read(*APART) == []


def test_a_pid_that_matches_no_rank_is_another_process_only_if_it_came_first():
    processes = ([of_the_host(0, 70)], [of_the_host(1, 70)])
    assert GpuJob().read(*processes) == []
    (found,) = GpuJob(before={"processes": (of_the_host(0, 70),)}).read(*processes)
    assert (found.kind, found.confidence) == ("gpu-occupied", "likely")


@pytest.mark.parametrize(
    "process", [GpuProcess(7, 60 * GIB, is_ours=True), GpuProcess(7, GIB // 2, command="viewer")]
)
def test_the_jobs_own_helper_and_a_small_neighbour_are_nothing(process):
    assert GpuJob().read([of_rank(0), process], [of_rank(1)]) == []


def test_another_process_on_another_gpu_or_mig_instance_is_nothing():
    assert GpuJob(gpus=3).read(*APART, [OTHER_PROCESS]) == []
    neighbour = GpuProcess(7, 30 * GIB, "MIG-2", command="python")
    assert GpuJob().read([of_rank(0, instance="MIG-1"), neighbour], [of_rank(1)]) == []


def test_out_of_memory_names_who_held_it_while_the_rank_lived():
    job = GpuJob()
    job.read([of_rank(0, 19), OTHER_PROCESS], [of_rank(1)])
    job.raises(0, **FULL)
    cause = job.read([], [of_rank(1)])[0]
    assert cause.kind == "gpu-out-of-memory"
    assert "serve.py" in cause.summary and "60 GiB" in cause.summary
    assert "19 GiB" in texts(cause)
    assert cause.fixes[0].id == "free-gpu"


def test_out_of_memory_before_any_reading_names_who_was_there_at_the_launch():
    cause = GpuJob(before={"processes": (OTHER_PROCESS,)}).raises(0, **FULL)[0]
    assert "serve.py" in cause.summary


def test_out_of_memory_on_a_shared_gpu_is_fixed_by_separating_the_ranks():
    job = GpuJob()
    job.read([of_rank(0, 40), of_rank(1, 39)])
    cause = job.raises(0, **FULL)[0]
    assert (cause.kind, cause.fixes[0].id) == ("gpu-out-of-memory", "one-gpu-per-rank")
    assert "rank 1" in cause.summary


@pytest.mark.parametrize(
    ("code", "severities"),
    [(48, ["error"]), (79, ["error"]), (63, ["warning"]), (999, ["warning"]), (13, []), (45, [])],
)
def test_only_the_xids_of_the_hardware_are_faults(code, severities):
    job = GpuJob()
    job.diagnosis.observe("a", Xid(0, 1, code))
    found = job.read(*APART)
    assert [(f.severity, f.ranks) for f in found] == [(severity, (1,)) for severity in severities]


def test_an_xid_of_the_program_is_evidence_for_its_cuda_error():
    job = GpuJob()
    job.diagnosis.observe("a", Xid(0, 1, 31))
    (cause,) = job.raises(1, message="CUDA error: an illegal memory access was encountered")
    assert cause.kind == "cuda-error"
    assert "Xid 31 on GPU 1" in texts(cause)


def test_a_fault_of_a_gpu_that_no_rank_uses_is_no_error():
    for env, severities in (({}, ["warning"]), ({"CUDA_VISIBLE_DEVICES": "0,1"}, [])):
        job = GpuJob(gpus=3, env=env)
        job.diagnosis.observe("a", Xid(0, 2, 79))
        assert [found.severity for found in job.read(*APART)] == severities


def test_a_fault_that_the_ranks_outlive_is_no_longer_an_error():
    for finishes in (True, False):
        job = GpuJob()
        job.diagnosis.observe("a", Xid(0, 0, 94))
        assert job.read(*APART)[0].severity == "error"
        if finishes:
            job.diagnosis.observe("a", Exited(3, 0, 0))
        assert job.read(*APART, seconds=1 if finishes else 130)[0].severity == "warning"


def test_only_new_ecc_errors_are_an_error_even_if_they_show_after_the_death():
    job = GpuJob(before={"ecc_errors": 2})
    assert job.read(*APART, state={"ecc_errors": 2})[0].severity == "warning"
    job.raises(0, name="ValueError")
    cause = job.read(state={"ecc_errors": 3}, seconds=1)[0]
    assert (cause.kind, cause.severity, cause.ranks) == ("gpu-fault", "error", (0,))


def test_throttling_has_to_last_and_is_resolved_once_it_has_ceased():
    job, hot = GpuJob(), {"throttled": ("heat",)}
    assert job.read(*APART, state=hot, seconds=2) == job.read(*APART) == []
    (found,) = job.read(*APART, state=hot, seconds=5)
    assert (found.kind, found.ranks) == ("gpu-throttled", (0,))
    assert job.read(*APART) == [found]
    assert job.read(*APART, seconds=10) == []
