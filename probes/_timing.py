"""What a rank's hook reports of where its time goes."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from ._bounds import Count, Float, Name

Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class Saves(Struct, frozen=True, gc=False):
    """The last few checkpoints. Short ones count only as far as a sample found them."""

    count: Count
    seconds: Seconds
    within: Seconds  # From the end of the one before them to the end of the last.
    ago: Seconds
    place: Name = ""


class Cores(Struct, frozen=True, gc=False):
    at: Float  # On the node's clock.
    waited: Seconds  # The main thread could have run, and had no core.
    allowed: Count  # Cores, by its affinity. The lowest tells one such set from another.
    first: Count
    of_node: Count
    threads: Count = 1  # Of torch's operators.
    workers_waiting: Seconds = 0  # Of each second, lately.
    quota: Seconds | None = None  # Its cgroup's, in cores.
    periods: Count = 0  # Those of the quota, and those in which it ran out.
    throttled: Count = 0


class Timing(Struct, frozen=True, gc=False):
    """The main thread's time from the rank's first backward pass to its last."""

    seconds: Seconds = 0
    # These seven leave out evaluations, and the step with which an epoch begins.
    input: Seconds = 0
    compute: Seconds = 0
    communication: Seconds = 0
    checkpoint: Seconds = 0
    gc: Seconds = 0
    other: Seconds = 0
    passes: Count = 0
    steps: Count = 0
    passes_a_step: Count = 1
    step_seconds: Seconds | None = None  # The median of the last 31 steps.
    input_at: Name = ""  # The script's line.
    has_workers: bool | None = None  # Its DataLoader has.
    saves: Saves | None = None
    gc_pauses: Annotated[tuple[tuple[Count, Seconds], ...], Meta(max_length=16)] = ()  # By step.
    cores: Cores | None = None
