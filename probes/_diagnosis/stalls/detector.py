"""Decides when a pause is worth a finding, and how grave it is. docs/stalls.md has the rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..._findings import Finding
from ..._kinds import kind_of
from ..._observations import LoneMpi, NodeEvent, RankReading, Readings, Started
from ..facts.attempt import AttemptFacts
from ..failures.exits import Death
from . import blockers, deadlocks, mpi_singletons, stragglers
from .activity import Manner, at_prompt, conduct_of, has_just_moved, is_starting
from .blockers import Suspect
from .rendezvous import Arrivals
from .stack_groups import grouped, own_places
from .usual_pauses import Habits
from .wait_graph import Chains, Party
from .waits import WAIT_AFTER, Wait, Way, find_waits, is_asleep

_WARN_AFTER = 5.0
_BUSY_AFTER = 6.0
_UNSURE_AFTER = 15.0
_START_PATIENCE = 30.0
_ERROR_AFTER = 60.0
_READINGS_LAST = 6.0
_REWORD_AFTER = 30.0
_LARGE_JOB = 256
_REST_PER_RANK = 0.0005  # Seconds between two looks at a large job, which take a fifth of that.
_JOB = "job"  # The owner of the pauses that are known by where the others wait.


class _Pause(NamedTuple):
    finding: Finding  # As it would be raised.
    seconds: float
    patience: float = _WARN_AFTER
    usual: float = 0  # The longest that such a pause has taken before.
    is_habit: bool = False
    needs_confirming: bool = False


class Stalls:
    def __init__(self, error_after: float | None, most_patience: float | None = None) -> None:
        self._most_patience = most_patience
        self._error_after = error_after
        self._habits = Habits()
        self._pause: _Pause | None = None
        self._unconfirmed: tuple[str, float] | None = None
        self._heard: dict[str, tuple[Readings, float]] = {}
        self._told: tuple[Finding, float] | None = None
        self._lone_mpi: dict[int, LoneMpi] = {}
        self._mismatch: Finding | None = None
        self._found: Finding | None = None
        self._next_look = 0.0
        self.waiting: set[int] = set()
        self.stalled: set[int] = set()

    def observe(self, facts: AttemptFacts, host: str, event: NodeEvent) -> None:
        if isinstance(event, Started):  # A restarted job begins with no pause under way.
            self._habits.drop_all()
            self._pause = None
        elif isinstance(event, LoneMpi):
            self._lone_mpi[event.rank] = event
            self._mismatch = mpi_singletons.finding(self._lone_mpi, facts)

    def findings(self, facts: AttemptFacts, now: float) -> list[Finding]:
        if now >= self._next_look:
            self._found = self._look(facts, now)
            is_large = len(facts.ranks) > _LARGE_JOB
            self._next_look = now + len(facts.ranks) * _REST_PER_RANK if is_large else 0
        return [finding for finding in (self._mismatch, self._found) if finding]

    def _look(self, facts: AttemptFacts, now: float) -> Finding | None:
        nodes = self._fresh(facts, now)
        readings = {
            rank: process.reading
            for rank, process in facts.ranks.items()
            if process.reading and process.is_running and process.host in nodes
        }
        waits = find_waits(readings)
        self._learn(readings, waits)
        self._pause = pause = self._confirmed(self._find_pause(facts, nodes, readings, waits), now)
        finding = self._judge(pause) if pause else None
        self.stalled = set(finding.ranks if finding and kind_of(finding.kind).is_hang else ())
        self.waiting = waits.keys() - self.stalled
        if not finding:
            last = self._told[0] if self._told else None
            known = last.ranks if last and last.kind == "straggler" else ()
            finding = stragglers.finding(readings, known, facts)
        return self._steady(finding, now)

    def last_findings(
        self, known: Sequence[Finding], first: Death | None, finished: bool
    ) -> list[Finding]:
        """What stays of the `known` ones as the attempt ends, given the `first` to die."""
        kept = [finding for finding in known if finding.is_hang or finding.kind == "rank-busy"]
        if first and first.is_victim:  # Those who waited gave up.
            timed_out = first.match and first.match.rule.kind == "collective-timeout"
            # It may have been too short to raise, or have passed for a habit.
            kept = kept or ([self._pause.finding] if self._pause and timed_out else [])
            kept = [replace(finding, severity="error") for finding in kept]
        elif first or finished:
            kept = []
        return [self._mismatch, *kept] if self._mismatch else kept

    def _fresh(self, facts: AttemptFacts, now: float) -> dict[str, Readings]:
        """A node whose sampler is stuck says nothing of its ranks."""
        for host, readings in facts.readings.items():
            if host not in self._heard or self._heard[host][0] is not readings:
                self._heard[host] = (readings, now)
        return {h: r for h, r in facts.readings.items() if now - self._heard[h][1] < _READINGS_LAST}

    def _learn(self, readings: Mapping[int, RankReading], waits: Mapping[int, Wait]) -> None:
        for rank, reading in readings.items():
            progress = reading.progress
            if reading.suspended or (progress and at_prompt(progress)):
                self._habits.drop(rank)
            elif progress and progress.stack and rank not in waits:
                self._habits.dwell(rank, own_places(progress.stack), progress.counters_still_for)
            else:
                self._habits.end(rank)
        if not waits:
            self._habits.end(_JOB)

    def _find_pause(
        self,
        facts: AttemptFacts,
        nodes: dict[str, Readings],
        readings: Mapping[int, RankReading],
        waits: Mapping[int, Wait],
    ) -> _Pause | None:
        arrivals = Arrivals(nodes, facts)
        if contradiction := arrivals.contradiction():
            return _Pause(contradiction, arrivals.seconds)
        if waits:
            chains = Chains(frozenset(facts.ranks), readings, waits)
            knot = chains.knot()
            if knot and not any(party.wait.way is Way.RENDEZVOUS for party in knot):
                return self._in_knot(knot, readings, waits, facts)
            # Of a rank that is out of reach or yet to start, nothing is known.
            ends = [r for r in sorted(chains.ends()) if r in readings or facts.ranks[r].exited]
            if ends:
                return self._held_up(ends, waits, chains.parties, facts)
        if prompting := [
            r for r, each in readings.items() if each.progress and at_prompt(each.progress)
        ]:
            return self._held_up(sorted(prompting), {}, (), facts)
        unexplained = arrivals.unexplained() if len(nodes) == len(facts.nodes) else None
        return _Pause(unexplained, arrivals.seconds, _START_PATIENCE) if unexplained else None

    def _confirmed(self, pause: _Pause | None, now: float) -> _Pause | None:
        """The waiters' readings lag. If the culprit has just moved or left, they may be free."""
        if not pause or not pause.needs_confirming:
            self._unconfirmed = None
            return pause
        if not self._unconfirmed or self._unconfirmed[0] != pause.finding.id:
            self._unconfirmed = (pause.finding.id, now)
        return pause._replace(seconds=min(pause.seconds, now - self._unconfirmed[1] + 1))

    def _in_knot(
        self,
        knot: Sequence[Party],
        readings: Mapping[int, RankReading],
        waits: Mapping[int, Wait],
        facts: AttemptFacts,
    ) -> _Pause | None:
        ranks = [rank for party in knot for rank in party.ranks]
        finding = deadlocks.finding(knot, waits, facts)
        seconds = min(waits[rank].seconds for rank in ranks)
        if finding.kind == "collective-hang" or any(party.is_vague for party in knot):
            # Calls that match and move data are only slow.
            seconds = min(seconds, *(_quiet_for(readings[rank]) + WAIT_AFTER for rank in ranks))
        is_sure = all(waits[rank].is_sure for rank in ranks)
        pause = self._of_job(finding, waits, seconds, _WARN_AFTER if is_sure else _UNSURE_AFTER)
        # One that has just begun the collective counts as present, and is about to finish it.
        is_news = any(has_just_moved(a) for r, a in facts.ranks.items() if r not in waits)
        return pause._replace(needs_confirming=is_news)

    def _held_up(
        self,
        ends: Sequence[int],
        waits: Mapping[int, Wait],
        parties: Sequence[Party],
        facts: AttemptFacts,
    ) -> _Pause:
        every = [Suspect(rank, facts.ranks[rank], conduct_of(facts.ranks[rank])) for rank in ends]
        # An idle rank may be waiting, in a way that we can't see, for one that works.
        suspects = next(
            found
            for manner in (Manner.HALTED, Manner.WORKING, Manner.IDLE)
            if (found := [suspect for suspect in every if suspect.conduct.manner is manner])
        )
        manner = suspects[0].conduct.manner
        finding = blockers.finding(suspects, waits, parties, facts)
        direct = [p for p in parties if any(suspect.rank in p.awaited for suspect in suspects)]
        waited = max((waits[r].seconds for p in direct for r in p.ranks), default=float("inf"))
        seconds = min(waited, *(suspect.conduct.seconds for suspect in suspects))
        is_news = all(has_just_moved(suspect.process) for suspect in suspects)
        if manner is Manner.HALTED:
            return _Pause(finding, seconds, needs_confirming=is_news)
        patience = _BUSY_AFTER if manner is Manner.WORKING else _WARN_AFTER
        if all(is_starting(s.process, (party.wait.stack for party in direct)) for s in suspects):
            patience = _START_PATIENCE
        elif not any(party.wait.is_sure for party in direct) and not all(
            suspect.process.reading and is_asleep(suspect.process.reading) for suspect in suspects
        ):
            patience = _UNSURE_AFTER
        if manner is Manner.WORKING:
            return self._of_job(finding, waits, seconds, patience)._replace(
                needs_confirming=is_news
            )
        usual = min(self._habits.usual(suspect.rank) for suspect in suspects)
        is_habit = all(self._habits.excuses(suspect.rank) for suspect in suspects)
        return _Pause(finding, seconds, patience, usual, is_habit)

    def _of_job(
        self, finding: Finding, waits: Mapping[int, Wait], seconds: float, patience: float
    ) -> _Pause:
        self._habits.dwell(_JOB, (finding.kind, own_places(grouped(waits)[0][1].stack)), seconds)
        usual, is_habit = self._habits.usual(_JOB), self._habits.excuses(_JOB)
        return _Pause(finding, seconds, patience, usual, is_habit)

    def _judge(self, pause: _Pause) -> Finding | None:
        if self._most_patience:
            pause = pause._replace(patience=min(pause.patience, self._most_patience))
        limit = self._error_after
        if limit is None:
            limit = max(_ERROR_AFTER, 4 * pause.usual, 2 * pause.patience)
        elif pause.patience > _WARN_AFTER:  # A short limit must not end a job that is starting.
            limit = max(limit, pause.patience)
        if kind_of(pause.finding.kind).is_hang and pause.seconds >= limit:
            return replace(pause.finding, severity="error")
        return pause.finding if pause.seconds >= pause.patience and not pause.is_habit else None

    def _steady(self, finding: Finding | None, now: float) -> Finding | None:
        """A busy rank's line and a straggler's figures change with every reading."""
        if finding and finding.severity == "info" and self._told:
            told, at = self._told
            is_same = (told.id, told.ranks) == (finding.id, finding.ranks)
            if is_same and now - at < _REWORD_AFTER:
                return told
        self._told = (finding, now) if finding else None
        return finding


def _quiet_for(reading: RankReading) -> float:
    return max(reading.quiet_for, reading.idle_for)
