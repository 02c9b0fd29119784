"""What the slow jobs share. Each takes NAME=NUMBER arguments, with times in milliseconds.

Most costs are sleeps, so that other work on the machine changes them little.
"""

import gc
import json
import os
import sys
import time
from pathlib import Path

import torch

RANK = int(os.environ.get("RANK", 0))
GIVEN = {name: float(value) for name, value in (word.split("=") for word in sys.argv[1:])}
WARM_UP, LAST = 5, Path("last-step")
began = []


def given(name, default=0):
    """`only` confines the costs to one rank, and `after` to the steps from then on."""
    is_cost = name in ("read", "objects", "work")
    is_spared = GIVEN.get("only", RANK) != RANK or len(began) < GIVEN.get("after", 0)
    return default if is_cost and is_spared else GIVEN.get(name, default)


class Rows(torch.utils.data.Dataset):
    def __init__(self, count, cost="read"):
        self.count, self.cost = count, cost

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(given(self.cost) / 1000)
        return {"x": torch.ones(8)}


class Slowly:
    """In a checkpoint it stands for a slow disk."""

    def __reduce__(self):
        time.sleep(given("write") / 1000)
        return int, ()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.square = torch.nn.Linear(8, 1), torch.ones(256, 256)

    def forward(self, x):
        if x.is_cuda:
            torch.cuda._sleep(int(given("forward", 250) * 1e6))
        else:
            time.sleep(given("forward", 250) / 1000)
        for _ in range(int(given("work"))):
            self.square @ self.square
        return {"loss": self.layer(x).sum()}


def before_training():
    if given("freeze"):
        gc.freeze()


def on_step(step):
    began.append(time.monotonic())
    kept = [[index] for index in range(int(given("objects")))]
    if given("collect") and step % given("collect") == 3 * RANK:
        gc.collect()
    return kept


def is_done(step):
    """Rank 0 names the last step in a file, so that the job needs no collective for it."""
    is_time = step > WARM_UP and time.monotonic() - began[0] > given("seconds", 52)
    if RANK == 0 and is_time and not LAST.is_symlink():
        LAST.symlink_to(str(step + 2))
    return LAST.is_symlink() and step >= int(str(LAST.readlink()))


def report():
    if RANK == 0:
        print(json.dumps({"step": (time.monotonic() - began[WARM_UP]) / len(began[WARM_UP:])}))
