"""Removes a spool, with the processes that belong to it."""

from __future__ import annotations

import os
import shutil
import signal
import time

from ..common.spool import OWNER, VARIABLE, Spool, now
from .processes import Process, ProcessTable


def job_processes(table: ProcessTable, spool: Spool) -> list[Process]:
    return table.marked_or_below(VARIABLE, spool.root, root=0)


def remove(spool: Spool, grace: float = 2) -> None:
    """Also ends what `--setup` left running, and ranks that have lost their agent."""
    table = ProcessTable()
    for number in (signal.SIGTERM, signal.SIGKILL):
        left = table.marked_or_below(OWNER, os.path.basename(spool.root), os.getpid())
        for process in left:
            table.send(process, number)
        deadline = now() + grace
        while now() < deadline and any(map(table.is_alive, left)):
            time.sleep(0.02)
        if not left:
            break
    shutil.rmtree(spool.root, ignore_errors=True)
