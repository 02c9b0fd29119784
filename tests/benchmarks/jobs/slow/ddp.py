"""Plain DDP, with the costs that parts.py describes."""

import os
import threading
import time

import parts
import torch
import torch.distributed as dist
from parts import RANK, given

backend = os.environ.get("BACKEND", "gloo")
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
if backend == "nccl":
    torch.cuda.set_device(device)
dist.init_process_group(backend)
model = torch.nn.parallel.DistributedDataParallel(parts.Model().to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
rows = parts.Rows(int(given("epoch", 100_000)))
loader = torch.utils.data.DataLoader(rows, num_workers=int(given("workers")))
held_out = torch.utils.data.DataLoader(parts.Rows(int(given("held_out")), "read_held_out"))
parts.before_training()
step, done = 0, None
while not parts.is_done(step):
    for _ in loader:
        parts.on_step(step)
        x = torch.ones(1, 8, device=device)  # A copy would wait for the GPU.
        loss = model(x)["loss"]
        if given("runs_ahead"):  # As logging does: it waits for the GPU's earlier work.
            before, done = done, torch.cuda.Event()
            done.record()
            if before:
                before.synchronize()
        loss.backward()
        optimizer.step()
        if not given("runs_ahead"):
            loss.item()
        step += 1
        if step == 2:
            time.sleep(given("compile") / 1000)
        if given("save_every") and step % given("save_every") == 0 and RANK == 0:
            state = ([model.state_dict(), parts.Slowly()], f"step-{step}.pt")
            if given("in_background"):
                threading.Thread(target=torch.save, args=state).start()
            else:
                torch.save(*state)
        if parts.is_done(step):
            break
    with torch.no_grad():
        for batch in held_out:
            model.module(batch["x"])
parts.report()
dist.barrier()
os._exit(0)  # gloo can abort while Python shuts down.
