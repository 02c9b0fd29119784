"""GPU readings and placement, through the real pynvml and a stand-in for the NVML library."""

from tests.cluster.needs import build_nvml

HOLD = """
    import os
    from holding import hold_gpu, wait_for
    hold_gpu({index}, gib=3 + int(os.environ["RANK"]), utilization=70)
    {more}
    wait_for("finish")
"""
OWN = 'int(os.environ["LOCAL_RANK"])'


def placement(status):
    return {(gpu["host"], gpu["index"]): gpu["ranks"] for gpu in status.events("gpu")}


APART = {("g1", 0): [0], ("g1", 1): [1], ("g2", 0): [2], ("g2", 1): [3]}


def test_each_gpu_gets_a_rank_and_is_read(user):
    user.write("job.py", HOLD.format(index=OWN, more=""))
    user.start("-H g[1-2] job.py")
    status = user.await_status(lambda status: placement(status) == APART)
    gpu = next(gpu for gpu in status.events("gpu") if gpu["ranks"] == [3])
    read = (gpu["uuid"], gpu["utilization"], gpu["memory_used"], gpu["memory_total"])
    assert read == ("GPU-g2-0001", 70, 6 << 30, 80 << 30)
    terminal = user.terminal("attach")
    terminal.expect("70%", times=4)
    terminal.expect("6.0G/80G")


def test_ranks_on_one_gpu_are_named_and_the_fix_parts_them(user):
    user.write("job.py", HOLD.format(index=0, more=""))
    user.start("-H g1,g2 job.py")
    status = user.await_status(lambda s: s.findings and len(s.findings[0]["ranks"]) == 4)
    (finding,) = status.findings
    assert finding["kind"] == "duplicate-device"
    assert "GPU-g1-0000 holds ranks 0, 1" in [item["text"] for item in finding["evidence"]]
    assert user("retry --detach --fix", finding["fixes"][0]["id"]).status == 0
    status = user.await_status(lambda status: placement(status) == APART)
    assert (status.events("rank")[0]["attempt"], status.findings) == (2, [])


def test_more_ranks_than_gpus_is_fixed_by_fewer_ranks(user):
    user.write("job.py", HOLD.format(index=f"{OWN} % 2", more=""))
    user.start("-H g1 -n 4 job.py")
    user.await_status(lambda status: status.findings)
    user("retry --detach --fix fewer-ranks")
    user.await_status(lambda status: placement(status) == {("g1", 0): [0], ("g1", 1): [1]})


def test_chosen_gpus_are_the_only_ones_used(user):
    user.write("job.py", HOLD.format(index=OWN, more=""))
    user.start("-H g1 --gpus 1 job.py")
    user.await_status(lambda status: placement(status) == {("g1", 0): [], ("g1", 1): [0]})
    refused = user("run -H g1 --gpus 2 job.py")
    assert refused.status == 2
    assert "g1: there is no GPU 2 (it has 2 GPUs" in refused.err


def test_what_nvml_cannot_tell_is_unknown_and_not_zero(user, tmp_path):
    old = build_nvml(tmp_path / "old-driver", "-DOLD_DRIVER")
    user.start("-H g1 --setup", f"export STAND_IN_MIG=1 LD_LIBRARY_PATH={old}", "count.py")
    gpu = user.await_status(lambda status: status.events("gpu")).events("gpu")[0]
    assert (gpu["utilization"], gpu["ranks"], gpu["memory_total"]) == (None, None, 80 << 30)
    assert gpu["unknown"] == {"utilization": "Not Supported", "processes": "Function Not Found"}
    user.terminal("attach").expect("utilization: Not Supported")


def test_without_a_driver_the_pane_shows_the_cpu_and_says_why(user):
    user.start("-H g1 --setup 'unset STAND_IN_GPUS' count.py")
    terminal = user.terminal("attach")
    terminal.expect("no GPU: NVML: Driver Not Loaded")
    terminal.expect("CPU")
