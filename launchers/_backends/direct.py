"""The two ways to do without a launcher."""

from __future__ import annotations

from .._errors import UserError
from .._spec.job import Job
from .._spec.plan import Process, StartedBy
from .base import Backend, Layout, Seat


class Direct(Backend):
    """The agent starts each rank."""

    started_by: StartedBy = "agent"

    def validate(self, job: Job) -> None:
        super().validate(job)
        if job.launcher_args:
            raise UserError(f"--launcher {job.launcher} takes no --launcher-arg")


class SelfSpawning(Direct):
    """The command runs once on each node and starts its own ranks."""

    started_by = "command"

    def launcher(self, layout: Layout, seat: Seat) -> Process:
        # Not RANK or LOCAL_RANK: Lightning would conclude that its ranks exist already.
        place = {"NODE_RANK": str(seat.node_rank), "NNODES": str(len(layout.seats))}
        env = {**self.node_env(layout, seat), **place}
        theirs = layout.job.env_on(seat.host)
        kept = {name: value for name, value in env.items() if name not in theirs}
        return Process(None, layout.job.argv(seat.facts.python), kept)

    def rank_env(self, layout: Layout, seat: Seat, rank: int) -> dict[str, str | None]:
        return {}
