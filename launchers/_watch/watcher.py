"""`ranktop watch`: scans each host once a second, and groups the processes found into jobs."""

from __future__ import annotations

import asyncio
import os
import re
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from ...probes._bounds import MAX_RANKS
from ...probes._diagnosis import job_grouping
from ...probes._diagnosis.job_grouping import Member
from ...probes._watched import ProcessSnapshot, Unnumbered
from .._errors import NodeError, UserError
from .._preflight import known_runs
from .._profiling.taking import Taking
from .._prompts import Question
from .._schedulers.slurm import SlurmScheduler
from .._spec.hosts import Host
from .._spec.job import Job
from .._store import requests
from .._transports.base import Transport
from .._transports.channel import Channel
from .._transports.connections import Access
from .._transports.prompter import Ask
from .profile import Line, WatchedRanks
from .watched import WatchedJob

_PERIOD = 1.0
_SILENCE_LIMIT = 30
_BACK_OFF = (2, 4, 8, 15, 30)  # sshd penalises an address that keeps failing to log in.
_MOST_JOBS = 256  # Running ones, and as many that have ended. Each holds a file open.
# For --once: how long a stall has to last, and for how many scans a job has to make progress.
_STALL_AFTER_ONCE = 7.0
_LEAST_SCANS = 5
_SPARE_SCANS = 3
_TIME_FOR_VERDICT = 13.0  # Under 15 s, with the time to close.
_TIME_FOR_FIRST_SCAN = 5.0


