"""Adds up the time that the hook takes from DDP's steps, by the kernel's clocks of each thread.

Its arguments are the batch size and the seconds to measure for. With a third, it waits for a
profile to begin, and does all its work under so many frames.
"""

import copy
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import DEVICE, start

torch.set_num_threads(1)
start()
layers = (layer for _ in range(8) for layer in (torch.nn.Linear(64, 64), torch.nn.ReLU()))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(DEVICE))
alone = copy.deepcopy(model.module)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
batch, seconds = torch.randn(int(sys.argv[1]), 64).to(DEVICE), float(sys.argv[2])
in_passes = 0.0


def _engine_run_backward(*args, **kwargs):
    """As torch's own. The hook's part of a backward pass is all in the lookup."""
    global in_passes
    began = time.thread_time()
    run = torch.autograd.Variable._execution_engine.run_backward
    ended = time.thread_time()
    in_passes += ended - began - (time.thread_time() - ended)  # Less the reading of the clock.
    return run(*args, **kwargs)


def clocks(thread):
    """Its seconds on a core, and its seconds in the queue for one."""
    time.thread_time()  # This brings the calling thread's up to date.
    fields = Path(f"/proc/self/task/{thread}/schedstat").read_text().split()
    return int(fields[0]) / 1e9, int(fields[1]) / 1e9


def train(steps):
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
    return time.perf_counter() - began


def share_asleep():
    """Steps without DDP sleep only while another thread has the GIL."""
    first, second = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(os.getpid(), {first})  # Or that wait would count as one for the core.
    os.sched_setaffinity(hook, {second})
    before, began = sum(clocks(os.getpid())), time.perf_counter()
    while time.perf_counter() < began + seconds:
        optimizer.zero_grad()
        alone(batch).sum().backward()
    return 1 - (sum(clocks(os.getpid())) - before) / (time.perf_counter() - began)


def timed(callback):
    def call(*args):
        global in_passes
        began = time.thread_time()
        callback(*args)
        in_passes += time.thread_time() - began

    return call


def below(frames, function):
    return (lambda *args: below(frames - 1, function)(*args)) if frames else function


def await_profile():
    print("ready", flush=True)
    while "ranktop_node.inrank.profiling.profile" not in sys.modules:
        time.sleep(0.1)
    time.sleep(1)
    timer = sys.modules["ranktop_node.inrank.profiling.passes"]._Pass
    for name in ("_on_node", "_on_computed", "_on_averaged"):
        setattr(timer, name, timed(getattr(timer, name)))
    dist.barrier()


torch.autograd._engine_run_backward = _engine_run_backward
hook = sorted(map(int, os.listdir("/proc/self/task")))[1]  # It is the first that is started.
steps = torch.tensor([train(20) / 20], device=DEVICE)
dist.all_reduce(steps)
steps = round(seconds / steps.item() * dist.get_world_size())
train(300)  # The first passes are watched more closely.
time.sleep(float(os.environ.get("SETTLE", 0)))  # So is the first half minute.
train(20)
if sys.argv[3:]:
    await_profile()
    train, share_asleep = (below(int(sys.argv[3]), each) for each in (train, share_asleep))
in_passes, before = 0, clocks(hook)[0]
took = train(steps)
found = {
    "step": took / steps,
    "passes": in_passes / took,
    "thread": (clocks(hook)[0] - before) / took,
}
dist.barrier()
if dist.get_rank() == 0:
    print(json.dumps({**found, "gil": share_asleep()}))
dist.barrier()
