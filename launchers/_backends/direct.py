"""No launcher: the agent starts each rank, with the variables that torchrun would set."""

from __future__ import annotations

from .._errors import UserError
from .._job import Job
from .base import Backend, Seat


class Direct(Backend):
    def validate(self, job: Job) -> None:
        if job.launcher_args:
            raise UserError("the direct launcher takes no --launcher-arg. Choose a --launcher")

    def rank_env(self, seat: Seat, rank: int) -> dict[str, str]:
        return {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank - seat.ranks.start),
            "WORLD_SIZE": str(seat.world_size),
            "LOCAL_WORLD_SIZE": str(len(seat.ranks)),
            "GROUP_RANK": str(seat.node_rank),
            "MASTER_ADDR": seat.master.address,
            "MASTER_PORT": seat.master.port,
        }
