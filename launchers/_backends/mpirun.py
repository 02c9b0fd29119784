"""Open MPI's or MPICH's mpirun, started on the first node. It logs in to the others itself."""

from __future__ import annotations

from .._spec.job import Job
from .._spec.plan import Process
from .base import Backend, Layout, Seat


class Mpirun(Backend):
    started_by = "remote"
    tool = "mpirun"
    planned_options = (
        "-n", "-np", "--np", "-N", "-ppn", "-npernode", "--npernode", "-H", "-host", "--host",
        "-hosts", "-f", "-hostfile", "--hostfile", "-machinefile", "--machinefile",
    )  # fmt: skip

    def tool_request(self, job: Job, host: str) -> dict[str, object]:
        return {"version": True}  # Open MPI and MPICH share the name and little else.

    def _is_open_mpi(self, layout: Layout) -> bool:
        """Hydra is the launcher of MPICH, Intel MPI and MVAPICH."""
        found = layout.seats[0].facts.tool
        return not found or "open" in found.version.lower()

    def rank_variable(self, layout: Layout) -> str:
        return "OMPI_COMM_WORLD_RANK" if self._is_open_mpi(layout) else "PMI_RANK"

    def launcher(self, layout: Layout, seat: Seat) -> Process | None:
        if seat.node_rank:
            return None
        open_mpi, given = self._is_open_mpi(layout), layout.job.launcher_args
        places = [f"{_name(other, layout)}:{len(other.ranks)}" for other in layout.seats]
        argv = [self.tool_path(seat), *given]
        if not open_mpi:
            argv += ["-hosts", ",".join(places)]
        elif not any("bind-to" in word for word in given):
            # Or a rank and all its DataLoader workers would share one core.
            argv += ["--bind-to", "none"]
        # One program for each node, because each has its own spool.
        for other, place in zip(layout.seats, places, strict=True):
            argv += [":"] * bool(other.node_rank) + ["-H", place] * open_mpi
            argv += ["-n", str(len(other.ranks)), "/bin/sh", other.keeper_from_afar]
        return Process(None, tuple(argv), self._env(layout))

    def _env(self, layout: Layout) -> dict[str, str]:
        env: dict[str, str] = {}
        if layout.seats[0].facts.is_root:
            env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        if layout.job.slurm:  # Both then start their daemons with srun, beside our own steps.
            env["SLURM_OVERLAP"] = "1"
            env["OMPI_MCA_ess_base_forward_signals"] = "none"  # Slurm signals the ranks itself.
            env["SLURM_NODELIST"] = ",".join(seat.host for seat in layout.seats)
            env["SLURM_NNODES"] = str(len(layout.seats))
            env["SLURM_TASKS_PER_NODE"] = ",".join(str(len(seat.ranks)) for seat in layout.seats)
        return env


def _name(seat: Seat, layout: Layout) -> str:
    if layout.job.slurm:
        return seat.host
    return seat.facts.peer_name or seat.facts.address or seat.host
