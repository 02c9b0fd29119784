"""Shells on many nodes through one srun. `probes/_node/step_links.py` is the other end.

srun says which task wrote each piece of output, so no node can speak for another.
"""

from __future__ import annotations

import asyncio
import re
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...probes._node import step_links as task
from ...probes._node.step_links import ERRORS, ESCAPE, FRAME, GREETING, OUTPUT, TICK_EVERY
from .._background import background
from .._transports.base import Pipe, shell_script
from .broadcast import Broadcast

_GONE = b"no-links-here"
# With any Python that is new enough. If that dies, the input is still read: srun keeps what it
# could not deliver to a task, and soon reads no more. `pkill -f ranktop` passes all this by.
_TASK = f"""\
trap : HUP INT QUIT TERM USR1 USR2
for python in /usr/bin/python3 "$RANK_LINKS_PYTHON" python3; do
    (unset RANK_LINKS_PYTHON; exec "$python" -I -S -c "$0" "$1" ${{LC_CTYPE+"$LC_CTYPE"}})
    case $? in 0) exit 0;; 3|126|127) ;; *) break;; esac
done
echo {_GONE.decode()} >&2; trap '' HUP INT QUIT TERM USR1 USR2; cat >/dev/null; exit 0"""
_LOAD = (
    "import os,sys;sys.exit(3) if sys.version_info<(3,8) else exec(os.environ.pop('RANK_LINKS'))"
)
OPTIONS = ("--unbuffered", "--label")
PROGRAM = ("/bin/sh", "-c", _TASK, _LOAD, shell_script(login=False))
_LABEL = re.compile(rb"(?:P\d+ )? *(\d+)")
_TASKS_END = re.compile(rb": tasks? [\d,-]+: ")  # It would crowd out the cause.
_SILENT_TICKS = 5
_DEAF_TICKS = 8
_AWAIT_LATE = 15  # After the latest node's greeting.
_AWAIT_FIRST = 300
_PAUSE_FOR_A_NODE = 1e-4  # Between two writes, each of which srun repeats for every node.
_UNREAD_IN_ALL, _LEAST_UNREAD, _MOST_UNREAD = 64 << 20, 256 << 10, 4 << 20
_LARGEST_FRAME = 1 << 16


def variables() -> dict[str, str]:
    return {"RANK_LINKS": Path(task.__file__).read_text(), "RANK_LINKS_PYTHON": sys.executable}


class _Connection:
    def __init__(self, allowed: int) -> None:
        self.streams = {OUTPUT: asyncio.StreamReader(), ERRORS: asyncio.StreamReader()}
        self.unended = set(self.streams)
        self.allowed, self.read = allowed, 0
        self.is_closed = False
        self.has_ended = asyncio.Event()

    def take(self, kind: int, data: bytes) -> None:
        if data and self.is_closed and self.allowed <= 0:
            return  # The task now reads the shell to its end, however much that is.
        self.allowed -= len(data)
        if kind in self.unended and data:
            self.streams[kind].feed_data(data)
        elif kind in self.unended:
            self.unended.remove(kind)
            self.streams[kind].feed_eof()
        if not self.unended:
            self.has_ended.set()

    def end(self, why: bytes) -> None:
        for kind, data in ((ERRORS, b"\n" + why), (ERRORS, b""), (OUTPUT, b"")):
            self.take(kind, data)


class _Node:
    def __init__(self, number: int) -> None:
        self.number = number
        self.has_greeted = self.is_gone = False
        self.heard_at = 0  # In ticks, which stand still while this process does.
        self.connections: dict[int, _Connection] = {}
        self._escaped, self._frames = b"", bytearray()

    def take(self, data: bytes) -> bool:
        """True if it says that input still reaches it."""
        data, is_listening = self._escaped + data, False
        if not self.has_greeted:
            before, greeting, data = data.partition(GREETING)
            self.has_greeted, self._escaped = bool(greeting), before[-len(GREETING) :]
            if not greeting:
                return False
        data, self._escaped = (data[:-1], ESCAPE) if data.endswith(ESCAPE) else (data, b"")
        frames = self._frames
        frames += task.unescape(data)
        while len(frames) >= FRAME.size and not self.is_gone:
            kind, number, size = FRAME.unpack_from(frames)
            connection, end = self.connections.get(number), FRAME.size + size
            if size > _LARGEST_FRAME or (connection and connection.allowed < -2 * _LARGEST_FRAME):
                self.lose(b"it sent more than it was asked for")
            elif len(frames) < end:
                break
            elif connection:
                connection.take(kind, bytes(frames[FRAME.size : end]))
            is_listening |= kind == task.LISTENING
            del frames[:end]
        return is_listening

    def lose(self, why: bytes) -> None:
        self.is_gone = True
        for connection in self.connections.values():
            connection.end(why)


