"""The node's end of one connection. It mirrors the spool and passes orders on.

Only the link touches the network, so a slow or dead connection holds up nothing else.
"""

from __future__ import annotations

import fcntl
import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from . import facts, network, wire
from .mirror import Mirror
from .spool import DONE, EVENTS, PULSES, READINGS, SPEC, STOP, VARIABLE, Spool, now

# The supervisor pings. Without that the connection is dead, even if sshd has not noticed.
_SILENCE_LIMIT = 120
_BUSY_POLL = 0.01
_IDLE_POLL = 0.1


class Link:
    def __init__(self, spool: Spool, cwd: str) -> None:
        self._spool = spool
        self._cwd = cwd
        self._beacon: network.Beacon | None = None
        self._mirrors: dict[str, Mirror] = {}
        self._agent: subprocess.Popen[bytes] | None = None
        self._next_beat = 0.0
        self._readings_stamp = 0
        self._drained = False

    def serve(self) -> None:
        self._send("hello", version=wire.VERSION, started=self._spool.has(SPEC), now=now())
        decoder = wire.Decoder()
        signal.alarm(_SILENCE_LIMIT)
        wait = _BUSY_POLL
        while True:
            inputs = [0, self._beacon.socket.fileno()] if self._beacon else [0]
            ready = select.select(inputs, [], [], wait)[0]
            if self._beacon:
                self._beacon.answer()
            if 0 in ready:
                received = os.read(0, 1 << 16)
                if not received:
                    return
                signal.alarm(_SILENCE_LIMIT)
                for message, _ in decoder.feed(received):
                    getattr(self, f"_on_{message['type']}")(message)
            busy = bool(self._mirrors) and self._forward()
            wait = 0 if busy else min(_IDLE_POLL, wait * 1.2 + _BUSY_POLL / 2)

    def _send(self, kind: str, data: bytes = b"", **fields: object) -> None:
        frame = memoryview(wire.encode({"type": kind, **fields}, data))
        while frame:
            frame = frame[os.write(1, frame) :]

    def _on_ping(self, message: dict[str, Any]) -> None:
        self._send("pong", sent=message["sent"], now=now())

    def _on_facts(self, message: dict[str, Any]) -> None:
        self._send("facts", **facts.gather(self._cwd, message), keeper=self._spool.script("keeper"))

    def _on_listen(self, message: dict[str, Any]) -> None:
        try:
            self._beacon = network.Beacon(message["port"], message["token"], message["loopback"])
        except OSError as error:
            self._send("listen", problem=os.strerror(error.errno) if error.errno else str(error))
        else:
            self._send("listen", port=self._beacon.port)

    def _on_reach(self, message: dict[str, Any]) -> None:
        asked = (message[key] for key in ("addresses", "port", "token", "timeout"))
        self._send("reach", problems=network.reach(*asked))

    def _on_route(self, message: dict[str, Any]) -> None:
        if self._beacon:
            self._beacon.socket.close()
            self._beacon = None
        self._send("route", interface=network.interface_towards(message["address"]))

    def _on_start(self, message: dict[str, Any]) -> None:
        if not self._spool.has(SPEC):
            os.makedirs(self._spool.path(PULSES), exist_ok=True)
            self._spool.write(SPEC, message["spec"])
        self._keep_agent()

    def _on_follow(self, message: dict[str, Any]) -> None:
        # Events go last, so that a rank's last words arrive before its exit.
        names = sorted(message["offsets"], key=lambda name: name == EVENTS)
        self._mirrors = {n: Mirror(self._spool, n, message["offsets"][n]) for n in names}

    def _on_stored(self, message: dict[str, Any]) -> None:
        self._mirrors[message["name"]].release(message["offset"])

    def _on_stop(self, _message: dict[str, Any]) -> None:
        # An empty file, so that a full disk can't hold back a stop.
        os.close(self._spool.open_for_append(STOP))

    def _on_remove(self, _message: dict[str, Any]) -> None:
        remove(self._spool)
        sys.exit(0)

    def _forward(self) -> bool:
        """Sends what is new. True if there may be more at once."""
        done = self._spool.has(DONE)
        sent = False
        for mirror in self._mirrors.values():
            chunk = mirror.read()
            if chunk:
                self._send("data", chunk.data, name=mirror.name, offset=chunk.offset)
                sent = True
        self._forward_readings()
        if now() >= self._next_beat:
            self._next_beat = now() + 1
            self._keep_agent()
        if done and not sent and not self._drained:
            self._drained = True
            self._send("drained")
        return sent

    def _forward_readings(self) -> None:
        try:
            stamp = os.stat(self._spool.path(READINGS)).st_mtime_ns
        except FileNotFoundError:
            return
        readings = self._spool.read(READINGS) if stamp != self._readings_stamp else None
        if readings:
            self._readings_stamp = stamp
            self._send("readings", **readings)

    def _keep_agent(self) -> None:
        """Starts the agent, or another in place of one that was killed."""
        if self._agent and self._agent.poll() is None:
            return
        # Locking the folder also keeps systemd-tmpfiles from ageing it out during a long run.
        lock = os.open(self._spool.root, os.O_RDONLY)
        try:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self._spool.has(SPEC) and not self._spool.has(DONE):
                    self._agent = self._start_agent(lock)
        finally:
            os.close(lock)

    def _start_agent(self, lock: int) -> subprocess.Popen[bytes]:
        # Inherited from an enclosing run, the mark would make this job part of that one.
        environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
        with open(self._spool.path("agent.err"), "ab") as errors:
            return subprocess.Popen(
                self._spool.command("agent"),
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                env=environment,
                pass_fds=(lock,),
                start_new_session=True,
            )


def remove(spool: Spool) -> None:
    shutil.rmtree(spool.root, ignore_errors=True)


def main(cwd: str) -> None:
    spool = Spool.around_this_code()
    try:
        with suppress(BrokenPipeError, ConnectionResetError):
            Link(spool, cwd).serve()
    finally:
        if not spool.has(SPEC):
            remove(spool)
