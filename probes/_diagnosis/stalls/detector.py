"""Decides when a pause is worth a finding, and how severe it is. docs/stalls.md has the rules."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..._findings import Finding
from ..._kinds import kind_of
from ..._observations import MpiSingleton, NodeEvent, RankReading, Readings, Started
from ..facts.attempt import AttemptFacts, Process
from ..mistakes import naming
from ..mistakes.scene import Waiter
from ..rules import Role, fixes
from ..sharing import explain as sharing
from . import blockers, deadlocks, mpi_singletons, stragglers, unfinished
from .activity import (
    Activity,
    State,
    activity_of,
    at_prompt,
    awaiting_gpu,
    has_just_moved,
    is_starting,
)
from .blockers import Blocker
from .rendezvous import Rendezvous
from .stack_groups import grouped, user_code_lines, with_exception
from .usual_pauses import UsualPauses
from .wait_graph import WaitGraph, WaitGroup
from .waits import WAIT_AFTER, RankReadings, Wait, Waits, WaitType, find_waits, group_key, is_asleep

_WARN_AFTER = 5.0
_REPORT_BUSY_AFTER = 6.0
_WARN_UNSURE_AFTER = 15.0
_STARTUP_AFTER = 30.0
_ERROR_AFTER = 60.0
_REPORT_CONNECTING_AFTER = 3.0
_CONNECTING_LIMIT = 300.0  # Starts of 150 s are reported from thousands of GPUs.
_GPU_LIMIT = 120.0  # For one wait for a GPU, in which no collective ends.
_NEVER = float("inf")
_READINGS_EXPIRE = 6.0
_REWORD_AFTER = 30.0
_LARGE_JOB = 256
_INTERVAL_PER_RANK = 0.0002  # Seconds between two looks at a large job.
_NAMED_INTERVAL_PER_RANK = 0.0005  # Once its stall has been named.
_COMPARISON_PER_RANK = 0.002  # Between two searches for stragglers.
_SPANS_COME_EVERY = 10.0  # In a large job.
_NOTES = ("rank-busy", "connecting")
_JOB = "job"  # Stands in for a rank in `UsualPauses` when the whole job pauses.


class _Pause(NamedTuple):
    finding: Finding  # As it would be raised.
    seconds: float
    threshold: float = _WARN_AFTER  # The seconds after which it is raised.
    usual: float = 0  # The longest that such a pause has taken before.
    is_usual: bool = False
    needs_confirming: bool = False
    is_guess: bool = False  # Healthy work looks the same, so only the user's limit makes an error.
    hang: Finding | None = None  # What a note turns out to have been, if the ranks time out.
    is_cause: bool = False  # It explains an exception with which its ranks give up waiting.


class StallDetector:
    name = "stalls"

    def __init__(self, error_after: float | None, max_threshold: float | None = None) -> None:
        self._max_threshold = max_threshold
        self._error_after = error_after
        given = max(error_after or _NEVER, _WARN_UNSURE_AFTER)
        self._gpu_limit = min(_GPU_LIMIT, given, max_threshold or _NEVER)
        self._users_limit = min(error_after or _NEVER, max_threshold or _NEVER)
        self._usual = UsualPauses()
        self._pause: _Pause | None = None
        self._unconfirmed: tuple[str, float] | None = None
        self._read_at: dict[str, float] = {}
        self._reported: tuple[Finding, float] | None = None
        self._lone_mpi: dict[int, MpiSingleton] = {}
        self._mpi_finding: Finding | None = None
        self._found: Finding | None = None
        self._straggler: Finding | None = None
        self._next_examination = self._next_comparison = 0.0
        self._debugged_at = -_NEVER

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
            per_rank = _NAMED_INTERVAL_PER_RANK if facts.stalled else _INTERVAL_PER_RANK
            self._next_examination = now + _interval(facts, per_rank)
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
        facts.connecting = set()
        pause = self._confirmed(self._find_pause(facts, nodes, readings, waits), now)
        self._debugged_at = now if facts.paused else self._debugged_at
        # The time at a breakpoint is no part of a stall, and readings lag behind a `continue`.
        since = now - self._debugged_at - _READINGS_EXPIRE
        if pause and since < pause.seconds:
            pause = pause._replace(seconds=since) if since > 0 else None
        self._pause = pause
        finding = self._with_severity(pause) if pause else None
        finding = finding and with_exception(finding, facts)
        facts.stalled = set(finding.ranks if finding and kind_of(finding.kind).is_hang else ())
        facts.waiting = waits.keys() - set(finding.ranks if finding else ())
        if finding or since <= 0:
            self._straggler = None
        elif now >= self._next_comparison:
            known = self._straggler.ranks if self._straggler else ()
            self._straggler = stragglers.finding(readings, known, facts)
            self._next_comparison = now + _interval(facts, _COMPARISON_PER_RANK, _SPANS_COME_EVERY)
        return self._debounced(finding or self._straggler, now)

    def final(self, facts: AttemptFacts, now: float, known: Sequence[Finding]) -> list[Finding]:
        kept = [finding for finding in known if finding.is_hang or finding.kind in _NOTES]
        rule = facts.first_error.rule if facts.first_error else None
        if rule and rule.role is Role.VICTIM:  # The ranks that waited gave up.
            kept = [finding for finding in kept if finding.is_hang or finding.ranks]
            if not kept and self._pause and rule.kind == "collective-timeout":
                # It was too short to raise, or looked usual or healthy.
                kept = [self._pause.hang or self._pause.finding]
            if rule.kind == "collective-timeout":
                kept = [_with_more_time(finding) for finding in kept]
            kept = [replace(finding, severity="error") for finding in kept]
        elif self._pause and self._pause.is_cause and sharing.gave_up(self._pause.finding, facts):
            kept = [replace(self._pause.finding, severity="error")]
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
        if stuck := sharing.stuck([facts.ranks[rank] for rank in readings], waits.keys(), facts):
            threshold = _WARN_UNSURE_AFTER if stuck.is_guess else _WARN_AFTER
            return _Pause(
                stuck.finding, stuck.seconds, threshold, is_guess=stuck.is_guess, is_cause=True
            )
        if waits and (pause := self._graph_pause(readings, waits, facts)):
            return _with_mistake(pause, waits, facts)
        if prompting := [r for r, each in readings.items() if at_prompt(each.progress)]:
            return self._blocked_pause(_blockers(sorted(prompting), facts), {}, (), facts)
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

    def _graph_pause(
        self, readings: RankReadings, waits: Waits, facts: AttemptFacts
    ) -> _Pause | None:
        graph = WaitGraph(frozenset(facts.ranks), readings, waits)
        blocking = graph.blockers()
        unhindered = (w for w in graph.wait_groups if w.may_finish and not w.awaited & blocking)
        facts.connecting = {rank for w in unhindered if w.wait.is_connecting for rank in w.ranks}
        deadlock = graph.deadlock()
        if deadlock and not any(w.wait.type is WaitType.RENDEZVOUS for w in deadlock):
            inside = {rank: waits[rank] for w in deadlock for rank in w.ranks}
            is_guessed = any(w.is_guessed for w in deadlock)
            seconds = _quiet_for(inside, readings) if is_guessed else _waited_for(inside)
            pause = self._job_pause(
                deadlocks.finding(deadlock, waits, facts), waits, seconds, facts
            )
            is_sure = all(wait.is_surely_waiting for wait in inside.values())
            return pause if is_sure else pause._replace(threshold=_WARN_UNSURE_AFTER, is_guess=True)
        # Nothing is known of a rank that is unreachable or has not started.
        if ranks := [r for r in sorted(blocking) if r in readings or facts.ranks[r].exited]:
            return self._blocked_pause(_blockers(ranks, facts), waits, graph.wait_groups, facts)
        inside = {rank: waits[rank] for rank in sorted(graph.may_finish)}
        if any(w.type is WaitType.RENDEZVOUS and not w.is_connecting for w in inside.values()):
            return None
        if facts.connecting:
            return self._connecting_pause({r: waits[r] for r in facts.connecting}, waits, facts)
        # Of a rank whose hook is silent, it is only known that it uses a core.
        inside = {
            r: w for r, w in inside.items() if w.is_surely_waiting or not _is_silent(readings[r])
        }
        if not inside or blocking:  # They may wait for a rank that is out of reach.
            return None
        return self._unfinished_pause(inside, waits, graph.wait_groups, readings, facts)

    def _connecting_pause(self, inside: Waits, waits: Waits, facts: AttemptFacts) -> _Pause:
        seconds = _waited_for(inside)
        is_overdue = seconds >= min(_CONNECTING_LIMIT, self._max_threshold or _NEVER)
        note, hang = unfinished.connecting(inside, waits, facts)
        pause = _Pause(hang if is_overdue else note, seconds, _REPORT_CONNECTING_AFTER, hang=hang)
        return pause._replace(is_guess=True, needs_confirming=_has_any_just_moved(waits, facts))

    def _unfinished_pause(
        self,
        inside: Waits,
        waits: Waits,
        wait_groups: Sequence[WaitGroup],
        readings: RankReadings,
        facts: AttemptFacts,
    ) -> _Pause:
        """No rank is missing from the operations of the ranks `inside`."""
        started = {rank: unfinished.has_started(wait) for rank, wait in waits.items()}
        # A rank may have enqueued its part, and gone on to other things.
        groups = {group_key(group) for wait in inside.values() for group in wait.groups}
        for rank in readings.keys() - waits.keys():
            own = progress.groups if (progress := readings[rank].progress) else ()
            if any(group.has_started is False and group_key(group) in groups for group in own):
                started[rank] = False
        behind = [
            Blocker(rank, process, awaiting_gpu(process.progress, process.host))
            for rank, process in sorted(facts.ranks.items())
            if started.get(rank) is False and (rank in inside or rank not in waits)
            if process.progress
        ]
        if behind and any(started.values()):
            return self._blocked_pause(behind, waits, wait_groups, facts)
        # Calls that match and move data are only slow. The kernel doesn't see NCCL's data.
        on_gpu = all(wait.on_gpu for wait in inside.values())
        seconds = _waited_for(inside) if on_gpu else _quiet_for(inside, readings)
        may_be_work = any(wait.on_gpu and not started[rank] for rank, wait in inside.items())
        reached_for = None if behind else unfinished.first_reached_for(inside, facts)
        if not may_be_work or reached_for is not None:
            seconds = min(seconds, reached_for or 0) if may_be_work else seconds
            is_sure = not may_be_work or all(_is_counted(wait) for wait in inside.values())
            finding = unfinished.hang(inside, waits, facts, is_sure)
            needed = unfinished.seconds_needed(inside, facts) if on_gpu else 0
            pause = self._job_pause(finding, waits, seconds, facts)._replace(is_guess=not is_sure)
            if seconds >= min(needed, self._users_limit) or needed <= _WARN_AFTER:
                return pause
            note = unfinished.transferring(inside, waits, facts)
            return pause._replace(finding=note, threshold=_REPORT_BUSY_AFTER, hang=finding)
        note, hang = unfinished.on_gpus(inside, waits, facts)
        return self._job_pause(note, waits, seconds, facts)._replace(
            finding=hang if seconds >= self._gpu_limit else note,
            threshold=_REPORT_BUSY_AFTER,
            is_guess=True,
            hang=hang,
        )

    def _blocked_pause(
        self,
        every: Sequence[Blocker],
        waits: Waits,
        wait_groups: Sequence[WaitGroup],
        facts: AttemptFacts,
    ) -> _Pause:
        ranks = {blocker.rank for blocker in every}
        waits = {rank: wait for rank, wait in waits.items() if rank not in ranks}
        wait_groups = [w for w in wait_groups if w.ranks - ranks]
        direct = [w for w in wait_groups if (w.awaited or w.awaited_later) & ranks] or wait_groups
        is_guess = bool(direct) and not any(w.wait.is_surely_waiting for w in direct)
        if all(b.activity.gpu_seconds >= self._gpu_limit for b in every):
            every, is_guess = [_as_stuck(blocker) for blocker in every], True
        every = [self._hoping(blocker, facts) for blocker in every]
        # An idle rank may be waiting, in a way that we can't see, for one that works.
        blocking = next(
            found
            for state in (State.HALTED, State.WORKING, State.IDLE)
            if (found := [b for b in every if b.activity.state is state])
        )
        state = blocking[0].activity.state
        finding = blockers.finding(blocking, waits, wait_groups, facts)
        # Where only stacks are known, as under `watch`, no wait on NCCL is ever surer.
        if is_guess and any(g.count is not None for w in direct for g in w.wait.groups):
            finding = replace(finding, confidence="possible")
        direct = [w for w in direct if any(b.rank in w.awaited for b in blocking)] or direct
        waited = max((waits[r].seconds for w in direct for r in w.ranks - ranks), default=_NEVER)
        seconds = min(waited, *(b.activity.seconds for b in blocking))
        just_moved = all(has_just_moved(b.process) for b in blocking)
        threshold = _REPORT_BUSY_AFTER if state is State.WORKING else _WARN_AFTER
        if is_guess and not all(_is_surely_stuck(b.process) for b in blocking):
            threshold = _WARN_UNSURE_AFTER
        if state is State.HALTED:
            return _Pause(
                finding, seconds, threshold, needs_confirming=just_moved, is_guess=is_guess
            )
        if all(is_starting(s.process, (w.wait.stack for w in direct)) for s in blocking):
            threshold = _STARTUP_AFTER
        if state is State.WORKING:
            pause = self._job_pause(finding, waits, seconds, facts)
            return pause._replace(threshold=threshold, needs_confirming=just_moved)
        usual = min(self._usual.longest_before(b.rank) for b in blocking)
        is_usual = all(self._usual.is_usual(b.rank) for b in blocking)
        return _Pause(finding, seconds, threshold, usual, is_usual, is_guess=is_guess)

    def _hoping(self, blocker: Blocker, facts: AttemptFacts) -> Blocker:
        """A wait that may end counts as work, until the user's limit or its first warning."""
        idle = blocker.activity
        if not idle.hope or idle.seconds >= self._users_limit or blocker.rank in facts.stalled:
            return blocker
        return blocker._replace(activity=Activity(State.WORKING, idle.hope, is_certain=False))

    def _job_pause(
        self, finding: Finding, waits: Waits, seconds: float, facts: AttemptFacts
    ) -> _Pause:
        _, commonest = grouped(waits)[0]
        self._usual.record(_JOB, (finding.kind, user_code_lines(commonest.stack)), seconds)
        usual, is_usual = self._usual.longest_before(_JOB), self._usual.is_usual(_JOB)
        return _Pause(
            finding, seconds, _WARN_AFTER, usual, is_usual, _has_any_just_moved(waits, facts)
        )

    def _with_severity(self, pause: _Pause) -> Finding | None:
        if self._max_threshold:
            pause = pause._replace(threshold=min(pause.threshold, self._max_threshold))
        limit = self._error_after
        if limit is None:
            limit = max(_ERROR_AFTER, 4 * pause.usual, 2 * pause.threshold)
            limit = _NEVER if pause.is_guess else limit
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
            # A start shows its time so far, at growing intervals.
            waited = self._pause.seconds if self._pause and finding.kind == "connecting" else _NEVER
            if is_same and now - at < min(_REWORD_AFTER, waited / 2):
                return reported
        self._reported = (finding, now) if finding else None
        return finding


