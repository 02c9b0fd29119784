"""Follows one node through one attempt, across as many connections as it takes."""

from __future__ import annotations

import asyncio
import json
import os
import time
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from ...probes._diagnosis.diagnosis import Diagnosis
from ...probes._node.spool import EVENTS, log_name
from ...probes._observations import Exited, NodeEvent, Raised, Readings, Started
from .._errors import NodeError
from .._plan import Plan
from .._questions import viewer_socket
from .._transports.access import Access
from .._transports.base import Transport
from .._transports.channel import Channel
from .journal import Journal
from .streams import EventStream, LogStream

# sshd penalises an address that keeps failing to log in.
_BACK_OFF = (0.2, 1, 2, 4, 8, 15, 30)
_UNANSWERED_BACK_OFF = 900
_MOST_RANKS = 1024


class _Data(msgspec.Struct):
    name: str
    offset: int


def _running(pid: int | None) -> dict[str, Any]:
    return {"pid": pid, "exit_code": None, "signal": None}


class NodeSession:
    def __init__(
        self, index: int, plan: Plan, access: Access, journal: Journal, diagnosis: Diagnosis
    ) -> None:
        self.index = index
        self.node = plan.nodes[index]
        self.host = self.node.host
        self.failed_at: float | None = None
        self.unreachable_since: float | None = None
        self._plan = plan
        self._access = access
        self._transport: Transport | None = None
        self._journal = journal
        self._diagnosis = diagnosis
        self._folder = folder = journal.state.folder
        self._raised_at: dict[int, float] = {}
        self._channel: Channel | None = None
        self._stopping = False
        self._processes: dict[int, dict[str, Any]] = {
            rank: _running(None) for rank in self.node.ranks
        }
        self._events = EventStream(folder.node_events(index))
        self._logs: dict[str, LogStream] = {}
        for rank in (None, *self.node.ranks):
            self._add_log(rank, rank)

    def _add_log(self, rank: int | None, shown_as: int | None) -> None:
        path = self._folder.log(shown_as, self.index)
        if rank != shown_as:
            path = path.with_stem(f"{path.stem}-rank-{rank}")
        on_lines = partial(self._diagnosis.observe_output, self.host, shown_as)
        self._logs[log_name(rank)] = LogStream(path, self.host, shown_as, self._journal, on_lines)

    def _admit(self, rank: int) -> None:
        """A command that starts its own ranks decides how many there are, and their numbers."""
        is_free = self._diagnosis.observe_rank(self.host, rank)
        if is_free:
            self._processes.setdefault(rank, _running(None))
        else:  # Two nodes have a rank of this number. Its output joins the command's own.
            self._processes.pop(rank, None)
        if log_name(rank) not in self._logs or not is_free:
            self._add_log(rank, rank if is_free else None)
            self._ask_for_files()

    def _ask_for_files(self) -> None:
        if self._channel:
            offsets = {name: log.offset for name, log in self._logs.items()}
            self._channel.send("follow", offsets={**offsets, EVENTS: self._events.offset})

    def replay(self) -> None:
        clock = self._journal.state.get("clock", self.host)
        for line in self._events.stored():
            self._observe(line, clock["offset"] if clock else 0)
        for log in self._logs.values():
            log.replay()
        lost = (self._journal.state.get("node", self.host) or {}).get("lost")
        if lost:
            self._lose(lost)

    async def follow(self, channel: Channel | None) -> None:
        """Returns once nothing of the attempt is left on the node."""
        failures = 0
        while not self._folder.is_settled(self.index):
            try:
                self._channel = channel = channel or await self._connect()
                failures = 0
                await self._mirror(channel)
            except NodeError as error:
                await self._note_failure(error)
            finally:
                self._channel = None
                if channel:
                    await channel.close()
                channel = None
            if not self._folder.is_settled(self.index):
                await asyncio.sleep(_BACK_OFF[min(failures, len(_BACK_OFF) - 1)])
                await self._await_somebody_to_ask()
                failures += 1

    async def _await_somebody_to_ask(self) -> None:
        """Logins that are given up at the password, every half minute, get an address banned."""
        viewer = viewer_socket(self._folder.run.info.token)
        until = time.monotonic() + _UNANSWERED_BACK_OFF
        while self._access.prompter.went_unanswered and time.monotonic() < until:
            if viewer and os.path.exists(viewer):
                return
            await asyncio.sleep(0.5)

    async def _note_failure(self, error: NodeError) -> None:
        self.unreachable_since = self.unreachable_since or time.monotonic()
        self._diagnosis.observe_unreachable(self.host)
        self._set_state("unreachable", reason=error.problem)
        if await self.check_allocation():
            self.flush()
            self._folder.mark_settled(self.index)

    async def check_allocation(self) -> bool:
        """True if the node has been taken from us, with all that ran on it."""
        reason = await (await self._reach()).why_gone()
        if reason:
            self._diagnosis.observe_allocation_end(reason)
            self.failed_at = self.failed_at or time.monotonic()
        return bool(reason)

    async def _reach(self) -> Transport:
        job = self._folder.job
        self._transport = self._transport or await self._access.transport(
            job, job.hosts[self.index]
        )
        return self._transport

    async def _connect(self) -> Channel:
        if not self.unreachable_since:
            self._set_state("connecting")
        job, spool = self._folder.job, self._folder.spool_name(self.index)
        return await Channel.open(
            await self._reach(), job, self.host, spool, self.node.facts.python
        )

    async def _mirror(self, channel: Channel) -> None:
        self.unreachable_since = None
        self._set_state("connected")
        if not channel.started and self._events.offset:
            reason = "its record of the run is gone, as after a reboot"
            self._set_state("connected", lost=reason)
            self._lose(reason)
        elif channel.started or not self._stopping:
            self._journal.add("clock", host=self.host, offset=channel.clock_offset)
            channel.send("start", spec=self._plan.spec_for(self.node))
            if self._stopping:
                channel.send("stop")
            self._ask_for_files()
            if self._plan.in_slurm:
                (await self._reach()).hold(["/bin/sh", f"{self.node.facts.spool}/start-holder.sh"])
            while await self._receive(channel):
                pass
        self.flush()
        self._folder.mark_settled(self.index)
        await channel.discard()

    async def _receive(self, channel: Channel) -> bool:
        message, data = await channel.receive()
        if message["type"] == "readings":
            self._take_readings(channel.check(message, Readings))
        elif message["type"] == "data":
            place = channel.check(message, _Data)
            if place.name == EVENTS:
                for line in self._events.receive(data):
                    self._observe(line, channel.clock_offset)
                self.report_ranks()
            elif log := self._logs.get(place.name):
                log.receive(place.offset, data)
                if log.secure():
                    channel.send("stored", name=place.name, offset=log.offset)
        # The link may have finished before it heard of a rank that was admitted late.
        return message["type"] != "drained" or message.get("files") != len(self._logs) + 1

    def _observe(self, line: bytes, clock_offset: float) -> None:
        event: NodeEvent | None = None
        with suppress(ValueError, msgspec.ValidationError):  # Torn by a full disk.
            event = msgspec.convert(json.loads(line), NodeEvent)
        spawns = self._plan.started_by == "command" and len(self._logs) < _MOST_RANKS
        if spawns and isinstance(event, Started) and event.rank is not None:
            self._admit(event.rank)
        if event and getattr(event, "rank", None) in (None, *self._processes):
            self.observe(msgspec.structs.replace(event, at=event.at + clock_offset))

    def observe(self, event: NodeEvent) -> None:
        self._diagnosis.observe(self.host, event)
        if isinstance(event, Raised) and event.fatal and not self._plan.restarts:
            self._raised_at[event.rank] = time.monotonic()
        elif isinstance(event, Started) and event.rank is not None:
            restart = {"restart": event.restart} if self._plan.restarts else {}
            self._processes[event.rank] = _running(event.pid) | restart
        elif isinstance(event, Exited):
            if event.rank is not None:
                self._raised_at.pop(event.rank, None)
                self._processes[event.rank] |= {
                    "exit_code": event.exit_code,
                    "signal": event.signal,
                }
            if event.ends_the_job and (event.rank is None or not self._plan.restarts):
                self.failed_at = self.failed_at or time.monotonic()

    def _take_readings(self, readings: Readings) -> None:
        ranks = tuple(reading for reading in readings.ranks if reading.rank in self._processes)
        self._diagnosis.observe_readings(
            self.host, msgspec.structs.replace(readings, ranks=ranks), time.monotonic()
        )
        for gpu in readings.gpus:
            self._journal.add("gpu", host=self.host, **msgspec.to_builtins(gpu))
        loads = [{"rank": r.rank, "cpu": r.cpu, "memory": r.memory, "gpus": r.gpus} for r in ranks]
        if loads:
            self._journal.add("load", host=self.host, no_gpu=readings.no_gpu, loads=loads)

    def _lose(self, reason: str) -> None:
        self._diagnosis.observe_lost(self.host, reason)
        self.failed_at = self.failed_at or time.monotonic()

    def _set_state(self, state: str, **details: str) -> None:
        self._journal.update("node", self.host, host=self.host, state=state, **details)

    def notice_lingering(self) -> None:
        """A rank that raised may never exit, if a thread of its own waits on."""
        if self._raised_at and time.monotonic() >= min(self._raised_at.values()) + self._plan.grace:
            self.failed_at = self.failed_at or time.monotonic()

    def send_signal(self, order: dict[str, Any]) -> None:
        if self._channel:
            self._channel.send("signal", **order)

    def report_ranks(self) -> None:
        for rank, process in self._processes.items():
            if self._diagnosis.host_of(rank) != self.host:
                continue
            state = self._diagnosis.rank_state(rank)
            self._journal.update("rank", rank, rank=rank, host=self.host, state=state, **process)

    def stop(self) -> None:
        if not self._stopping and self._channel:
            self._channel.send("stop")
        self._stopping = True

    def show_progress(self) -> None:
        for log in self._logs.values():
            log.show_progress()

    def flush(self) -> None:
        for log in self._logs.values():
            log.flush()
