"""Whether another node is still on the network, for a supervisor that can't reach it."""

from __future__ import annotations

import errno
import socket
from functools import partial

from ..common.bounded import Call

# A refusal is an answer too. A firewall that lets a job through passes at least one of these.
_PORTS = (65535, 22)
_TIMEOUT = 3.5  # For three SYNs.


def silent_ones(addresses: list[str]) -> list[str]:
    calls = {a: [Call(partial(_is_silent, a, port)) for port in _PORTS] for a in addresses}
    silent = (a for a in calls if all(c.wait(2 * _TIMEOUT) and c.result() for c in calls[a]))
    return sorted(silent)


def _is_silent(address: str, port: int) -> bool:
    """False too if this node can't try, as when it has no IPv6."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as call:
            call.settimeout(_TIMEOUT)
            return call.connect_ex((address, port)) not in (0, errno.ECONNREFUSED)
    except OSError:
        return False
