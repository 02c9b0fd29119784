"""Trains a small network to tell two spirals apart, with DDP. Its argument names a fault."""

from __future__ import annotations

import os
import queue
import sys
import time
import warnings

warnings.filterwarnings("ignore", "Failed to initialize NumPy")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402

EPOCHS = 12
STEPS = 20
BATCH = 128
FAULT = sys.argv[1] if len(sys.argv) > 1 else None


def spirals() -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(2, (BATCH,))
    radius = torch.rand(BATCH)
    angle = 7 * radius + torch.pi * labels + 0.25 * torch.randn(BATCH)
    return 3 * radius[:, None] * torch.stack((angle.cos(), angle.sin()), 1), labels


def next_batch(rank: int, epoch: int) -> tuple[torch.Tensor, torch.Tensor]:
    points, labels = spirals()
    if FAULT == "slow-input" and rank == 2:
        time.sleep(0.25)  # As if from a slow disk.
    if (rank, epoch) == (2, 2):
        if FAULT == "stalled-rank":
            prefetched: queue.Queue[torch.Tensor] = queue.Queue()
            points = prefetched.get()  # Nobody fills it.
        elif FAULT == "exception":
            labels = {"points": points, "lables": labels}["labels"]
    return points, labels


def join() -> torch.device:
    """Makes the process group, and returns this rank's device."""
    if FAULT == "no-mpirun":
        from mpi4py import MPI  # type: ignore[import-not-found, unused-ignore]

        rank, size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
        alone = dist.HashStore() if size == 1 else None
        dist.init_process_group("gloo", store=alone, rank=rank, world_size=size)
        return torch.device("cpu")
    if FAULT == "port-in-use":
        os.environ["MASTER_PORT"] = os.environ["DEMO_PORT"]
    if FAULT == "duplicate-gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = str(int(os.environ["RANK"]) // 2)
    on_gpu = FAULT in ("duplicate-gpu", "all-on-gpu-0")
    if on_gpu:
        torch.cuda.set_device(0)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    return torch.device("cuda:0" if on_gpu else "cpu")


def main() -> None:
    device = join()
    rank = dist.get_rank()
    print(f"rank {rank} of {dist.get_world_size()} has joined")
    torch.manual_seed(rank)
    layers = (nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for epoch in range(1, EPOCHS * (3 if FAULT == "slow-input" else 1) + 1):
        total = 0.0
        for step in range(1, STEPS + 1):
            points, labels = (part.to(device) for part in next_batch(rank, epoch))
            loss = nn.functional.cross_entropy(model(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
            bar = ("█" * (step // 2)).ljust(STEPS // 2)
            print(f"\repoch {epoch:2} |{bar}| loss {total / step:.4f}", end="")
            time.sleep(0.03)  # Slow enough to watch.
        print()
        if FAULT == "slow-input" and epoch == 1:
            print("This is slow. Press s, or run `ranktop profile`, to see why.")
        if FAULT == "collective-mismatch" and rank == 0:
            dist.barrier()  # As if to save a checkpoint, but the others never call it.
    print("training finished")
    dist.destroy_process_group()
    if FAULT == "no-mpirun":
        sys.modules["mpi4py.MPI"].Finalize()
    # gloo's threads abort the process if they still hold a tensor when Python shuts down.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
