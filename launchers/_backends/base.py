"""What a launcher owes the planner."""

from __future__ import annotations

from typing import NamedTuple

from ...probes._observations import NodeFacts
from .._job import Job
from .._plan import Master, Process


class Seat(NamedTuple):
    """One node's place in the job."""

    job: Job
    facts: NodeFacts
    master: Master
    node_rank: int
    ranks: range
    world_size: int


class Backend:
    modules: tuple[str, ...] = ()  # What the job's Python must be able to import.

    def validate(self, job: Job) -> None:
        """Raises UserError for a job that this launcher can't run."""

    def launcher(self, seat: Seat) -> Process | None:
        """The program that starts the ranks. In place of the script it gets `facts.keeper`."""
        return None

    def rank_env(self, seat: Seat, rank: int) -> dict[str, str]:
        """The variables of a rank that the launcher does not set itself."""
        return {}

    def restarts(self, job: Job) -> bool:
        return False
