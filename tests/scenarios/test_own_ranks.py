"""A command that starts its own ranks runs once."""

import sys

import pytest

WORK = """
    import os
    os.write(os.open("trained", os.O_WRONLY | os.O_CREAT | os.O_APPEND), os.environb[b"RANK"])
"""
LAUNCH = f"{sys.executable} -m torch.distributed.run"
TORCHRUN = f"{LAUNCH} --standalone --nproc-per-node 2 work.py"
SPAWN = """
    import os, sys, torch.distributed as dist, torch.multiprocessing as mp
    def work(rank, port):
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=port, RANK=str(rank))
        dist.init_process_group("gloo", world_size=2)
        import work
        dist.barrier()
        os._exit(0)
    if __name__ == "__main__" and len(sys.argv) == 1:
        mp.start_processes(work, (os.environ["MASTER_PORT"],), nprocs=2, start_method="fork")
"""


def trained(user):
    path = user.project / "trained"
    return "".join(sorted(path.read_text())) if path.exists() else ""


def assert_stopped(user, result, launcher):
    cause = result.end["cause"]
    assert (result.status, trained(user)) == (1, ""), result
    assert (cause["kind"], cause["fixes"][0]["launcher"]) == ("launcher-mismatch", "none")
    assert f"starts its own ranks with {launcher}" in cause["summary"]


@pytest.fixture(autouse=True)
def work(user):
    user.write("work.py", WORK)


def test_a_script_that_is_certain_to_is_planned_to_run_once(user):
    user.write("run.sh", f"set -e\n{TORCHRUN}\n")
    assert "none" in user("run --dry-run -H g1 bash run.sh").out.splitlines()[0]
    result = user("run --plain --no-check -H g1 bash run.sh")
    assert (result.status, trained(user)) == (0, "01"), result
    assert "run.sh:2 starts its own ranks" in result.out


@pytest.mark.slow
def test_copies_are_stopped_before_they_train_and_one_alone_runs(user):
    user.write("run.sh", f"if true; then {TORCHRUN}; fi; touch went-on")
    assert_stopped(user, user("run --json -H n1 -n 2 bash run.sh"), "torchrun")
    assert not (user.project / "went-on").exists()
    result = user("retry --json -n 1")
    assert (result.status, result.findings, trained(user)) == (0, [], "01"), result


@pytest.mark.slow
@pytest.mark.parametrize("nodes", ["-H n1 -n 2", "-H n1,n2 -n 1"])
def test_mp_spawn_under_a_condition(user, nodes):
    user.write("job.py", SPAWN)
    assert_stopped(user, user(f"run --json {nodes} job.py"), "mp.spawn")
    if "," not in nodes:
        result = user("retry --json --fix use-none")
        assert (result.status, trained(user)) == (0, "01"), result


@pytest.mark.slow
def test_a_launcher_that_joins_the_nodes_runs(user):
    options = "--nnodes 2 --node-rank $RANK --master-addr $MASTER_ADDR --master-port $MASTER_PORT"
    user.write("run.sh", f"{LAUNCH} {options} --nproc-per-node 2 work.py")
    result = user("run --json -H n1,n2 -n 1 sh run.sh")
    assert (result.status, result.findings, trained(user)) == (0, [], "0123"), result


@pytest.mark.slow
def test_a_ranks_helpers_may_have_a_group_of_their_own(user):
    script = """
        import os, torch, torch.distributed as dist, torch.multiprocessing as mp
        def helper(place, file):
            dist.init_process_group("gloo", f"file://{file}", rank=place, world_size=2)
            dist.barrier()
            os._exit(0)
        mp.start_processes(abs, nprocs=2, start_method="fork")
        dist.init_process_group("gloo")
        file = os.path.abspath(f"store-{dist.get_rank()}")
        dist.destroy_process_group()
        mp.start_processes(helper, (file,), nprocs=2, start_method="fork")
        import work
    """
    user.write("job.py", script)
    result = user("run --json -H n1 -n 2 job.py")
    assert (result.status, result.findings, trained(user)) == (0, [], "01"), result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "why"),
    [
        ("job.py", "joined no process group"),
        ("--launcher none job.py alone", "a rank 0 of its own"),
    ],
)
def test_separate_trainings_are_named(user, options, why):
    script = """
        import sys, torch, torch.distributed as dist
        if "alone" in sys.argv:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        torch.optim.SGD([torch.ones(1, requires_grad=True)])
    """
    user.write("job.py", script)
    result = user(f"run --json -H n1,n2 -n 1 {options}")
    (found,) = result.findings
    assert "2 separate trainings" in found["summary"] and why in found["summary"], result
