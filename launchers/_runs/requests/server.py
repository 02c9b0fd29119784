"""Takes the requests from the run folder, and serves them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ....probes._diagnosis.engine import Diagnosis
from ....probes._diagnosis.stalls import stack_groups
from ....probes._node.common.requests import AGENT
from ....probes._observations import Stack
from ..._background import background
from ..._profiling.taking import Taking
from ..._store import requests
from ..._store.folder import AttemptFolder
from ..._store.requests import (
    AskNccl,
    Debug,
    Reply,
    Request,
    Resume,
    SendSignal,
    ShowStacks,
    StopOptions,
    TakeProfile,
)
from .debug import DebugRelay
from .nodes import AGENT_TIMEOUT, NodeRequests, Result, Target
from .profile import RunRanks
from .ras import RasQueries

_HOOK_TIMEOUT = 2.0  # It looks for requests once a second, if it can get the GIL.


class RequestServer:
    """Serves a running attempt's requests, one of each type at a time."""

    def __init__(
        self, folder: AttemptFolder, diagnosis: Diagnosis, nodes: Callable[[], list[NodeRequests]]
    ) -> None:
        """`nodes` gives those on which the attempt still runs."""
        self._folder = folder
        self._facts = diagnosis.facts
        self._nodes = nodes
        self.ras = RasQueries(folder, diagnosis.facts, nodes)
        self.debug = DebugRelay(folder, diagnosis.facts, nodes)
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self._handlers: Mapping[type[Request], Callable[[Any], Awaitable[Reply | None]]] = {
            SendSignal: self._send_signal,
            ShowStacks: self._show_stacks,
            AskNccl: self.ras.on_request,
            Debug: self.debug.on_debug,
            Resume: self.debug.on_resume,
            TakeProfile: lambda asked: Taking(folder, asked, RunRanks(self._facts, nodes)).run(),
        }

    def ask_nccl_before_kill(self) -> None:
        self._tasks[self.ras] = background(self.ras.before_kill())

    def poll(self) -> None:
        for kind in self._handlers:
            is_free = kind not in self._tasks or self._tasks[kind].done()
            if is_free and (request := requests.waiting(self._folder, kind)):
                requests.take(self._folder, request)
                self._tasks[kind] = background(self._serve(request))

    async def _serve(self, request: Request) -> None:
        if answer := await self._handlers[type(request)](request):
            requests.reply(self._folder, request, answer)

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        requests.remove_all(self._folder, ShowStacks)
        requests.remove_all(self._folder, Debug)

    async def _send_signal(self, request: SendSignal) -> Reply:
        arguments = [request.signal, request.rank, request.from_slurm]

        async def host_if_missed(node: NodeRequests) -> str | None:
            await node.await_connection()
            answers = await node.ask([AGENT], "signal", arguments, Result[None], AGENT_TIMEOUT)
            return None if answers else node.host

        missed = await asyncio.gather(*map(host_if_missed, self._nodes()))
        return Reply(missed_hosts=tuple(filter(None, missed)))

    async def _show_stacks(self, _request: ShowStacks) -> Reply:
        """The readings already have the stacks of the ranks that make no progress."""
        stacks: dict[int, Stack] = {}

        async def ask(node: NodeRequests) -> None:
            readings = self._facts.readings.get(node.host)
            ranks: dict[Target, int] = {
                reading.pid: reading.rank
                for reading in (readings.ranks if readings else ())
                if reading.pid and reading.progress and not reading.progress.stack
            }
            answers = await node.ask(ranks, "stack", [], Result[Stack], _HOOK_TIMEOUT)
            stacks.update({ranks[pid]: stack for pid, stack in answers.items()})

        await asyncio.gather(*map(ask, self._nodes()))
        return Reply(stack_groups.report(self._facts, stacks))


def stop_options(folder: AttemptFolder, reason: str, has_lost_rank: bool = False) -> list[object]:
    """As the node's agent reads them."""
    options = requests.waiting(folder, StopOptions) or StopOptions()
    reason = "interrupt" if options.is_interrupt and reason == "request" else reason
    return [reason, options.signal, options.grace, has_lost_rank]