class SharedStep:
    """It ends with its last connection."""

    def __init__(self, srun: Pipe, hosts: Sequence[str]) -> None:
        """`hosts` are in the order of their tasks."""
        self._srun, self._input = srun, Broadcast()
        self._tasks = [_Node(number) for number in range(len(hosts))]
        self._nodes = dict(zip(hosts, self._tasks, strict=True))
        self._by_label: dict[bytes, _Node] = {}
        self._most_unread = min(_MOST_UNREAD, max(_LEAST_UNREAD, _UNREAD_IN_ALL // len(hosts)))
        self._opened = self._open = self._ticks = self._listened_at = 0
        self._is_flush_due, self._flushed_at = False, 0.0
        self._news = asyncio.Event()
        self._said = b""  # By srun itself.
        self.has_ended = self.has_late_nodes = False
        self._errors = background(self._read_errors())
        self._work = [self._errors, background(self._read_output())]

    @property
    def errors(self) -> str:
        return " / ".join(self._said.decode(errors="replace").strip().split("\n")[-3:])

    async def has_started(self) -> bool:
        """srun passes no input on until all of its tasks run."""
        awaited = self._tasks
        with suppress(asyncio.TimeoutError):
            while awaited := [n for n in awaited if not (n.has_greeted or n.is_gone)]:
                self._news.clear()
                is_first = len(awaited) == len(self._tasks)
                await asyncio.wait_for(self._news.wait(), _AWAIT_FIRST if is_first else _AWAIT_LATE)
        self.has_late_nodes = 0 < len(awaited) < len(self._tasks)
        if awaited or self.has_ended:
            await self.end()
            return False
        self._work.append(background(self._tick()))
        return True

    def has_greeted(self, host: str) -> bool:
        return self._nodes[host].has_greeted

    def reaches(self, host: str) -> bool:
        node = self._nodes[host]
        return not node.is_gone and self._ticks - node.heard_at < _SILENT_TICKS

    def is_silent_alone(self, host: str) -> bool:
        return not self._nodes[host].is_gone and not self.reaches(host)

    def open(self, host: str) -> Pipe:
        self._opened, self._open = self._opened + 1, self._open + 1
        node, number = self._nodes[host], self._opened
        connection = node.connections[number] = _Connection(self._most_unread)
        self._order(task.OPEN, number, node.number, connection.allowed)

        async def read(kind: int, size: int) -> bytes:
            data = await connection.streams[kind].read(size)
            connection.read += len(data)
            if connection.read >= self._most_unread // 2 and not connection.is_closed:
                self._order(task.ALLOW, number, connection.read)
                connection.allowed, connection.read = connection.allowed + connection.read, 0
            return data

        def write(data: bytes) -> None:
            if not connection.has_ended.is_set():
                self._input.write(number, data)
                self._flush_soon()

        async def close() -> None:
            self._order(task.CLOSE, number)
            connection.is_closed = True
            connection.allowed += self._most_unread  # For its last words.
            try:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(connection.has_ended.wait(), 2)
            finally:
                connection.end(b"")
                if node.connections.pop(number, None):
                    self._open -= 1
            if not self._open:
                await self.end()

        return Pipe(lambda size: read(OUTPUT, size), lambda size: read(ERRORS, size), write, close)

    async def end(self, why: bytes = b"its Slurm step has ended") -> None:
        if not self.has_ended:
            self._flush()
            self.has_ended = True
            for node in self._tasks:
                node.lose(why)
            self._news.set()
            self._closing = background(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        try:
            await self._srun.close()
        finally:
            for work in self._work:
                work.cancel()

    def _order(self, kind: int, connection: int, *numbers: int) -> None:
        self._input.order(kind, connection, *numbers)
        self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            due = self._flushed_at + _PAUSE_FOR_A_NODE * len(self._tasks)
            asyncio.get_running_loop().call_later(max(0, due - time.monotonic()), self._flush)

    def _flush(self) -> None:
        self._is_flush_due, self._flushed_at = False, time.monotonic()
        if (data := self._input.take()) and not self.has_ended:
            with suppress(OSError):
                self._srun.write(data)

    async def _tick(self) -> None:
        """A node that takes no input makes srun stop reading it, once its buffers are full."""
        was_idle = False
        while self._ticks - self._listened_at < _DEAF_TICKS and (self._open or not was_idle):
            was_idle = not self._open  # Those who asked for the step may have been cancelled.
            await asyncio.sleep(TICK_EVERY)
            self._ticks += 1
            self._input.forget()
            self._order(task.TICK, 0)
        await self.end(b"srun has stopped passing input to its step")

    def _node_of(self, label: bytes) -> _Node | None:
        if label not in self._by_label:
            found = _LABEL.fullmatch(label)
            if not found or int(found[1]) >= len(self._tasks):
                return None
            self._by_label[label] = self._tasks[int(found[1])]
        return self._by_label[label]

    async def _read_output(self) -> None:
        rest = b""
        while received := await self._srun.read(1 << 20):
            *lines, rest = (rest + received).split(b"\n")
            pieces: dict[bytes, list[bytes]] = {}
            for line in lines:
                label, _, piece = line.partition(b": ")
                pieces.setdefault(label, []).append(piece)
            for label, own in pieces.items():
                if (node := self._node_of(label)) and not node.is_gone:
                    node.heard_at = self._ticks
                    if not node.has_greeted:
                        self._news.set()
                    if node.take(b"".join(own)):
                        self._listened_at = self._ticks
        await asyncio.wait([self._errors], timeout=1)
        await self.end(self._said or b"its Slurm step has ended")

    async def _read_errors(self) -> None:
        rest = b""
        while received := await self._srun.read_errors(1 << 16):
            *lines, rest = (rest + received).split(b"\n")
            for line in lines:
                label, _, text = line.partition(b": ")
                if not (node := self._node_of(label)):
                    if not _TASKS_END.search(line):
                        self._said = (self._said + line + b"\n")[-2000:]
                elif text == _GONE:
                    node.lose(b"its task in the links' Slurm step has died")
                    self._news.set()
