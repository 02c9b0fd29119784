"""Helpers for the test jobs."""

import os
import time


def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)


def hold_gpu(cuda_index, gib=1, utilization=90):
    """Takes a stand-in GPU, counting as CUDA does."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    index = int(visible.split(",")[cuda_index].split("-")[-1]) if visible else cuda_index
    path = os.path.join(os.environ["STAND_IN_HOLDS"], f"{os.getpid()}-{index}")
    draft = f"{os.environ['STAND_IN_HOLDS']}.{os.getpid()}"
    with open(draft, "w") as file:
        file.write(f"{os.getpid()} {index} {gib << 30} {utilization}")
    os.replace(draft, path)
