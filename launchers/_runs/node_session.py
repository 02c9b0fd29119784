"""Follows one node through one attempt, across as many connections as it takes."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from ...probes._bounds import Count, Items, Name
from ...probes._diagnosis.engine import Diagnosis
from ...probes._diagnosis.facts.summary import Summary
from ...probes._node.common.requests import REPLIES
from ...probes._node.common.spool import EVENTS
from ...probes._observations import Readings
from .._errors import NodeError
from .._preflight.known_runs import home_name
from .._prompts import viewer_socket
from .._spec.plan import Plan
from .._store import records
from .._store.journal import Journal
from .._sync import code_record
from .._transports.base import Transport
from .._transports.channel import Channel
from .._transports.connections import Access
from .node_record import NodeRecord
from .requests.nodes import NodeRequests

# sshd penalises an address that keeps failing to log in.
_BACK_OFF = (0.2, 1, 2, 4, 8, 15, 30)
_UNANSWERED_BACK_OFF = 900


class _Data(msgspec.Struct):
    name: Name
    offset: Count


class _Start(msgspec.Struct):
    is_other_version: bool
    has_step: bool = False


class _NoSpool(msgspec.Struct):
    reason: Name


class _NoStep(msgspec.Struct):
    was_killed: bool


class _Recovered(msgspec.Struct):
    started: bool
    is_running: bool


class _Probe(msgspec.Struct):
    silent: Items[Name]


class NodeSession(NodeRecord):
    """The record, with the connection that fills it."""

    def __init__(
        self, index: int, plan: Plan, access: Access, journal: Journal, diagnosis: Diagnosis
    ) -> None:
        super().__init__(index, plan, journal, diagnosis)
        self.unreachable_since: float | None = None
        self.is_settled = self._folder.is_settled(index)
        self.is_other_version = False  # Another version of ranktop started its ranks.
        self.has_plan = asyncio.Event()
        self.starts_after: Sequence[asyncio.Event] = ()
        self.silent_peers: set[str] | None = None  # Its answer to a probe.
        self.more_spec: dict[str, object] = {}
        self.requests = NodeRequests(self.host)
        self._access = access
        self._transport: Transport | None = None
        self._channel: Channel | None = None
        self._stop: list[object] | None = None

    @property
    def has_ended(self) -> bool:
        """Its ranks have ended, though what they left running may still write."""
        return self.is_settled or bool(self.left_running)

    async def follow(self, channel: Channel | None) -> None:
        """Returns once nothing of the attempt is left on the node."""
        if self.is_settled and self._folder.spool_mark(self.index).exists():
            with suppress(NodeError):
                await self._remove_spool(await self._open())
        failures = 0
        while not self.is_settled:
            try:
                if not channel and not self.unreachable_since:
                    self._set_state("connecting")
                self._channel = channel = channel or await self._open()
                failures = 0
                await self._mirror(channel)
            except NodeError as error:
                await self._note_failure(error)
            finally:
                self._channel = self.requests.channel = None
                self.requests.is_connected.clear()
                if channel:
                    await channel.close()
                channel = None
            if not self.is_settled:
                await asyncio.sleep(_BACK_OFF[min(failures, len(_BACK_OFF) - 1)])
                await self._await_viewer()
                failures += 1
        self.has_plan.set()

    async def _await_viewer(self) -> None:
        """A login that gives up at the password every half minute would get us banned."""
        viewer = viewer_socket(self._folder.run.info.token)
        until = time.monotonic() + _UNANSWERED_BACK_OFF
        while self._access.prompter.went_unanswered and time.monotonic() < until:
            if viewer and os.path.exists(viewer):
                return
            await asyncio.sleep(0.5)

    async def _note_failure(self, error: NodeError) -> None:
        self.unreachable_since = self.unreachable_since or time.monotonic()
        self._diagnosis.observe_unreachable(self.host)
        self._set_state("unreachable", reason=error.message)
        self._recorder.add_delay(0, 0)
        if await self.check_allocation():
            self._settle()

    def _settle(self) -> None:
        self.flush()
        self._recorder.add_delay(0, 0)
        self._folder.mark_settled(self.index)
        self.is_settled = True

    async def _remove_spool(self, channel: Channel, grace: float = 2) -> None:
        if await channel.discard(grace):
            self._folder.spool_mark(self.index).unlink()

    async def check_allocation(self) -> bool:
        """True if the node has been taken from us, with all that ran on it."""
        reason = await (await self._get_transport()).why_gone()
        if reason:
            self._diagnosis.observe_allocation_end(reason)
            self._fail()
        return bool(reason)

    async def _get_transport(self) -> Transport:
        job = self._folder.job
        self._transport = self._transport or await self._access.transport(
            job, job.hosts[self.index]
        )
        return self._transport

    async def _open(self) -> Channel:
        job, spool = self._folder.job, self._folder.spool_name(self.index)
        transport = await self._get_transport()
        return await Channel.open(transport, job, self.host, spool, self.node.facts)

    async def _mirror(self, channel: Channel) -> None:
        is_orphaned = False
        # The ranks may have started although the connection ended before their first event.
        if not channel.started and (self._events.size or self._has_been_sent_the_plan()):
            found = await channel.ask("recover", _Recovered)
            channel.started = found.started
            may_await_plan = not self._events.size and self._plan.started_by in ("remote", "script")
            is_orphaned = found.is_running and not (found.started or may_await_plan)
        if is_orphaned and not self._stop:
            raise NodeError(self.host, "its spool was deleted, and the ranks run on without one")
        self.unreachable_since = None
        self._diagnosis.observe_silence(self.host, None)
        self._set_state("connected")
        for condition in () if channel.started else self.starts_after:
            await condition.wait()
        lacks_setup = not channel.has_login and self._folder.job.on(self.host).setup
        if not channel.started and (self._events.size or (lacks_setup and not self._stop)):
            if not is_orphaned:
                reason = "its record of the run is gone, as after a reboot"
                self._set_state("connected", lost=reason)
                self.lose(reason)
        elif channel.started or not self._stop:
            self._journal.add(records.Clock(self.host, channel.clock_offset))
            run = self._folder.run
            home = home_name(run.info.machine, run.path.parent)
            more: dict[str, object]
            more = {"home": home, "breakpoint_timeout": self._folder.job.breakpoint_timeout}
            if not channel.started:
                more["files"] = {**self._plan.files, **code_record.for_the_spool(self._folder)}
            spec = {**self._plan.spec_for(self.node), **more, **self.more_spec}
            channel.saves_pings = is_large = self._plan.is_large
            channel.on_delay = self._note_delay
            pace = (channel.clock_offset, self._plan.logs_in_a_batch(self.node))
            channel.send("start", spec=spec, pace=pace if is_large else None)
            if self._stop:
                channel.send("stop", options=self._stop)
            channel.send("follow", self._events.end, offsets=self._offsets())
            while await self._receive(channel):
                pass
        self.report_unsent_output()
        await asyncio.to_thread(self.secure)
        self._folder.spool_mark(self.index).touch()
        self._settle()
        await self._remove_spool(channel, self._plan.grace if is_orphaned else 2)

    def _has_been_sent_the_plan(self) -> bool:
        return bool(self._journal.state.get(records.Clock, self.host))

    async def _receive(self, channel: Channel) -> bool:
        message, data = await channel.receive()
        self.has_plan.set()
        if message["type"] == "start":
            start = channel.check(message, _Start)
            self.is_other_version = start.is_other_version
            self.requests.channel = None if self.is_other_version else channel
            self.requests.is_connected.set()
            # Only now does the spool have what the agent's step needs.
            if self._plan.in_slurm and not (self.is_other_version or start.has_step):
                await self._start_step()
        elif message["type"] == "no_spool":
            reason = channel.check(message, _NoSpool).reason
            self._set_state("connected", lost=reason)
            self.lose(reason)
            return False
        elif message["type"] == "no_step":
            await self._replace_step(channel.check(message, _NoStep).was_killed)
        elif message["type"] == "trace":
            self.requests.receive_trace(message, data)
        elif message["type"] == "probe":
            self.silent_peers = set(channel.check(message, _Probe).silent)
        elif message["type"] == "readings":
            self._take_readings(channel.check(message, Readings))
        elif message["type"] == "summary":
            self._take_summary(channel.check(message, Summary))
        elif message["type"] == "data":
            place = channel.check(message, _Data)
            if place.name == EVENTS:
                if self._take_events(place.offset, data, channel.clock_offset):
                    channel.send("follow", offsets=self._offsets())
            elif place.name == REPLIES:
                self.requests.receive(place.offset, data)
            elif log := self._logs.get(place.name):
                log.receive(place.offset, data)
                if log.is_worth_releasing:
                    await asyncio.to_thread(log.secure)
                    channel.send("stored", name=place.name, offset=log.offset)
        # The link may have finished before it heard of a rank that was admitted late.
        return message["type"] != "drained" or message.get("files") != len(self._offsets())

    def _note_delay(self, seconds: float, unsent: int) -> None:
        is_late = self._recorder.add_delay(seconds, unsent)
        if self._channel:
            self._channel.saves_pings = self._plan.is_large and not is_late

    async def _start_step(self) -> None:
        script = f"{self.node.facts.spool}/start-agent_host.sh"
        await (await self._get_transport()).hold(["/bin/sh", script])

    async def _replace_step(self, was_killed: bool) -> None:
        """A new agent follows the ranks of other steps, and closes the record of the rest."""
        if await self.check_allocation():
            return
        had_ranks = self._plan.started_by == "agent" or self.node.launcher
        if was_killed and had_ranks and self._plan.started_by != "script":
            reason = "their Slurm step was killed, as happens when its srun is"
            self._set_state("connected", lost=reason)
            self.lose(reason)
        await self._start_step()

    def follow_late_ranks(self) -> None:
        if self.admit_waiting():
            self.ask("follow", offsets=self._offsets())

    def _offsets(self) -> dict[str, int]:
        return {**super()._offsets(), REPLIES: self.requests.offset}

    def _set_state(self, state: str, reason: str | None = None, lost: str | None = None) -> None:
        self._journal.update(records.Node(self.host, state, reason, lost))

    def ask(self, kind: str, **fields: Any) -> bool:
        """False if the node can't be asked just now."""
        if self._channel and self.has_plan.is_set():
            self._channel.send(kind, **fields)
            return True
        return False

    def stop(self, options: list[object], others_are_saving: bool = False) -> None:
        """A rank that is killed could take down one that is still saving, on any node."""
        if self._channel and (options != self._stop or others_are_saving):
            self._channel.send("stop", options=options, others_are_saving=others_are_saving)
        self._stop = options
        self.has_plan.set()  # Nobody need wait for that any more.
