"""One node's task in the Slurm step that all links share. It runs a shell for each connection.

It starts before `--setup`, in any Python of the node, so it imports nothing of ranktop's.
srun gives every task the same input. It marks each piece of output with the task's number, and
ends it with a newline, so the output has no newline of its own.
"""

from __future__ import annotations

import os
import select
import signal
import struct
import subprocess
import sys
import time
import zlib

# The input is parts, each a piece of one zlib stream of frames, or a block that all tasks keep.
PART = struct.Struct("!?I")  # Whether it is a block, and its size.
FRAME = struct.Struct("!BII")  # Its kind, the connection and the size of its data.
OPEN, WRITE, COPY, ALLOW, CLOSE, FORGET, TICK = range(7)
NUMBERS = struct.Struct("!III")  # The data of all but WRITE.
OUTPUT, ERRORS, LISTENING = range(3)  # Frames of the output. An empty one ends its stream.
ESCAPE = b"\xfe"
GREETING = ESCAPE + b"links"  # A site's task prolog may print before it.
TICK_EVERY = 2.0
_SILENCE_LIMIT = 120
_GRACE = 2.0
_CHUNK = 1 << 16


def escape(data: bytes) -> bytes:
    return data.replace(ESCAPE, ESCAPE + b"e").replace(b"\n", ESCAPE + b"n")


def unescape(data: bytes) -> bytes:
    return data.replace(ESCAPE + b"n", b"\n").replace(ESCAPE + b"e", ESCAPE)


def _write(data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(1, rest) :]


def _send(kind: int, number: int, data: bytes = b"") -> None:
    _write(escape(FRAME.pack(kind, number, len(data)) + data))


class _Shell:
    def __init__(self, number: int, allowed: int, script: str) -> None:
        self.number, self.allowed = number, allowed
        (shells_input, self.input), output, errors = os.pipe(), os.pipe(), os.pipe()
        # A group of its own, because a stop during `--setup` kills the shell's whole group.
        self.process = subprocess.Popen(
            ["/bin/sh", "-c", script],
            stdin=shells_input,
            stdout=output[1],
            stderr=errors[1],
            start_new_session=True,
        )
        for descriptor in (shells_input, output[1], errors[1]):
            os.close(descriptor)
        os.set_blocking(self.input, False)
        self.streams = {errors[0]: ERRORS, output[0]: OUTPUT}
        self.unwritten = bytearray()
        self.kill_at: float | None = None

    def serve(self, ready: list[int], was_read: bool) -> None:
        if self.input in ready:
            try:
                del self.unwritten[: os.write(self.input, self.unwritten[:_CHUNK])]
            except BrokenPipeError:
                self.unwritten.clear()
        for stream, kind in list(self.streams.items()):
            if stream in ready:
                data = os.read(stream, _CHUNK)
            elif was_read and self.process.returncode is not None:
                data = b""  # What the shell left running may hold the other end.
            else:
                continue
            self.allowed -= len(data)
            _send(kind, self.number, data)
            if not data:
                del self.streams[stream]
                os.close(stream)
        is_running = self.process.poll() is None
        is_overdue = self.kill_at is not None and time.monotonic() > self.kill_at
        if is_overdue and is_running:
            os.killpg(self.process.pid, signal.SIGKILL)
        if self.input >= 0 and (not is_running or (self.kill_at and not self.unwritten)):
            os.close(self.input)
            self.input = -1

    def close(self) -> None:
        self.kill_at, self.allowed = self.kill_at or time.monotonic() + _GRACE, sys.maxsize


