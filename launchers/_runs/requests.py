"""The middle of the request channel: from the run folder to the nodes, and the replies back."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from ...probes._diagnosis.engine import Diagnosis
from ...probes._diagnosis.stalls import stack_groups
from ...probes._node.common.requests import AGENT, REPLIES
from ...probes._observations import Stack
from ...probes._text import one_line
from .._background import background, log
from .._errors import NodeError
from .._store import requests
from .._store.folder import AttemptFolder
from .._store.requests import Reply, Request, SendSignal, ShowStacks, StopOptions
from .._transports.channel import Channel

_T = TypeVar("_T")
_Target = str | int  # The agent, or the pid of a process with the hook.
_LONGEST_REPLY = 1 << 20
_RELEASE_EVERY = 1 << 20
_CONNECT_TIMEOUT = 10.0
_AGENT_TIMEOUT = 10.0
_HOOK_TIMEOUT = 2.0  # It looks for requests once a second, if it can get the GIL.


class _Result(msgspec.Struct, Generic[_T]):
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
        self._awaited: dict[tuple[str, _Target], asyncio.Future[dict[str, Any]]] = {}

    async def ask(
        self,
        targets: Iterable[_Target],
        kind: str,
        arguments: Sequence[object],
        shape: type[_Result[_T]],
        timeout: float,
    ) -> dict[_Target, _T]:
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


class RequestServer:
    """Serves a running attempt's requests, one of each type at a time."""

    def __init__(
        self, folder: AttemptFolder, diagnosis: Diagnosis, nodes: Callable[[], list[NodeRequests]]
    ) -> None:
        """`nodes` gives those on which the attempt still runs."""
        self._folder = folder
        self._facts = diagnosis.facts
        self._nodes = nodes
        self._tasks: dict[type[Request], asyncio.Task[None]] = {}
        self._handlers: Mapping[type[Request], Callable[[Any], Awaitable[Reply]]] = {
            SendSignal: self._send_signal,
            ShowStacks: self._show_stacks,
        }

    def poll(self) -> None:
        for kind in self._handlers:
            is_free = kind not in self._tasks or self._tasks[kind].done()
            if is_free and (request := requests.waiting(self._folder, kind)):
                requests.take(self._folder, request)
                self._tasks[kind] = background(self._serve(request))

    async def _serve(self, request: Request) -> None:
        requests.reply(self._folder, request, await self._handlers[type(request)](request))

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        requests.remove_all(self._folder, ShowStacks)

    async def _send_signal(self, request: SendSignal) -> Reply:
        """It waits for a node that is being connected, as by a supervisor that has just started."""
        arguments = [request.signal, request.rank]

        async def host_if_missed(node: NodeRequests) -> str | None:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(node.is_connected.wait(), _CONNECT_TIMEOUT)
            answers = await node.ask([AGENT], "signal", arguments, _Result[None], _AGENT_TIMEOUT)
            return None if answers else node.host

        missed = await asyncio.gather(*map(host_if_missed, self._nodes()))
        return Reply(missed_hosts=tuple(filter(None, missed)))

    async def _show_stacks(self, _request: ShowStacks) -> Reply:
        """The readings already have the stacks of the ranks that make no progress."""
        stacks: dict[int, Stack] = {}

        async def ask(node: NodeRequests) -> None:
            readings = self._facts.readings.get(node.host)
            ranks: dict[_Target, int] = {
                reading.pid: reading.rank
                for reading in (readings.ranks if readings else ())
                if reading.pid and reading.progress and not reading.progress.stack
            }
            answers = await node.ask(ranks, "stack", [], _Result[Stack], _HOOK_TIMEOUT)
            stacks.update({ranks[pid]: stack for pid, stack in answers.items()})

        await asyncio.gather(*map(ask, self._nodes()))
        return Reply(stack_groups.report(self._facts, stacks))


def stop_options(folder: AttemptFolder, reason: str, has_lost_rank: bool = False) -> list[object]:
    """As the node's agent reads them."""
    options = requests.waiting(folder, StopOptions) or StopOptions()
    reason = "interrupt" if options.is_interrupt and reason == "request" else reason
    return [reason, options.signal, options.grace, has_lost_rank]
