"""What ranktop needs from a batch scheduler."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from ...probes._findings import AllocationEnd
from .._spec.job import Job
from .._transports.base import Transport

# Runs a short command, as `output_of` does on this machine: gives its exit status and output.
RunCommand = Callable[..., Awaitable[tuple[int, str]]]


class State(Enum):
    QUEUED = auto()
    RUNNING = auto()
    PAUSED = auto()
    TIMED_OUT = auto()
    ENDED = auto()  # In any other way, or so long ago that the scheduler has forgotten the job.

    @property
    def is_final(self) -> bool:
        return self in (State.TIMED_OUT, State.ENDED)


class JobStatus(NamedTuple):
    id: str
    state: State
    word: str  # The scheduler's own name for the state, such as PREEMPTED.
    reason: str | None = None
    start: str | None = None  # When a queued job is expected to start.
    nodes: str = ""  # A host list, such as n[1-2].


class Scheduler(Protocol):
    """One for each run. It keeps its request in files, so that a later supervisor can go on."""

    async def allocate(
        self, job: Job, name: str, on_status: Callable[[JobStatus], None], resume: bool = False
    ) -> JobStatus:
        """Waits until the nodes are granted. `resume` takes up the last request, if it is alive."""

    async def release(self) -> bool:
        """Gives back what `allocate` asked for. False if that has to be tried again."""

    async def status(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        """One query for all the jobs. It is empty if the scheduler doesn't answer."""

    async def why_ended(self, job_id: str) -> AllocationEnd | None:
        """None unless the job has certainly ended."""

    async def cancel(self, job_id: str) -> bool:
        """False if the job may still be there."""

    def transport(self, job_id: str, host: str, is_private: bool = False) -> Transport:
        """The way to a shell on one of the job's nodes. No other node may see a private one."""