class Watcher:
    def __init__(self, options: Job, ask: Ask, folder: Path, once: bool) -> None:
        if options.asks_for_nodes:
            raise UserError("watch doesn't allocate nodes. Give a Slurm job's id, or hosts with -H")
        if once and options.stall_after is None:
            options = replace(options, stall_after=_STALL_AFTER_ONCE)
        self.ask = ask
        self.hosts = [host.name for host in options.hosts]
        self.jobs: list[WatchedJob] = []
        self.unreachable: dict[str, str] = {}  # With the reason.
        self.seen_briefly: dict[str, int] = {}  # Hosts that answered late, and for how long.
        self.is_over = False  # Nothing more can come, as the hosts are the job's no longer.
        self._options = options
        self._folder = folder
        self._once = once
        self._access = Access(None, folder, self._ask, SlurmScheduler)
        self._snapshots: dict[str, ProcessSnapshot] = {}
        # By host and file. A host is in here until the jobs have seen its snapshot or its failure.
        self._new_logs: dict[str, dict[str, bytes]] = {}
        self._scans = dict.fromkeys(self.hosts, 0)
        self._time_in_prompts = 0.0
        self._tasks: list[asyncio.Task[None]] = []
        self._lines: dict[str, Line] = {}
        self._profiles: dict[WatchedJob, asyncio.Task[None]] = {}

    async def _ask(self, question: Question) -> str | None:
        began = time.monotonic()
        try:
            return await self.ask(question)
        finally:
            self._time_in_prompts += time.monotonic() - began

    @property
    def unnumbered(self) -> dict[str, tuple[Unnumbered, ...]]:
        """By host, the ranks that only a hook can number. One alone is no such job."""
        found = {host: self._snapshots[host].unnumbered for host in self._snapshots}
        is_job = sum(map(len, found.values())) > 1
        return {host: found[host] for host in self.hosts if is_job and found.get(host)}

    def start(self) -> None:
        self._tasks = [asyncio.create_task(self._follow(host)) for host in self._options.hosts]

    async def close(self) -> None:
        for task in (*self._tasks, *self._profiles.values()):
            task.cancel()
        # A link that is too slow for this removes its spool when its connection ends.
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._tasks, return_exceptions=True), 1.2)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._access.close(), 0.3)
        for job in self.jobs:
            job.close()

    async def _follow(self, host: Host) -> None:
        failures = 0
        while True:
            channel = None
            try:
                channel = await self._open(host)
                line = self._lines[host.name] = Line(channel)
                while True:
                    await self._scan(line)
                    failures = 0
            except asyncio.CancelledError:
                if channel:
                    await channel.discard()
                raise
            except NodeError as error:
                self._lines.pop(host.name, None)
                if channel:
                    await channel.close()
                await self._lost(host.name, error.message)
            if self._once or self._access.prompter.went_unanswered:
                return
            await asyncio.sleep(_BACK_OFF[min(failures, len(_BACK_OFF) - 1)])
            failures += 1

    async def _lost(self, host: str, reason: str) -> None:
        self._queue(host, {})
        self.unreachable[host] = reason
        self._snapshots.pop(host, None)

    async def _transport(self, host: Host) -> Transport:
        return await self._access.transport(self._options, host)

    async def _open(self, host: Host) -> Channel:
        """The job's folder matters only to a --setup or a Python that is named from there."""
        own = self._options.on(host.name)
        is_relative = "/" in (own.python or "") and not (own.python or "").startswith(("/", "~"))
        cwd = own.cwd if own.setup or is_relative else "/"
        setup = own.setup and f"{own.setup}\n:"  # It may fail for lack of what is skipped.
        job = replace(own, sync=False, hosts=(replace(host, cwd=cwd, setup=setup),))
        transport = await self._transport(host)
        spool = f"watch-{os.urandom(8).hex()}"
        return known_runs.tell(
            await Channel.open(transport, job, host.name, spool, only_environment=True)
        )

    async def _scan(self, line: Line) -> None:
        host, began = line.channel.host, time.monotonic()
        with_stacks = any(job.wants_stacks() for job in self.jobs)
        message, logs = await line.ask("scan", with_stacks=with_stacks)
        snapshot = line.channel.check(message, ProcessSnapshot)
        self.take_snapshot(host, snapshot, logs)
        if not snapshot.awaits_spy:
            await asyncio.sleep(max(0.1, began + _PERIOD - time.monotonic()))

    def take_snapshot(self, host: str, snapshot: ProcessSnapshot, logs: bytes = b"") -> None:
        read = BytesIO(logs).read
        self._queue(host, {name: read(chunk.size) for name, chunk in snapshot.logs.items()})
        self.unreachable.pop(host, None)
        self._snapshots[host] = snapshot
        self._scans[host] += not snapshot.awaits_spy

    def _queue(self, host: str, logs: dict[str, bytes]) -> None:
        """No snapshot may be skipped, because each comes with its own part of the logs."""
        if host in self._new_logs:
            self._update_jobs()
        self._new_logs[host] = logs

    def _groups(self, snapshots: Mapping[str, ProcessSnapshot]) -> list[list[Member]]:
        return job_grouping.jobs(snapshots)

    def _update_jobs(self) -> None:
        snapshots = {name: self._snapshots[name] for name in self.hosts if name in self._snapshots}
        found: dict[WatchedJob, list[Member]] = {job: [] for job in self.jobs if not job.state.end}
        room = MAX_RANKS
        for members in self._groups(snapshots)[:_MOST_JOBS]:
            if (size := max(member.process.world_size for member in members)) > room:
                continue
            room -= size
            known = [job for job in found if job.members.overlaps(members)]
            job, *same = known or [self._add(members[0])]
            found.setdefault(job, []).extend(members)
            for part in same:  # A host that answered late has shown them to be one job.
                del found[part]
                self.jobs.remove(part)
                part.close()
        for job, members in found.items():
            job.update(members, snapshots, self._new_logs, self.unreachable)
        self._new_logs.clear()
        self._forget_old_jobs()

    def _forget_old_jobs(self) -> None:
        ranks = 0
        for age, job in enumerate([job for job in reversed(self.jobs) if job.state.end]):
            ranks += job.external.world_size
            if age >= _MOST_JOBS or ranks > MAX_RANKS:
                self.jobs.remove(job)
                job.close()

    def _add(self, first: Member) -> WatchedJob:
        stem = re.sub(r"\W+", "-", first.process.script.removesuffix(".py"), flags=re.ASCII)[:40]
        name = f"{stem}-{first.process.pid}"
        while (self._folder / name).exists():
            name += "+"
        self.jobs.append(WatchedJob(self._folder / name, self._options, first, self._once))
        return self.jobs[-1]

    async def tick(self) -> None:
        """Waits a moment for the hosts, and brings the jobs up to date."""
        await asyncio.sleep(0.1)
        for task in self._tasks:
            if task.done() and not task.cancelled():
                task.result()
        for job in self.jobs:
            job.check_readings()
            self._serve_profile(job)
        # Hosts that are a moment apart should not show half a job first.
        is_complete = len(self._snapshots) + len(self.unreachable) >= len(self.hosts)
        if self._new_logs and (is_complete or self.jobs):
            self._update_jobs()

    def _serve_profile(self, job: WatchedJob) -> None:
        if job in self._profiles and self._profiles[job].done():
            del self._profiles[job]
        if job in self._profiles or job.state.end:
            return
        if request := requests.waiting(job.folder, requests.TakeProfile):
            requests.take(job.folder, request)
            taking = Taking(job.folder, request, WatchedRanks(job, self._lines))
            self._profiles[job] = asyncio.create_task(taking.run())

    async def first_scan(self) -> None:
        """Returns once all hosts have answered, or sooner if there is already a job to show."""
        began = time.monotonic()
        while not all(self._scans[host] or host in self.unreachable for host in self.hosts):
            waited = time.monotonic() - began - self._time_in_prompts
            if self.is_over or waited >= (_TIME_FOR_FIRST_SCAN if self.jobs else _SILENCE_LIMIT):
                break
            await self.tick()
        self._give_up_on_silent_hosts()

    async def verdict(self, began: float) -> None:
        """Returns once each job has made progress or has an error, or when the time is up."""
        limit = self._options.stall_after or 0
        while True:
            await self.tick()
            here = [host for host in self.hosts if host not in self.unreachable]
            busy = [h for h in here if h not in self._snapshots or self._snapshots[h].processes]
            is_long_enough = all(self._scans[h] >= (_LEAST_SCANS if self.jobs else 1) for h in busy)
            is_open = self._is_undecided()
            early = [h for h in busy if is_open and 0 < self._scans[h] < limit + _SPARE_SCANS]
            # Only a raised --stall-after extends the time.
            more = limit if early and limit > _STALL_AFTER_ONCE else 0
            spent = time.monotonic() - began - self._time_in_prompts
            if self.is_over or spent >= _TIME_FOR_VERDICT + more:
                break
            if is_long_enough and not is_open and not self._new_logs:
                break
        self._give_up_on_silent_hosts()
        if self._is_undecided():
            # A slow login must not pass a hung job for healthy.
            seen_for = {host: max(0, self._scans[host] - 1) for host in self._snapshots}
            self.seen_briefly = {h: s for h, s in seen_for.items() if h in busy and s <= limit}

    def _is_undecided(self) -> bool:
        return not all(job.external.is_moving or job.has_error for job in self.jobs)

    def _give_up_on_silent_hosts(self) -> None:
        if self.is_over:
            return
        for host in self.hosts:
            if host not in self._snapshots:
                self.unreachable.setdefault(host, "it gave no answer in time")
        self._update_jobs()


_W = TypeVar("_W", bound=Watcher)


@asynccontextmanager
async def watching(make: Callable[[Path], _W]) -> AsyncIterator[_W]:
    """`make` is given a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="ranktop-watch-") as folder:
        watcher = make(Path(folder))
        watcher.start()
        try:
            yield watcher
        finally:
            await watcher.close()
