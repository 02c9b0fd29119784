"""A job that something else started, written down as a run would be, in a passing folder."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ...probes._diagnosis import job_grouping
from ...probes._diagnosis.external_job import Onlooker
from ...probes._diagnosis.gpus.bindings import with_ranks_placed
from ...probes._diagnosis.job_grouping import Member
from ...probes._diagnosis.stalls import stack_groups
from ...probes._findings import Finding
from ...probes._observations import Readings
from ...probes._watched import LogPiece, Sighting
from .._spec.job import Job
from .._store import known_fingerprints
from .._store.folder import Request, RunFolder
from .._store.journal import Journal
from .._store.stale import ReadingsAge
from .._store.streams import LogStream

_STACKS_FOR = 10  # Seconds after a viewer has asked.


class WatchedJob:
    def __init__(self, path: Path, options: Job, first: Member, is_brief: bool) -> None:
        self.id = path.name
        self._options = options
        self._is_brief = is_brief
        path.mkdir(0o700)
        job = Job((first.seen.script,), "/", options.hosts)
        self.folder = RunFolder(path).add_attempt(1, Request(job))
        self._journal = Journal(self.folder, 1)
        self.state = self._journal.state
        self._members: dict[tuple[str, int, float], Member] = {}
        self._ranks: dict[int, Member] = {}
        self._kin: set[tuple[str, int]] = set()
        self._onlooker: Onlooker | None = None
        self._heard: dict[str, Sighting] = {}
        self._copied: dict[str, Sighting] = {}
        self._streams: dict[Path, LogStream] = {}
        self._offsets: dict[tuple[str, str], int] = {}
        self._ages = {host.name: ReadingsAge(self._journal, host.name) for host in options.hosts}
        self._is_backlog = False
        self._hang_saved: Finding | None = None
        self._stacks_until = 0.0
        self._began = {"time": round(time.time() - first.seen.age, 3), "command": job.command}

    @property
    def is_moving(self) -> bool:
        return not self._onlooker or self._onlooker.is_moving

    @property
    def has_error(self) -> bool:
        return any(finding["severity"] == "error" for finding in self.state.findings())

    def notice_old_readings(self) -> None:
        for age in () if self.state.end else self._ages.values():
            age.check()

    def wants_stacks(self) -> bool:
        if self.folder.take_stacks_request():
            self._stacks_until = time.monotonic() + _STACKS_FOR
        return time.monotonic() < self._stacks_until

    def is_of(self, members: Sequence[Member]) -> bool:
        """A launcher's new ranks are of the same job."""
        return not self.state.end and any(self._kin & _kin(member) for member in members)

    def update(
        self,
        members: Sequence[Member],
        sightings: Mapping[str, Sighting],
        away: Mapping[str, str],
    ) -> None:
        """`members` are those that live. `away` says why each other host has no sighting."""
        if self._regroup(members, sightings):
            known_fingerprints.store(self.folder.run, (s for m in members for s in m.seen.secrets))
            self._begin(sightings)
        onlooker, now = self._onlooker, time.monotonic()
        assert onlooker
        for host in (host.name for host in self._options.hosts):
            if host in away:
                self._journal.update(
                    "node", host, host=host, state="unreachable", reason=away[host]
                )
            elif host in sightings:
                self._journal.update("node", host, host=host, state="connected")
        for host in onlooker.hosts:
            if host not in sightings:
                onlooker.observe_unreachable(host)
            elif sightings[host] is not self._heard.get(host):
                self._heard[host] = sightings[host]
                self._note(host, onlooker.observe(host, sightings[host], now))
            if host in sightings and sightings[host] is not self._copied.get(host):
                self._copied[host] = sightings[host]
                self._copy_logs(host, sightings[host].logs)
        has_ended = not members and all(host in sightings for host in onlooker.hosts)
        self._report(onlooker, [] if has_ended else onlooker.conclude(now))
        if self.wants_stacks():
            self.folder.store_present_stacks(onlooker.stacks())
        else:
            self.folder.drop_present_stacks()
        if has_ended:
            for stream in self._streams.values():
                stream.flush()
            self._journal.add("end", state="unknown", cause=None)

    def _regroup(self, members: Sequence[Member], sightings: Mapping[str, Sighting]) -> bool:
        """A rank that has ended keeps its seat, until another claims it. True if any is new."""
        living = {member.identity: member for member in members}
        claimed = {member.seen.rank for member in members if not member.seen.is_launcher}
        before = self._members
        self._members = living | {
            identity: member
            for identity, member in before.items()
            if identity not in living
            and (
                member.host not in sightings
                or not members
                or not (member.seen.is_launcher or member.seen.rank in claimed)
            )
        }
        self._kin.update(*map(_kin, members))
        return self._members.keys() != before.keys()

    def _begin(self, sightings: Mapping[str, Sighting]) -> None:
        order = [host.name for host in self._options.hosts]
        members = sorted(self._members.values(), key=lambda m: (order.index(m.host), m.seen.born))
        self._ranks = job_grouping.seats(
            member for member in members if not member.seen.is_launcher
        )
        launchers = [member for member in members if member.seen.is_launcher]
        self._onlooker = onlooker = Onlooker(
            self._ranks, launchers, sightings, self._options.stall_after, self._is_brief
        )
        self._heard.clear()
        self._journal.add("run", **self._began, hosts=onlooker.hosts)
        nodes = [
            {"host": host, "ranks": onlooker.diagnosis.facts.nodes[host].ranks, "gpus": []}
            for host in onlooker.hosts
        ]
        launcher = members[0].seen.launcher
        self._journal.add("plan", launcher=launcher, world_size=onlooker.world_size, nodes=nodes)

    def _note(self, host: str, readings: Readings) -> None:
        assert self._onlooker
        self._ages[host].renew()
        shown = with_ranks_placed(self._onlooker.diagnosis.facts.nodes[host], readings)
        for gpu in shown.gpus:
            self._journal.add("gpu", host=host, **gpu.to_event())
        loads = [
            {"rank": r.rank, "cpu": r.cpu, "memory": r.memory, "gpus": r.gpus} for r in shown.ranks
        ]
        if loads:
            no_gpu = readings.no_gpu or "it holds none"
            self._journal.add("load", host=host, no_gpu=no_gpu, loads=loads)

    def _copy_logs(self, host: str, pieces: Mapping[str, LogPiece]) -> None:
        """A file that several ranks share counts as their launcher's."""
        here = [member.seen for member in self._members.values() if member.host == host]
        writers = Counter(name for seen in here for name in seen.logs)
        own = {r: m.seen for r, m in self._ranks.items() if m.host == host and m.seen.owns_logs}
        owners = {name: rank for rank, seen in own.items() for name in seen.logs}
        for name, piece in ((name, pieces[name]) for name in writers if name in pieces):
            rank = owners.get(name) if writers[name] == 1 else None
            data, known = piece.data.encode("latin-1", "replace"), self._offsets.get((host, name))
            self._offsets[host, name] = piece.offset + len(data)
            if known is not None and piece.offset > known:
                self._journal.add("gap", rank=rank, host=host, bytes=piece.offset - known)
            elif known is not None and piece.is_backlog:  # After a reconnect.
                data = data[known - piece.offset :]
            self._is_backlog = known is None and piece.is_backlog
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
        if self._onlooker and not self._is_backlog:
            self._onlooker.diagnosis.observe_output(host, rank, lines)

    def _report(self, onlooker: Onlooker, findings: list[Finding]) -> None:
        for rank, (host, seen) in self._ranks.items():
            pieces = self._heard[host].logs if host in self._heard else {}
            known = (self.state.get("rank", rank) or {}).get("logs", [])
            self._journal.update(
                "rank",
                rank,
                rank=rank,
                host=host,
                pid=seen.pid,
                state=onlooker.diagnosis.rank_state(rank),
                exit_code=None,
                signal=None,
                logs=[pieces[name].path for name in seen.logs if name in pieces] or known,
                **{} if seen.rank == rank else {"claims": seen.rank},
            )
        ids = {finding.id for finding in findings}
        for old in (old for old in self.state.findings() if old["id"] not in ids):
            fields = {name: old[name] for name in Finding.__struct_fields__}
            self._journal.add("finding", **{**fields, "status": "resolved"}, order=None)
        for order, finding in enumerate(findings):
            self._journal.update("finding", finding.id, **finding.to_json(), order=order)
        hang = next((replace(f, evidence=()) for f in findings if f.is_hang), None)
        if hang and hang != self._hang_saved:
            self.folder.store_stacks(stack_groups.report(onlooker.diagnosis.facts))
        self._hang_saved = hang

    def close(self) -> None:
        self._journal.close()


def _kin(member: Member) -> set[tuple[str, int]]:
    return {(member.host, pid) for pid in (member.seen.pid, member.seen.starter) if pid}
