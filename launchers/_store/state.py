"""An attempt's present state: the latest of the journal's records, for supervisor and viewers."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from ...probes._findings import Finding, Fix
from . import journal_parts, records
from .folder import FORMAT, AttemptFolder
from .heartbeat import unattended_since
from .history import timeline
from .history.series import History
from .logs.cuts import cut_of, written_size
from .records import FindingRecord, Gap, Gpu, Load, Node, Output, Rank, RankLoad, Record, Snapshot

LIVE = ("running", "connecting", "waiting", "paused", "stalled")  # Of a rank's states.
_OF_RANKS = {records.Plan, Node, Rank, FindingRecord}
_READ_SIZE = 1 << 20
_SNAPSHOT = msgspec.json.Decoder(Snapshot)
_R = TypeVar("_R", bound=Record)


def _ends_a_record(folder: AttemptFolder, snapshot: Snapshot) -> bool:
    """After a power cut the journal may be shorter than its snapshot says, or end in zeros."""
    with open(journal_parts.path_of(folder, snapshot.part), "rb", buffering=0) as journal:
        journal.seek(max(0, snapshot.offset - 1))
        return journal.read(1) == b"\n"


def size_of(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


class AttemptState:
    def __init__(self, folder: AttemptFolder) -> None:
        self.folder = folder
        self.part = self.offset = 0  # How far the journal has been read.
        self.seq = 0
        self._latest: dict[type, dict[tuple[object, ...], Any]] = defaultdict(dict)
        self.revision = 0  # It changes whenever a rank's place or state may have.
        self._loads: dict[int, RankLoad] = {}
        self._history = History({})
        self.timeline = records.Timeline()
        self._thinned: Iterator[Record] | None = None  # What is left of a thinned part.
        self._unattended: tuple[float, float | None] = (0, None)  # Until when it holds, and what.

    @classmethod
    def load(cls, folder: AttemptFolder) -> AttemptState:
        """Starts from the snapshot, so that a week-old run opens as fast as a new one."""
        state = cls(folder)
        with suppress(OSError):  # The journal has everything that the snapshot has.
            snapshot = records.decode_with(_SNAPSHOT, folder.snapshot.read_bytes())
            if snapshot and snapshot.format <= FORMAT and _ends_a_record(folder, snapshot):
                state._restore(snapshot)
        state.catch_up()
        return state

    def _restore(self, snapshot: Snapshot) -> None:
        for record in snapshot.records:
            self._keep(record)
        self._loads = {load.rank: load for load in snapshot.loads}
        self._history = History(snapshot.series)
        self.timeline = snapshot.timeline or timeline.of_latest(snapshot.records)
        self.part, self.offset, self.seq = snapshot.part, snapshot.offset, snapshot.seq

    def snapshot(self) -> Snapshot:
        latest = [record for kind in self._latest.values() for record in kind.values()]
        loads, series = list(self._loads.values()), self._history.packed()
        return Snapshot(
            FORMAT, self.offset, self.seq, latest, loads, series, self.part, self.timeline
        )

    def read_new(self) -> Iterator[Record]:
        """Applies and yields the journal's new whole records."""
        while True:
            is_complete = journal_parts.exists(self.folder, self.part + 1)  # Before it is read.
            for record in filter(None, self._rest_of_part(is_complete)):
                self.apply(record)
                yield record
            if not is_complete:
                return
            self.part, self.offset, self._thinned = self.part + 1, 0, None

    def _rest_of_part(self, is_complete: bool) -> Iterator[Record | None]:
        path = journal_parts.path_of(self.folder, self.part)
        with suppress(FileNotFoundError), open(path, "rb", _READ_SIZE) as journal:
            journal.seek(self.offset)
            for line in journal:
                if not line.endswith(b"\n"):
                    break
                self.offset += len(line)
                if isinstance(record := records.decode(line), records.Readings):
                    yield from self._readings(record)
                else:
                    yield record
            return
        if is_complete:
            rest = journal_parts.thinned_records(self.folder, self.part, self.seq, self.log_end)
            self._thinned = self._thinned or iter(list(rest))
            yield from self._thinned

    def _readings(self, pointer: records.Readings) -> list[Record | None]:
        with suppress(FileNotFoundError), open(self.folder.path / pointer.file, "rb", 0) as file:
            lines = os.pread(file.fileno(), pointer.end - pointer.start, pointer.start)
            return list(map(records.decode, lines.splitlines()))
        return []

    def catch_up(self) -> bool:
        """True if anything was new."""
        return sum(1 for _ in self.read_new()) > 0

    def apply(self, record: Record) -> None:
        self.seq = record.seq or self.seq
        if type(record) is Output:  # These two are nearly all of a large job's records.
            self.seq += record.lines - 1
            self._latest[Output][record.file,] = record
        elif type(record) is Gpu:
            row = [record.utilization, record.memory_used, record.power, record.temperature]
            self._history.add(f"gpu {record.host} {record.index}", [*row, self._age(record)])
            self._latest[Gpu][record.host, record.index] = record
        else:
            self._apply_other(record)

    def _apply_other(self, record: Record) -> None:
        match record:
            case Load():
                self._history.add(f"node {record.host}", [self._age(record)])
                for load in record.loads:
                    self._loads[load.rank] = load
                    self._history.add(f"rank {load.rank}", [load.cpu, load.memory])
            case Gap():  # The state has the sum of all that the node has cut.
                before = known.bytes if (known := self.get(Gap, record.rank)) else 0
                record = replace(record, bytes=before + (0 if record.removed else record.bytes))
            case records.Shift(end=int(end)) if last := self.get(Output, record.file):
                self._keep(replace(last, start=end, end=end))
            case records.Code() if start := self.start:
                record = replace(
                    start,
                    git=start.git if record.git is UNSET else record.git,
                    changes=start.changes if record.changes is None else record.changes,
                    folders=record.folders or start.folders,
                    beside=record.beside or start.beside,
                    edited=(*start.edited, *record.edited),
                )
        if isinstance(record, timeline.TURNING):
            timeline.follow(self.timeline, record, self._loads.values())
        self._keep(record)

    def _age(self, record: Record) -> float:
        """A series holds only 32 bits of a number, which is too few for a date."""
        return record.time - (self.start.time if self.start else 0)

    def _keep(self, record: Record) -> None:
        self._latest[type(record)][records.key_of(record)] = record
        self.revision += type(record) in _OF_RANKS

    def get(self, kind: type[_R], *key: object) -> _R | None:
        return self._latest[kind].get(key)

    def all(self, kind: type[_R]) -> list[_R]:
        return list(self._latest[kind].values())

    @property
    def start(self) -> records.Run | None:
        return self.get(records.Run)

    @property
    def plan(self) -> records.Plan | None:
        return self.get(records.Plan)

    @property
    def world_size(self) -> int | None:
        """A command that starts its own ranks may start more than were planned."""
        return max(self.plan.world_size, len(self._latest[records.Rank])) if self.plan else None

    @property
    def end(self) -> records.End | None:
        return self.get(records.End)

    @property
    def canary(self) -> records.Canary | None:
        """The latest search, as a whole."""
        return self.get(records.Canary, None)

    def ranks(self) -> list[Rank]:
        return sorted(self.all(Rank), key=lambda rank: rank.rank)

    def ranks_by_host(self) -> dict[str, list[int]]:
        by_host: dict[str, list[int]] = {}
        for rank in self.ranks():
            by_host.setdefault(rank.host, []).append(rank.rank)
        return by_host

    def gpu_of(self, rank: int) -> Gpu | None:
        """Its main GPU, if it has been seen on any."""
        known, load = self.get(Rank, rank), self.last_load(rank)
        return self.get(Gpu, known.host, load.gpus[0]) if known and load and load.gpus else None

    def last_load(self, rank: int) -> RankLoad | None:
        """It is still there when the rank has ended."""
        return self._loads.get(rank)

    def last_loads(self) -> Iterable[RankLoad]:
        return self._loads.values()

    def log_end(self, file: str) -> int:
        """How much of a log the journal covers."""
        return last.end if (last := self.get(Output, file)) else 0

    def removed_bytes(self, file: str) -> int:
        """What the user has removed from a log, also if no supervisor has noticed yet."""
        known = shift.removed if (shift := self.get(records.Shift, file)) else 0
        return known + max(0, self.log_end(file) - written_size(self.folder.path / file))

    def missing_bytes(self, rank: int) -> int:
        """Of a rank's log, whether they were cut on its node or removed here."""
        cut = gap.bytes if (gap := self.get(Gap, rank)) else 0
        path = self.folder.log(rank, 0)
        return cut + self.removed_bytes(path.name) + cut_of(path).size

    def old_since(self, host: str) -> float | None:
        """When a node's readings were taken, if they are out of date."""
        if (stale := self.get(records.Stale, host)) and stale.since:
            return stale.since
        if time.monotonic() >= self._unattended[0]:  # A screen asks this for each rank.
            self._unattended = (time.monotonic() + 1, unattended_since(self.folder.run))
        return None if self.end else self._unattended[1]

    def backlogs(self) -> list[records.Backlog]:
        return [] if self.end else [each for each in self.all(records.Backlog) if each.seconds]

    def hosts_with_old_readings(self) -> list[str]:
        """Only those that still have a live rank."""
        live = (rank.host for rank in self.all(Rank) if rank.state in LIVE)
        return [host for host in dict.fromkeys(live) if self.old_since(host)]

    def history(self, name: str, *key: object) -> list[float | None]:
        return self._history.get(name, " ".join(map(str, key)))

    def history_times(self, count: int, latest: Gpu | Load) -> list[float]:
        """Of a GPU's or a node's last readings. Those that have none were a second apart."""
        ages = self.history("time", *records.key_of(latest)) or [0]
        known = [latest.time + (age or 0) - (ages[-1] or 0) for age in ages]
        return [*(known[0] - n for n in range(count - len(known), 0, -1)), *known][-count:]

    @property
    def phase(self) -> str:
        if self.end:
            return self.end.state
        if self.get(records.Stopping):
            return "stopping"
        if self.plan:
            return "running"
        queued = any(record.state == "pending" for record in self.all(records.Allocation))
        queued |= any(record.state == "waiting" for record in self.all(records.GpuChoice))
        return "queued" if queued else "starting"

    @property
    def interrupted(self) -> str | None:
        return self.end.interrupted if self.end else None

    @property
    def shown_phase(self) -> str:
        """For people. Scripts rely on `phase`, which is "failed" after a preemption too."""
        return self.interrupted or self.phase

    def unreachable_hosts(self) -> list[str]:
        return [node.host for node in self.all(Node) if node.state == "unreachable"]

    def elapsed(self, now: float) -> float:
        return max(0.0, (self.end.time if self.end else now) - self.start.time) if self.start else 0

    def findings(self) -> list[FindingRecord]:
        """The open ones, the root cause first."""
        found = (finding for finding in self.all(FindingRecord) if finding.status == "open")
        return sorted(found, key=lambda finding: finding.order or 0)

    @property
    def root_kind(self) -> str | None:
        return next((finding.kind for finding in self.findings()), None)

    def fixes(self) -> list[Fix]:
        """Those of the open findings, the best first; then those that worked in earlier runs."""
        offered = [fix for finding in self.findings() for fix in finding.fixes]
        offered.sort(key=lambda fix: not fix.proven)
        fixes: dict[str, Fix] = {}
        for fix in (*offered, *(known.fix for known in self.all(records.Remembered))):
            if not self.is_disproved(fix):
                fixes.setdefault(fix.id, fix)
        return list(fixes.values())

    def best_fix(self, finding: Finding) -> Fix | None:
        proven = [fix for fix in self.fixes() if fix.proven]
        return next((fix for fix in (*proven, *finding.fixes) if not self.is_disproved(fix)), None)

    def is_disproved(self, fix: Fix) -> bool:
        return bool(self.canary and records.Disproved(fix.id, fix.env) in self.canary.disproved)
