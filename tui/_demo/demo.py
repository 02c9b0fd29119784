"""Trains a small network to tell two spirals apart, with DDP on gloo."""

from __future__ import annotations

import os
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


def spirals() -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(2, (BATCH,))
    radius = torch.rand(BATCH)
    angle = 7 * radius + torch.pi * labels + 0.25 * torch.randn(BATCH)
    return 3 * radius[:, None] * torch.stack((angle.cos(), angle.sin()), 1), labels


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    print(f"rank {rank} of {dist.get_world_size()} has joined")
    torch.manual_seed(rank)
    layers = (nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for step in range(1, STEPS + 1):
            points, labels = spirals()
            loss = nn.functional.cross_entropy(model(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
            bar = ("█" * (step // 2)).ljust(STEPS // 2)
            print(f"\repoch {epoch:2} |{bar}| loss {total / step:.4f}", end="")
            time.sleep(0.03)  # Slow enough to watch.
        print()
    print("training finished")
    dist.destroy_process_group()
    # gloo's threads abort the process if they still hold a tensor when Python shuts down.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