def _interval(facts: AttemptFacts, per_rank: float, most: float = _NEVER) -> float:
    return min(most, len(facts.ranks) * per_rank) if len(facts.ranks) > _LARGE_JOB else 0


def _with_more_time(finding: Finding) -> Finding:
    """A rank that was working when the others timed out may only have needed longer."""
    if finding.kind != "rank-busy" or not finding.ranks or fixes.LONGER_TIMEOUT in finding.fixes:
        return finding
    return replace(finding, fixes=(fixes.LONGER_TIMEOUT, *finding.fixes))


def _with_mistake(pause: _Pause, waits: Waits, facts: AttemptFacts) -> _Pause:
    waiting = {rank: _waiter(wait) for rank, wait in waits.items()}
    named = naming.in_hang(pause.finding, waiting, facts)
    if named.kind == pause.finding.kind or pause.finding.kind == "rank-stalled":
        return pause._replace(finding=named)
    # What looked like a slow start or like GPU work is now known to be a hang.
    return _Pause(named, pause.seconds, needs_confirming=pause.needs_confirming)


def _waiter(wait: Wait) -> Waiter:
    group = wait.groups[0].name if len(wait.groups) == 1 else None
    is_collective = wait.type is WaitType.COLLECTIVE
    return Waiter(wait.stack, wait.call, group, is_collective)


