"""Decides which losses of time are large and lasting enough to report."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from statistics import median

from ..._findings import Fix, manual_fix
from ..._text import count
from ..rules.fixes import setting
from . import wording
from .pace import LEAST_INTERVALS, Interval, Pace, lasting, total
from .wording import Loss

_TO_KEEP = 0.6  # Of the least share, for a finding that is open.
_WITHOUT_A_FREE_CORE = 0.5  # On the CPU, a loader's work has to be done by some core.
_LATELY = 4  # Intervals.
_SHORT_SAVE = 5.0  # The GPU may have queued work for all of it.
_LEAST_SAVING, _LONG_SAVING = 30.0, 600.0  # Over the latter, one save after the first is enough.
_Paces = Mapping[int, Pace]


def find(paces: _Paces, known: Collection[str], gc_of_job: float) -> list[Loss]:
    """`known` are the parts of the open findings. The largest loss is first."""
    ready = {rank: pace for rank, pace in paces.items() if len(pace.intervals) >= LEAST_INTERVALS}
    paces, gc_of_job = ready, gc_of_job * (len(ready) == len(paces))
    if not paces:
        return []
    sums = {rank: total(pace.intervals) for rank, pace in paces.items()}
    least = {part: s * (_TO_KEEP if part in known else 1) for part, s in wording.LEAST.items()}
    cpu = _cpu(paces, sums, least["cpu"])
    losses = (
        cpu,
        _input(paces, sums, least["input"], set(cpu.ranks if cpu else ())),
        _checkpoint(paces, sums, least["checkpoint"]),
        _gc(paces, sums, least["gc"], gc_of_job),
    )
    return sorted(filter(None, losses), key=lambda loss: -loss.share)


def _shares(
    paces: _Paces, sums: Mapping[int, Interval], part: str, least: float
) -> dict[int, float]:
    """Python runs ahead of the GPU, so its time is lost only as far as the GPU is idle."""
    at = Interval._fields.index(part)
    return {
        rank: _share(paces[rank], own, at)
        for rank, own in sums.items()
        if own[at] >= least * own.seconds
    }


def _share(pace: Pace, own: Interval, at: int) -> float:
    """A loss that has lately begun gets its present size."""
    intervals = list(pace.intervals)
    if min(i[at] / i.seconds for i in intervals[-_LATELY:]) > 1.25 * own[at] / own.seconds:
        intervals = intervals[-_LATELY:]
        own = total(intervals)
    return min(lasting((i[at], i.seconds) for i in intervals), _idle(own))


def _idle(own: Interval) -> float:
    return own.gpu_idle / own.seconds


def _loss(part: str, shares: Mapping[int, float], least: float) -> Loss | None:
    lost = {rank: share for rank, share in shares.items() if share >= least}
    return Loss(part, median(lost.values()), tuple(sorted(lost))) if lost else None


def _measured(loss: Loss, paces: _Paces, sums: Mapping[int, Interval]) -> tuple[str, ...]:
    pace, own = paces[loss.ranks[0]], sums[loss.ranks[0]]
    spent = f"{getattr(own, loss.part):.1f} s of the last {own.seconds:.0f} s"
    idle = f", and its GPU was idle for {_idle(own):.0%} of the time" if pace.has_gpu else ""
    return (f"it spent {spent} {wording.ACTIVITY[loss.part]}{idle}",)


def _input(
    paces: _Paces, sums: Mapping[int, Interval], least: float, starved: Collection[int]
) -> Loss | None:
    shares = _shares(paces, sums, "input", least)
    least_waiting = min(own.communication / own.seconds for own in sums.values())
    for rank in shares:
        own = sums[rank]
        # A pipeline's first stage, say, would only wait the longer for the others.
        shares[rank] -= own.communication / own.seconds - least_waiting
        if rank in starved:
            shares[rank] -= own.cpu / own.seconds
        if is_full(own) and not paces[rank].has_gpu and shares[rank] < _WITHOUT_A_FREE_CORE:
            shares[rank] = 0
    loss = _loss("input", shares, least)
    if not loss:
        return None
    timing = paces[loss.ranks[0]].timing
    fixes: tuple[Fix, ...] = (wording.CHEAPER_BATCHES, wording.MORE_CORES)
    if not is_full(sums[loss.ranks[0]]):
        fixes = (wording.more_workers(loss.share, timing.has_workers), wording.CHEAPER_BATCHES)
    return loss._replace(place=timing.input_at, measured=_measured(loss, paces, sums), fixes=fixes)


def is_full(own: Interval) -> bool:
    return own.full > 0.6 * own.seconds


def _checkpoint(paces: _Paces, sums: Mapping[int, Interval], least: float) -> Loss | None:
    shares = {}
    for rank, pace in paces.items():
        saves = pace.timing.saves
        if not saves or saves.within < (_LEAST_SAVING if saves.count > 1 else _LONG_SAVING):
            continue
        # A save that is overdue shows that they have become rarer.
        within = saves.within + max(0, saves.ago - saves.within / max(1, saves.count))
        is_short = saves.seconds < _SHORT_SAVE * saves.count
        shares[rank] = min(saves.seconds / within, _idle(sums[rank]) if is_short else 1)
    loss = _loss("checkpoint", shares, least)
    if not loss or not (saves := paces[loss.ranks[0]].timing.saves):
        return None
    measured = f"it spent {saves.seconds:.1f} s of {saves.within:.0f} s saving checkpoints"
    return loss._replace(place=saves.place, measured=(measured,))


def _gc(paces: _Paces, sums: Mapping[int, Interval], least: float, of_job: float) -> Loss | None:
    loss = _loss("gc", _shares(paces, sums, "gc", least), least)
    if of_job >= max(least, 1.25 * loss.share if loss else 0):
        ranks = tuple(rank for rank, pace in sorted(paces.items()) if pace.timing.gc_pauses)
        reason = "the ranks collect in different steps, and each time all wait"
        loss = Loss("gc", of_job, ranks, reason=reason) if ranks else loss
    return loss and loss._replace(measured=_measured(loss, paces, sums))


def _cpu(paces: _Paces, sums: Mapping[int, Interval], least: float) -> Loss | None:
    """Only where the job's own settings are the cause, and not the node's other users."""
    shares = _shares(paces, sums, "cpu", least)
    causes = {rank: cpu_cause(paces[rank]) for rank in shares if is_full(sums[rank])}
    loss = _loss("cpu", {rank: shares[rank] for rank in causes if causes[rank]}, least)
    if not loss or not (cause := causes[loss.ranks[0]]):
        return None
    return loss._replace(reason=cause[0], fixes=cause[1], measured=_measured(loss, paces, sums))


def cpu_cause(pace: Pace) -> tuple[str, tuple[Fix, ...]] | None:
    """Of a rank whose job uses up its cores. On the CPU, using all of a node is no mistake."""
    cores, use = pace.timing.cores, pace.use
    if not cores:
        return None
    ranks, most = use.ranks, float(cores.allowed)
    reason, fixes = "", (wording.MORE_CORES,)
    if cores.quota and pace.is_throttled:
        ranks, most = use.ranks_on_node, cores.quota
        reason = f"its cgroup's CPU quota is {most:g} core{'s' * (most != 1)}"
        reason, fixes = f"{reason} for {count(ranks, 'rank')}", (_RAISE_QUOTA,)
    elif cores.allowed < cores.of_node:
        reason = f"its CPU affinity gives {count(ranks, 'rank')} {cores.allowed} of the node's "
        reason, fixes = f"{reason}{cores.of_node} cores", (_WIDEN_AFFINITY,)
    elif pace.has_gpu:
        reason = f"{count(ranks, 'rank')} and their workers keep all {cores.allowed} cores busy"
    if cores.threads > 1 and cores.threads * ranks > most:
        threads = f"torch runs {cores.threads} threads in each rank"
        crowd = f"a node has {count(cores.allowed, 'core')} for {count(ranks, 'rank')}"
        fewer = _fewer_threads(max(1, int(most / ranks)))
        return f"{threads}, and {reason or crowd}", (fewer, *fixes)
    return (reason, fixes) if reason else None


def _fewer_threads(threads: int) -> Fix:
    return setting(
        "fewer-threads",
        f"Run {count(threads, 'thread')} in each rank",
        "none; a call of `torch.set_num_threads` in the script overrides it",
        OMP_NUM_THREADS=str(threads),
        MKL_NUM_THREADS=str(threads),
    )


_RAISE_QUOTA = manual_fix(
    "raise-cpu-quota",
    "Raise the CPU quota",
    "Raise Docker's `--cpus`, the pod's `limits.cpu` or systemd's `CPUQuota`. Each rank needs a "
    "core, and so does each DataLoader worker that is busy.",
)
_WIDEN_AFFINITY = manual_fix(
    "widen-affinity",
    "Let the ranks use more cores",
    "Under Slurm, raise `--cpus-per-task`, and give it to `srun` too. Under mpirun, use "
    "`--bind-to none`. Otherwise look for `taskset`, `numactl`, `OMP_PROC_BIND`, "
    "`os.sched_setaffinity` or Docker's `--cpuset-cpus`.",
)
