"""DDP whose cause of slowness is named in the file `mode`, so that one job can show them all."""

import gc
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

ON_GPU = "--cuda" in sys.argv
if ON_GPU:  # The ranks share one, which NCCL allows only for two hosts.
    os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
    torch.cuda.set_device(0)
dist.init_process_group("nccl" if ON_GPU else "gloo")
RANK = dist.get_rank()
DEVICE = "cuda:0" if ON_GPU else "cpu"
mode = ""


class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            if mode == "input" or (mode == "one" and RANK == 1):
                time.sleep(0.3)  # The slow read.
            elif mode == "hidden":
                time.sleep(0.03)
            elif mode == "hang" and RANK == 1:
                while Path("mode").read_text() == "hang":
                    time.sleep(1)  # The hang.
            yield torch.ones(8)


class Net(nn.Linear):
    def forward(self, batch):
        seconds = 0.4 if mode == "uneven" and RANK == 1 else 0.1
        if ON_GPU:
            torch.cuda._sleep(int(seconds * 1e9))
        else:
            time.sleep(seconds)
        return super().forward(batch)


def learn(output):
    loss = output.sin().sum()
    loss.backward()
    return loss.detach()


if "--compile" in sys.argv:  # The graph breaks at the backward pass, where the hook acts.
    learn = torch.compile(learn, backend="eager")
    torch._dynamo.config.error_on_recompile = True
net = Net(8, 8).to(DEVICE)
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
before = torch.zeros((), device=DEVICE)
for step, batch in enumerate(torch.utils.data.DataLoader(Data())):
    before.item()  # Python fetches the next batch while the GPU works, and then waits here.
    before = learn(model(batch.to(DEVICE)))
    optimizer.step()
    if "--reduce" in sys.argv:
        dist.all_reduce(before)
    if mode != (wanted := Path("mode").read_text() or mode):
        print(f"mode {wanted} at step {step}", flush=True)
        if "--compile" in sys.argv:
            print("compiled", dict(torch._dynamo.utils.counters["frames"]))
    mode = wanted
    if mode == "gc-and-profiler":
        gc.collect()
        own = torch.profiler.profile()  # As one whose schedule has not begun.
    elif mode == "die" and RANK == 1:
        os._exit(3)
