"""An attempt's present state: the journal's records, folded. Supervisor and viewers share it."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from .folder import FORMAT, AttemptFolder
from .heartbeat import unattended_since
from .series import History

Record = dict[str, Any]
LIVE = ("running", "waiting", "stalled")  # Of a rank's states.
_READ_SIZE = 1 << 20
# The fields that tell one record of a type from another. A later record replaces its like.
_IDENTITY = {
    "run": (),
    "plan": (),
    "stopping": (),
    "end": (),
    "allocation": ("job_id",),
    "sync": ("host",),
    "check": ("host", "name"),
    "drain": ("host",),
    "versions": ("host",),
    "remembered": ("id",),
    "notified": ("event",),
    "canary": ("trial",),
    "node": ("host",),
    "rank": ("rank",),
    "gpu": ("host", "index"),
    "load": ("host",),
    "stale": ("host",),
    "finding": ("id",),
    "gap": ("rank",),
    "output": ("file",),
    "shift": ("file",),
    "clock": ("host",),
    "drops": ("host",),
    "readings": (),
}


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:  # Only the slower reader takes text that was not UTF-8.
        return json.loads(data)


def _ends_a_record(folder: AttemptFolder, offset: int) -> bool:
    """After a power cut the journal may be shorter than its snapshot says, or end in zeros."""
    with open(folder.journal, "rb", buffering=0) as journal:
        journal.seek(max(0, offset - 1))
        return journal.read(1) == b"\n"


class AttemptState:
    def __init__(self, folder: AttemptFolder) -> None:
        self.folder = folder
        self.offset = 0
        self.seq = 0
        self._latest: dict[str, dict[tuple[Any, ...], Record]] = {kind: {} for kind in _IDENTITY}
        self._loads: dict[int, Record] = {}
        self._history = History()
        self._expired: str | None = None  # A file of readings that was found to be gone.
        self._unattended: tuple[float, float | None] = (0, None)  # Until when it holds, and what.

    @classmethod
    def load(cls, folder: AttemptFolder) -> AttemptState:
        """Starts from the snapshot, so that a week-old run opens as fast as a new one."""
        state = cls(folder)
        try:
            snapshot = _decode(folder.snapshot.read_bytes())
            if snapshot["format"] == FORMAT and _ends_a_record(folder, snapshot["offset"]):
                state._restore(snapshot)
        except (OSError, ValueError, LookupError, TypeError):
            state = cls(folder)  # The journal has it all.
        state.catch_up()
        return state

    def _restore(self, snapshot: Record) -> None:
        for record in snapshot["records"]:
            self._keep(record)
        self._loads = {load["rank"]: load for load in snapshot["loads"]}
        self._history = History(snapshot["series"] if "series" in snapshot else snapshot["history"])
        self.offset, self.seq = snapshot["offset"], snapshot["seq"]

    def to_snapshot(self) -> Record:
        return {
            "format": FORMAT,
            "offset": self.offset,
            "seq": self.seq,
            "records": [record for kind in self._latest.values() for record in kind.values()],
            "loads": list(self._loads.values()),
            "series": self._history.packed(),
        }

    def read_new(self) -> Iterator[Record]:
        """Applies and yields the journal's new whole records."""
        with suppress(FileNotFoundError), open(self.folder.journal, "rb", _READ_SIZE) as journal:
            journal.seek(self.offset)
            for line in journal:
                if not line.endswith(b"\n"):
                    return
                self.offset += len(line)
                if record := self._taken(line):
                    if record["type"] == "readings":
                        yield from self._readings(record)
                    else:
                        yield record

    def _taken(self, line: bytes) -> Record | None:
        """None for a line that a power cut has spoilt."""
        try:
            record: Record = _decode(line)
            self.apply(record)
        except (ValueError, LookupError, TypeError):
            return None
        return record

    def _readings(self, pointer: Record) -> list[Record]:
        if pointer["file"] == self._expired:
            return []
        try:
            with open(self.folder.path / pointer["file"], "rb", buffering=0) as file:
                file.seek(pointer["start"])
                lines = file.read(pointer["end"] - pointer["start"]).splitlines()
        except FileNotFoundError:
            self._expired = pointer["file"]
            return []
        return list(filter(None, map(self._taken, lines)))

    def catch_up(self) -> bool:
        """True if anything was new."""
        return sum(1 for _ in self.read_new()) > 0

    def apply(self, record: Record) -> None:
        kind = record["type"]
        if kind == "gap":  # Kept as the sum of all that a node has cut.
            before = (self.get("gap", record["rank"]) or {}).get("bytes", 0)
            self._keep(record | {"bytes": before + (0 if "removed" in record else record["bytes"])})
        else:
            self._keep(record)
        if kind == "shift" and "end" in record and (last := self.get("output", record["file"])):
            self._keep(last | {"start": record["end"], "end": record["end"]})
        self.seq = record["seq"] + record.get("lines", 1) - 1 if "seq" in record else self.seq
        if kind == "gpu":
            where = f"{record['host']} {record['index']}"
            for name in ("utilization", "memory_used", "power", "temperature"):
                self._history.add(f"{name} {where}", record.get(name))
        elif kind == "load":
            for load in record["loads"]:
                self._loads[load["rank"]] = load
                for name in ("cpu", "memory"):
                    self._history.add(f"{name} {load['rank']}", load[name])

    def _keep(self, record: Record) -> None:
        kind = record["type"]
        if kind in _IDENTITY:
            self._latest[kind][tuple(map(record.__getitem__, _IDENTITY[kind]))] = record
        elif kind == "code" and (began := self.get("run")):  # What the nodes turned out to have.
            own = {key: began[key] for key in ("type", "time", "seq")}
            self._latest["run"][()] = began | record | own

    def get(self, kind: str, *identity: object) -> Record | None:
        return self._latest[kind].get(identity)

    def all(self, kind: str) -> list[Record]:
        return list(self._latest[kind].values())

    def last_load(self, rank: int) -> Record | None:
        """Still there when the rank has ended."""
        return self._loads.get(rank)

    def log_end(self, file: str) -> int:
        """How much of a log the journal has told of."""
        return int((self.get("output", file) or {}).get("end", 0))

    def old_since(self, host: str) -> float | None:
        """When a node's readings were taken, if they are not of the present."""
        if since := (self.get("stale", host) or {}).get("since"):
            return float(since)
        if time.monotonic() >= self._unattended[0]:  # A screen asks this for each rank.
            self._unattended = (time.monotonic() + 1, unattended_since(self.folder.run))
        return None if self.end else self._unattended[1]

    def hosts_with_old_readings(self) -> list[str]:
        """Of those that still have a rank to be read."""
        live = (rank["host"] for rank in self.all("rank") if rank["state"] in LIVE)
        return [host for host in dict.fromkeys(live) if self.old_since(host)]

    def history(self, name: str, *identity: object) -> list[Any]:
        return self._history.get(" ".join(map(str, (name, *identity))))

    @property
    def end(self) -> Record | None:
        return self.get("end")

    @property
    def phase(self) -> str:
        if self.end:
            return str(self.end["state"])
        if self.get("stopping"):
            return "stopping"
        if self.get("plan"):
            return "running"
        queued = any(record["state"] == "pending" for record in self.all("allocation"))
        return "queued" if queued else "starting"

    def unreachable_hosts(self) -> list[str]:
        return [node["host"] for node in self.all("node") if node["state"] == "unreachable"]

    def elapsed(self, now: float) -> float:
        began = self.get("run")
        return (
            max(0.0, float((self.end["time"] if self.end else now) - began["time"])) if began else 0
        )

    def findings(self) -> list[Record]:
        """The open ones, the root cause first."""
        found = (finding for finding in self.all("finding") if finding["status"] == "open")
        return sorted(found, key=lambda finding: finding["order"])

    @property
    def root_kind(self) -> str | None:
        return next((str(finding["kind"]) for finding in self.findings()), None)

    def fixes(self) -> list[Record]:
        """Of the open findings, the best first; then those that worked in earlier runs."""
        fixes: dict[str, Record] = {}
        offered = (fix for finding in self.findings() for fix in finding["fixes"])
        for fix in sorted(offered, key=lambda fix: not fix.get("proven")):
            if not self.is_disproved(fix):
                fixes.setdefault(fix["id"], fix)
        for known in self.all("remembered"):
            if not self.is_disproved(known["fix"]):
                fixes.setdefault(known["id"], known["fix"])
        return list(fixes.values())

    def best_fix(self, finding: Record) -> Record | None:
        proven = [fix for fix in self.fixes() if fix.get("proven")]
        return next((f for f in (*proven, *finding["fixes"]) if not self.is_disproved(f)), None)

    def is_disproved(self, fix: Record) -> bool:
        disproved = (self.get("canary", None) or {}).get("disproved", ())
        return {"id": fix["id"], "env": fix.get("env")} in disproved
