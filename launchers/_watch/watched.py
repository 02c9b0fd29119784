"""A job that something else started, written down as a run would be, in a passing folder."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ...probes._diagnosis import job_grouping
from ...probes._diagnosis.external_job import ExternalJob
from ...probes._diagnosis.gpus.bindings import with_ranks_placed
from ...probes._diagnosis.job_grouping import Member
from ...probes._diagnosis.stalls import stack_groups
from ...probes._findings import Finding
from ...probes._observations import Readings
from ...probes._site_rules import load_site_rules
from ...probes._watched import LogChunk, ProcessSnapshot
from .._spec.job import Job
from .._store import known_fingerprints, records
from .._store.folder import Request, RunFolder
from .._store.journal import Journal
from .._store.recorder import Recorder
from .._store.streams import LogStream

_STACKS_FOR = 10  # Seconds after a viewer has asked.


class WatchedJob:
    def __init__(self, path: Path, options: Job, first: Member, once: bool) -> None:
        self.id = path.name
        self._options = options
        self._once = once
        path.mkdir(0o700)
        job = Job((first.process.script,), "/", options.hosts)
        self.folder = RunFolder(path).add_attempt(1, Request(job))
        self._journal = Journal(self.folder, 1)
        self.state = self._journal.state
        self._members: dict[tuple[str, int, float], Member] = {}
        self._ranks: dict[int, Member] = {}
        self._pids: set[tuple[str, int]] = set()
        self._external: ExternalJob | None = None
        self._heard: dict[str, ProcessSnapshot] = {}
        self._streams: dict[Path, LogStream] = {}
        self._offsets: dict[tuple[str, str], int] = {}
        self._ages = {host.name: Recorder(self._journal, host.name) for host in options.hosts}
        self._is_backlog = False
        self._hang_saved: Finding | None = None
        self._stacks_until = 0.0
        self._began = records.Run(
            None, job.command, (), None, None, (), time=round(time.time() - first.process.age, 3)
        )

    @property
    def is_moving(self) -> bool:
        return not self._external or self._external.is_moving

    @property
    def has_error(self) -> bool:
        return any(finding.severity == "error" for finding in self.state.findings())

    def notice_old_readings(self) -> None:
        for age in () if self.state.end else self._ages.values():
            age.check_readings()

    def wants_stacks(self) -> bool:
        if self.folder.take_stacks_request():
            self._stacks_until = time.monotonic() + _STACKS_FOR
        return time.monotonic() < self._stacks_until

    def is_of(self, members: Sequence[Member]) -> bool:
        """A launcher's new ranks are of the same job."""
        return not self.state.end and any(self._pids & _pids(member) for member in members)

    def update(
        self,
        members: Sequence[Member],
        snapshots: Mapping[str, ProcessSnapshot],
        new_logs: Mapping[str, Mapping[str, bytes]],
        unreachable: Mapping[str, str],
    ) -> None:
        """`members` are those that live. `unreachable` says why each other host has no snapshot."""
        if self._regroup(members, snapshots):
            known_fingerprints.store(
                self.folder.run, (s for m in members for s in m.process.secrets)
            )
            self._begin(snapshots)
        external, now = self._external, time.monotonic()
        assert external
        for host in (host.name for host in self._options.hosts):
            if host in unreachable:
                self._journal.update(records.Node(host, "unreachable", unreachable[host]))
            elif host in snapshots:
                self._journal.update(records.Node(host, "connected"))
        for host in external.hosts:
            if host not in snapshots:
                external.observe_unreachable(host)
            elif snapshots[host] is not self._heard.get(host):
                self._heard[host] = snapshots[host]
                self._note(host, external.observe(host, snapshots[host], now))
            if host in new_logs:
                self._copy_logs(host, snapshots[host].logs, new_logs[host])
        has_ended = not members and all(host in snapshots for host in external.hosts)
        self._report(external, [] if has_ended else external.conclude(now))
        if self.wants_stacks():
            self.folder.store_present_stacks(external.stacks())
        else:
            self.folder.drop_present_stacks()
        if has_ended:
            for stream in self._streams.values():
                stream.flush()
            self._journal.add(records.End("unknown", None))

    def _regroup(self, members: Sequence[Member], snapshots: Mapping[str, ProcessSnapshot]) -> bool:
        """A rank that has ended keeps its seat, until another claims it. True if any is new."""
        living = {member.identity: member for member in members}
        claimed = {member.process.rank for member in members if not member.process.is_launcher}
        before = self._members
        self._members = living | {
            identity: member
            for identity, member in before.items()
            if identity not in living
            and (
                member.host not in snapshots
                or not members
                or not (member.process.is_launcher or member.process.rank in claimed)
            )
        }
        self._pids.update(*map(_pids, members))
        return self._members.keys() != before.keys()

    def _begin(self, snapshots: Mapping[str, ProcessSnapshot]) -> None:
        order = [host.name for host in self._options.hosts]
        members = sorted(
            self._members.values(), key=lambda m: (order.index(m.host), m.process.born)
        )
        self._ranks = job_grouping.by_rank(
            member for member in members if not member.process.is_launcher
        )
        launchers = [member for member in members if member.process.is_launcher]
        self._external = external = ExternalJob(
            self._ranks,
            launchers,
            snapshots,
            self._options.stall_after,
            self._once,
            load_site_rules(),
        )
        self._heard.clear()
        self._journal.add(replace(self._began, hosts=tuple(external.hosts)))
        nodes = [
            records.PlannedNode(host, external.diagnosis.facts.nodes[host].ranks)
            for host in external.hosts
        ]
        launcher = members[0].process.launcher
        self._journal.add(records.Plan(launcher, external.world_size, nodes=tuple(nodes)))

    def _note(self, host: str, readings: Readings) -> None:
        assert self._external
        shown = with_ranks_placed(self._external.diagnosis.facts.nodes[host], readings)
        self._ages[host].add_readings(replace(shown, no_gpu=readings.no_gpu or "it holds none"))

    def _copy_logs(
        self, host: str, chunks: Mapping[str, LogChunk], new: Mapping[str, bytes]
    ) -> None:
        """A file that several ranks share counts as their launcher's."""
        here = [member.process for member in self._members.values() if member.host == host]
        writers = Counter(name for process in here for name in process.logs)
        own = {
            r: m.process for r, m in self._ranks.items() if m.host == host and m.process.owns_logs
        }
        owners = {name: rank for rank, process in own.items() for name in process.logs}
        for name, chunk in ((name, chunks[name]) for name in writers if name in chunks):
            rank = owners.get(name) if writers[name] == 1 else None
            data, known = new[name], self._offsets.get((host, name))
            self._offsets[host, name] = chunk.offset + len(data)
            if known is not None and chunk.offset > known:
                self._journal.add(records.Gap(rank, host, chunk.offset - known))
            elif known is not None and chunk.is_backlog:  # After a reconnect.
                data = data[known - chunk.offset :]
            self._is_backlog = known is None and chunk.is_backlog
            stream = self._stream(host, rank)
            stream.receive(stream.offset, data)

    def _stream(self, host: str, rank: int | None) -> LogStream:
        path = self.folder.log(rank, [each.name for each in self._options.hosts].index(host))
        if path not in self._streams:
            on_lines = partial(self._scan, host, rank)
            self._streams[path] = LogStream(path, host, rank, self._journal, on_lines)
        return self._streams[path]

    def _scan(self, host: str, rank: int | None, lines: bytes) -> None:
        """A log that is appended to may still hold an earlier job's errors."""
        if self._external and not self._is_backlog:
            self._external.diagnosis.observe_output(host, rank, lines)

    def _report(self, external: ExternalJob, findings: list[Finding]) -> None:
        for rank, (host, process) in self._ranks.items():
            chunks = self._heard[host].logs if host in self._heard else {}
            known = self.state.get(records.Rank, rank)
            logs = tuple(chunks[name].path for name in process.logs if name in chunks)
            logs = logs or (known and known.logs) or ()
            state = external.diagnosis.rank_state(rank)
            claims = None if process.rank == rank else process.rank
            self._journal.update(
                records.Rank(rank, host, state, process.pid, None, None, logs=logs, claims=claims)
            )
        ids = {finding.id for finding in findings}
        for old in (old for old in self.state.findings() if old.id not in ids):
            self._journal.add(replace(old, status="resolved", order=None, time=0))
        for order, finding in enumerate(findings):
            self._journal.update(records.FindingRecord.of(finding, order))
        hang = next((replace(f, evidence=()) for f in findings if f.is_hang), None)
        if hang and hang != self._hang_saved:
            self.folder.store_stacks(stack_groups.report(external.diagnosis.facts))
        self._hang_saved = hang

    def close(self) -> None:
        self._journal.close()


def _pids(member: Member) -> set[tuple[str, int]]:
    return {(member.host, pid) for pid in (member.process.pid, member.process.launcher_pid) if pid}
