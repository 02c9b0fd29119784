"""Joins NVML's view of the GPUs with the node's processes: who holds what."""

from __future__ import annotations

import os
import pwd
from contextlib import suppress
from functools import partial
from typing import Any

from ..common.bounded import PROC_LIMIT, within
from ..common.spool import VARIABLE, Spool
from . import xids
from .nvml import BRIEF_WAIT, Gpus
from .processes import Process, ProcessTable

_MPS_SERVER = "nvidia-cuda-mps"


class Holdings:
    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._spool = Spool.around_this_code()
        self._gpus = Gpus()
        self._known: dict[int, dict[str, Any]] = {}  # What was found out about each holder's pid.
        xids.listen(self._gpus, self._spool)

    def read(
        self, families: dict[int, list[Process]], pulses: dict[int, Any]
    ) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
        """Takes each rank's processes and pulse. Gives the node's fields, and each rank's."""
        gpus = self._gpus.read(BRIEF_WAIT)
        pids = {holder["pid"] for gpu in gpus for holder in gpu["holders"] or ()}
        ranks = {process.pid: rank for rank, family in families.items() for process in family}
        # A rank's process that is ending stays on NVML's list a little longer than in its family.
        self._known = {
            pid: {"rank": ranks[pid], "is_ours": True} if pid in ranks else self._identify(pid)
            for pid in pids
        }
        held: dict[int, dict[int, int]] = {rank: {} for rank in families}
        for gpu in gpus:
            listed = gpu["holders"] is not None
            gpu["holders"] = [{**h, **self._known[h["pid"]]} for h in gpu["holders"] or ()]
            for holder in (holder for holder in gpu["holders"] if holder["pid"] in ranks):
                sizes = held[holder["rank"]]
                sizes[gpu["index"]] = sizes.get(gpu["index"], 0) + (holder["memory"] or 0)
            gpu["ranks"] = [r for r in sorted(held) if gpu["index"] in held[r]] if listed else None
        by_rank = {
            rank: {
                "gpus": sorted(sizes, key=sizes.__getitem__, reverse=True),
                "devices": (pulses[rank] or {}).get("devices", {}),
            }
            for rank, sizes in held.items()
        }
        return {"gpus": gpus, **self._gpus.condition()}, by_rank

    def _identify(self, pid: int) -> dict[str, Any]:
        if pid in self._known:
            return self._known[pid]
        found, is_marked = describe_process(pid), False
        with suppress(TimeoutError):
            has_mark = partial(self._table.source.has_variable, pid, VARIABLE, self._spool.root)
            is_marked = within(PROC_LIMIT, pid, has_mark)
        return {**found, "is_ours": is_marked or found.get("is_ours", False)}


def devices(gpus: Gpus) -> list[dict[str, Any]]:
    """Before the launch, when whoever holds a GPU is no rank."""
    return [
        {
            **{key: gpu[key] for key in ("index", "uuid", "memory_total", "ecc_errors")},
            **{key: gpu[key] for key in ("memory_used", "lost")},
            "instances": [instance["uuid"] for instance in gpu["instances"]],
            "holders": [{**h, **describe_process(h["pid"])} for h in gpu["holders"] or ()],
        }
        for gpu in gpus.read()
    ]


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
