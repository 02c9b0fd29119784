"""Reports once for each rank, after NCCL has connected it to another node, what it could use.

NCCL names its network only at the level INFO. But it keeps an adapter's device open only if it
uses one of its ports, so the rank's open files tell.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from ..common.spool import Spool, now
from ..system.resources import infiniband_ports, listed, text_of

_DEVICES = ("/dev/infiniband/uverbs", "/dev/cxi", "/dev/hfi1")
_NOT_FAST = ("rxe", "siw")  # RDMA in software.
_PLUGIN = re.compile(rb"/(lib[nr]ccl-net[\w.-]*)")
_MOST_PORTS = 64


class AdapterWatch:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._seen: dict[int, tuple[float, bool] | None] = {}  # By pid. None once it is reported.

    def note(
        self, rank: int, beat: dict[str, Any], files: Collection[str], own_ranks: Collection[int]
    ) -> None:
        pid = beat.get("pid", 0)
        if self._seen.get(pid, ()) is None or not files or beat.get("is_leaving"):
            return
        if not any(_spans_nodes(group, own_ranks) for group in beat.get("groups", ())):
            return
        is_open = has_one_open(files)
        at, was_open = self._seen[pid] = self._seen.get(pid) or (now(), is_open)
        # A plugin closes its devices with the group, so that must have outlasted our first look.
        if beat["at"] > at:
            self._seen[pid] = None
            told = (rank, pid, is_open or was_open, beat.get("network", {}))
            # An adapter's firmware answers for sysfs, and may hang.
            threading.Thread(target=self._report, args=told, daemon=True).start()

    def _report(self, rank: int, pid: int, is_open: bool, settings: dict[str, Any]) -> None:
        with suppress(OSError):
            if found := read(f"/proc/{pid}"):
                self._spool.emit("adapters", rank=rank, is_open=is_open, **settings, **found)


def has_one_open(files: Iterable[str]) -> bool:
    return any(name.startswith(_DEVICES) for name in files)


def _spans_nodes(group: dict[str, Any], own_ranks: Collection[int]) -> bool:
    has_connected = not group.get("is_first", (group["count"] or 0) < 2)
    is_wide = not group["ranks"] or any(rank not in own_ranks for rank in group["ranks"])
    return group["backend"] == "nccl" and has_connected and is_wide


def read(process: str) -> dict[str, Any] | None:
    """As the process with that folder in /proc sees it, which may be in a container."""
    root = f"{process}/root"
    ports = list(_ports(f"{root}/sys/class/infiniband"))[:_MOST_PORTS]
    if not ports:
        return None
    with open(f"{process}/maps", "rb") as file:
        maps = file.read()
    if not maps:  # It has exited.
        return None
    folder = f"{root}/dev/infiniband"
    devices = [f"{folder}/{name}" for name in listed(folder) if name.startswith("uverbs")]
    plugin = _PLUGIN.search(maps)
    return {
        "ports": ports,
        "has_devices": bool(devices),
        "may_open": any(os.access(device, os.R_OK | os.W_OK) for device in devices),
        "has_verbs": b"/libibverbs.so" in maps,
        "can_find_verbs": _can_find_verbs(process),
        "plugin": plugin[1].decode()[:100] if plugin else None,
        "has_nvlink_between_nodes": bool(listed(f"{root}/dev/nvidia-caps-imex-channels")),
    }


def _ports(folder: str) -> Iterable[dict[str, str]]:
    for name, state in infiniband_ports(folder).items():
        adapter, _, number = name.rpartition(":")
        link = text_of(f"{folder}/{adapter}/ports/{number}/link_layer").strip()
        driver = os.path.basename(os.path.realpath(f"{folder}/{adapter}/device/driver"))
        is_iwarp = "RNIC" in text_of(f"{folder}/{adapter}/node_type")
        fabric = {"Ethernet": "RoCE", "InfiniBand": "InfiniBand", "": "InfiniBand"}.get(link)
        fabric = "EFA" if driver == "efa" or adapter.startswith("efa") else fabric
        if fabric and not is_iwarp and not adapter.startswith(_NOT_FAST):
            yield {"name": name, "state": state, "fabric": fabric}


def _can_find_verbs(process: str) -> bool:
    """For a process in which NCCL was told not to look."""
    path = re.search(r"(?:^|\0)LD_LIBRARY_PATH=([^\0]*)", text_of(f"{process}/environ"))
    folders = (*(path[1].split(":") if path else ()), "/usr/lib64", "/usr/lib")
    return "libibverbs.so" in text_of(f"{process}/root/etc/ld.so.cache") or any(
        os.path.exists(f"{process}/root/{folder}/libibverbs.so.1") for folder in folders
    )
