"""However a rank's training process comes about, it is watched or ranktop says that it is not."""

import pytest

from tests.cluster.needs import until

pytestmark = pytest.mark.slow

JOB = """
    import multiprocessing, os, subprocess, sys, time
    def train():
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        for step in range(5):
            print("step", step, flush=True)
            if step == 3 and dist.get_rank() == 1:
                time.sleep(600)
            dist.all_reduce(torch.ones(1))
    def train_as(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        train()
    way, own_path = sys.argv[1], {**os.environ, "PYTHONPATH": os.getcwd()}
    again = [sys.executable, sys.argv[0], "train"]
    fork = multiprocessing.get_context("fork").Process
    if way == "train":
        train()
    elif way == "fork":
        fork(target=train).start()
    elif way == "fork-each":
        for rank in range(2):
            fork(target=train_as, args=(rank,)).start()
    elif way == "child-without-hook":
        subprocess.run(again, env=own_path)
    else:
        while not os.path.exists(f"{os.environ['RANKTOP_SPOOL']}/heartbeats/{os.getpid()}"):
            time.sleep(0.05)
        os.execve(again[0], again, own_path if way == "exec-without-hook" else os.environ)
"""


def first_finding(user, options):
    user.write("job.py", JOB)
    user.start(f"--no-check -n 2 --stall-after 3 {options}")
    return until(lambda: user("status --json").findings, "a finding", every=2)[0]


@pytest.mark.parametrize(
    "options", ["job.py fork", "job.py exec", "--launcher none job.py fork-each"]
)
def test_a_stuck_rank_is_named(alone, options):
    finding = first_finding(alone, options)
    assert (finding["ranks"], "job.py:9" in finding["summary"]) == ([1], True), finding
    alone.await_log(1, "step 3")


@pytest.mark.parametrize("way", ["exec-without-hook", "child-without-hook"])
def test_a_rank_that_loses_the_hook_is_reported(alone, way):
    assert first_finding(alone, f"job.py {way}")["kind"] == "hook-missing"
