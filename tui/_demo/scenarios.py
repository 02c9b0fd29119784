"""The demo's faults, and what each needs of this machine to be real."""

from __future__ import annotations

import re
import shutil
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ...launchers._spec.job import Job
from ...probes._node.system.gpu_processes import devices
from ...probes._node.system.gpus import open_gpus

RANKS = 4


def _no_torch() -> str | None:
    advice = f"the demo trains with torch. Install it: {sys.executable} -m pip install torch"
    return None if find_spec("torch") else advice


def _no_mpi() -> str | None:
    lacking = [] if find_spec("mpi4py") else ["mpi4py"]
    if not shutil.which("mpirun") and not Path(sys.executable).with_name("mpirun").exists():
        lacking.append("mpirun")
    return _no_torch() or (f"needs {' and '.join(lacking)}" if lacking else None)


@cache
def _no_gpus(needed: int) -> str | None:
    gpus, wish = open_gpus(), "needs a free GPU" if needed == 1 else f"needs {needed} free GPUs"
    readings = devices(gpus)
    if len(readings) < needed:
        return f"{wish}: {gpus.absent or f'there is only {len(readings)}'}"
    for gpu in readings[:needed]:
        if gpu["holders"] or gpu["instances"]:
            return f"{wish}: GPU {gpu['index']} is {'in use' if gpu['holders'] else 'split by MIG'}"
    return _no_torch() or (None if _is_built_for_cuda() else "needs a build of torch with CUDA")


def _is_built_for_cuda() -> bool:
    """Read from its file, because importing torch takes seconds."""
    spec = find_spec("torch")
    assert spec and spec.origin
    version = Path(spec.origin).with_name("version.py")
    return version.exists() and bool(re.search(r"(?m)^cuda\b.*= *['\"]", version.read_text()))


class Scenario(NamedTuple):
    fault: str
    obstacle: Callable[[], str | None] = _no_torch  # Why this machine can't show it.
    has_automatic_fix: bool = False  # By a retry; otherwise only a person can.
    ranks: int = RANKS
    gpus: int = 0


SCENARIOS = {
    "wrong-interface": Scenario("an interface's name from another cluster", has_automatic_fix=True),
    "stalled-rank": Scenario("one rank waits for a batch that never comes"),
    "collective-mismatch": Scenario("one rank makes a call that the others don't"),
    "exception": Scenario("one rank raises, and takes the others down"),
    "slow-input": Scenario("one rank's batches come slowly, and the others wait for it"),
    "port-in-use": Scenario("the script insists on a port that is taken"),
    "no-mpirun": Scenario("an mpi4py script is started without mpirun", _no_mpi, True, 2),
    "duplicate-gpu": Scenario(
        "the script puts two ranks on one GPU", lambda: _no_gpus(1), True, 2, 1
    ),
    "all-on-gpu-0": Scenario("every rank takes the first GPU", lambda: _no_gpus(2), True, 2, 2),
    "p2p-hang": Scenario(
        "the first collective hangs", lambda: "needs GPUs whose direct transfers are broken"
    ),
    "global-rank": Scenario(
        "the global rank is used as a GPU's index", lambda: "needs two nodes with GPUs"
    ),
    "containers": Scenario(
        "NCCL offers an address inside a container", lambda: "needs containers on two hosts"
    ),
}


@contextmanager
def staged(name: str) -> Iterator[tuple[Job, str]]:
    """The job and a line on what is wrong with it. The fault lasts as long as the context."""
    scenario = SCENARIOS[name]
    command, env = ("demo.py", name), {}
    story = f"{scenario.ranks} ranks start, with this fault: {scenario.fault}"
    with socket.socket() as squatter:
        if name == "wrong-interface":
            present = {interface for _, interface in socket.if_nameindex()}
            absent = next(each for number in count(7) if (each := f"eth{number}") not in present)
            env = {"GLOO_SOCKET_IFNAME": absent}
            story = (
                f"{RANKS} ranks start with GLOO_SOCKET_IFNAME={absent}, as if from another cluster"
            )
        elif name == "port-in-use":
            squatter.bind(("127.0.0.1", 0))
            squatter.listen()
            env = {"DEMO_PORT": str(squatter.getsockname()[1])}
        job = Job(
            command=command[:1] if name == "wrong-interface" else command,
            cwd=str(Path(__file__).parent),
            nproc_per_node=scenario.ranks,
            gpus=tuple(range(scenario.gpus)) or None,
            python=sys.executable,
            env=env,
            check=False,  # The ranks are to meet the fault themselves.
        )
        yield job, story
