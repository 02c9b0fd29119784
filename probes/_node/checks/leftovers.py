"""The user's own ranks that have outlived their launcher or their run."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any

from ..common.bounded import of_each_process
from ..common.spool import DONE, OWNER, SPEC, VARIABLE
from ..system import abandoned
from ..system.gpu_processes import describe_process
from ..system.processes import Process, ProcessTable, ProcSource
from ..system.resources import text_of

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
# Only a launcher sets these, so a process that has one did have a launcher.
_MARKS = (VARIABLE, "TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "CROSS_RANK")
_LAUNCHER = re.compile(r"python|torchrun|deepspeed|accelerate|mpi|orted|prted|hydra|slurmstepd")
_GRACE = 3


def find() -> list[dict[str, Any]]:
    source = ProcSource()
    read = of_each_process(source.pids(), _environment_of_rank)
    environments = {pid: env for pid, env in read.items() if env}
    ranks = list(filter(None, map(source.process, environments)))
    tops = [rank for rank in ranks if rank.parent not in environments]
    left = [rank for rank in tops if _is_left(rank, environments[rank.pid])]

    def serves_a_live_rank(orphan: Process) -> bool:
        """As a logger's daemon does, which has inherited the rank's variables."""
        place = _place(environments[orphan.pid])
        live = (rank for rank in tops if rank not in left and rank.born <= orphan.born)
        return any(_place(environments[rank.pid]) == place for rank in live)

    def is_launcher(orphan: Process) -> bool:
        """As in `export RANK=0; nohup torchrun --node-rank $RANK`, whose job is well."""
        own, below = environments[orphan.pid], {orphan.pid}
        while children := {rank.pid for rank in ranks if rank.parent in below} - below:
            below |= children
        return VARIABLE not in own and any(_place(environments[p]) != _place(own) for p in below)

    return [
        {
            "pid": rank.pid,
            "born": rank.born,
            "command": describe_process(rank.pid).get("command") or "?",
            "is_certain": any(name in environments[rank.pid] for name in _MARKS),
        }
        for rank in left
        if not serves_a_live_rank(rank) and not is_launcher(rank)
    ]


def _place(env: dict[str, str]) -> list[str | None]:
    return [env.get(name) for name in (*_RANK_VARIABLES, "MASTER_ADDR", "MASTER_PORT", VARIABLE)]


def _environment_of_rank(pid: int) -> dict[str, str] | None:
    """None too for another user's process, and for one in a container below this node."""
    with suppress(OSError):
        if os.stat(f"/proc/{pid}").st_uid != os.getuid():
            return None
        text = text_of(f"/proc/{pid}/environ")
        if "RANK=" in text and os.readlink(f"/proc/{pid}/ns/pid") == os.readlink(
            "/proc/self/ns/pid"
        ):
            env = dict(entry.partition("=")[::2] for entry in text.split("\0"))
            starts_ranks = VARIABLE in env and "NODE_RANK" in env  # Under `--launcher none`.
            return env if starts_ranks or any(name in env for name in _RANK_VARIABLES) else None
    return None


def _is_left(rank: Process, env: dict[str, str]) -> bool:
    if VARIABLE in env:  # A run lives as long as its spool, even while it has no agent.
        spool = f"/proc/{rank.pid}/root{env[VARIABLE]}"
        is_over = os.path.exists(f"{spool}/{DONE}") or not os.path.exists(f"{spool}/{SPEC}")
        return (_is_orphan(rank) and is_over) or abandoned.is_abandoned(rank, env[VARIABLE])
    if OWNER in env or env.get("SYSTEMD_EXEC_PID") == str(rank.pid):
        return False
    # Only a Python: a tmux server that was started with RANK exported is an orphan too.
    with suppress(OSError):
        program = os.path.basename(os.readlink(f"/proc/{rank.pid}/exe"))
        return program.startswith("python") and _is_orphan(rank)
    return False


def _is_orphan(rank: Process) -> bool:
    """In a container, process 1 may be the launcher itself."""
    parent = text_of(f"/proc/{rank.parent}/comm").strip()
    return parent == "systemd" or (rank.parent == 1 and not _LAUNCHER.search(parent))


def end(chosen: list[dict[str, Any]]) -> list[int]:
    """Ends those that are leftovers still, with their workers. Returns the pids that live on."""
    table, agreed = ProcessTable(), {(rank["pid"], rank["born"]) for rank in chosen}
    table.refresh()
    processes = table.family(r["pid"] for r in find() if (r["pid"], r["born"]) in agreed)
    read = of_each_process((process.pid for process in processes), _environment_of_rank)
    spools = ((p, (read.get(p.pid) or {}).get(VARIABLE)) for p in processes)
    abandoned.end({root for p, root in spools if root and abandoned.is_abandoned(p, root)})
    table.end(lambda: processes, _GRACE)
    return [process.pid for process in processes if table.is_alive(process)]
