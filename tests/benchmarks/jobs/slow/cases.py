"""The slow jobs, each with its twin that has taken the advice. A name says which script runs."""

from typing import NamedTuple


class Run(NamedTuple):
    arguments: str
    options: str = ""  # Of `ranktop run`.
    quota: float = 0  # In cores.


class Case(NamedTuple):
    kind: str | None  # None for a healthy job.
    slow: Run
    mended: Run | None = None
    fix: str | None = None  # The one that `mended` has taken.
    shows: tuple[str, ...] = ()  # In the summary.

    def twin_of(self, name):
        return "computes" if self.mended == COMPUTES else f"{name}_mended"


def mended(kind, slow, change, fix, *shows):
    return Case(kind, Run(slow), Run(f"{slow} {change}"), fix, shows)


COMPUTES = Run("seconds=43 forward=0 work=200")
ONE_CORE = "--setup 'taskset -pc 0 $$'"
THREADS = "-e OMP_NUM_THREADS=2"
CASES = {
    "input": mended("slow-input", "read=250", "workers=3", "more-workers", "parts.py:"),
    "checkpoint": mended(
        "slow-checkpoint",
        "save_every=20 write=3000",
        "in_background=1",
        "save-in-background",
        "parts.py:",
        "rank 0",
    ),
    "gc": mended("gc-pauses", "seconds=43 objects=30000 forward=150", "freeze=1", "freeze-objects"),
    "gc_in_turn": Case(
        "gc-pauses",
        Run("seconds=80 collect=24 forward=100", "-n 3"),
        Run("seconds=80 collect=24 forward=100 freeze=1", "-n 3"),
        "freeze-objects",
        ("in different steps",),
    ),
    "affinity": Case(
        "cpu-starved",
        Run(COMPUTES.arguments, ONE_CORE),
        COMPUTES,
        "widen-affinity",
        ("affinity gives 2 ranks 1 of",),
    ),
    "quota": Case(
        "cpu-starved",
        Run(COMPUTES.arguments, quota=0.6),
        COMPUTES,
        "raise-cpu-quota",
        ("quota is 0.6 cores",),
    ),
    "threads": Case(
        "cpu-starved",
        Run(COMPUTES.arguments, THREADS),
        COMPUTES,
        "fewer-threads",
        ("2 threads",),
    ),
    "trainer_input": mended("slow-input", "read=250", "workers=3", "more-workers", "parts.py:"),
    "trainer_checkpoint": mended(
        "slow-checkpoint",
        "save_every=10 write=1500",
        "save_every=170",
        "save-less-often",
    ),
    "trainer_gc": mended(
        "gc-pauses", "seconds=70 objects=45000 forward=150", "freeze=1", "freeze-objects"
    ),
    "nccl_input": mended("slow-input", "seconds=43 read=250", "workers=3", "more-workers"),
    "one_reads_slowly": Case("straggler", Run("seconds=30 read=300 only=1"), shows=("batches",)),
    "reads_slow_down": Case(
        "slowdown", Run("seconds=95 read=250 after=160"), shows=("waiting for batches",)
    ),
    # Python waits for batches most of the time, while the GPU works.
    "nccl_runs_ahead": Case(None, Run("read=130 forward=200 runs_ahead=1")),
    "compiles_and_evaluates": Case(
        None, Run("seconds=90 compile=15000 epoch=50 held_out=40 read_held_out=150 workers=1")
    ),
}
