"""The node's interfaces, and a short probe that finds an address which other nodes reach."""

from __future__ import annotations

import ctypes
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

# Below the range from which Linux takes the ports of outgoing connections.
_PORTS = range(20000, 32000)


class _Ifaddrs(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def interfaces() -> dict[str, list[str]]:
    """Those that have an IP address, in getifaddrs order: what gloo and NCCL choose from."""
    libc = ctypes.CDLL(None)
    first = ctypes.c_void_p()
    found: dict[str, list[str]] = {}
    if libc.getifaddrs(ctypes.byref(first)) != 0:
        return found
    position = first.value
    while position:
        entry = _Ifaddrs.from_address(position)
        address = _ip_address(entry.address) if entry.address else None
        if address:
            found.setdefault(os.fsdecode(entry.name), []).append(address)
        position = entry.next
    libc.freeifaddrs(first)
    return found


def _ip_address(sockaddr: int) -> str | None:
    head = ctypes.string_at(sockaddr, 2)
    family = int.from_bytes(head, sys.byteorder) if sys.platform == "linux" else head[1]
    if family == socket.AF_INET:
        return socket.inet_ntop(socket.AF_INET, ctypes.string_at(sockaddr + 4, 4))
    if family == socket.AF_INET6:
        return socket.inet_ntop(socket.AF_INET6, ctypes.string_at(sockaddr + 8, 16))
    return None


def route_to(address: str) -> dict[str, Any]:
    """The address and the interface by which this node talks to `address`. Sends nothing."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(address, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(target)
            source = route.getsockname()[0]
    except (OSError, UnicodeError) as error:
        return {"problem": getattr(error, "strerror", None) or "it is not an address"}
    interface = next((name for name, own in interfaces().items() if source in own), None)
    return {"source": source, "interface": interface}


def name_for(names: list[str], addresses: list[str]) -> str | None:
    """The first name by which `ssh`, run on this node, would reach one of the addresses."""
    for name in names:
        real = name
        with suppress(OSError, subprocess.SubprocessError):
            settings = subprocess.run(["ssh", "-G", name], capture_output=True, timeout=10).stdout
            for line in os.fsdecode(settings).splitlines():
                real = line.split()[1] if line.startswith("hostname ") else real
        with suppress(OSError, UnicodeError):
            if any(entry[4][0] in addresses for entry in socket.getaddrinfo(real, 22)):
                return name
    return None


class Beacon:
    """Holds a port, and says a token to whoever connects, which proves that they reached us."""

    def __init__(self, port: int | None, token: str, loopback: bool) -> None:
        self._token = token.encode()
        self.socket = _listen(port, loopback) if port else _listen_on_any(loopback)
        self.socket.setblocking(False)
        self.port: int = self.socket.getsockname()[1]

    def answer(self) -> None:
        with suppress(OSError):
            while True:
                with self.socket.accept()[0] as caller:
                    caller.send(self._token)


def _listen(port: int, loopback: bool) -> socket.socket:
    if loopback:
        return socket.create_server(("127.0.0.1", port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096
        )
    return socket.create_server(("", port), backlog=4096)


def _listen_on_any(loopback: bool) -> socket.socket:
    def draw() -> int:
        return _PORTS[int.from_bytes(os.urandom(4), "big") % len(_PORTS)]

    for _ in range(50):
        with suppress(OSError):
            return _listen(draw(), loopback)
    return _listen(draw(), loopback)


def reach(addresses: list[str], port: int, token: str, timeout: float) -> dict[str, str | None]:
    """For each address, why the beacon is not reached there, or None where it is."""
    problems: dict[str, str | None] = {}

    def call(address: str) -> None:
        try:
            with socket.create_connection((address, port), timeout) as connection:
                heard = connection.makefile("rb").read(len(token))
            problems[address] = None if heard == token.encode() else "another machine answers"
        except OSError as error:
            problems[address] = error.strerror or str(error)

    callers = [threading.Thread(target=call, args=(address,)) for address in addresses]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    return problems
