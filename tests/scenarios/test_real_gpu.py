"""What only hardware can show. Run them with `pytest -m gpu`."""

import pytest

from ranktop.probes._node.gpus import Gpus

pytestmark = pytest.mark.gpu

HOLD = """
    import os, time, torch
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    block = torch.ones(16384, 16384, device="cuda")
    print(torch.cuda.get_device_properties(block.device).uuid)
    while True:
        (block @ block).sum().item()
"""


@pytest.fixture(autouse=True)
def gpu_count():
    if absent := Gpus().absent:
        pytest.skip(f"needs an NVIDIA GPU: {absent}")
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, and a build of torch with CUDA")
    return torch.cuda.device_count()


def test_readings_show_the_load(alone):
    alone.write("job.py", HOLD)
    alone.start("-n 1 job.py")
    status = alone.await_status(
        lambda s: any((g["utilization"] or 0) > 50 for g in s.events("gpu"))
    )
    busiest = max(status.events("gpu"), key=lambda gpu: gpu["utilization"] or 0)
    assert 1 << 30 <= busiest["memory_used"] <= busiest["memory_total"]


def test_each_rank_is_found_on_the_gpu_that_cuda_gave_it(alone, gpu_count):
    alone.write("job.py", HOLD)
    alone.start("job.py")
    status = alone.await_status(
        lambda s: sum(bool(g["ranks"]) for g in s.events("gpu")) == gpu_count
    )
    for gpu in status.events("gpu"):
        for rank in gpu["ranks"]:
            alone.await_log(rank, gpu["uuid"].removeprefix("GPU-"))


def test_two_nccl_ranks_on_one_gpu_are_a_duplicate_device(alone):
    alone.write(
        "job.py",
        """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(1, device="cuda:0"))
        torch.cuda.synchronize()
    """,
    )
    cause = alone("run -n 2 --gpus 0 --json job.py").end["cause"]
    assert (cause["kind"], cause["fixes"][0]["nproc_per_node"]) == ("duplicate-device", 1)
