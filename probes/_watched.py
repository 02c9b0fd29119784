"""What a node reports of the jobs that ranktop did not start."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct

from ._devices import GpuReading
from ._observations import RankReading, Stack


class Seen(Struct, frozen=True):
    """A rank, or a launcher that has started none yet, and who it says it is."""

    pid: int
    rank: int | None  # A launcher's `rank` and `world_size` count nodes.
    world_size: int
    reading: RankReading  # Its `rank` is the pid, as are those of the GPUs.
    master: str = ""
    job: str = ""  # What MPI or Slurm calls it.
    launcher: str = ""
    script: str = ""
    born: float = 0
    age: float = 0
    network: str = ""  # Containers each have their own loopback.
    starter: int | None = None
    is_launcher: bool = False
    has_torch: bool = True
    has_joined: bool = False
    is_arriving: bool = False
    env: Mapping[str, str] = {}
    logs: tuple[str, ...] = ()
    owns_logs: bool = True  # Or they are its launcher's.
    spy_problem: str | None = None
    glimpse: Stack = ()  # Only on request, and only if it moves.
    secrets: tuple[str, ...] = ()  # The fingerprints of those in its variables and arguments.


class LogPiece(Struct, frozen=True):
    path: str
    offset: int
    data: str  # A character for each byte.
    is_backlog: bool  # It was written before we looked, perhaps by an earlier job.
    silent_for: float


class Sighting(Struct, frozen=True):
    machine: str = ""  # Equal for two hosts that see the same processes.
    names: tuple[str, ...] = ()
    processes: tuple[Seen, ...] = ()
    logs: Mapping[str, LogPiece] = {}
    gpus: tuple[GpuReading, ...] = ()
    no_gpu: str | None = None
    nvml_blocks_on: str | None = None
    awaits_spy: bool = False
