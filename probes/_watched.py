"""What a node reports of the jobs that ranktop did not start."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct

from ._devices import GpuReading
from ._observations import RankReading, Stack


class FoundProcess(Struct, frozen=True):
    """A rank, or a launcher that has not started its ranks yet."""

    pid: int
    rank: int | None  # A launcher's `rank` and `world_size` count nodes.
    world_size: int
    reading: RankReading  # Its `rank` is the pid, as are the ranks in the GPU readings.
    master: str = ""
    job: str = ""  # The job's id in MPI or Slurm.
    launcher: str = ""
    script: str = ""
    born: float = 0
    age: float = 0
    network: str = ""  # Its network namespace: each container has its own loopback.
    launcher_pid: int | None = None
    is_launcher: bool = False
    has_torch: bool = True
    has_joined: bool = False
    at_rendezvous: bool = False
    env: Mapping[str, str] = {}
    logs: tuple[str, ...] = ()
    owns_logs: bool = True  # Otherwise they are its launcher's.
    spy_problem: str | None = None
    sampled_stack: Stack = ()  # Of a rank that makes progress, if a viewer asked for it.
    secrets: tuple[str, ...] = ()  # Fingerprints of the secrets in its variables and arguments.


class LogChunk(Struct, frozen=True):
    """What a log file has gained. The bytes of all chunks follow the snapshot in its frame."""

    path: str
    offset: int
    size: int
    is_backlog: bool  # It was written before the first scan, perhaps by an earlier job.
    silent_for: float


class ProcessSnapshot(Struct, frozen=True):
    """The result of one scan of a node."""

    machine: str = ""  # Equal for two hosts that see the same processes.
    names: tuple[str, ...] = ()
    processes: tuple[FoundProcess, ...] = ()
    logs: Mapping[str, LogChunk] = {}
    gpus: tuple[GpuReading, ...] = ()
    no_gpu: str | None = None
    nvml_blocks_on: str | None = None
    awaits_spy: bool = False
