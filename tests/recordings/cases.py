"""The runs that are recorded, and what the diagnosis must find in each."""

from typing import NamedTuple


class Case(NamedTuple):
    options: str  # Of `ranktop run`.
    kind: str | None = None  # Of the root cause. For a healthy job, of a note that it must get.
    ranks: tuple[int, ...] = ()
    line: str | None = None  # The line that the summary must name: a part of it, or FILE:NUMBER.
    fix: str | None = None  # The id of the first fix.
    ends: bool = False  # It ends by itself. The others are stopped once they have a finding.


FOUR = "-H n1,n2 -n 2"
MPI = f"{FOUR} --launcher mpirun -e MPI4PY_MPIABI=openmpi -e UCX_TLS=tcp,self"
SLEEP, REDUCE, ACTION = "time.sleep(3600)", "dist.all_reduce(", "action(*arguments)"


def _faults(kind, fix, **cases):
    return {
        name: Case(f"{FOUR} faults.py {name}", kind, ranks, line, fix)
        for name, (ranks, line) in cases.items()
    }


def _crash(name, *expected):
    return {name: Case(f"{FOUR} crashes.py {name}", *expected, ends=True)}


def _pause(name, kind=None):
    return {name: Case(f"{FOUR} pauses.py {name}", kind, ends=True)}


def _gpus(name, options, *expected, ends=False):
    return {name: Case(f"{options} gpus.py {name}", *expected, ends=ends)}


HANGS = {
    **_faults(
        "rank-stalled",
        "unblock-rank",
        sleeps=((2,), SLEEP),
        sleeps_beside_a_busy_thread=((2,), SLEEP),
        sigstop=((1,), ACTION),
        blocks_with_the_gil=((3,), ACTION),
        spins_with_the_gil=((0,), ACTION),
        loader_worker_blocks=((2,), SLEEP),
        loader_worker_stopped=((2,), "DataLoader("),
        at_a_breakpoint=((2,), ACTION),
        at_input=((0,), "input("),
        ends_early_but_lingers=((3,), None),
        never_arrives=((3,), SLEEP),
        chain_of_groups=((3,), SLEEP),
        chain_of_receives=((0,), SLEEP),
        others_spin=((1,), SLEEP),
        stacks_alone=((2,), SLEEP),
    ),
    **_faults(
        "collective-mismatch",
        "same-collectives",
        stray_barrier=((2,), ACTION),
        other_group=((0,), REDUCE),
        lone_new_group=((1,), ACTION),
        both_receive=((0, 3), ACTION),
    ),
    **_faults("collective-hang", "check-transfer", transfer_never_ends=((), REDUCE)),
    **_faults("rendezvous-failure", "mend-rendezvous", wrong_port=((3,), None)),
    "first_collective": Case(
        f"{MPI} resume.py --broken-p2p", "collective-hang", (), "dist.all_gather(", "disable-p2p"
    ),
    "mpi_against_torch": Case(
        f"{MPI} resume.py --resume", "collective-mismatch", (0,), "comm.bcast(", "same-collectives"
    ),
}
CRASHES = {
    **_crash("raises", "user-exception", (2,), '{}["label"]', "edit-script"),
    **_crash("segfault", "killed", (1,), "crashes.py:22", "debug-crash"),
    **_crash("sigkill", "killed", (3,), None, "find-sender"),
    **_crash("swallows_an_exception", "rank-stalled", (1,), None, "same-collectives"),
    **_crash("peers_time_out", "rank-stalled", (2,), SLEEP, "unblock-rank"),
}
SHARED, ONE_EACH = "duplicate-device", "one-gpu-per-rank"
WITH_STATE = "-H g1 --setup 'export STAND_IN_STATE={project}'"
GPU_FAULTS = {
    **_gpus("all_on_gpu_0", "-H g1,g2", SHARED, (0, 1, 2, 3), None, ONE_EACH),
    **_gpus("more_ranks_than_gpus", "-H g1 -n 4", SHARED, (0, 1, 2, 3), None, "fewer-ranks"),
    **_gpus("overwrites_devices", "-H g1 -n 4", SHARED, (0, 1, 2, 3), "% 2)", "fewer-ranks"),
    **_gpus(
        "old_nccl_refuses", "-H g1 -n 4", SHARED, (0, 1, 2, 3), "% 2)", "fewer-ranks", ends=True
    ),
    **_gpus("stray_context", "-H g1", "stray-context", (1,), None, "set-device-first"),
    **_gpus("throttled", WITH_STATE, "gpu-throttled", (1,), None, "check-cooling"),
    **_gpus("ecc_error", WITH_STATE, "gpu-fault", (1,), None, "avoid-gpu"),
    "shell_overwrites_devices": Case(
        "-H g1 -- sh -c 'CUDA_VISIBLE_DEVICES=1 exec {python} gpus.py all_on_gpu_0'",
        SHARED,
        (0, 1),
        None,
        "keep-devices",
    ),
}
HEALTHY = {
    **_pause("all_rest"),
    **_pause("all_rest_unevenly"),
    **_pause("one_evaluates", "rank-busy"),
    **_pause("one_writes_slowly", "rank-busy"),
    **_pause("one_computes_with_the_gil"),
    **_pause("two_go_on_in_their_own_group"),
    **_pause("an_early_async_call_and_a_rest"),
    **_pause("pauses_that_grow"),
    **_pause("one_imports_slowly"),
    **_pause("one_lags", "straggler"),
}
FAULTS = HANGS | CRASHES | GPU_FAULTS
CASES = FAULTS | HEALTHY
