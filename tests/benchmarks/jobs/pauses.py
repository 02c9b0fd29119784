"""`pauses.py NAME` is a healthy job with that awkward pause. It ends by itself."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import RANK, as_old_torch, compute, join, line_up, reduce, spin_on, train

LONG = 12
PAUSES = {}


def pause(function):
    PAUSES[function.__name__] = function
    return function


def before_joining(function):
    function.is_early = True
    return pause(function)


@pause
def all_rest():
    time.sleep(LONG)


@pause
def all_rest_unevenly():
    time.sleep(6 + 2 * RANK)


@pause
def all_rest_from_stacks_alone():
    as_old_torch()
    time.sleep(LONG)


@pause
def one_evaluates():
    if RANK == 0:
        compute(LONG)
    dist.barrier()


@pause
def one_evaluates_while_others_spin():
    if RANK == 1:
        compute(LONG)
    spin_on(dist.all_reduce(torch.ones(1), async_op=True))


@pause
def one_writes_slowly():
    with open(f"{os.environ['RANKTOP_RUN']}.{RANK}.checkpoint", "wb", buffering=0) as file:
        for _ in range(LONG * 5 * (RANK == 0)):
            file.write(bytes(8 << 10))
            time.sleep(0.2)


@pause
def one_works_in_bursts():
    for _ in range(4 * (RANK == 3)):
        compute(0.5)
        time.sleep(2.5)


@pause
def one_runs_a_compiler():
    busy = f"import time\nwhile time.process_time() < {LONG / 2}: pass"
    if RANK == 2:
        subprocess.run([sys.executable, "-c", busy])


@pause
def one_computes_with_the_gil():
    began = time.monotonic()
    sum(range(10**7))
    per_second = 10**7 / (time.monotonic() - began)
    sum(range(int(8 * per_second) * (RANK == 1)))


@pause
def one_works_and_one_polls_for_it():
    done = Path(f"{os.environ['RANKTOP_RUN']}.done")
    if RANK == 0:
        compute(LONG)
        done.touch()
    while RANK == 1 and not done.exists():
        time.sleep(0.1)


class SlowBatches(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        compute(LONG * (RANK == 2))
        return index


@pause
def a_loader_worker_computes():
    list(torch.utils.data.DataLoader(SlowBatches(), num_workers=1))


@pause
def two_go_on_in_their_own_group():
    pair = dist.new_group([0, 1])
    for _ in range(LONG * 2 * (RANK < 2)):
        time.sleep(0.5)
        reduce(pair)


@pause
def a_slow_pipeline():
    for _ in range(4):
        if RANK:
            dist.recv(torch.ones(1), RANK - 1)
        time.sleep(2)
        if RANK < 3:
            dist.send(torch.ones(1), RANK + 1)


@pause
def one_lags():
    for _ in range(LONG * 4):
        time.sleep(0.3 if RANK == 1 else 0)
        reduce()


@pause
def a_straggler_from_stacks_alone():
    as_old_torch()
    for _ in range(LONG):
        time.sleep(1 if RANK == 1 else 0)
        reduce()


@pause
def an_early_async_call_and_a_rest():
    work = dist.barrier(async_op=True) if RANK == 0 else None
    time.sleep(LONG)
    (work or dist.barrier(async_op=True)).wait()


@pause
def pauses_that_grow():
    for seconds in (3, 5, 8):
        time.sleep(seconds * (RANK == 0))
        dist.barrier()


@pause
def large_transfers():
    tensor = torch.ones(1 << 26)
    dist.all_reduce(tensor)
    dist.all_gather_object([None] * 4, list(range(3_000_000)))


@pause
def a_listener_thread_and_a_rest():
    group = dist.new_group()
    listener = threading.Thread(target=dist.recv, args=(torch.ones(1), 0, group))
    if RANK == 1:
        listener.start()
    time.sleep(LONG)
    if RANK == 0:
        dist.send(torch.ones(1), 1, group)
    if RANK == 1:
        listener.join()


@pause
def one_stays_behind_at_the_end():
    dist.barrier()
    time.sleep(LONG if RANK == 0 else 1)
    os._exit(0)


@before_joining
def one_imports_slowly():
    name = f"slow_{os.getpid()}_{RANK}"
    Path(__file__).with_name(f"{name}.py").write_text(
        f"import time; time.sleep({LONG * (RANK == 2)})"
    )
    __import__(name)


@before_joining
def one_prepares_data():
    compute(LONG * (RANK == 0))


if __name__ == "__main__":
    function = PAUSES[sys.argv[1]]
    is_early = hasattr(function, "is_early")
    line_up()
    if is_early:
        function()
    model = join()
    train(model)
    if not is_early:
        function()
    train(model)
    dist.barrier()
    os._exit(0)  # gloo can abort while Python shuts down.
