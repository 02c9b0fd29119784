"""The environment that the login and `--setup` gave, kept for processes that start elsewhere.

mpirun and srun start keepers, and Slurm the agent, without passing through our login.
"""

from __future__ import annotations

import os

from .spool import VARIABLE, Spool

SET_UP = "RANKTOP_SET_UP"  # The login exports it once --setup has run.
OF_LOGIN = "RANKTOP_BEFORE_SETUP_"  # Before a name, it holds the value that sshd gave.
# In the link and the agent. A keeper that is forked from them writes the job's mark over it.
ROOM, ROOM_VALUE = "RANKTOP_ROOM", "-" * 300
_FILE = "login.json"
# These describe the step in which the link runs. A rank that saw them would take itself for the
# only task of a Slurm job, and an srun would inherit the step's size.
_OF_THE_STEP = (
    "SLURM_STEP", "SLURM_NNODES", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASK", "SLURM_PROCID",
    "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_CPU_BIND", "SLURM_DISTRIBUTION",
    "SLURM_SRUN_COMM", "SLURM_LAUNCH_NODE", "SLURM_UNBUFFEREDIO", "SLURM_MPI_TYPE",
)  # fmt: skip
_OF_THE_LAUNCHER = ("OMPI_", "PMI", "HYDRA_", "MPI_", "SLURM", "CUDA_VISIBLE_", "ROCR_VISIBLE_")


def starter(spool: Spool, role: str) -> str:
    return spool.path(f"start-{role}.sh")


def has_run_setup() -> bool:
    return SET_UP in os.environ


def is_saved(spool: Spool) -> bool:
    return os.path.exists(starter(spool, "agent_host"))


def save(spool: Spool, replaced: dict[str, str]) -> None:
    from shlex import quote

    in_step = "SLURM_STEP_ID" in os.environ and "RANKTOP_OWN_STEP" in os.environ
    dropped = (VARIABLE, SET_UP, OF_LOGIN, "RANKTOP_OWN_STEP", *(_OF_THE_STEP if in_step else ()))
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    spool.write(_FILE, {**kept, **replaced})
    for role in ("keeper", "agent_host"):
        # A Python that a module loaded may not start without its libraries.
        exported = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        if role == "keeper":
            exported[VARIABLE] = spool.root
        lines = [f"export {name}={quote(value)}" for name, value in exported.items()]
        lines.append(f'exec {" ".join(map(quote, spool.command(role)))} "$@"\n')
        with open(starter(spool, role), "wb") as script:
            script.write(os.fsencode("\n".join(lines)))


def load(spool: Spool) -> dict[str, str]:
    environment: dict[str, str] = spool.read(_FILE) or dict(os.environ)
    return environment


def over_launchers(spool: Spool) -> dict[str, str]:
    """The login's variables over this process's, except those that the launcher just set."""
    launchers = {k: v for k, v in os.environ.items() if k.startswith(_OF_THE_LAUNCHER)}
    return {**os.environ, **load(spool), **launchers}
