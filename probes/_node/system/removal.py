"""Removes a spool, with the processes that belong to it."""

from __future__ import annotations

import os
import shutil

from ..common.spool import OWNER, VARIABLE, Spool
from .processes import Process, ProcessTable


def job_processes(table: ProcessTable, spool: Spool) -> list[Process]:
    return table.marked_or_below(VARIABLE, spool.root, root=0)


def remove(spool: Spool, grace: float = 2) -> None:
    """Also ends what `--setup` left running, and ranks that have lost their agent."""
    table, name = ProcessTable(), os.path.basename(spool.root)
    table.end(lambda: table.marked_or_below(OWNER, name, os.getpid()), grace)
    shutil.rmtree(spool.root, ignore_errors=True)
