"""What a rank answers during a profile, and the profile that the answers add up to."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ..._bounds import Count, Float, Items, Name

# `unsplit` is compute or communication, where the two can't be told apart.
Part = Literal["input", "compute", "communication", "unsplit", "checkpoint", "gc", "other"]
PARTS: tuple[Part, ...] = (
    "input", "compute", "unsplit", "communication", "checkpoint", "gc", "other",
)  # fmt: skip
Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class Line(Struct, frozen=True):
    file: Name
    line: Count
    source: Name
    part: Part
    seconds: Seconds

    @property
    def place(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}"


class Traced(Struct, frozen=True):
    state: Literal["waiting", "recording", "done", "refused"]
    reason: Name = ""
    marked_at: Float = 0  # The node's time at the trace's own mark.


class Measured(Struct, frozen=True, dict=True):
    """All since the profile began, so that the last answer of a rank that dies is of use."""

    id: Name
    spent: Mapping[Part, Seconds] = {}
    lines: Items[Line] = ()
    # `python` is a job on a GPU that can't be asked. `py-spy` is one without the hook.
    seen_by: Literal["cpu", "gpu", "python", "py-spy"] = "cpu"
    samples: Count = 0
    has_workers: bool | None = None  # Its DataLoader.
    gpu_busy: Seconds = 0
    step_seconds: Seconds | None = None
    passes: Count = 0  # Backward passes since the rank joined its group.
    passes_per_step: Seconds = 1
    pauses: Items[tuple[Part, Count, Seconds]] = ()  # The long ones, with their backward pass.
    stands_for: Seconds = 0  # If it has stopped making steps: for how long, and where.
    stands_at: Name = ""
    is_done: bool = False
    problem: Name = ""  # Why it can't be profiled.
    trace: Traced | None = None

    @cached_property
    def seconds(self) -> float:
        return sum(self.spent.values())

    def share(self, part: Part) -> float:
        return self.spent.get(part, 0) / self.seconds if self.seconds else 0


class RankProfile(Struct, frozen=True):
    rank: int
    host: str
    measured: Measured | None = None
    # Why it has given less than the whole profile.
    cut_short: Literal["ended", "silent", "stands"] | None = None

    @property
    def has_samples(self) -> bool:
        return bool(self.measured and self.measured.seconds)


class RankTrace(Struct, frozen=True):
    rank: int
    host: str
    marked_at: float = 0  # On the supervisor's clock.
    problem: str = ""


class Profile(Struct, frozen=True):
    state: Literal["sampling", "tracing", "done"]
    ranks: tuple[RankProfile, ...]
    traces: tuple[RankTrace, ...] = ()
