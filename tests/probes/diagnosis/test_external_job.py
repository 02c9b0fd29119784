"""Jobs that are seen from outside: who their processes are, how they join, and what is found."""

import pytest
from msgspec.structs import replace

from ranktop.probes._diagnosis import job_grouping
from ranktop.probes._diagnosis.external_job import ExternalJob
from ranktop.probes._node.watch import rank_env
from ranktop.probes._node.watch.rank_env import Identity
from ranktop.probes._observations import Frame, Group, Progress, RankReading
from ranktop.probes._watched import FoundProcess, LogChunk, ProcessSnapshot

SLURM = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2"
MASTER = "MASTER_ADDR=a MASTER_PORT=1"
C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"
IN_ALL_REDUCE = (Frame("/w/t.py", 9, "main", True), Frame(C10D, 1, "all_reduce"))
AT_ITEM = (Frame("/w/t.py", 12, "main", True, "loss.item()"),)
AT_LOCK = (Frame("/w/t.py", 5, "main", True, "lock.acquire()"),)


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    ("line", "env", "identity"),
    [
        ("t.py", SLURM, Identity("srun", 1, 2, "", "7.0")),
        ("t.py", f"{SLURM} {MASTER} RANK=1 WORLD_SIZE=2", Identity("srun", 1, 2, "a:1", "7.0")),
        (
            "t.py",
            f"{SLURM} {MASTER} RANK=5 WORLD_SIZE=8 TORCHELASTIC_RUN_ID=x",
            Identity("torchrun", 5, 8, "a:1"),
        ),
        ("t.py", "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=2", None),  # A batch script's own.
        (
            "t.py",
            "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=n",
            Identity("mpirun", 3, 4, "", "n"),
        ),
        ("t.py --rank 1 --world_size=2 --url tcp://a:1?k=v", "", Identity("by hand", 1, 2, "a:1")),
        ("t.py --rank 16", "", None),  # LoRA's.
        ("t.py", "RANK=² WORLD_SIZE=99999999999", None),
    ],
)
def test_what_a_rank_says_of_itself(line, env, identity):
    assert rank_env.of_rank(["python", "-u", *line.split()], variables(env)) == identity


def test_a_launchers_options_end_at_the_script():
    argv = ["python", "/bin/torchrun", "--nnodes", "2", "t.py", "--node-rank", "1"]
    env = {"PET_MASTER_ADDR": "a"}
    assert rank_env.of_launcher(argv, env) == Identity("torchrun", 0, 2, "a:29500")


def process(rank, size, master="a:1", stack=(), backend="gloo", idle_for=0, **more):
    progress = Progress(9, 9, stack=stack, groups=(Group("0", None),), backend=backend)
    reading = RankReading(100 + rank, idle_for=idle_for, quiet_for=9, progress=progress)
    fields = {"has_joined": True, "age": 9000, "script": "t.py", **more}
    return FoundProcess(rank, size, reading, master, **fields)


def snapshots(**hosts):
    return {
        host: ProcessSnapshot(machine=host, names=(host,), processes=tuple(found))
        for host, found in hosts.items()
    }


def shapes(found):
    return sorted([f"{m.host}{m.process.rank}" for m in job] for job in job_grouping.jobs(found))


def test_whole_jobs_on_loopback_stay_apart():
    whole = [process(rank, 2, "127.0.0.1:29500") for rank in range(2)]
    assert shapes(snapshots(a=whole, b=whole)) == [["a0", "a1"], ["b0", "b1"]]


def test_parts_join_only_where_one_leads_the_other():
    assert shapes(snapshots(a=[process(0, 2, "10.0.0.1:1")], b=[process(1, 2)])) == [["a0", "b1"]]
    assert shapes(snapshots(a=[process(0, 2)], b=[process(1, 2, "c:1")])) == [["a0"], ["b1"]]


def test_the_remains_of_two_jobs_on_loopback_stay_apart():
    a, b = ([process(rank, 2, "127.0.0.1:29500")] for rank in range(2))
    assert shapes(snapshots(a=a, b=b)) == [["a0"], ["b1"]]


def test_a_launcher_whose_ranks_have_finished_is_not_at_the_rendezvous():
    launcher = process(1, 2, is_launcher=True, has_joined=False)
    assert shapes(snapshots(a=[process(0, 4)], b=[launcher])) == [["a0"]]


def test_two_names_for_one_machine_show_its_job_once():
    found = snapshots(a=[process(0, 2)])
    assert shapes({**found, "alias": found["a"]}) == [["a0"]]


def findings(found):
    (job,) = job_grouping.jobs(found)
    members = job_grouping.JobMembers(list(found))
    members.update(job, found)
    external = ExternalJob(members, found, stall_after=7, once=True)
    for host, snapshot in found.items():
        external.observe(host, snapshot, now=0)
    return external.conclude(now=0)


def test_ranks_on_two_nodes_that_both_say_0():
    stack = (Frame("/w/t.py", 3, "main", True), Frame(C10D, 1, "init_process_group"))
    first = [process(0, 2, "127.0.0.1:1", stack, at_rendezvous=True, has_joined=False)]
    (finding,) = findings(snapshots(a=first, b=first))
    assert finding.summary.startswith("Every node thinks that it is node 0")


def test_two_ranks_0_are_found_without_stacks():
    blind = process(0, 2, "127.0.0.1:1", has_joined=False, spy_problem="ptrace is denied")
    first = [replace(blind, reading=RankReading(blind.pid, idle_for=9))]
    cause, unreadable = findings(snapshots(a=first, b=first))
    assert cause.summary.startswith("Every node thinks that it is node 0")
    assert (unreadable.kind, unreadable.severity) == ("stacks-unreadable", "info")


def test_a_part_of_a_job_is_not_taken_for_the_whole():
    (finding,) = findings(snapshots(a=[process(rank, 4, stack=IN_ALL_REDUCE) for rank in range(2)]))
    assert (finding.kind, finding.ranks, finding.severity) == ("rank-stalled", (2, 3), "error")
    assert "on no host that answered" in finding.summary


def test_a_wait_on_nccl_is_judged_in_one_look_unless_the_job_is_young():
    ranks = [
        process(0, 2, "a:1", AT_ITEM, "nccl"),
        process(1, 2, "a:1", AT_LOCK, "nccl", idle_for=9),
    ]
    (finding,) = findings(snapshots(a=ranks))
    assert (finding.kind, finding.ranks, finding.severity) == ("rank-stalled", (1,), "error")
    assert not findings(snapshots(a=[replace(rank, age=20) for rank in ranks]))


@pytest.mark.parametrize(("silent_for", "severity"), [(9, "warning"), (9 * 3600, "error")])
def test_what_may_be_a_long_computation_is_an_error_only_with_a_silent_log(silent_for, severity):
    ranks = tuple(process(rank, 2, "a:1", AT_ITEM, "nccl", logs=("out",)) for rank in range(2))
    logs = {"out": LogChunk("/w/out", 0, 0, True, silent_for)}
    (finding,) = findings({"a": ProcessSnapshot(processes=ranks, logs=logs)})
    assert (finding.kind, finding.severity) == ("collective-hang", severity)
    assert "NCCL_DEBUG=INFO" in finding.fixes[0].instructions
    assert not any(fix.applicable for fix in finding.fixes)
