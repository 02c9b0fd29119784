"""The node's room and limits, its InfiniBand ports, and what systemd does at logout."""

from __future__ import annotations

import os
import pwd
import re
import resource
from contextlib import suppress
from typing import Any

_SYSTEMD = ("usr/lib/systemd", "usr/local/lib/systemd", "run/systemd", "etc/systemd")
_YES = ("yes", "true", "on", "1")


def text_of(path: str) -> str:
    """Empty if it can't be read."""
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read(1 << 20)
    return ""


def _listed(folder: str) -> list[str]:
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
    for adapter in _listed(root):
        for port in _listed(f"{root}/{adapter}/ports"):
            state = text_of(f"{root}/{adapter}/ports/{port}/state")  # As in "4: ACTIVE".
            states[f"{adapter}:{port}"] = state.rpartition(":")[2].strip() or "unreadable"
    return states


def logout(root: str = "/", user: str | None = None) -> dict[str, Any] | None:
    """None where logind has no say: without it, and outside a login's session."""
    if re.search(r"/user@\d+|/system\.slice|/slurm", text_of(f"{root}proc/self/cgroup")):
        return None
    files = [f"{root}{folder}/logind.conf" for folder in _SYSTEMD]
    main = next(filter(os.path.exists, reversed(files)), None)
    drop_ins = {name: f"{file}.d/{name}" for file in files for name in _listed(f"{file}.d")}
    read = [*filter(None, [main]), *(drop_ins[n] for n in sorted(drop_ins) if n.endswith(".conf"))]
    if not read:
        return None
    # The defaults differ by distribution, and the shipped file shows them as comments.
    settings = dict(re.findall(r"(?m)^#(\w+)=(.*)", text_of(read[0])))
    where = read[0]
    for path in read:
        own = dict(re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*)", text_of(path)))
        settings.update(own)
        where = path if "KillUserProcesses" in own else where
    user = user or pwd.getpwuid(os.getuid()).pw_name
    only = settings.get("KillOnlyUsers", "").split()
    kills = user in only if only else settings.get("KillUserProcesses", "").strip().lower() in _YES
    return {
        "kills": kills and user not in settings.get("KillExcludeUsers", "root").split(),
        "file": where,
    }
