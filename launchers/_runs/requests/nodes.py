"""Passes requests to one node, and reads its replies."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from ....probes._node.common.requests import AGENT, REPLIES
from ....probes._text import one_line
from ..._background import log
from ..._errors import NodeError
from ..._store import requests
from ..._transports.channel import Channel

_T = TypeVar("_T")
Target = str | int  # The agent, or the pid of a process with the hook.
_LONGEST_REPLY = 1 << 20
_RELEASE_EVERY = 1 << 20
_CONNECT_TIMEOUT = 10.0
_PART_TIMEOUT = 30.0
AGENT_TIMEOUT = 10.0


class Result(msgspec.Struct, Generic[_T]):
    result: _T


class NodeRequests:
    """Asks one node's agent and hooks, and reads the replies that its link mirrors."""

    def __init__(self, host: str) -> None:
        self.host = host
        self.channel: Channel | None = None  # While the node can take requests.
        self.is_connected = asyncio.Event()  # Also if it can't, as under another version.
        self.offset = 0  # In the node's file of replies.
        self._released = 0
        self._partial = b""
        self._awaited: dict[tuple[str, Target], asyncio.Future[dict[str, Any]]] = {}
        self._parts: dict[tuple[int, int], asyncio.Future[bytes]] = {}
        self._one_part = asyncio.Lock()  # So that the logs get their turn on the connection.

    async def ask(
        self,
        targets: Iterable[Target],
        kind: str,
        arguments: Sequence[object],
        shape: type[Result[_T]],
        timeout: float,
    ) -> dict[Target, _T]:
        """The results of those targets that gave a valid one in time."""
        channel, id = self.channel, requests.new_id()
        replies = {target: asyncio.Future[dict[str, Any]]() for target in targets}
        if not channel or not replies:
            return {}
        self._awaited.update({(id, target): reply for target, reply in replies.items()})
        channel.send("request", targets=list(replies), request=kind, id=id, arguments=arguments)
        await asyncio.wait(replies.values(), timeout=timeout)
        results = {}
        for target, reply in replies.items():
            self._awaited.pop((id, target), None)
            if reply.done() and (error := reply.result().get("error")):
                log.error(
                    "%s: the request %r has failed: %s", self.host, kind, one_line(f"{error}")
                )
            elif reply.done():
                with suppress(NodeError):
                    results[target] = channel.check(reply.result(), shape).result
        return results

    async def ask_ras(self, shape: type[Result[_T]], timeout: float, *step: object) -> _T | None:
        return (await self.ask([AGENT], "ras", step, shape, timeout)).get(AGENT)

    async def trace_part(self, pid: int, offset: int) -> bytes | None:
        """The link itself answers, because a trace is too large for the replies."""
        async with self._one_part:
            if not self.channel:
                return None
            part = self._parts[pid, offset] = asyncio.Future[bytes]()
            self.channel.send("trace", pid=pid, offset=offset)
            await asyncio.wait([part], timeout=_PART_TIMEOUT)
            self._parts.clear()
            return part.result() if part.done() else None

    def receive_trace(self, message: dict[str, Any], data: bytes) -> None:
        with suppress(LookupError, TypeError):
            self._parts.pop((message["pid"], message["offset"])).set_result(data)

    async def await_connection(self) -> None:
        """A node may be being connected, as by a supervisor that has just started."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.is_connected.wait(), _CONNECT_TIMEOUT)

    def receive(self, offset: int, data: bytes) -> None:
        self.offset = offset + len(data)
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[-_LONGEST_REPLY:]
        for line in filter(None, lines) if self._awaited else ():
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                reply = json.loads(line)
                self._awaited.pop((reply["id"], reply["target"])).set_result(reply)
        if self.channel and abs(self.offset - self._released) >= _RELEASE_EVERY:
            self._released = self.offset
            self.channel.send("stored", name=REPLIES, offset=self.offset)
