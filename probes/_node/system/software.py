"""The versions of torch, NCCL and the driver, read from files and NVML. Nothing imports torch."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from typing import Any

from ..common.spool import raw
from .nvml import Gpus
from .resources import text_of

# Asks the job's Python with its packages, which this process runs without.
_FIND_TORCH = (
    "import importlib.util as u, os; found = u.find_spec('torch'); "
    "os.write(1, b'\\0' + os.fsencode(found and found.origin or ''))"
)
_MPI_LOGIN = re.compile(r"(?m)^\s*(?:OMPI_MCA_|PRTE_MCA_)?(?:plm|orte_rsh|orte_launch)|^\w*HYDRA_")


def packages(cwd: str, env: dict[str, str]) -> dict[str, Any]:
    asked = subprocess.run(
        [sys.executable, "-c", _FIND_TORCH],
        cwd=raw(cwd),
        env={raw(name): raw(value) for name, value in env.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=10,
    )
    if asked.returncode:
        raise OSError(f"the job's Python ended with status {asked.returncode}")
    origin = os.fsdecode(asked.stdout.rpartition(b"\0")[2])
    return of_torch(os.path.dirname(origin)) if origin else {}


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


def driver(gpus: Gpus) -> dict[str, Any] | None:
    if gpus.condition()["nvml_blocks_on"]:
        raise TimeoutError("NVML does not answer")
    if not gpus.each:
        return None
    nvml = gpus.each[0].nvml
    found = {"version": nvml.nvmlSystemGetDriverVersion()}
    with suppress(nvml.NVMLError):
        found["cuda"] = nvml.nvmlSystemGetCudaDriverVersion() // 1000
    return found


def mpi_is_configured(env: dict[str, str]) -> bool:
    """Whether mpirun may have been told to reach the other nodes by other means than `ssh`."""
    mpirun = os.path.realpath(shutil.which("mpirun") or "/usr/bin/mpirun")
    files = (
        os.path.expanduser("~/.openmpi/mca-params.conf"),
        "/etc/openmpi/openmpi-mca-params.conf",
        os.path.join(os.path.dirname(mpirun), "../etc/openmpi-mca-params.conf"),
    )
    schedulers = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE")
    settings = "\n".join((*env, *map(text_of, files)))
    return any(name in env for name in schedulers) or bool(_MPI_LOGIN.search(settings))
