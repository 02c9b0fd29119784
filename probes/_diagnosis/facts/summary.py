"""Makes a node's readings from its summary and its last whole ones. See `_node/summary.py`."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from ..._bounds import Float, Gpus, Int, Items
from ..._devices import GpuReading
from ..._observations import RankReading, Readings


class _Gpu(Struct, array_like=True, gc=False):
    index: Int
    utilization: Int | None
    memory_used: Int | None
    power: Float | None
    temperature: Int | None
    host_memory_used: Int | None
    sizes: Items[Int | None]  # Of its processes.


class _Rank(Struct, array_like=True, gc=False):
    rank: Int
    cpu: Float | None
    memory: Int | None
    idle_for: Float
    quiet_for: Float
    asleep_for: Float
    # The rest needs the hook.
    stack_still_for: Float = 0
    counters_still_for: Float = 0
    silent_for: Float = 0
    nothing_new_for: Float | None = None
    line_still_for: Float | None = None
    first_reached_for: Float | None = None
    pending: bool | None = None
    counts: Items[Int | None] = ()  # Of its groups, as is the next.
    are_pending: Items[bool] = ()


class Summary(Struct):
    ranks: Items[_Rank]
    gpus: Gpus[_Gpu]
    is_all: bool  # Otherwise more has changed in the ranks, and their numbers are only shown.

    @property
    def all_move(self) -> bool:
        return all(rank.counts and not rank.counters_still_for for rank in self.ranks)

    def applied_to(self, whole: Readings) -> Readings:
        """What `whole` lacks is dropped, and so is what the summary lacks."""
        ranks, gpus = {r.rank: r for r in self.ranks}, {gpu.index: gpu for gpu in self.gpus}
        return replace(
            whole,
            ranks=tuple([_rank(old, ranks[old.rank]) for old in whole.ranks if old.rank in ranks]),
            gpus=tuple([_gpu(old, gpus[old.index]) for old in whole.gpus if old.index in gpus]),
        )


def _gpu(old: GpuReading, new: _Gpu) -> GpuReading:
    processes = old.processes
    if new.sizes != tuple([process.memory for process in processes]):
        sized = zip(processes, new.sizes, strict=False)
        processes = tuple([replace(process, memory=size) for process, size in sized])
    return replace(
        old,
        utilization=new.utilization,
        memory_used=new.memory_used,
        power=new.power,
        temperature=new.temperature,
        host_memory_used=new.host_memory_used,
        processes=processes,
    )


def _rank(old: RankReading, new: _Rank) -> RankReading:
    if progress := old.progress:
        groups = [
            group
            if progress.stack and count == group.count
            else replace(group, count=count, pending=pending, unfinished=None)
            for group, count, pending in zip(
                progress.groups, new.counts, new.are_pending, strict=False
            )
        ]
        counts = progress.counts
        if counts and counts.new_groups is not None and not progress.stack:
            counts = replace(counts, new_groups=None)  # They no longer pass for up to date.
        progress = replace(
            progress,
            counts=counts,
            stack_still_for=new.stack_still_for,
            counters_still_for=new.counters_still_for,
            silent_for=new.silent_for,
            nothing_new_for=new.nothing_new_for,
            line_still_for=new.line_still_for,
            first_reached_for=new.first_reached_for,
            pending=new.pending,
            groups=tuple(groups),
        )
    return replace(
        old,
        cpu=new.cpu,
        memory=new.memory,
        idle_for=new.idle_for,
        quiet_for=new.quiet_for,
        asleep_for=new.asleep_for,
        progress=progress,
    )
