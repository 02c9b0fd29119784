"""The hook beside CUDA graphs, torch.compile and a busy GPU, and what it costs a step."""

import json
import shutil

import pytest

from tests.gpu.machine import ONE_RANK, TWO_RANKS


def show(capsys, text):
    with capsys.disabled():
        print(f"\n{text}")


def test_a_slow_capture_with_a_collective_and_a_send_is_not_spoilt(gpu):
    result = gpu.succeeds(f"{TWO_RANKS} job.py captures_slowly")
    assert ["sum 6.0" in result.lines(rank) for rank in (0, 1)] == [True, True], result


def test_a_compiled_model_trains_as_one_graph(gpu):
    if not gpu.is_stand_in and not (shutil.which("gcc") or shutil.which("clang")):
        pytest.skip("needs a C compiler, for Triton")
    backend = "aot_eager" if gpu.is_stand_in else "inductor"  # The stand-in runs no Triton kernel.
    result = gpu.succeeds(f"{TWO_RANKS} job.py compiles {backend}")
    assert "graphs 1" in result.lines(0), result


def test_reading_the_recorder_does_not_wait_for_a_synchronize(gpu, capsys):
    """If it did, the hook would freeze the rank's Python for as long as its GPU is stuck."""
    result = gpu.succeeds(f"{ONE_RANK} job.py dumps_behind_a_synchronize")
    show(capsys, next(line for line in result.lines(0) if line.startswith("dumped")))
    assert "still waiting True" in result.lines(0), result


def test_the_hooks_cost_is_measured(gpu, capsys):
    lines = gpu.succeeds(f"{TWO_RANKS} steps.py 32 5").lines(0)
    (cost,) = (json.loads(line) for line in lines if line.startswith("{"))
    assert cost["passes"] > 0 and cost["thread"] > 0
    shares = f"{cost['passes']:.2%} in its backward pass, and {cost['gil']:.2%} for the GIL"
    show(capsys, f"The hook's cost on a DDP step of {1000 * cost['step']:.2f} ms: {shares}")
