"""A profile goes by the GPU's side, while Python runs ahead and waits in a later call."""

from tests.gpu.machine import TWO_RANKS, also_on_the_stand_in


def profiled(gpu, mode, options=""):
    gpu.user.write("mode", mode)
    for rank in (0, 1):
        gpu.user.await_log(rank, f"mode {mode} ")
    result = gpu.user(f"profile --json --seconds 2 {options}")
    assert result.status == 0, result
    assert [rank["seen_by"] for rank in result.events("profile")] == ["gpu", "gpu"], result
    return result, [rank["shares"] for rank in result.events("profile")]


@also_on_the_stand_in
def test_only_the_time_that_the_gpu_lacks_is_lost(gpu):
    gpu.user.write("mode", "hidden")
    gpu.start(f"{TWO_RANKS} paced.py --cuda")
    result, ranks = profiled(gpu, "hidden")  # Python is in the loader for a quarter of its time.
    assert all(shares["input"] < 0.1 for shares in ranks), result
    result, (waiting, slow) = profiled(gpu, "uneven")
    assert waiting["communication"] > slow["communication"] + 0.2, result
    assert slow["compute"] > waiting["compute"] + 0.2, result
    result, (waiting, slow) = profiled(gpu, "one")
    assert slow["input"] > 0.2 and waiting["communication"] > 0.2, result
    assert (result.findings[0]["kind"], result.findings[0]["ranks"]) == ("slow-input", [1])


def test_other_collectives_are_not_told_from_compute_and_the_trace_has_kernels(gpu):
    gpu.user.write("mode", "even")
    gpu.start(f"{TWO_RANKS} paced.py --cuda --reduce")
    result, _ = profiled(gpu, "even", "--trace trace.json")
    assert all(rank["compute_or_communication"] > 0.3 for rank in result.events("profile")), result
    gpu.needs_hardware("runs no kernel")
    assert "spin_kernel" in (gpu.user.project / "trace.json").read_text()
