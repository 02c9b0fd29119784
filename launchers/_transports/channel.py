"""A connection to ranktop's link on one node, over any transport."""

from __future__ import annotations

import asyncio
import secrets
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

import msgspec

from ...probes._bounds import Count, Float, Name
from ...probes._bundle import bundle, spy_for
from ...probes._masking import Secrets, mask_by_look
from ...probes._node.common import wire
from ...probes._observations import NodeFacts
from ...probes._text import name_some, one_line, visible, visible_lines
from ...probes._validation import Malformed, validated
from .._background import background
from .._errors import NodeError, SetupFailed
from .._spec.job import Job
from . import bootstrap, environment_only
from .base import Pipe, Transport

_T = TypeVar("_T")
_Frame = tuple[dict[str, Any], bytes]
_PING_EVERY = 3
_FIRST_PINGS = 4  # They set the clock.
_TURNS_FOR_A_PING = 10
_RECEIVE_TIMEOUT = 15
_ANSWER_TIMEOUT = 120
_SETUP_TIMEOUT = 300
_GREET_EVERY = 1.0
_LOGIN_NOISE_LIMIT = 1 << 20
_FRAMES_IN_A_TURN = 64
_MOST_SKIPPED = 100
_ERRORS_KEPT = 128 << 10


class _TimedOut(NodeError):
    pass


class _Hello(msgspec.Struct):
    started: bool
    now: Float
    has_login: bool


class _Pong(msgspec.Struct):
    sent: Float
    now: Float
    unsent: Count = 0
    waited: Float = 0


class _SpyWanted(msgspec.Struct):
    platform: Name


def _with_logs_joined(frames: Iterable[_Frame]) -> Iterator[_Frame]:
    """So a slow disk stores each log once for all that has queued up, and can't fall far behind.

    A log's bytes only move forward, and so still come before the event of its rank's exit.
    """
    joined: list[tuple[dict[str, Any], list[bytes]]] = []
    continued: dict[tuple[str, int], list[bytes]] = {}
    for message, data in frames:
        name, offset, parts = str(message.get("name")), message.get("offset"), [data]
        if message["type"] != "data" or not name.endswith(".log") or not isinstance(offset, int):
            joined.append((message, parts))
            continue
        if (name, offset) in continued:
            parts = continued.pop((name, offset))
            parts.append(data)
        else:
            joined.append((message, parts))
        continued[name, offset + len(data)] = parts
    return ((message, b"".join(parts)) for message, parts in joined)


