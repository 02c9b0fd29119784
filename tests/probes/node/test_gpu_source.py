"""The contract of a `GpuSource`, for each source with and without its library."""

import json
import subprocess
import sys

import msgspec
import pytest

from ranktop.probes._devices import GpuReading, Xid
from ranktop.probes._node.system.gpus import open_gpus
from tests.cluster.hosts import CHECKOUT
from tests.cluster.needs import build_nvml, oldest_python

USE = """
import json, sys
sys.path.append(sys.argv[1])
from probes._node.system.gpus import open_gpus
gpus = open_gpus()
told = {"absent": gpus.absent, "readings": gpus.read(), "driver": gpus.driver()}
told.update(gpus.condition(), error=next(gpus.errors(), None), variable=gpus.visible_variable)
print(json.dumps(told))
"""


@pytest.mark.parametrize("python", [sys.executable, oldest_python()], ids=["ours", "oldest"])
@pytest.mark.parametrize("count", [None, 0, 2], ids=["no-library", "no-gpu", "two-gpus"])
def test_a_source_reads_each_gpu_or_says_why_there_is_none(tmp_path, python, count):
    import pynvml

    if count is None and not open_gpus().absent:
        pytest.skip("needs a machine without an NVIDIA GPU")
    (tmp_path / "pynvml.py").symlink_to(pynvml.__file__)
    (tmp_path / "xid-1").write_text("79")
    env = {"STAND_IN_GPUS": str(count), "STAND_IN_STATE": str(tmp_path), "STAND_IN_NODE": "here"}
    if count is not None:
        env["LD_LIBRARY_PATH"] = str(build_nvml(tmp_path / "nvml"))
    command = [python, "-B", "-c", USE, tmp_path]
    told = json.loads(subprocess.check_output(command, cwd=CHECKOUT, env=env, timeout=100))
    readings = msgspec.convert(told["readings"], list[GpuReading])
    assert [gpu.index for gpu in readings] == list(range(count or 0))
    assert (told["no_gpu"], told["gpus_are_counted"]) == (told["absent"], True)
    assert told["variable"] == "CUDA_VISIBLE_DEVICES"
    if count:
        assert all(gpu.uuid and gpu.memory_total for gpu in readings)
        assert (told["absent"], bool(told["driver"]["version"])) == (None, True)
        assert msgspec.convert({"at": 0, **told["error"]}, Xid) == Xid(0, gpu=1, code=79)
    else:
        assert (bool(told["absent"]), told["driver"], told["error"]) == (True, None, None)
