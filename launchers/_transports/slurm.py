"""The nodes of a Slurm allocation, reached with `srun --overlap` and no SSH."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...probes._findings import AllocationEnd
from .._detached import Detached
from .base import shell_script
from .command import PrefixTransport, output_of

# srun takes these as options, and they describe the user's job, not our steps.
_SIZES = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NNODES", "SLURM_DISTRIBUTION", "SLURM_HOSTFILE")
_PER_TASK = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND", "SLURM_GPU_BIND")
_OUTPUT = ("SLURM_LABELIO", "SLURM_STDOUTMODE", "SLURM_STDINMODE", "SLURM_STDERRMODE")


def for_ranks(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not name.startswith(_SIZES)}


async def job_state(job_id: str, environment: Mapping[str, str]) -> list[str] | None:
    """State, reason, expected start and nodes. None if Slurm can't be asked just now."""
    query = ("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T|%r|%S|%N")
    status, text = await output_of(*query, environment=environment)
    if status == 0 and text.count("|") >= 3:
        return text.splitlines()[0].split("|")
    return ["FORGOTTEN", "", "", ""] if status == 0 or "Invalid job id" in text else None


async def why_ended(job_id: str, environment: Mapping[str, str]) -> AllocationEnd | None:
    state = await job_state(job_id, environment)
    if state is None or state[0] in ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "RESIZING"):
        return None
    if state[0] == "TIMEOUT" or state[1] == "TimeLimit":
        return AllocationEnd("TIMEOUT", f"Slurm job {job_id} reached its time limit")
    known = state[0] not in ("FORGOTTEN", "COMPLETING", "COMPLETED")
    how = f" ({state[0]})" if known else ""
    return AllocationEnd(state[0], f"Slurm job {job_id} has ended{how}")


def step_command(job_id: str, host: str, name: str) -> list[str]:
    return [
        *("srun", f"--jobid={job_id}", "--overlap", "--whole", "--quiet", "--chdir=/"),
        *("--nodes=1", "--ntasks=1", f"--nodelist={host}", f"--job-name={name}"),
        *("--mpi=none", "--cpu-bind=none", "--export=ALL"),
    ]


class SlurmTransport(PrefixTransport):
    def __init__(
        self, host: str, job_id: str, environment: Mapping[str, str], records: Path
    ) -> None:
        kept = {
            k: v for k, v in for_ranks(environment).items() if not k.startswith(_PER_TASK + _OUTPUT)
        }
        self._variables = {**kept, "RANKTOP_OWN_STEP": "1"}
        super().__init__(host, self._variables)
        self._job_id = job_id
        self._records = records

    def _srun(self, name: str) -> list[str]:
        return step_command(self._job_id, self._host, name)

    async def command(self, login: bool) -> tuple[list[str], Mapping[str, str]]:
        # No login shell, as on this machine: the profile would undo the user's environment.
        shell = ["/bin/sh", "-c", shell_script(login=False)]
        # Without --unbuffered, Slurm holds output back until a line is whole.
        return [*self._srun("ranktop-link"), "--unbuffered", *shell], self._variables

    def explain(self, errors: str) -> str:
        return f"no step could be started in Slurm job {self._job_id}: {errors}"

    async def why_gone(self) -> AllocationEnd | None:
        return await why_ended(self._job_id, self._variables)

    def hold(self, argv: Sequence[str]) -> None:
        holder = Detached(self._records / f"srun-{self._host}")
        holder.start([*self._srun("ranktop"), *argv], self._variables)
