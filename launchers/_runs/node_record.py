"""What one node has told of an attempt. It goes to the diagnosis and into the journal."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import msgspec

from ...probes._diagnosis.engine import Diagnosis
from ...probes._diagnosis.gpus.bindings import with_ranks_placed
from ...probes._node.common.spool import EVENTS, log_name
from ...probes._observations import (
    Command,
    Dropped,
    Exited,
    Killed,
    LeftRunning,
    Nested,
    NodeEvent,
    Raised,
    RankReading,
    Readings,
    Saving,
    Started,
)
from ...probes._validation import MAX_EVENT_BYTES, Gate, own_readings
from .._errors import NodeError
from .._spec.plan import Plan
from .._store.journal import Journal
from .._store.stale import ReadingsAge
from .._store.streams import EventStream, LogStream, put_on_disk

_MOST_RANKS = 1024
_MOST_REPLAYED = 512 << 20  # Of all logs: the nodes go unheard meanwhile.


def _running(pid: int | None) -> dict[str, Any]:
    return {"pid": pid, "exit_code": None, "signal": None}


def _lives(process: dict[str, Any]) -> bool:
    return bool(process["pid"] and process["exit_code"] is None and process["signal"] is None)


def _load(reading: RankReading) -> dict[str, Any]:
    load = {name: getattr(reading, name) for name in ("rank", "cpu", "memory", "gpus")}
    progress = reading.progress
    if progress and progress.groups and progress.groups[0].count is not None:  # The world's.
        load |= {"collectives": progress.groups[0].count, "still_for": progress.counters_still_for}
    return load


class NodeRecord:
    def __init__(self, index: int, plan: Plan, journal: Journal, diagnosis: Diagnosis) -> None:
        self.index = index
        self.node = plan.nodes[index]
        self.host = self.node.host
        self.failed_at: float | None = None
        self.has_lost_rank = False
        self.saved_at = 0.0  # When it last told of a rank that writes during a stop.
        self.left_running: tuple[Command, ...] = ()
        self.was_killed = False  # Something of the job there ran out of time to stop.
        self.command: Started | Exited | None = None  # The launcher's latest.
        self._drops = 0
        self._plan = plan
        self._setting = self.node.setting()
        self._journal = journal
        self._diagnosis = diagnosis
        self._folder = journal.state.folder
        self._raised_at: dict[int, float] = {}
        self._processes = {rank: _running(None) for rank in self.node.ranks}
        self._events = EventStream(self._folder.node_events(index))
        self._gate = Gate()
        self._readings_age = ReadingsAge(journal, self.host)
        self._logs: dict[str, LogStream] = {}
        for rank in (None, *self.node.ranks):
            self._add_log(rank, rank)

    def _add_log(self, rank: int | None, shown_as: int | None) -> None:
        path = self._folder.log(shown_as, self.index)
        if rank != shown_as:
            path = path.with_stem(f"{path.stem}-rank-{rank}")
        on_lines = partial(self._diagnosis.observe_output, self.host, shown_as)
        self._logs[log_name(rank)] = LogStream(path, self.host, shown_as, self._journal, on_lines)

    def _offsets(self) -> dict[str, int]:
        """How much is stored of each of the node's files."""
        return {
            **{name: log.offset for name, log in self._logs.items()},
            EVENTS: self._events.offset,
        }

    def replay(self) -> None:
        clock = self._journal.state.get("clock", self.host)
        for line in self._events.stored():
            self._take_event(line, clock["offset"] if clock else 0)
        for log in self._logs.values():
            log.replay(max(1 << 20, _MOST_REPLAYED // self._plan.world_size))
        lost = (self._journal.state.get("node", self.host) or {}).get("lost")
        if lost:
            self.lose(lost)

    def _take_events(self, data: bytes, clock_offset: float) -> bool:
        """True if they have brought a log that is yet to be followed."""
        if self._events.offset > MAX_EVENT_BYTES:
            raise NodeError(self.host, f"it has sent over {MAX_EVENT_BYTES >> 20} MiB of events")
        before = dict(self._logs)
        for line in self._events.receive(data):
            self._take_event(line, clock_offset)
        self.report_ranks()
        return self._logs != before

    def _take_event(self, line: bytes, clock_offset: float) -> None:
        event = self._gate.event(line)
        spawns = self._plan.started_by == "command" and len(self._logs) < _MOST_RANKS
        if spawns and isinstance(event, Started) and event.rank is not None:
            self._admit(event.rank)
        if event and self._owns(getattr(event, "rank", None)):
            self.observe(msgspec.structs.replace(event, at=event.at + clock_offset))

    def _owns(self, rank: int | None) -> bool:
        return rank is None or (
            rank in self._processes and self._diagnosis.host_of(rank) == self.host
        )

    def _admit(self, rank: int) -> None:
        """A command that starts its own ranks decides how many there are, and their numbers."""
        is_free = self._diagnosis.observe_rank(self.host, rank)
        if is_free:
            self._processes.setdefault(rank, _running(None))
        else:  # Two nodes have a rank of this number. Its output joins the command's own.
            self._processes.pop(rank, None)
        if log_name(rank) not in self._logs or not is_free:
            self._add_log(rank, rank if is_free else None)

    def observe(self, event: NodeEvent) -> None:
        self._diagnosis.observe(self.host, event)
        if isinstance(event, Started | Exited) and event.rank is None:
            self.command = event
        if isinstance(event, Raised) and event.fatal and self._is_fatal(event.rank):
            self._raised_at[event.rank] = time.monotonic()
        elif isinstance(event, Started) and event.rank is not None:
            restart = {"restart": event.restart} if self._plan.restarts else {}
            self._processes[event.rank] = _running(event.pid) | restart
        elif isinstance(event, Nested):
            self._fail()
        elif isinstance(event, Exited):
            self._note_exit(event)
        elif isinstance(event, Dropped):
            self._note_drop(event)
        elif isinstance(event, Saving):
            self.saved_at = time.monotonic() if event.is_writing else self.saved_at
            self._tell_of(event.rank, saving=event.is_writing and (event.file or True))
        elif isinstance(event, Killed):
            self.was_killed = True
            self._tell_of(event.rank, killed=True, saving=False)
        elif isinstance(event, LeftRunning):
            self.left_running = event.processes

    def _is_fatal(self, rank: int | None) -> bool:
        """A command that starts its own ranks may well outlive one. Then its own exit decides."""
        if rank is not None and self._plan.started_by == "command":
            command = self.command
            return not isinstance(command, Started) or command.pid == self._processes[rank]["pid"]
        return rank is None or not self._plan.restarts

    def _note_exit(self, event: Exited) -> None:
        if event.rank is not None:
            self.has_lost_rank = True
            self._raised_at.pop(event.rank, None)
            self._processes[event.rank] |= {"exit_code": event.exit_code, "signal": event.signal}
            if self._processes[event.rank].get("saving"):
                self._tell_of(event.rank, saving=False)
        if event.ends_the_job and self._is_fatal(event.rank):
            self._fail()

    def _tell_of(self, rank: int | None, **fields: object) -> None:
        if rank is not None:
            self._processes[rank] |= fields

    def _note_drop(self, event: Dropped) -> None:
        """Counted, so that a supervisor which replays the events reports none twice."""
        self._drops += 1
        if self._drops > (self._journal.state.get("drops", self.host) or {}).get("count", 0):
            self._journal.add("gap", rank=event.rank, host=self.host, bytes=event.bytes)
            self._journal.add("drops", host=self.host, count=self._drops)

    def _take_readings(self, readings: Readings) -> None:
        if not self._gate.has_room_for_readings(time.monotonic()):
            return
        readings = own_readings(readings, set(filter(self._owns, self._processes)))
        self._diagnosis.observe_readings(self.host, readings, time.monotonic())
        if readings.stopped:
            return
        self._readings_age.renew()
        setting = msgspec.structs.replace(self._setting, ranks=tuple(sorted(self._processes)))
        shown = with_ranks_placed(setting, readings)
        events = [("gpu", {"host": self.host, **gpu.to_event()}) for gpu in shown.gpus]
        if loads := list(map(_load, shown.ranks)):
            events.append(("load", {"host": self.host, "no_gpu": readings.no_gpu, "loads": loads}))
        self._journal.add_readings(self.host, events)

    def lose(self, reason: str) -> None:
        self._diagnosis.observe_lost(self.host, reason)
        self._fail()

    def _fail(self) -> None:
        self.failed_at = self.failed_at or time.monotonic()

    def notice_lingering(self) -> None:
        """A rank that raised may never exit, if a thread of its own waits on."""
        first = min(self._raised_at.values(), default=None)
        if first and time.monotonic() >= first + self._plan.culprit_wait:
            self._fail()

    def report_ranks(self) -> None:
        if not self._journal.state.end and any(map(_lives, self._processes.values())):
            self._readings_age.check()
        for rank, process in self._processes.items():
            if self._diagnosis.host_of(rank) != self.host:
                continue
            state = self._diagnosis.rank_state(rank)
            self._journal.update("rank", rank, rank=rank, host=self.host, state=state, **process)

    def show_progress(self) -> None:
        for log in self._logs.values():
            log.show_progress()

    def secure(self) -> None:
        """The node's copy is about to be removed."""
        for log in self._logs.values():
            log.secure()
        put_on_disk(self._folder.node_events(self.index))

    def flush(self) -> None:
        for log in self._logs.values():
            log.flush()
