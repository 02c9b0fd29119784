"""Refuses a job that is too large to start, before any work goes into it."""

from __future__ import annotations

import json
from collections.abc import Sequence

from ...probes._bounds import MAX_RANKS
from ...probes._node.common.spool import raw
from ...probes._text import one_line
from .._errors import UserError
from .hostfile import MAX_SLOTS
from .hosts import MAX_HOSTS
from .job import Job

_LONGEST_WORD = (128 << 10) - 1  # Linux starts no program with a longer argument or variable.
_MOST_BYTES = 1 << 20  # Half of what it allows them all together.
_MOST_FOR_A_NODE = 8 << 20  # The command goes once for each rank, and all in one frame.


def check_job(job: Job) -> None:
    words = [("an argument", word) for word in (*job.command, *job.launcher_args, *job.retry_args)]
    shared = _size_of([*words, ("--notify", job.notify or "")])
    tables = (*job.host_env.values(), *job.rank_env.values())
    sizes = [
        _size_of([(one_line(name, 40), f"{name}={value}") for name, value in table.items()])
        for table in (job.env, *tables)
    ]
    if shared + sizes[0] + max(sizes[1:], default=0) > _MOST_BYTES:
        raise UserError(
            f"the command and its variables are over {_MOST_BYTES >> 20} MiB. "
            "Put the data in a file"
        )
    if job.slurm and (job.slurm.nodes or 0) > MAX_HOSTS:
        raise UserError(f"the job asks for more than {MAX_HOSTS:,} nodes")
    if job.slurm and not job.hosts:
        _check_total(job.slurm.tasks or (job.slurm.nodes or 1) * (job.nproc_per_node or 1))


def _size_of(words: Sequence[tuple[str, str]]) -> int:
    total = 0
    for what, word in words:
        if "\0" in word:
            raise UserError(f"{what} has a NUL character, which no program can be given")
        total += (size := len(raw(word))) + 1
        if size > _LONGEST_WORD:
            raise UserError(f"{what} is over 128 KiB, which Linux refuses. Put the data in a file")
    return total


def check_ranks(job: Job, on_each_node: Sequence[int]) -> None:
    most = max(on_each_node, default=job.nproc_per_node or 1)
    if most > MAX_SLOTS:
        raise UserError(
            f"{most:,} ranks on a node are more than the {MAX_SLOTS:,} that it may have"
        )
    _check_total(sum(on_each_node))
    if most * len(json.dumps(job.command)) > _MOST_FOR_A_NODE:
        raise UserError(f"the command is too long for {most} ranks a node. Put the data in a file")


def _check_total(ranks: int) -> None:
    if ranks > MAX_RANKS:
        raise UserError(f"{ranks:,} ranks are more than the {MAX_RANKS:,} that a job may have")
