"""The steps that all nodes share, and what happens when a part of one is killed."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.cluster.needs import until
from tests.scenarios.test_lifecycle import assert_counted_once
from tests.scenarios.test_slurm import without_ssh  # noqa: F401

LINK, AGENT = "ranktop_node.link", "ranktop_agent.py"
OF_ANY_STEP = {
    "SLURM_STEP_ID", "SLURM_STEPID", "SLURM_TASK_PID", "SLURM_SRUN_COMM_PORT",
    "SLURM_STEP_LAUNCHER_PORT", "SLURM_DISTRIBUTION",
}  # fmt: skip


def kill_srun(user, word):
    """It has a child of the same name, which then kills the step."""
    (srun,) = (p for p in user.processes(word) if p.name() == "srun" != p.parent().name())
    srun.kill()


def steps(slurm):
    rows = (line.split() for line in slurm("squeue -h -s -o '%i %j %N'").splitlines())
    return {number: (name, nodes) for number, name, nodes in rows if "batch" not in number}


def on(user, host, word):
    def found():
        with suppress(psutil.Error):
            return [p for p in user.processes(word) if p.environ().get("SLURMD_NODENAME") == host]

    return until(found, f"{word} on {host}")[0]


@pytest.mark.slow
def test_a_nodes_own_secret_is_in_no_step_with_another_node(user, slurm):
    user.write("ranktop.toml", "[defaults.node.n2]\nsetup = 'export HF_TOKEN=Zx81hq0PlmW3'")
    user.start("--slurm -H n1,n2 count.py")
    user.await_log(1, "line 5")
    links = [nodes for name, nodes in steps(slurm).values() if name == "ranktop-link"]
    assert sorted(links) == ["n1", "n2"]


@pytest.mark.slow
def test_the_nodes_share_two_steps_and_what_dies_on_one_is_replaced_alone(user, any_slurm):
    def replace(word, victim=None):
        old = on(user, "n2", word)
        (victim or old).kill()
        until(lambda: on(user, "n2", word) != old, f"another {word}")

    user.start("--slurm -H n2,n1 --setup 'uname -n >> set-up' count.py")
    user.await_log(1, "line 5")
    before, others = steps(any_slurm), [on(user, "n1", word) for word in (LINK, AGENT)]
    assert sorted(before.values()) == [("rank_keeper", "n[1-2]"), ("ranktop-link", "n[1-2]")]
    assert on(user, "n2", "count.py").environ()["RANK"] == "0"
    replace(LINK)
    replace(AGENT)
    assert steps(any_slurm) == before
    shared = on(user, "n2", LINK).environ()
    replace(LINK, on(user, "n2", LINK).parent())
    assert sorted(steps(any_slurm).values()) == sorted([*before.values(), ("ranktop-link", "n2")])
    alone = on(user, "n2", LINK).environ()
    assert {name for name, _ in shared.items() ^ alone.items()} <= OF_ANY_STEP
    assert all(process.is_running() for process in others)
    user.touch("finish")
    result = user("attach --json")
    assert result.status == 0, result
    assert_counted_once(result, 2)
    assert sorted((user.project / "set-up").read_text().split()) == ["n1", "n2"]
    assert "n1" not in {n["host"] for n in result.events("node") if n["state"] == "unreachable"}


@pytest.mark.slow
def test_a_failure_on_one_node_brings_a_killed_supervisor_back(user, slurm):
    user.start("-N 2 count.py")
    user.await_log(1, "line 5")
    user.processes("_runs.supervisor")[0].kill()
    on(user, "n2", "count.py").kill()
    until(lambda: not user.processes("count.py"), "the other rank's stop, with no command")


@pytest.mark.slow
def test_nodes_with_different_grants_each_get_their_own(user, slurm):
    result = user("run --json -p gpu -N 2 --slurm-arg=--gpus=3 printenv CUDA_VISIBLE_DEVICES")
    assert sorted(result.lines(rank) for rank in range(3)) == [["0"], ["0,1"], ["0,1"]], result


@pytest.mark.slow
def test_ranks_that_die_with_their_srun_end_the_run_with_that_cause(user, slurm):
    user.start("-N 2 count.py")
    user.await_log(1, "line 5")
    kill_srun(user, "--job-name=rank_keeper")
    end = user("attach --json").end
    assert end["state"] == "failed", end
    assert "srun" in end["cause"]["summary"]
    assert user("stop").status == 0
    until(lambda: not slurm.jobs(), "the release")
    user.await_nothing_left()


@pytest.mark.slow
def test_ranks_of_another_step_get_a_new_agent_and_die_only_with_their_own_srun(user, slurm):
    user.start("-N 2 --launcher srun count.py")
    user.await_log(1, "line 5")
    agents = until(lambda: len(found := user.processes("ranktop_agent.py")) == 2 and set(found))
    kill_srun(user, "--job-name=rank_keeper")
    until(lambda: set(user.processes("ranktop_agent.py")) - agents, "a new agent")
    assert len(user.processes("count.py")) == 2
    kill_srun(user, "--overcommit")
    end = user("attach --json").end
    assert (end["state"], end["cause"]["signal"]) == ("failed", "SIGKILL"), end


@pytest.mark.slow
def test_a_queued_salloc_that_is_killed_ends_the_run(user, slurm):
    """ranktop turns to salloc where a partition takes no batch job."""
    user.write("bin/sbatch", "#!/bin/sh\nexit 1").chmod(0o700)
    user.env["PATH"] = f"{user.project}/bin:{user.env['PATH']}"
    slurm("salloc --no-shell -N 2 --exclusive 2>&1")
    user.start("-N 2 true")
    os.killpg(os.getpgid(user.processes("salloc --no-shell")[0].pid), signal.SIGTERM)
    end = user("attach --json").end
    assert (end["state"], "before the job could start" in end["cause"]["summary"]) == (
        "failed",
        True,
    )
