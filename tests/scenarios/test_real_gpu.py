"""What only hardware can show. Run them with `pytest -m gpu`."""

import pytest

from ranktop.probes._node.system.gpus import open_gpus

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_count")]

HOLD = """
    import os, time, torch
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    block = torch.ones(16384, 16384, device="cuda")
    print(torch.cuda.get_device_properties(block.device).uuid)
    while True:
        (block @ block).sum().item()
"""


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


def test_power_temperature_and_clocks_are_read_or_have_a_reason():
    for gpu in open_gpus().read():
        assert 0 < gpu["temperature"] < 120
        assert gpu["lost"] is None
        assert "power" in gpu["unknown"] or 1 < gpu["power"] < 3000
        for field in ("throttled", "ecc_errors"):
            assert (gpu[field] is None) == (field in gpu["unknown"])


def test_a_mig_instance_has_its_own_uuid_and_memory():
    instances = [instance for gpu in open_gpus().read() for instance in gpu["instances"]]
    if not instances:
        pytest.skip("needs a GPU that MIG has split")
    assert all(part["uuid"].startswith("MIG-") and part["memory_total"] for part in instances)


def test_an_illegal_address_is_heard_as_an_xid_and_is_no_fault_of_the_gpu(alone):
    alone.write(
        "job.py",
        """
        import time, torch
        good = torch.ones(1 << 20, device="cuda")
        time.sleep(3)
        address = dict(shape=(1 << 20,), typestr="<f4", version=2, data=(good.data_ptr(), False))
        address["strides"] = (1 << 20,)
        try:
            stray = type("Stray", (), {"__cuda_array_interface__": address})()
            torch.as_tensor(stray, device="cuda").sum().item()
        finally:
            time.sleep(3)
    """,
    )
    cause = alone("run -n 1 --json job.py").end["cause"]
    assert cause["kind"] == "cuda-error"
    assert any(item["text"].startswith("Xid ") for item in cause["evidence"])


def test_out_of_memory_names_the_holder(alone):
    alone.write("hog.py", HOLD)
    alone.write(
        "job.py",
        """
        import time, torch
        torch.ones(1, device="cuda")
        time.sleep(3)
        torch.empty(torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")
    """,
    )
    alone.start("-n 1 hog.py")
    alone.await_log(0, "-")
    cause = alone("run -n 1 --json job.py").end["cause"]
    assert cause["kind"] == "gpu-out-of-memory"
    assert sum(" holds " in item["text"] for item in cause["evidence"]) >= 2
