"""Three failures from public bug reports, each from the fault to the healthy run."""

import pytest


def placed(status):
    return {
        rank: (gpu["host"], gpu["index"]) for gpu in status.events("gpu") for rank in gpu["ranks"]
    }


def finish_healthy(user, ranks):
    """Once each rank is on a GPU of its own."""
    user.await_status(lambda status: len(set(placed(status).values())) == ranks)
    user.touch("finish")
    followed = user("attach --json")
    assert (followed.end["state"], followed.events("finding")) == ("succeeded", [])


FOUR_A_NODE = """\
    import os
    from holding import hold_gpu, wait_for
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])
    os.environ["CUDA_VISIBLE_DEVICES"] = str(rank % 4)
    hold_gpu(0)
    wait_for("finish")
"""
EIGHT_GPUS = "--setup 'export STAND_IN_GPUS=8'"


@pytest.mark.slow
def test_two_ranks_on_each_gpu_before_nccl_complains(user, isolated):
    user.write("train.py", FOUR_A_NODE)
    user.start(f"-H g1,g2 --launcher mpirun {EIGHT_GPUS} train.py")
    status = user.await_status(lambda s: s.findings and len(s.findings[0]["ranks"]) == 16)
    (finding,) = status.findings
    assert finding["kind"] == "duplicate-device"
    assert "train.py:4" in finding["summary"]
    evidence = "\n".join(item["text"] for item in finding["evidence"])
    assert "str(rank % 4)" in evidence
    assert "GPU-g2-0003 holds ranks 11, 15" in evidence
    assert not any("env" in fix or "rank_env" in fix for fix in finding["fixes"])
    assert finding["fixes"][0]["nproc_per_node"] == 4
    user("retry --detach --fix", finding["fixes"][0]["id"])
    finish_healthy(user, 8)


GLOBAL_RANK = """\
    import os
    from holding import hold_gpu, visible_gpus, wait_for

    def _get_stream(device):
        return visible_gpus()[device]

    device_ids = [int(os.environ[{variable!r}])]
    _get_stream(device_ids[0])
    hold_gpu(device_ids[0])
    wait_for("finish")
"""


def test_the_global_rank_as_a_device_index(user):
    user.write("train.py", GLOBAL_RANK.format(variable="RANK"))
    cause = user("run -H g1,g2 --json train.py").end["cause"]
    assert (cause["kind"], cause["ranks"]) == ("bad-device-index", [2, 3])
    assert "LOCAL_RANK" in cause["summary"]
    assert "LOCAL_RANK" in cause["fixes"][0]["instructions"]
    user.write("train.py", GLOBAL_RANK.format(variable="LOCAL_RANK"))
    user("retry --detach")
    finish_healthy(user, 4)


LOCAL_RANK_OPTION = """\
    import argparse
    from holding import hold_gpu, wait_for
    parser = argparse.ArgumentParser()
    parser.add_argument("--local-rank", type=int, default=0)
    hold_gpu(parser.parse_args().local_rank)
    wait_for("finish")
"""


@pytest.mark.slow
def test_everyone_on_gpu_0(user):
    user.write("train.py", LOCAL_RANK_OPTION)
    user.start("-H g1 --launcher mpirun --launcher-arg=--tag-output train.py")
    status = user.await_status(lambda status: status.findings)
    (finding,) = status.findings
    assert placed(status) == {0: ("g1", 0), 1: ("g1", 0)}
    assert "--local-rank" in finding["summary"]
    offered = [fix["id"] for fix in finding["fixes"]]
    assert offered == ["one-gpu-per-rank", "other-launcher", "set-device"]
    user("retry --detach --fix other-launcher")
    finish_healthy(user, 2)
