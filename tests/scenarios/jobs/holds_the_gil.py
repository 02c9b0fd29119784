"""Rank 1 blocks with the GIL held, until the test opens the other end of `fifo`."""

import ctypes
import os

import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    ctypes.PyDLL(None).open(b"fifo", os.O_RDONLY)
dist.barrier()
os._exit(0)  # gloo can abort while Python shuts down.
