"""DDP that saves every 10 steps and at Ctrl-C, and resumes. It pauses at each file `hold-N`."""

import hashlib
import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

STEPS = 120
is_interrupted = False


def on_interrupt(*_):
    global is_interrupted
    is_interrupted = True


def save(step):
    torch.save((step, model.state_dict(), optimizer.state_dict()), f"out/rank-{rank}.draft")
    os.replace(f"out/rank-{rank}.draft", f"out/rank-{rank}.pt")


dist.init_process_group("gloo")
rank, gates, first = dist.get_rank(), os.environ["GATES"], 0
torch.manual_seed(0)
layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
if "--resume" in sys.argv:
    first, weights, moments = torch.load(f"out/rank-{rank}.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
signal.signal(signal.SIGINT, on_interrupt)

for step in range(first, STEPS):
    while os.path.exists(f"{gates}/hold-{step}") and not is_interrupted:
        time.sleep(0.05)
    stop = torch.tensor(float(is_interrupted))
    dist.all_reduce(stop)
    if stop:
        save(step)
        os._exit(130)
    with open("config.json") as config:  # At each step, so that any change under it would show.
        optimizer.param_groups[0]["lr"] = json.load(config)["lr"]
    data = torch.randn(4, 8, generator=torch.Generator().manual_seed(step * 10 + rank))
    loss = (model(data) - data.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for part in range(int(os.environ["LINES"]) if 40 <= step < 50 else 1):
        os.write(1, f"rank {rank} step {step} part {part} loss {loss.item():.8f}\n".encode())
    if step % 10 == 9:
        save(step + 1)
        open(f"{gates}/reached-{step + 1}-{rank}", "w").close()

digest = hashlib.sha256(repr([p.tolist() for p in model.parameters()]).encode()).hexdigest()
os.write(1, f"rank {rank} weights {digest}\n".encode())
dist.barrier()
os._exit(0)
