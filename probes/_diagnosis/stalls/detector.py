"""Decides when a pause is worth a finding, and how severe it is. docs/stalls.md has the rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..._findings import Finding
from ..._kinds import kind_of
from ..._observations import MpiSingleton, NodeEvent, Readings, Started
from ..facts.attempt import AttemptFacts
from ..rules import Role
from . import blockers, deadlocks, mpi_singletons, stragglers
from .activity import State, activity_of, at_prompt, has_just_moved, is_starting
from .blockers import Blocker
from .rendezvous import Rendezvous
from .stack_groups import grouped, user_code_lines
from .usual_pauses import UsualPauses
from .wait_graph import WaitGraph, WaitGroup
from .waits import WAIT_AFTER, RankReadings, Waits, WaitType, find_waits, is_asleep

_WARN_AFTER = 5.0
_REPORT_BUSY_AFTER = 6.0
_WARN_UNSURE_AFTER = 15.0
_STARTUP_AFTER = 30.0
_ERROR_AFTER = 60.0
_READINGS_EXPIRE = 6.0
_REWORD_AFTER = 30.0
_LARGE_JOB = 256
# Seconds between two looks at a large job. One look takes about a fifth of that time.
_INTERVAL_PER_RANK = 0.0005
_JOB = "job"  # Stands in for a rank in `UsualPauses` when the whole job pauses.


class _Pause(NamedTuple):
    finding: Finding  # As it would be raised.
    seconds: float
    threshold: float = _WARN_AFTER  # The seconds after which it is raised.
    usual: float = 0  # The longest that such a pause has taken before.
    is_usual: bool = False
    needs_confirming: bool = False


class StallDetector:
    name = "stalls"

    def __init__(self, error_after: float | None, max_threshold: float | None = None) -> None:
        self._max_threshold = max_threshold
        self._error_after = error_after
        self._usual = UsualPauses()
        self._pause: _Pause | None = None
        self._unconfirmed: tuple[str, float] | None = None
        self._read_at: dict[str, float] = {}
        self._reported: tuple[Finding, float] | None = None
        self._lone_mpi: dict[int, MpiSingleton] = {}
        self._mpi_finding: Finding | None = None
        self._found: Finding | None = None
        self._next_examination = 0.0

    def observe(self, facts: AttemptFacts, host: str, event: NodeEvent) -> None:
        if isinstance(event, Started):  # A restarted job begins with no pause under way.
            self._usual.drop_all()
            self._pause = None
        elif isinstance(event, MpiSingleton):
            self._lone_mpi[event.rank] = event
            self._mpi_finding = mpi_singletons.finding(self._lone_mpi, facts)

    def update(self, facts: AttemptFacts, host: str, now: float) -> None:
        self._read_at[host] = now

    def findings(self, facts: AttemptFacts, now: float) -> list[Finding]:
        if now >= self._next_examination:
            self._found = self._examine(facts, now)
            is_large = len(facts.ranks) > _LARGE_JOB
            self._next_examination = now + len(facts.ranks) * _INTERVAL_PER_RANK if is_large else 0
        return [finding for finding in (self._mpi_finding, self._found) if finding]

    def _examine(self, facts: AttemptFacts, now: float) -> Finding | None:
        # Old readings say nothing of a node's ranks: its sampler may be stuck.
        fresh = (host for host, at in self._read_at.items() if now - at < _READINGS_EXPIRE)
        nodes = {host: facts.readings[host] for host in fresh if host in facts.readings}
        readings = {
            rank: process.reading
            for rank, process in facts.ranks.items()
            if process.reading and process.is_running and process.host in nodes
        }
        waits = find_waits(readings)
        self._record_pauses(readings, waits)
        self._pause = pause = self._confirmed(self._find_pause(facts, nodes, readings, waits), now)
        finding = self._with_severity(pause) if pause else None
        facts.stalled = set(finding.ranks if finding and kind_of(finding.kind).is_hang else ())
        facts.waiting = waits.keys() - facts.stalled
        if not finding:
            last = self._reported[0] if self._reported else None
            known = last.ranks if last and last.kind == "straggler" else ()
            finding = stragglers.finding(readings, known, facts)
        return self._debounced(finding, now)

    def final(self, facts: AttemptFacts, now: float, known: Sequence[Finding]) -> list[Finding]:
        kept = [finding for finding in known if finding.is_hang or finding.kind == "rank-busy"]
        rule = facts.first_error.rule if facts.first_error else None
        if rule and rule.role is Role.VICTIM:  # The ranks that waited gave up.
            if not kept and self._pause and rule.kind == "collective-timeout":
                kept = [self._pause.finding]  # It was too short to raise, or looked usual.
            kept = [replace(finding, severity="error") for finding in kept]
        elif facts.has_failure or (facts.ended and not facts.is_stopping):
            kept = []
        return [self._mpi_finding, *kept] if self._mpi_finding else kept

    def enrich(self, facts: AttemptFacts, finding: Finding) -> Finding:
        return finding

    def _record_pauses(self, readings: RankReadings, waits: Waits) -> None:
        for rank, reading in readings.items():
            progress = reading.progress
            if reading.suspended or at_prompt(progress):
                self._usual.drop(rank)
            elif progress and progress.stack and rank not in waits:
                place = user_code_lines(progress.stack)
                self._usual.record(rank, place, progress.counters_still_for)
            else:
                self._usual.end(rank)
        if not waits:
            self._usual.end(_JOB)

    def _find_pause(
        self, facts: AttemptFacts, nodes: dict[str, Readings], readings: RankReadings, waits: Waits
    ) -> _Pause | None:
        rendezvous = Rendezvous(nodes, facts)
        if contradiction := rendezvous.contradiction():
            return _Pause(contradiction, rendezvous.seconds)
        if waits:
            graph = WaitGraph(frozenset(facts.ranks), readings, waits)
            deadlock = graph.deadlock()
            if deadlock and not any(w.wait.type is WaitType.RENDEZVOUS for w in deadlock):
                return self._deadlock_pause(deadlock, readings, waits, facts)
            # Nothing is known of a rank that is unreachable or has not started.
            ranks = [r for r in sorted(graph.blockers()) if r in readings or facts.ranks[r].exited]
            if ranks:
                return self._blocked_pause(ranks, waits, graph.wait_groups, facts)
        if prompting := [r for r, each in readings.items() if at_prompt(each.progress)]:
            return self._blocked_pause(sorted(prompting), {}, (), facts)
        unexplained = rendezvous.unexplained() if len(nodes) == len(facts.nodes) else None
        return _Pause(unexplained, rendezvous.seconds, _STARTUP_AFTER) if unexplained else None

    def _confirmed(self, pause: _Pause | None, now: float) -> _Pause | None:
        """The waiters' readings lag. If the culprit has just moved or left, they may be free."""
        if not pause or not pause.needs_confirming:
            self._unconfirmed = None
            return pause
        if not self._unconfirmed or self._unconfirmed[0] != pause.finding.id:
            self._unconfirmed = (pause.finding.id, now)
        return pause._replace(seconds=min(pause.seconds, now - self._unconfirmed[1] + 1))

    def _deadlock_pause(
        self,
        deadlock: Sequence[WaitGroup],
        readings: RankReadings,
        waits: Waits,
        facts: AttemptFacts,
    ) -> _Pause | None:
        ranks = [rank for w in deadlock for rank in w.ranks]
        finding = deadlocks.finding(deadlock, waits, facts)
        seconds = min(waits[rank].seconds for rank in ranks)
        if finding.kind == "collective-hang" or any(w.is_guessed for w in deadlock):
            # Calls that match and move data are only slow.
            quiet_for = min(max(readings[r].quiet_for, readings[r].idle_for) for r in ranks)
            seconds = min(seconds, quiet_for + WAIT_AFTER)
        is_sure = all(waits[rank].is_surely_waiting for rank in ranks)
        threshold = _WARN_AFTER if is_sure else _WARN_UNSURE_AFTER
        # A rank that has just begun the collective counts as present, and may soon finish it.
        just_moved = any(has_just_moved(a) for r, a in facts.ranks.items() if r not in waits)
        return self._job_pause(finding, waits, seconds, threshold, just_moved)

    def _blocked_pause(
        self,
        ranks: Sequence[int],
        waits: Waits,
        wait_groups: Sequence[WaitGroup],
        facts: AttemptFacts,
    ) -> _Pause:
        every = [Blocker(rank, facts.ranks[rank], activity_of(facts.ranks[rank])) for rank in ranks]
        # An idle rank may be waiting, in a way that we can't see, for one that works.
        blocking = next(
            found
            for state in (State.HALTED, State.WORKING, State.IDLE)
            if (found := [b for b in every if b.activity.state is state])
        )
        state = blocking[0].activity.state
        finding = blockers.finding(blocking, waits, wait_groups, facts)
        direct = [p for p in wait_groups if any(b.rank in p.awaited for b in blocking)]
        waited = max((waits[r].seconds for p in direct for r in p.ranks), default=float("inf"))
        seconds = min(waited, *(b.activity.seconds for b in blocking))
        just_moved = all(has_just_moved(b.process) for b in blocking)
        if state is State.HALTED:
            return _Pause(finding, seconds, needs_confirming=just_moved)
        threshold = _REPORT_BUSY_AFTER if state is State.WORKING else _WARN_AFTER
        if all(is_starting(s.process, (w.wait.stack for w in direct)) for s in blocking):
            threshold = _STARTUP_AFTER
        elif not any(w.wait.is_surely_waiting for w in direct) and not all(
            b.process.reading and is_asleep(b.process.reading) for b in blocking
        ):
            threshold = _WARN_UNSURE_AFTER
        if state is State.WORKING:
            return self._job_pause(finding, waits, seconds, threshold, just_moved)
        usual = min(self._usual.longest_before(b.rank) for b in blocking)
        is_usual = all(self._usual.is_usual(b.rank) for b in blocking)
        return _Pause(finding, seconds, threshold, usual, is_usual)

    def _job_pause(
        self, finding: Finding, waits: Waits, seconds: float, threshold: float, just_moved: bool
    ) -> _Pause:
        _, commonest = grouped(waits)[0]
        self._usual.record(_JOB, (finding.kind, user_code_lines(commonest.stack)), seconds)
        usual, is_usual = self._usual.longest_before(_JOB), self._usual.is_usual(_JOB)
        return _Pause(finding, seconds, threshold, usual, is_usual, just_moved)

    def _with_severity(self, pause: _Pause) -> Finding | None:
        if self._max_threshold:
            pause = pause._replace(threshold=min(pause.threshold, self._max_threshold))
        limit = self._error_after
        if limit is None:
            limit = max(_ERROR_AFTER, 4 * pause.usual, 2 * pause.threshold)
        elif pause.threshold > _WARN_AFTER:  # A short limit must not end a job that is starting.
            limit = max(limit, pause.threshold)
        if kind_of(pause.finding.kind).is_hang and pause.seconds >= limit:
            return replace(pause.finding, severity="error")
        return pause.finding if pause.seconds >= pause.threshold and not pause.is_usual else None

    def _debounced(self, finding: Finding | None, now: float) -> Finding | None:
        """A busy rank's line and a straggler's figures change with every reading."""
        if finding and finding.severity == "info" and self._reported:
            reported, at = self._reported
            is_same = (reported.id, reported.ranks) == (finding.id, finding.ranks)
            if is_same and now - at < _REWORD_AFTER:
                return reported
        self._reported = (finding, now) if finding else None
        return finding