class _Task:
    def __init__(self, number: int, script: str) -> None:
        self._number, self._script = number, script
        self._shells: dict[int, _Shell] = {}
        self._parts = bytearray()
        self._unzip = zlib.decompressobj()
        self._blocks: dict[int, bytes] = {}
        self._block_count = 0
        self._heard_at = self._answered_at = time.monotonic()
        self._is_open = True

    def run(self) -> None:
        """It always reads its input, because srun would hold back that of all nodes."""
        _write(GREETING)
        while self._is_open or self._shells:
            shells = list(self._shells.values())
            heard = [shell for shell in shells if shell.allowed > 0]
            streams = [0] * self._is_open + [stream for s in heard for stream in s.streams]
            inputs = [shell.input for shell in shells if shell.unwritten and shell.input >= 0]
            is_ending = any(not shell.streams for shell in shells)
            readable, writable, _ = select.select(streams, inputs, [], 0.01 if is_ending else 0.5)
            for shell in shells:
                shell.serve(readable + writable, shell in heard)
                if not shell.streams and shell.input < 0 and shell.process.returncode is not None:
                    del self._shells[shell.number]
            if 0 in readable:
                self._receive(os.read(0, 1 << 20))
            elif time.monotonic() > self._heard_at + _SILENCE_LIMIT:
                self._receive(b"")

    def _receive(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        if not data:
            self._is_open = False
            for shell in self._shells.values():
                shell.close()
        elif self._heard_at > self._answered_at + TICK_EVERY / 2:
            self._answered_at = self._heard_at
            _send(LISTENING, 0)
        self._parts += data
        while len(self._parts) >= PART.size:
            is_block, size = PART.unpack_from(self._parts)
            if len(self._parts) < PART.size + size:
                break
            part = bytes(self._parts[PART.size : PART.size + size])
            del self._parts[: PART.size + size]
            if is_block:
                self._blocks[self._block_count] = part
                self._block_count += 1
            else:
                self._take_frames(self._unzip.decompress(part))

    def _take_frames(self, frames: bytes) -> None:
        end = 0
        while end < len(frames):
            kind, number, size = FRAME.unpack_from(frames, end)
            end += FRAME.size + size
            if number in self._shells or kind in (OPEN, FORGET):
                self._obey(kind, number, frames[end - size : end])

    def _obey(self, kind: int, number: int, data: bytes) -> None:
        if kind == WRITE:
            self._shells[number].unwritten += data
            return
        first, second, third = NUMBERS.unpack(data)
        if kind == OPEN and first == self._number:
            self._shells[number] = _Shell(number, second, self._script)
        elif kind == COPY:
            self._shells[number].unwritten += self._blocks[first][second:third]
        elif kind == ALLOW:
            self._shells[number].allowed += first
        elif kind == CLOSE:
            self._shells[number].close()
        elif kind == FORGET:
            del self._blocks[first]


def _look_like_a_step_of_one_node() -> None:
    """So that `--setup` and the job see the same, whichever step a link is in."""
    names = os.environ
    for name in ("LABELIO", "ARBITRARY_NODELIST", "DISTRIBUTION"):
        names.pop(f"SLURM_{name}", None)
    sizes = "NTASKS NPROCS NNODES JOB_NUM_NODES TASKS_PER_NODE"
    sizes += " STEP_NUM_NODES STEP_NUM_TASKS STEP_TASKS_PER_NODE"
    values = dict.fromkeys(sizes.split(), "1")
    node = names.get("SLURMD_NODENAME", "")
    values.update(PROCID="0", NODEID="0", GTIDS="0", STEP_NODELIST=node, JOB_NODELIST=node)
    names.update({f"SLURM_{k}": v for k, v in values.items() if f"SLURM_{k}" in names})


def main() -> None:
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2"):  # They are meant for the ranks.
        signal.signal(getattr(signal, f"SIG{name}"), lambda *_: None)
    task = _Task(int(os.environ["SLURM_PROCID"]), sys.argv[1])
    _look_like_a_step_of_one_node()
    os.environ.pop("LC_CTYPE", None)  # Python may have set it, and it would outrank the job's LANG.
    if sys.argv[2:]:
        os.environ["LC_CTYPE"] = sys.argv[2]
    task.run()


if __name__ == "__main__":
    main()
