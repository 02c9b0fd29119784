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
dist.init_process_group("nccl" if ON_GPU else "gloo")
RANK = dist.get_rank()
DEVICE = f"cuda:{os.environ['LOCAL_RANK']}" if ON_GPU else "cpu"
if ON_GPU:
    torch.cuda.set_device(DEVICE)
mode = ""


class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            if mode == "input" or (mode == "one" and RANK == 1):
                time.sleep(0.3)  # The slow read.
            elif mode == "hidden":
                time.sleep(0.03)
            elif mode == "hang" and RANK == 1:
                time.sleep(600)  # The hang.
            yield torch.ones(8)


class Net(nn.Linear):
    def forward(self, batch):
        seconds = 0.4 if mode == "uneven" and RANK == 1 else 0.1
        if ON_GPU:
            torch.cuda._sleep(int(seconds * 1e9))
        else:
            time.sleep(seconds)
        return super().forward(batch)


net = Net(8, 8).to(DEVICE)
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
before = torch.zeros((), device=DEVICE)
for step, batch in enumerate(torch.utils.data.DataLoader(Data())):
    before.item()  # Python is at most one step ahead of the GPU.
    before = loss = model(batch.to(DEVICE)).sum()
    loss.backward()
    optimizer.step()
    if "--reduce" in sys.argv:
        dist.all_reduce(loss.detach())
    if mode != (wanted := Path("mode").read_text()) or not step:
        print(f"mode {wanted} at step {step}")
    mode = wanted
    if mode == "gc":
        gc.collect()
    elif mode == "profiler":
        own = torch.profiler.profile()
    elif mode == "die" and RANK == 1:
        os._exit(3)
