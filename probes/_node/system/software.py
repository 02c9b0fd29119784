"""The versions and settings of torch, NCCL and MPI. Nothing imports torch."""

from __future__ import annotations

import marshal
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..common.secret_names import is_secret_variable
from ..common.spool import raw
from ..gpus.visibility import ALL_VARIABLES
from .resources import text_of

_SEARCH = """\
import importlib.util as u, marshal, os, site, sys
found = u.find_spec(sys.argv[1])
loaded = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
sites = [*getattr(site, "getsitepackages", list)(), getattr(site, "USER_SITE", None)]
lists = [[name for name in names if type(name) is str] for names in (sys.path, sites, loaded)]
file = str(found.origin or "namespace") if found else ""
os.write(1, b"\\0" + marshal.dumps([file, *lists]).hex().encode() + b"\\0")
os._exit(0)
"""
_SETTINGS = (
    "NCCL_", "GLOO_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "PYTORCH_CUDA_", "PYTORCH_ALLOC_",
    "CUDA_LAUNCH_BLOCKING", "PET_NODE_RANK", "PET_MASTER_ADDR", "PYTHONBREAKPOINT",
    "PYTORCH_HIP_", "HYDRA_FULL_ERROR", "FI_EFA_", "FI_CXI_", "FI_MR_", "FI_LOG_LEVEL", "HSA_",
    "AMD_SERIALIZE_KERNEL", "HIP_LAUNCH_BLOCKING", "CUBLAS_WORKSPACE_CONFIG", "USE_LIBUV",
    "CUDA_DEVICE_MAX_CONNECTIONS", "MKL_THREADING_LAYER", "WANDB_MODE",
    "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "PYTORCH_ENABLE_MPS_FALLBACK", "TORCHDYNAMO_DISABLE",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO", "VLLM_WORKER_MULTIPROC_METHOD", "VLLM_USE_V1",
    "VLLM_ATTENTION_BACKEND", *ALL_VARIABLES,
)  # fmt: skip
_MPI_LOGIN = re.compile(r"(?m)^\s*(?:OMPI_MCA_|PRTE_MCA_)?(?:plm|orte_rsh|orte_launch)|^\w*HYDRA_")


class Search(NamedTuple):
    file: str  # Of the module, or "".
    path: list[str]
    sites: list[str]  # The folders whose .pth files Python reads.
    loaded: list[str]  # The files that it ran as it started.


def search(name: str, cwd: str, env: Mapping[str, str], timeout: float | None = None) -> Search:
    """This asks the job's Python, for we run without the job's packages."""
    asked = subprocess.run(
        [sys.executable, "-c", _SEARCH, name],
        cwd=raw(cwd),
        env={raw(name): raw(value) for name, value in env.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=timeout,
    )
    if asked.returncode:
        raise ChildProcessError(f"the job's Python ended with status {asked.returncode}")
    answer = asked.stdout.rpartition(b"\0")[0].rpartition(b"\0")[2]
    return (
        Search(*marshal.loads(bytes.fromhex(answer.decode()))) if answer else Search("", [], [], [])
    )


def of_torch(folder: str) -> dict[str, Any]:
    text = text_of(os.path.join(folder, "version.py"))
    fields = dict(re.findall(r"""(?m)^(\w+)(?::[^=\n]+)? *= *['"](.*)['"]""", text))
    if "__version__" not in fields:
        raise OSError(f"{folder} has no version.py")
    wheel = re.compile(rf"nvidia_nccl_cu{fields.get('cuda', '').partition('.')[0]}-([\d.]*\d)")
    beside = filter(None, map(wheel.match, os.listdir(os.path.dirname(folder))))
    return {
        "torch": fields["__version__"],
        "cuda": fields.get("cuda"),
        "is_rocm": "hip" in fields,
        "nccl": next((match[1] for match in beside), None),
    }


def settings(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that a plan reads or that a fix can set. The others may hold secrets."""
    names = (name for name in env if name.startswith(_SETTINGS))
    return {name: env[name] for name in names if not is_secret_variable(name, env[name])}


def mpi_is_configured(env: dict[str, str]) -> bool:
    """Whether mpirun may have been told to reach the other nodes by other means than `ssh`."""
    mpirun = os.path.realpath(shutil.which("mpirun") or "/usr/bin/mpirun")
    files = (
        os.path.expanduser("~/.openmpi/mca-params.conf"),
        "/etc/openmpi/openmpi-mca-params.conf",
        os.path.join(os.path.dirname(mpirun), "../etc/openmpi-mca-params.conf"),
    )
    schedulers = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE")
    text = "\n".join((*env, *map(text_of, files)))
    return any(name in env for name in schedulers) or bool(_MPI_LOGIN.search(text))
