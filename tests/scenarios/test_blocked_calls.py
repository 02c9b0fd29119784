"""A call that never returns on a node costs only what it was to tell, and that is said."""

import os
from pathlib import Path

import pytest

from tests.cluster.hosts import suspended
from tests.cluster.needs import until
from tests.scenarios.test_gpus import HOLD, OWN
from tests.scenarios.test_lifecycle import ranktop_behind
from tests.scenarios.test_watch import Elsewhere


def blockable(user):
    """Only g2's NVML heeds the project's block-* files."""
    return f'[ "$TEST_HOST" != g2 ] || export STAND_IN_STATE={user.project}'


def kinds(status):
    return {finding["kind"]: finding for finding in status.findings}


def gpus_of(status, host):
    return [gpu for gpu in status.events("gpu") if gpu["host"] == host]


def is_read(status, host="g2"):
    return any(gpu["utilization"] == 70 for gpu in gpus_of(status, host))


@pytest.fixture
def holding(user):
    user.write("job.py", HOLD.format(index=OWN, more=""))
    user.start("-H g1,g2 -n 1 --setup", blockable(user), "job.py")
    user.await_status(is_read)
    return user


def spool_on(user, host):
    (rank,) = (
        p for p in user.processes("job.py") if p.environ().get("TEST_HOST") == host and
        "RANK" in p.environ()
    )  # fmt: skip
    return Path(f"/proc/{rank.pid}/root{rank.environ()['RANKTOP_SPOOL']}")


def test_gpus_that_stop_answering_are_unknown_until_they_answer_again(holding):
    block = holding.write("block-nvmlDeviceGetPowerUsage", "")
    status = holding.await_status(lambda status: status.findings)
    (finding,) = status.findings
    assert (finding["kind"], finding["hosts"]) == ("gpu-unresponsive", ["g2"])
    assert "'s power" in finding["evidence"][0]["text"]
    gpu = gpus_of(status, "g2")[0]
    assert (gpu["uuid"], gpu["utilization"], gpu["memory_used"]) == ("GPU-g2-0000", None, None)
    assert gpu["unknown"]["utilization"] == "NVML does not answer"
    assert is_read(status, "g1")
    block.unlink()
    holding.await_status(lambda status: is_read(status) and not status.findings)


@pytest.mark.slow
def test_a_stall_is_found_and_stopped_while_nvml_blocks(user):
    user.write(
        "job.py",
        """
        import torch, torch.distributed as dist
        from holding import wait_for
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        if dist.get_rank() == 1:
            open("block-nvmlDeviceGetMemoryInfo", "w")
            wait_for("never")
        dist.all_reduce(torch.ones(1))
    """,
    )
    line = "run --json -H g1,g2 -n 1 --stall-after 8 --on-stall stop --setup"
    result = user(line, blockable(user), "job.py")
    assert (result.end["cause"]["kind"], result.end["cause"]["ranks"]) == ("rank-stalled", [1])
    assert kinds(result)["gpu-unresponsive"]["hosts"] == ["g2"]


@pytest.mark.slow
@pytest.mark.waits
def test_gpus_that_cannot_be_counted_refuse_only_the_launch_that_depends_on_them(user):
    block, setup = user.write("block-nvmlInitWithFlags", ""), blockable(user)
    counted = user.spawn("run -H g1,g2 --no-check --name counted --setup", setup, "count.py")
    checked = user.spawn("check -H g1,g2 --json --setup", setup)
    user.start("-H g1,g2 --gpus 0,1 --name given --setup", setup, "count.py")
    refused = user.finish(counted)
    assert refused.status == 2
    assert "g2: its GPUs can't be counted (its GPU driver doesn't answer)" in refused.err
    assert kinds(user.finish(checked))["gpu-unresponsive"]["hosts"] == ["g2"]
    status = user.await_status(lambda s: gpus_of(s, "g1") and len(s.states) == 4, "given")
    assert kinds(status)["gpu-unresponsive"]["hosts"] == ["g2"]
    block.unlink()
    user.await_status(lambda status: gpus_of(status, "g2") and not status.findings, "given")


