"""Inspects the node for the checks. A part that fails or is slow does not hide the others."""

from __future__ import annotations

import os
from typing import Any, Callable

from ..common.bounded import Call
from ..common.spool import now
from ..system import logout, network, resources, software
from ..system.gpus import GpuSource
from . import kept, leftovers, nccl_conf, script

# A name server or a network file system may never answer.
_TIMEOUT = 3


def inspect(cwd: str, spool: str, gpus: GpuSource, request: dict[str, Any]) -> dict[str, Any]:
    given = {**os.environ, **request["env"]}
    env = {name: value for name, value in given.items() if value is not None}
    parts: dict[str, Callable[[], Any]] = {
        "packages": lambda: kept.packages(cwd, env),
        "driver": gpus.driver,
        "mpi_is_configured": lambda: software.mpi_is_configured(env),
        "script": lambda: script.read(cwd, request["command"]),
        "leftovers": leftovers.find,
        "shm": lambda: resources.space("/dev/shm"),
        "folder": lambda: resources.space(cwd),
        "spool": lambda: resources.space(spool),
        "limits": resources.limits,
        "infiniband": resources.infiniband_ports,
        "logout": logout.danger,
        "network": lambda: {
            **network.choices(env),
            "conf": nccl_conf.read(cwd, request["env"], gpus)["settings"],
        },
    }
    if request["has_peers"]:
        parts["own_address"] = network.address_of_hostname
    calls, deadline = {name: Call(part) for name, part in parts.items()}, now() + _TIMEOUT
    found, unknown = {}, {}
    for name, call in calls.items():
        try:
            if not call.wait(deadline - now()):
                raise TimeoutError(f"no answer in {_TIMEOUT} s")
            found[name] = call.result()
        except Exception as error:
            unknown[name] = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return {**found, "unknown": unknown}
