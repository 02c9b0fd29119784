"""Looks the node over for the checks. A part that fails or is slow is unknown, by itself."""

from __future__ import annotations

import os
import threading
from typing import Any, Callable

from ..common.spool import now
from ..system import logout, network, resources, software
from ..system.nvml import Gpus
from . import leftovers, script

# A name server or a network file system may never answer.
_PATIENCE = 3


def inspect(cwd: str, spool: str, gpus: Gpus, request: dict[str, Any]) -> dict[str, Any]:
    given = {**os.environ, **request["env"]}
    env = {name: value for name, value in given.items() if value is not None}
    parts: dict[str, Callable[[], Any]] = {
        "packages": lambda: software.packages(cwd, env),
        "driver": lambda: software.driver(gpus),
        "mpi_is_configured": lambda: software.mpi_is_configured(env),
        "script": lambda: script.read(cwd, request["command"]),
        "leftovers": leftovers.find,
        "shm": lambda: resources.space("/dev/shm"),
        "folder": lambda: resources.space(cwd),
        "spool": lambda: resources.space(spool),
        "limits": resources.limits,
        "infiniband": resources.infiniband_ports,
        "logout": logout.danger,
        "network": lambda: network.choices(env),
    }
    if request["has_peers"]:
        parts["own_address"] = network.address_of_hostname
    return _in_parallel(parts)


def _in_parallel(parts: dict[str, Callable[[], Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    problems: dict[str, str] = {}

    def read(name: str) -> None:
        try:
            found[name] = parts[name]()
        except Exception as error:
            problems[name] = getattr(error, "strerror", None) or str(error) or type(error).__name__

    readers = [threading.Thread(target=read, args=(name,), daemon=True) for name in parts]
    deadline = now() + _PATIENCE
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join(max(0, deadline - now()))
    known, late = dict(found), f"no answer in {_PATIENCE} s"
    return {**known, "unknown": {n: problems.get(n, late) for n in parts if n not in known}}
