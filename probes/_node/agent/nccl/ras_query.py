"""Asks the RAS thread of NCCL (2.24 and later) in one of this attempt's ranks for its report.

A query can crash the job that answers it, and one user's jobs can share an address. So nothing is
sent to an address unless all who listen there are processes of this attempt.
"""

from __future__ import annotations

import base64
import os
import socket
import sys
import time
import zlib
from contextlib import suppress
from typing import Any, Callable, Iterator, NamedTuple

from ...common.requests import RAS_KILL_DELAY
from ...common.spool import DONE, SPEC, VARIABLE, Spool, now
from ...system.processes import ProcessTable
from ...system.resources import text_of
from ..stopping import Stop

_USUAL = "localhost:28028"
_GREETING_TIMEOUT = 0.5
_MORE_PATIENCE = 7.0  # NCCL waits 5 s longer for an answer that another process passes on.
_STALE_AFTER = 20.0
_LONGEST_REPORT = 16 << 20
_LONGEST_PACKED = 700 << 10  # A reply holds 1 MiB.
_LISTENING = "0A"


class _Listener(NamedTuple):
    host: str
    port: int
    socket: str  # As /proc names it among a process's files.


class Ras:
    """Its public methods are the steps of the request `ras`. Each runs on a thread of its own."""

    def __init__(
        self, spool: Spool, ranks: dict[int | None, int], stop: Callable[[], Stop | None]
    ) -> None:
        self._spool, self._ranks, self._stop = spool, ranks, stop
        self._table = ProcessTable()

    def find(self) -> dict[str, Any]:
        """Reads only /proc, so the job doesn't notice."""
        return self._find()[1]

    def _find(self) -> tuple[_Listener | None, dict[str, Any]]:
        table = self._table
        job = table.marked_or_below(VARIABLE, self._spool.root, os.getpid())
        tops = {pid: rank for rank, pid in self._ranks.items() if rank is not None}
        rank_of = {p.pid: rank for top, rank in tops.items() for p in table.family([top], tops)}
        in_files = self._spool.read(SPEC)["nccl_conf"]
        settings = {process.pid: {**in_files, **_environment(process.pid)} for process in job}
        files = {pid: set(table.source.open_files(pid).values()) for pid in settings}
        ours = set().union(*files.values())
        # A keeper or a shell script has another environment than the rank below it.
        addresses = {pid: each.get("NCCL_RAS_ADDR", _USUAL) for pid, each in settings.items()}
        ports = {address.rpartition(":")[2] for address in addresses.values()}
        listeners = [each for each in _listeners() if str(each.port) in ports]
        foreign = {each[:2] for each in listeners if each.socket not in ours}
        own = [each for each in listeners if each.socket in ours]
        chosen = next((each for each in own if each[:2] not in foreign), None)
        sockets = {each.socket for each in own}
        found = {
            "at": now(),
            "listens": bool(chosen),
            "is_shared": bool(own) and not chosen,
            "is_off": any(
                each.get("NCCL_RAS_ENABLE", "") not in ("", "1") for each in settings.values()
            ),
            "address": next(
                (_address(each) for each in (chosen, *own) if each),
                next((addresses[pid] for pid in reversed(list(rank_of)) if pid in addresses), ""),
            ),
            "processes": [
                [_own_pid(pid), rank_of.get(pid)] for pid in files if files[pid] & sockets
            ],
        }
        return chosen, found

    def delay_kill(self) -> dict[str, Any] | None:
        """Returns once this node's time to save is over. None if there is to be no SIGKILL."""
        while not self._spool.has(DONE):
            if stop := self._stop():
                stop.kill_delay = RAS_KILL_DELAY
                if stop.has_had_its_time:
                    return self.find()
            time.sleep(0.1)
        return None

    def allow_kill(self) -> None:
        if stop := self._stop():
            stop.kill_delay = 0

    def query(self, found_at: float, patience: int) -> dict[str, Any]:
        """One query: for JSON if NCCL has it (2.28.7 and later), or else for text.

        NCCL waits `patience` seconds for a process that doesn't answer.
        """
        if now() > found_at + _STALE_AFTER:  # This agent was frozen, and nobody waits any more.
            return {"problem": "the request came too late"}
        listener, _ = self._find()
        if not listener:
            return {"problem": "no rank listens any more"}
        try:
            with _greeted(listener, now() + patience) as connection:
                connection.settimeout(patience)
                _say(connection, f"TIMEOUT {patience}")
                is_json = _say(connection, "SET FORMAT json") == b"OK"
                connection.sendall(b"VERBOSE STATUS\n")
                return {
                    "is_json": is_json,
                    **_packed(connection, now() + patience + _MORE_PATIENCE),
                }
        except OSError as error:
            return {"problem": f"{_address(listener)} gave no report ({error.strerror or error})"}


def _address(listener: _Listener) -> str:
    host = f"[{listener.host}]" if ":" in listener.host else listener.host
    return f"{host}:{listener.port}"


def _environment(pid: int) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in text_of(f"/proc/{pid}/environ").split("\0"))
    return {name: value for name, _, value in pairs}


def _own_pid(pid: int) -> int:
    """As the process itself knows it, which differs inside a container."""
    lines = text_of(f"/proc/{pid}/status").splitlines()
    return next((int(line.split()[-1]) for line in lines if line.startswith("NSpid:")), pid)


def _listeners() -> Iterator[_Listener]:
    for family, table in ((socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6")):
        with suppress(OSError), open(f"/proc/self/net/{table}") as lines:
            for fields in (line.split() for line in lines):
                if fields[3] == _LISTENING:
                    digits, port = fields[1].split(":")
                    words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
                    packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
                    host = socket.inet_ntop(family, packed)
                    yield _Listener(host, int(port, 16), f"socket:[{fields[9]}]")


def _greeted(listener: _Listener, deadline: float) -> socket.socket:
    """The kernel gives each connection to one of the ranks, even to one that is stopped."""
    while True:
        connection = socket.create_connection(listener[:2], _GREETING_TIMEOUT)
        try:
            if not _say(connection, "CLIENT PROTOCOL 2").startswith(b"SERVER PROTOCOL"):
                raise OSError("it is not NCCL that listens there")
            return connection
        except OSError as error:
            connection.close()
            if not isinstance(error, socket.timeout) or now() >= deadline:
                raise


def _say(connection: socket.socket, command: str) -> bytes:
    connection.sendall(f"{command}\n".encode())
    with connection.makefile("rb", buffering=0) as answer:
        return bytes(answer.readline(200)).strip()


def _packed(connection: socket.socket, deadline: float) -> dict[str, Any]:
    """A report that stops short is kept too, and marked."""
    packer, packed, size, is_whole = zlib.compressobj(), b"", 0, False
    with suppress(socket.timeout, ConnectionError):
        while not is_whole and size < _LONGEST_REPORT and len(packed) < _LONGEST_PACKED - (1 << 17):
            connection.settimeout(max(0.001, deadline - now()))
            data = connection.recv(1 << 16)
            packed += packer.compress(data)
            size, is_whole = size + len(data), not data
    if not size:
        raise OSError("it closed the connection" if is_whole else "timed out")
    return {"packed": base64.b64encode(packed + packer.flush()).decode(), "is_whole": is_whole}
