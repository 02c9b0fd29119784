"""Follows one node through one attempt, across as many connections as it takes."""

from __future__ import annotations

import asyncio
import json
import time
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from ...probes._diagnosis.diagnosis import Diagnosis
from ...probes._node.spool import EVENTS, log_name
from ...probes._observations import Exited, NodeEvent, Readings, Started
from .._errors import NodeError
from .._plan import Plan
from .._transports.base import Transport
from .._transports.channel import Channel
from .journal import Journal
from .streams import EventStream, LogStream

# sshd penalises an address that keeps failing to log in.
_BACK_OFF = (0.2, 1, 2, 4, 8, 15, 30)


class _Data(msgspec.Struct):
    name: str
    offset: int


def _running(pid: int | None) -> dict[str, Any]:
    return {"pid": pid, "exit_code": None, "signal": None}


class NodeSession:
    def __init__(
        self, index: int, plan: Plan, transport: Transport, journal: Journal, diagnosis: Diagnosis
    ) -> None:
        self.index = index
        self.node = plan.nodes[index]
        self.host = self.node.host
        self.failed_at: float | None = None
        self.unreachable_since: float | None = None
        self._plan = plan
        self._transport = transport
        self._journal = journal
        self._diagnosis = diagnosis
        self._folder = folder = journal.state.folder
        self._channel: Channel | None = None
        self._stopping = False
        self._processes: dict[int, dict[str, Any]] = {
            rank: _running(None) for rank in self.node.ranks
        }
        self._events = EventStream(folder.node_events(index))
        self._logs = {
            log_name(rank): LogStream(
                folder.log(rank, index),
                self.host,
                rank,
                journal,
                partial(diagnosis.observe_output, self.host, rank),
            )
            for rank in (None, *self.node.ranks)
        }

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
                self.unreachable_since = self.unreachable_since or time.monotonic()
                self._diagnosis.observe_unreachable(self.host)
                self._set_state("unreachable", reason=error.problem)
            finally:
                self._channel = None
                if channel:
                    await channel.close()
                channel = None
            if not self._folder.is_settled(self.index):
                await asyncio.sleep(_BACK_OFF[min(failures, len(_BACK_OFF) - 1)])
                failures += 1

    async def _connect(self) -> Channel:
        if not self.unreachable_since:
            self._set_state("connecting")
        job, spool = self._folder.request.job, self._folder.spool_name(self.index)
        return await Channel.open(self._transport, job, self.host, spool, self.node.facts.python)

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
            offsets = {name: log.offset for name, log in self._logs.items()}
            channel.send("follow", offsets={**offsets, EVENTS: self._events.offset})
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
        return bool(message["type"] != "drained")

    def _observe(self, line: bytes, clock_offset: float) -> None:
        event: NodeEvent | None = None
        with suppress(ValueError, msgspec.ValidationError):  # Torn by a full disk.
            event = msgspec.convert(json.loads(line), NodeEvent)
        if event is None or getattr(event, "rank", None) not in (None, *self._processes):
            return
        self._diagnosis.observe(
            self.host, msgspec.structs.replace(event, at=event.at + clock_offset)
        )
        if isinstance(event, Started) and event.rank is not None:
            restart = {"restart": event.restart} if self._plan.restarts else {}
            self._processes[event.rank] = _running(event.pid) | restart
        elif isinstance(event, Exited):
            if event.rank is not None:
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

    def report_ranks(self) -> None:
        for rank, process in self._processes.items():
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