def _blockers(ranks: Iterable[int], facts: AttemptFacts) -> list[Blocker]:
    return [Blocker(rank, facts.ranks[rank], activity_of(facts.ranks[rank])) for rank in ranks]


def _has_any_just_moved(waits: Waits, facts: AttemptFacts) -> bool:
    """A rank that has just begun the collective counts as present, and may soon finish it."""
    return any(has_just_moved(each) for rank, each in facts.ranks.items() if rank not in waits)


def _as_stuck(blocker: Blocker) -> Blocker:
    seconds = blocker.activity.gpu_seconds
    return blocker._replace(activity=blocker.activity._replace(state=State.IDLE, seconds=seconds))


def _is_surely_stuck(process: Process) -> bool:
    reading = None if process.exited else process.reading
    return bool(
        reading and (reading.suspended or is_asleep(reading) or at_prompt(reading.progress))
    )


def _is_silent(reading: RankReading) -> bool:
    return bool(reading.progress and reading.progress.silent_for)


def _is_counted(wait: Wait) -> bool:
    return wait.is_surely_waiting or any(group.pending for group in wait.groups)


def _waited_for(waits: Waits) -> float:
    return min(wait.seconds for wait in waits.values())


def _quiet_for(waits: Waits, readings: RankReadings) -> float:
    """For how long they have waited and moved no data."""
    quiet_for = min(max(readings[rank].quiet_for, readings[rank].idle_for) for rank in waits)
    return min(_waited_for(waits), quiet_for + WAIT_AFTER)
