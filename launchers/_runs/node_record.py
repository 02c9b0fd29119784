"""Passes one node's events, readings and logs to the diagnosis and the recorder."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import msgspec

from ...probes._bars import without_frames
from ...probes._diagnosis.engine import Diagnosis
from ...probes._diagnosis.facts.summary import Summary
from ...probes._diagnosis.gpus.bindings import with_ranks_placed
from ...probes._node.common.spool import EVENTS, log_name
from ...probes._observations import (
    Command,
    Exited,
    KeeperLost,
    Killed,
    Launched,
    LeftRunning,
    NestedLaunch,
    NodeEvent,
    Program,
    Raised,
    Readings,
    Saving,
    Started,
    Unattended,
)
from ...probes._validation import MAX_EVENT_BYTES, Gate, own_readings
from .._errors import NodeError
from .._spec.plan import Plan
from .._store import records
from .._store.journal import Journal
from .._store.recorder import Recorder
from .._store.streams import EventStream, LogStream, put_on_disk

_MOST_RANKS = 1024
_VERY_MANY_RANKS = 2048
_MOVING_IS_DIAGNOSED_EVERY = 2.5  # Among so many. A pause is a finding only after twice that.
_MOST_REPLAYED = 512 << 20  # Of all logs: the nodes go unheard meanwhile.


class NodeRecord:
    def __init__(self, index: int, plan: Plan, journal: Journal, diagnosis: Diagnosis) -> None:
        self.index = index
        self.node = plan.nodes[index]
        self.host = self.node.host
        self.failed_at: float | None = None
        self.has_lost_rank = False
        self.saved_at = 0.0  # When it last reported a rank that writes during a stop.
        self.left_running: tuple[Command, ...] = ()
        self.was_killed = False  # Something of the job there ran out of time to stop.
        self.command: Started | Exited | None = None  # The launcher's latest.
        self.has_agent = False
        self.on_lines: Callable[[int | None, bytes], None] | None = None
        self.on_program: Callable[[str, Program], None] | None = None
        self._plan = plan
        self._setting = self.node.setting()
        self._journal = journal
        self._diagnosis = diagnosis
        self._folder = journal.state.folder
        self._raised_at: dict[int, float] = {}
        self._recorder = Recorder(journal, self.host, bool(plan.restarts))
        for own in self.node.ranks:
            self._recorder.expect(own)
        self._events = EventStream(self._folder.node_events(index))
        self._gate = Gate()
        self._diagnosis_due = 0.0
        self._whole = Readings()  # The last, as the node sent them.
        self._own: Readings | None = None  # What of those is about its own ranks.
        self._waiting: dict[int | None, list[NodeEvent]] = {}
        self._is_replaying = False
        self._logs: dict[str, LogStream] = {}
        self._sizes_at_exit: dict[str, int] = {}
        for rank in (None, *self.node.ranks):
            self._add_log(rank, rank)

    def _add_log(self, rank: int | None, shown_as: int | None) -> None:
        path = self._folder.log(shown_as, self.index)
        if rank != shown_as:
            path = path.with_stem(f"{path.stem}-rank-{rank}")
        on_lines = partial(self._on_lines, shown_as)
        self._logs[log_name(rank)] = LogStream(path, self.host, shown_as, self._journal, on_lines)

    def _on_lines(self, rank: int | None, lines: bytes) -> None:
        self._diagnosis.observe_output(self.host, rank, lines)
        if self.on_lines:
            self.on_lines(rank, without_frames(lines))

    def _offsets(self) -> dict[str, int]:
        """How much is stored of each of the node's files."""
        return {
            **{name: log.offset for name, log in self._logs.items()},
            EVENTS: self._events.offset,
        }

    def replay_events(self) -> None:
        clock = self._journal.state.get(records.Clock, self.host)
        self._is_replaying = True
        for line in self._events.stored():
            self._take_event(line, clock.offset if clock else 0)
        self._is_replaying = False

    def replay_logs(self) -> None:
        """After all nodes' events, which tell where each rank is by now."""
        if self._plan.started_by == "script":
            for rank in (rank for rank in self._recorder.ranks if not self._owns(rank)):
                self._logs.pop(log_name(rank), None)
        for log in self._logs.values():
            log.replay(max(1 << 20, _MOST_REPLAYED // (len(self._diagnosis.facts.ranks) or 1)))
        if (node := self._journal.state.get(records.Node, self.host)) and node.lost:
            self.lose(node.lost)

    def _take_events(self, offset: int, data: bytes, clock_offset: float) -> bool:
        """True if they have brought a log that is yet to be followed."""
        if self._events.size > MAX_EVENT_BYTES:
            raise NodeError(self.host, f"it has sent over {MAX_EVENT_BYTES >> 20} MiB of events")
        before = dict(self._logs)
        for line in self._events.receive(offset, data):
            self._take_event(line, clock_offset)
        self.report_ranks()
        return self._logs != before

    def _take_event(self, line: bytes, clock_offset: float) -> None:
        if event := self._gate.event(line):
            self._take(msgspec.structs.replace(event, at=event.at + clock_offset))

    def _take(self, event: NodeEvent) -> None:
        rank = getattr(event, "rank", None)
        is_new = isinstance(event, Started) and rank is not None and len(self._logs) < _MOST_RANKS
        if rank in self._waiting:
            self._waiting[rank].append(event)
            return
        if is_new and self._plan.started_by == "command":
            self._admit(rank or 0)
        elif is_new and self._plan.started_by == "script" and isinstance(event, Started):
            self._admit_in_turn(event)
        if self._owns(rank):
            self.observe(event)

    def _admit_in_turn(self, started: Started) -> None:
        """A script's steps may put a number on one node after another. They share its log."""
        rank = started.rank or 0
        holder = self._diagnosis.facts.ranks.get(rank)
        later = holder and holder.host != self.host and holder.started
        if self._is_replaying and later and later.at > started.at:
            return
        if not self._diagnosis.observe_rank(self.host, rank, in_turn=True):
            self._waiting[rank] = [started]
            return
        self._recorder.expect(rank)
        if log_name(rank) not in self._logs:
            self._add_log(rank, rank)
            if not self._is_replaying:
                self._logs[log_name(rank)].continue_from(started.log_at)

    def admit_waiting(self) -> bool:
        """Ranks whose numbers were in use on other nodes. True if there is a new log to follow."""
        before = len(self._logs)
        for rank in list(self._waiting):
            if not self._diagnosis.facts.ranks[rank or 0].is_running:
                for event in self._waiting.pop(rank):
                    self._take(event)
        return len(self._logs) > before

    def _owns(self, rank: int | None) -> bool:
        return rank is None or (
            rank in self._recorder.ranks and self._diagnosis.host_of(rank) == self.host
        )

    def _admit(self, rank: int) -> None:
        """A command that starts its own ranks decides how many there are, and their numbers."""
        is_free = self._diagnosis.observe_rank(self.host, rank)
        if is_free:
            self._recorder.expect(rank)
        else:  # Two nodes have a rank of this number. Its output joins the command's own.
            self._recorder.ranks.pop(rank, None)
        if log_name(rank) not in self._logs or not is_free:
            self._add_log(rank, rank if is_free else None)

    def observe(self, event: NodeEvent) -> None:
        if isinstance(event, Exited) and event.rank is None and self._only_a_keeper_died():
            event = msgspec.structs.replace(event, exit_code=0, signal=None)
        self._diagnosis.observe(self.host, event)
        self._recorder.add_event(event)
        if isinstance(event, Started | Exited) and event.rank is None:
            self.command = event
        if isinstance(event, Raised) and event.fatal and self._is_fatal(event.rank):
            self._raised_at[event.rank] = time.monotonic()
        elif isinstance(event, NestedLaunch | Unattended):
            self._fail()
        elif isinstance(event, Exited):
            self._note_exit(event)
        elif isinstance(event, Saving):
            self.saved_at = time.monotonic() if event.is_writing else self.saved_at
        elif isinstance(event, Launched):
            self.has_agent = True
        elif isinstance(event, Program) and self.on_program:
            self.on_program(self.host, event)
        elif isinstance(event, KeeperLost):
            self._diagnosis.facts.has_lost_keeper = True
        elif isinstance(event, Killed):
            self.was_killed = True
        elif isinstance(event, LeftRunning):
            self.left_running = event.processes

    def _only_a_keeper_died(self) -> bool:
        facts = self._diagnosis.facts
        return facts.has_lost_keeper and self.have_all_ranks_finished()

    def have_all_ranks_finished(self) -> bool:
        """On all nodes."""
        ends = [process.exited for process in self._diagnosis.facts.ranks.values()]
        return all(end and not end.ends_the_job for end in ends)

    def _is_fatal(self, rank: int | None) -> bool:
        """A command that starts its own ranks may well outlive one. Then its own exit decides."""
        if self._plan.started_by == "script":
            return rank is None
        if rank is not None and self._plan.started_by == "command":
            command = self.command
            return not isinstance(command, Started) or command.pid == self._recorder.ranks[rank].pid
        return rank is None or not self._plan.restarts

    def _note_exit(self, event: Exited) -> None:
        self._sizes_at_exit[log_name(event.rank)] = event.log_size
        if event.rank is not None:
            self.has_lost_rank = True
            self._raised_at.pop(event.rank, None)
        if event.ends_the_job and self._is_fatal(event.rank):
            self._fail()

    def _take_readings(self, readings: Readings) -> None:
        self._whole, self._own = readings, None
        if self._gate.has_room_for_readings(time.monotonic()):
            self._pass_on(self._own_readings())

    def _take_summary(self, summary: Summary) -> None:
        if not self._gate.has_room_for_readings(now := time.monotonic()):
            return
        readings = summary.applied_to(self._own_readings())
        if now < self._diagnosis_due and summary.all_move:
            self._record(readings)
        else:
            self._pass_on(readings, summary.is_all)

    def _own_readings(self) -> Readings:
        if not self._own or self._plan.started_by in ("command", "script"):  # Their ranks move.
            own = {rank: rank for rank in self._recorder.ranks if self._owns(rank)}
            self._own = own_readings(self._whole, own)
        return self._own

    def _pass_on(self, readings: Readings, is_all: bool = True) -> None:
        observe = self._diagnosis.observe_readings if is_all else self._diagnosis.observe_gpus
        observe(self.host, readings, time.monotonic())
        if len(self._diagnosis.facts.ranks) > _VERY_MANY_RANKS:
            self._diagnosis_due = time.monotonic() + _MOVING_IS_DIAGNOSED_EVERY
        self._record(readings)

    def _record(self, readings: Readings) -> None:
        if not readings.stopped:
            ranks = tuple(sorted(self._recorder.ranks))
            setting = msgspec.structs.replace(self._setting, ranks=ranks)
            self._recorder.add_readings(with_ranks_placed(setting, readings))

    def lose(self, reason: str) -> None:
        self._diagnosis.observe_lost(self.host, reason)
        self._fail()

    def _fail(self) -> None:
        self.failed_at = self.failed_at or time.monotonic()

    def notice_lingering(self) -> None:
        """A rank that raised may never exit, if one of its threads keeps waiting."""
        first = min(self._raised_at.values(), default=None)
        if first and time.monotonic() >= first + self._plan.culprit_wait:
            self._fail()

    def report_ranks(self) -> None:
        state_of = self._diagnosis.rank_state
        self._recorder.report_ranks(lambda rank: state_of(rank) if self._owns(rank) else None)

    def keep_up_to_date(self) -> None:
        """What changes with time alone."""
        self._recorder.check_readings(only_if_alive=True)
        for log in self._logs.values():
            log.show_progress()

    def report_unsent_output(self) -> None:
        """Once the node has sent all that it has. A cleaner may have taken an ended rank's log."""
        for name, log in self._logs.items():
            if (size := self._sizes_at_exit.get(name, 0)) > log.offset:
                log.receive(size, b"")

    def secure(self) -> None:
        """The node's copy is about to be removed."""
        for log in self._logs.values():
            log.secure()
        put_on_disk(self._folder.node_events(self.index))

    def flush(self) -> None:
        for log in self._logs.values():
            log.flush()
