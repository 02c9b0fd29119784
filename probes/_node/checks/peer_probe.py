"""Whether another node is still on the network, for a supervisor that can't reach it."""

from __future__ import annotations

import errno
import selectors
import socket
from contextlib import ExitStack, suppress

from ..common.spool import now

# A refusal is an answer too. A firewall that lets a job through passes at least one of these.
_PORTS = (65535, 22)
_ANSWERS = (0, errno.ECONNREFUSED)
_TIMEOUT = 3.5  # For three SYNs.


def silent_ones(addresses: list[str]) -> list[str]:
    """Not those that could not be tried."""
    tried, answered = set(), set()
    with ExitStack() as stack:
        calls = stack.enter_context(selectors.DefaultSelector())
        for address, port in ((address, port) for address in addresses for port in _PORTS):
            with suppress(OSError):
                family = socket.AF_INET6 if ":" in address else socket.AF_INET
                call = stack.enter_context(socket.socket(family))
                call.setblocking(False)
                outcome = call.connect_ex((address, port))
                tried.add(address)
                if outcome in _ANSWERS:
                    answered.add(address)
                elif outcome == errno.EINPROGRESS:
                    calls.register(call, selectors.EVENT_WRITE, (address, call))
        deadline = now() + _TIMEOUT
        while calls.get_map() and tried - answered and now() < deadline:
            for key, _ in calls.select(deadline - now()):
                address, call = key.data
                calls.unregister(call)
                if call.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) in _ANSWERS:
                    answered.add(address)
    return sorted(tried - answered)