class Channel:
    def __init__(self, host: str, pipe: Pipe) -> None:
        self.host = host
        self.started = False  # Whether the node's spool already held a plan.
        self.has_login = False  # Whether it held the environment that `--setup` left.
        self.skipped: list[str] = []  # The commands of `--setup` that were not run.
        self.clock_offset = 0.0  # Added to a time on the node's clock, it gives ours.
        self.saves_pings = False
        # It is told by how many seconds the logs are behind, and the bytes still on the node.
        self.on_delay: Callable[[float, int], None] | None = None
        self._best_round_trip = 1.0
        self._pipe = pipe
        self._decoder = wire.Decoder(msgspec.json.Decoder().decode)
        self._frames: deque[_Frame] = deque()
        self._received = 0
        self._errors = self._seen = b""
        self._error_bytes = 0
        self._job: Job | None = None  # Whose secrets a failing --setup may print.
        self._has_sent_spy = False
        self._error_reader = background(self._keep_errors())
        self._pinger: asyncio.Task[None] | None = None

    @classmethod
    async def open(
        cls,
        transport: Transport,
        job: Job,
        host: str,
        spool: str,
        resumed: NodeFacts | None = None,
        only_environment: bool = False,
        clients: str | None = None,
    ) -> Channel:
        """`only_environment` is for all but a launch: `--setup` then changes nothing there."""
        job, marker = job.on(host), f"ranktop-{secrets.token_hex(8)}"
        channel = None
        try:
            async with transport.turn():
                channel = cls(host, await transport.open(login=bool(job.setup)))
                channel._job = job
                if not await channel._greet(marker):
                    raise transport.error(host, await channel._last_errors())
            if job.exec_prefix:
                await channel._enter(job.exec_prefix, marker, login=bool(job.setup))
            script = bootstrap.script(
                job, host, spool, marker, resumed, only_environment, transport.is_ssh, clients
            )
            await channel._bootstrap(job, script, marker)
        except BaseException:
            if channel:
                await channel.close()
            raise
        return channel

    async def _run_script(self, script: bytes, marker: str) -> str:
        self._write(script)
        return await self._read_marked_line(marker, skipping=b"shell")

    async def _greet(self, marker: str) -> str:
        """Repeatedly, because a command in the user's .bashrc may consume what we send."""
        answer = asyncio.ensure_future(self._read_marked_line(marker))
        try:
            while not answer.done():
                self._write(bootstrap.greeting(marker))
                await asyncio.wait([answer], timeout=_GREET_EVERY)
            return answer.result()
        except _TimedOut as error:
            advice = "Does a command in its .bashrc or profile wait, or read all input?"
            problem = f"{error.problem}, with no shell"
            raise NodeError(self.host, problem, "ssh-failure", advice=advice) from None
        finally:
            answer.cancel()

    async def _enter(self, prefix: str, marker: str, login: bool) -> None:
        await self._run_script(bootstrap.entering(prefix, self.host, marker, login), marker)
        if not await self._greet(marker):
            said = await self._last_errors() or "it passes no input on; docker exec needs -i"
            raise NodeError(self.host, f"--exec-prefix gave no shell: {said}")

    async def _bootstrap(self, job: Job, script: bytes, marker: str) -> None:
        word, _, detail = (await self._run_script(script, marker)).partition(" ")
        while word == environment_only.SKIPPED:
            command = one_line(self._masked(detail.encode()), 60)
            self.skipped = list(dict.fromkeys([*self.skipped, command]))[:_MOST_SKIPPED]
            word, _, detail = (await self._read_marked_line(marker)).partition(" ")
        if word != "ready":
            errors = await self._last_errors()
            error = bootstrap.failure(job, self.host, word, one_line(detail), errors)
            if isinstance(error, SetupFailed):
                error.transcript = self._transcript()
            raise self.with_skipped(error)
        self._write(bundle(*detail.split(" ", 1)))
        hello = await self._answer("hello", _Hello)
        self.started, self.has_login = hello.started, hello.has_login
        self.clock_offset = time.time() - hello.now
        self._pinger = background(self._ping())

    def what_was_skipped(self) -> str:
        return f"only a launch runs {name_some(f'`{command}`' for command in self.skipped)}"

    def with_skipped(self, error: NodeError) -> NodeError:
        """For an error that the rest of `--setup` might have prevented."""
        if not self.skipped:
            return error
        problem = f"{error.problem}, with a part of --setup skipped: {self.what_was_skipped()}"
        return type(error)(self.host, problem, error.kind, advice=error.advice, output=error.output)

    async def _read_marked_line(self, marker: str, skipping: bytes | None = None) -> str:
        """Skips whatever the login prints. Empty if the shell ends first."""
        start = f"\n{marker} ".encode()
        while True:
            line, is_whole, rest = self._seen.partition(start)[2].partition(b"\n")
            if is_whole:
                self._seen = rest
                if line != skipping:
                    return line.decode("utf-8", "replace")
            elif received := await self._read_during_setup():
                self._seen = self._seen[-_LOGIN_NOISE_LIMIT:] + received
            else:
                return ""

    async def _read_during_setup(self) -> bytes:
        """No timeout while `--setup` keeps printing to standard error."""
        while True:
            before = self._error_bytes
            try:
                return await self._read(_SETUP_TIMEOUT)
            except _TimedOut:
                if self._error_bytes == before:
                    raise

    def send(self, kind: str, data: bytes = b"", **fields: object) -> None:
        self._write(wire.encode({"type": kind, **fields}, data))

    async def ask(self, kind: str, answer: type[_T], data: bytes = b"", **fields: Any) -> _T:
        self.has_login |= kind == "facts"
        self.send(kind, data, **fields)
        return await self._answer(kind, answer, fields)

    async def _answer(self, kind: str, answer: type[_T], asked: dict[str, Any] | None = None) -> _T:
        message, _ = await self.receive(_ANSWER_TIMEOUT)
        if message["type"] != kind:
            raise NodeError(self.host, f"it answered {message['type']!r} when asked for {kind}")
        return self.check(message, answer, asked)

    def check(self, message: object, shape: type[_T], asked: dict[str, Any] | None = None) -> _T:
        try:
            return validated(message, shape, asked)
        except Malformed as error:
            raise NodeError(self.host, f"it sent a malformed message: {error}") from None

    async def receive(self, timeout: float = _RECEIVE_TIMEOUT) -> tuple[dict[str, Any], bytes]:
        self._received += 1
        if self._received % _FRAMES_IN_A_TURN == 0:  # One node's flood must not starve the rest.
            await asyncio.sleep(0)
        while not self._frames:
            received = await self._read(timeout)
            if not received:
                raise NodeError(self.host, await self._last_errors() or "the connection closed")
            try:
                frames = self._decoder.feed(received)
            except wire.WireError as error:
                raise NodeError(self.host, str(error)) from None
            for frame in _with_logs_joined(frames):
                if frame[0]["type"] == "pong":
                    self._set_clock(pong := self.check(frame[0], _Pong))
                    if self.on_delay:  # A pong queues behind the logs that are under way.
                        self.on_delay(time.time() - pong.sent + pong.waited, pong.unsent)
                elif frame[0]["type"] == "spy":
                    if self._has_sent_spy:
                        raise NodeError(self.host, "it asked for py-spy twice")
                    self._has_sent_spy = True
                    platform = self.check(frame[0], _SpyWanted).platform
                    packed, problem = await asyncio.to_thread(spy_for, platform)
                    self.send("spy", packed, problem=problem)
                else:
                    self._frames.append(frame)
        return self._frames.popleft()

    def _set_clock(self, pong: _Pong) -> None:
        round_trip = time.time() - pong.sent
        if 0 <= round_trip <= 2 * self._best_round_trip + 0.005:
            self._best_round_trip = min(self._best_round_trip, round_trip)
            self.clock_offset = pong.sent + round_trip / 2 - pong.now

    async def _read(self, timeout: float) -> bytes:
        try:
            if sys.version_info < (3, 11):
                return await asyncio.wait_for(self._pipe.read(4 << 20), timeout)
            async with asyncio.timeout(timeout):  # It needs no task of its own.
                return await self._pipe.read(4 << 20)
        except asyncio.TimeoutError:
            raise _TimedOut(self.host, f"it has been silent for {timeout:g} s") from None
        except OSError as error:
            raise NodeError(self.host, f"the connection broke: {error}") from None

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # The reader reports a dead connection, with its last error output.
            self._pipe.write(data)

    async def _ping(self) -> None:
        """A node that is heard from anyway needs a ping only to know that we are still there."""
        received = 0
        for turn in count():
            is_heard = self.saves_pings and self._received > received and turn >= _FIRST_PINGS
            if not is_heard or turn % _TURNS_FOR_A_PING == 0:
                self.send("ping", sent=time.time())
            received = self._received
            await asyncio.sleep(_PING_EVERY)

    async def _keep_errors(self) -> None:
        with suppress(OSError, NodeError):
            while received := await self._pipe.read_errors(1 << 16):
                self._errors = (self._errors + received)[-_ERRORS_KEPT:]
                self._error_bytes += len(received)

    async def _last_errors(self) -> str:
        await asyncio.wait([self._error_reader], timeout=1)
        lines = list(filter(None, self._masked(self._errors[-2000:]).split("\n")))
        crashed = any(line.startswith("Traceback") for line in lines)
        return " / ".join(lines[-1 if crashed else -3 :])

    def _transcript(self) -> str:
        said, lost = self._errors, self._error_bytes - len(self._errors)
        if lost:  # Half a line may have half a secret.
            said = b"[Its beginning is left out.]\n" + said.partition(b"\n")[2]
        said = Secrets(self._job.secret_values() if self._job else ()).mask_bytes(said)
        return mask_by_look(visible_lines(said.decode(errors="replace")))

    def _masked(self, said: bytes) -> str:
        said = Secrets(self._job.secret_values() if self._job else ()).mask_bytes(said)
        lines = said.decode(errors="replace").split("\n")
        return "\n".join(mask_by_look(visible(line).strip()) for line in lines)

    async def discard(self, grace: float = 2) -> bool:
        """Removes the node's spool, and closes. False if the node fell silent first."""
        self.send("remove", grace=grace)
        try:
            while await self._read(grace + 3):
                pass
        except NodeError:
            return False
        finally:
            await self.close()
        return True

    async def close(self) -> None:
        for task in (self._pinger, self._error_reader):
            if task:
                task.cancel()
        await self._pipe.close()
