"""Joins the GPUs' readings with the node's processes, to tell who uses which GPU."""

from __future__ import annotations

import os
import pwd
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from ..common.bounded import PROC_LIMIT, within
from ..common.spool import VARIABLE, Spool
from .background import keep_running
from .gpus import BRIEF_WAIT, GpuSource, open_gpus
from .processes import Process, ProcessTable

_MPS_SERVER = "nvidia-cuda-mps"


class GpuWatch:
    def __init__(self, table: ProcessTable, spool: Spool) -> None:
        self._table, self._spool = table, spool
        self._gpus = open_gpus()
        self._known: dict[int, dict[str, Any]] = {}  # Of each process on a GPU.
        # On a thread of its own, because an error may end the job before the next reading.
        keep_running(spool, "listening for GPU errors", self._report_errors)

    def _report_errors(self) -> None:
        for error in self._gpus.errors():
            self._spool.emit("xid", **error)

    def read(
        self, families: dict[int, list[Process]]
    ) -> tuple[dict[str, Any], dict[int, list[int]]]:
        """Takes each rank's processes. Returns the node's fields, and each rank's GPUs."""
        gpus = self._gpus.read(BRIEF_WAIT)
        pids = {user["pid"] for gpu in gpus for user in gpu["processes"] or ()}
        ranks = {process.pid: rank for rank, family in families.items() for process in family}
        # A rank's process that is ending stays on NVML's list a little longer than in its family.
        self._known = {
            pid: {"rank": ranks[pid], "is_ours": True} if pid in ranks else self._identify(pid)
            for pid in pids
        }
        memory: dict[int, Counter[int]] = {rank: Counter() for rank in families}
        for gpu in gpus:
            listed = gpu["processes"] is not None
            gpu["processes"] = [{**p, **self._known[p["pid"]]} for p in gpu["processes"] or ()]
            for user in (user for user in gpu["processes"] if user["pid"] in ranks):
                memory[user["rank"]][gpu["index"]] += user["memory"] or 0
            on_it = sorted(rank for rank in memory if gpu["index"] in memory[rank])
            gpu["ranks"] = on_it if listed else None
        by_rank = {rank: [index for index, _ in on.most_common()] for rank, on in memory.items()}
        return {"gpus": gpus, **self._gpus.condition()}, by_rank

    def _identify(self, pid: int) -> dict[str, Any]:
        if pid in self._known:
            return self._known[pid]
        found, is_marked = describe_process(pid), False
        with suppress(TimeoutError):
            has_mark = partial(self._table.source.has_variable, pid, VARIABLE, self._spool.root)
            is_marked = within(PROC_LIMIT, pid, has_mark)
        return {**found, "is_ours": is_marked or found.get("is_ours", False)}


def usage(gpus: GpuSource) -> dict[str, Any]:
    """The GPUs' load and who causes it, for a user who is choosing where to launch."""
    return {"gpus": _with_users(gpus.read(BRIEF_WAIT)), **gpus.condition()}


def devices(gpus: GpuSource) -> list[dict[str, Any]]:
    """What a plan needs of each GPU."""
    keys = ("index", "uuid", "memory_total", "memory_used", "ecc_errors", "lost")
    return [
        {
            **{key: gpu[key] for key in keys},
            "instances": [instance["uuid"] for instance in gpu["instances"]],
            "holders": gpu["processes"],  # The name under which a plan stores them.
        }
        for gpu in _with_users(gpus.read())
    ]


def _with_users(readings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for gpu in readings:
        gpu["processes"] = [{**p, **describe_process(p["pid"])} for p in gpu["processes"] or ()]
    return readings


def _owner_and_command(pid: int) -> tuple[int, list[str]]:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        words = file.read(4096).decode("utf-8", "replace").split("\0")
        return os.fstat(file.fileno()).st_uid, words


def describe_process(pid: int) -> dict[str, Any]:
    """Its program and script, but no other argument: those may hold secrets."""
    try:
        uid, (program, *arguments) = within(PROC_LIMIT, pid, lambda: _owner_and_command(pid))
    except OSError:
        return {}
    user = str(uid)
    with suppress(KeyError, TimeoutError):  # The names may come from a server.
        user = within(PROC_LIMIT, "user names", lambda: pwd.getpwuid(uid).pw_name)
    scripts = [word for word in arguments if word.endswith(".py")][:1]
    command = " ".join(map(os.path.basename, (program.partition(" ")[0], *scripts)))[:80]
    return {"command": command or None, "user": user, "is_ours": command.startswith(_MPS_SERVER)}
