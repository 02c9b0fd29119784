"""The node's free space and limits, and its InfiniBand ports."""

from __future__ import annotations

import os
import resource
from contextlib import suppress

from ..common.light import Any


def text_of(path: str) -> str:
    """Empty if it can't be read."""
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read(1 << 20)
    return ""


def listed(folder: str) -> list[str]:
    return sorted(os.listdir(folder)) if os.path.isdir(folder) else []


def space(path: str) -> dict[str, Any]:
    found = os.statvfs(path)
    if not found.f_blocks:
        raise OSError("its file system reports no size")
    return {
        "free": found.f_bavail * found.f_frsize,
        "total": found.f_blocks * found.f_frsize,
        "has_inodes": bool(found.f_favail or not found.f_files),
        "is_writable": not found.f_flag & os.ST_RDONLY,
    }


def limits() -> dict[str, Any]:
    def soft(which: int) -> int | None:
        value = resource.getrlimit(which)[0]
        return None if value == resource.RLIM_INFINITY else value

    return {"locked": soft(resource.RLIMIT_MEMLOCK), "files": soft(resource.RLIMIT_NOFILE)}


def infiniband_ports(root: str = "/sys/class/infiniband") -> dict[str, str]:
    """Each port's state, under the name that NCCL_IB_HCA gives it."""
    states = {}
    for adapter in listed(root):
        for port in listed(f"{root}/{adapter}/ports"):
            state = text_of(f"{root}/{adapter}/ports/{port}/state")  # As in "4: ACTIVE".
            states[f"{adapter}:{port}"] = state.rpartition(":")[2].strip() or "unreadable"
    return states
