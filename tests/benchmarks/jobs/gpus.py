"""`gpus.py NAME` uses the stand-in GPUs in that way, and then waits."""

import os
import sys
from pathlib import Path

from holding import hold_gpu, wait_for

LOCAL_RANK = int(os.environ["LOCAL_RANK"])


def all_on_gpu_0():
    hold_gpu(0)


def more_ranks_than_gpus():
    hold_gpu(LOCAL_RANK % 2)


def overwrites_devices():
    os.environ["CUDA_VISIBLE_DEVICES"] = str(LOCAL_RANK % 2)
    hold_gpu(0)


def old_nccl_refuses():
    """It ends the ranks before any reading shows them on a GPU."""
    os.environ["CUDA_VISIBLE_DEVICES"] = str(LOCAL_RANK % 2)
    Path(f"came-{LOCAL_RANK}").touch()
    for rank in range(4):
        wait_for(f"came-{rank}")
    raise RuntimeError("NCCL error in: ProcessGroupNCCL.cpp:825, invalid usage, NCCL version 2.7.8")


def stray_context():
    hold_gpu(0)
    hold_gpu(LOCAL_RANK, gib=10)


def throttled():
    hold_gpu(LOCAL_RANK)
    Path(f"clocks-{LOCAL_RANK}").write_text("64" if LOCAL_RANK else "4")  # Heat; a power cap.


def ecc_error():
    hold_gpu(LOCAL_RANK)
    Path("ecc-1").write_text("1")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    wait_for("finish")
