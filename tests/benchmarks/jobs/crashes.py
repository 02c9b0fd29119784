"""`crashes.py NAME` trains for a moment, and then fails in that way."""

import ctypes
import os
import signal
import sys
import time
import traceback
from datetime import timedelta

import torch.distributed as dist
from common import RANK, join, line_up, reduce, train


def raises():
    if RANK == 2:
        print({}["label"])


def segfault():
    if RANK == 1:
        ctypes.string_at(0)


def sigkill():
    if RANK == 3:
        os.kill(os.getpid(), signal.SIGKILL)


def swallows_an_exception():
    try:
        print({0: 0, 2: 2, 3: 3}[RANK])
    except KeyError:
        traceback.print_exc()
        os._exit(0)


def peers_time_out():
    impatient = dist.new_group(timeout=timedelta(seconds=9))
    if RANK == 2:
        time.sleep(3600)
    reduce(impatient)


if __name__ == "__main__":
    line_up()
    model = join()
    train(model)
    globals()[sys.argv[1]]()
    train(model, steps=10_000)