def test_a_driver_that_fails_to_open_is_not_taken_for_a_node_without_gpus(user):
    user.write("init-0", "18")
    refused = user("run -H g2 --setup", blockable(user), "--", "true")
    assert refused.status == 2
    assert "can't be counted" in refused.err and "version mismatch" in refused.err


@pytest.mark.slow
@pytest.mark.waits
def test_gpus_that_block_after_they_were_counted_each_get_their_rank(user):
    user.touch("block-nvmlDeviceGetMemoryInfo")
    user.start("-H g2 --no-check --setup", blockable(user), "count.py")
    status = user.await_status(lambda status: status.findings)
    assert (list(kinds(status)), len(status.states)) == (["gpu-unresponsive"], 2)


@pytest.mark.slow
@pytest.mark.waits
def test_a_sampler_that_blocks_is_reported_and_its_readings_are_old_everywhere(holding):
    terminal = holding.terminal("attach", width=140)
    terminal.expect("70%", times=2)
    pipe = spool_on(holding, "g2") / "heartbeats" / "1"
    os.mkfifo(pipe)
    status = holding.await_status(lambda status: status.findings)
    (finding,) = status.findings
    assert (finding["kind"], finding["hosts"]) == ("readings-stopped", ["g2"])
    assert list(status.events("summary")[0]["stale"]) == ["g2"]
    assert is_read(status, "g1") and not gpus_of(status, "g2")
    row = next(line for line in holding("status").out.splitlines() if line.startswith("1 "))
    assert "when last heard" in row and "last read 0:" in row and "70%" not in row
    assert "running (readings-stopped)" in holding("ls").out
    terminal.expect("last read 0:")
    assert terminal.text().count("70%") == 1
    with open(pipe, "w"):
        pipe.unlink()
    holding.await_status(lambda status: is_read(status) and not status.findings)
    terminal.expect("70%", times=2)


@pytest.mark.slow
@pytest.mark.waits
def test_readings_are_old_before_a_silent_link_is_given_up(holding):
    links = holding.processes("ranktop_node.link")
    with suspended([link for link in links if link.environ()["TEST_HOST"] == "g2"]):
        journal = holding.home / "runs/job-1/attempt-1/journal.jsonl"
        until(lambda: '"stale"' in journal.read_text())
    holding.await_status(is_read)
    holding.touch("finish")
    result = holding("attach --json")
    marks = [event["since"] for event in result.events("stale") if event["host"] == "g2"]
    assert marks[0] and marks[-1] is None and not result.events("finding")
    assert "g2 sends no readings" in holding("attach").out


@pytest.mark.slow
@pytest.mark.waits
def test_a_full_disk_on_a_node_is_named_as_the_reason(user, isolated):
    user.write("job.py", HOLD.format(index=OWN, more=""))
    with isolated.small_disk("g2", "32m") as disk:
        user.start(f"-H g2 -n 1 --no-check --setup 'export RANKTOP_SPOOL_DIR={disk}' job.py")
        user.await_status(is_read)

        def has_stopped(status):
            """A file that replaces another frees a block, so one filling may not be enough."""
            isolated.sh(f"cat /dev/zero >>{disk}/big 2>&- || :", "g2")
            return "readings-stopped" in kinds(status)

        status = user.await_status(has_stopped)
        assert kinds(status)["readings-stopped"]["summary"].endswith("is full")
        isolated.sh(f"rm {disk}/big", "g2")
        user.await_status(lambda status: is_read(status) and not status.findings)


@pytest.mark.slow
def test_watch_goes_on_while_nvml_blocks(user, isolated):
    jobs, out = Elsewhere(user), user.project / "out"
    user.touch("block-nvmlDeviceGetMemoryInfo")
    jobs.start("g2", "torchrun --standalone train.py", "log")
    jobs.await_log("log", "step 1")
    with out.open("w") as file:
        watch = user.spawn("watch --plain -H g2 --setup", blockable(user), stdout=file)
    try:
        until(lambda: "] step " in out.read_text().partition("don't answer")[2], out.read_text)
    finally:
        jobs.end()
        ranktop_behind(watch).terminate()
        watch.communicate()
