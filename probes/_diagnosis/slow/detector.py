"""Looks at the ranks' counters every few seconds, for the findings of a job that is slow."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ..._findings import Finding
from ..._observations import NodeEvent, RankReading, Readings, Started
from ..._timing import Timing
from ..facts.attempt import AttemptFacts
from ..gpus.bindings import locate
from . import losses, straggling, wording
from .pace import LEAST_INTERVALS, WINDOW, Pace, Use, lasting
from .slowdown import Slowdown

_EVERY, _EVERY_IF_LARGE = 5.0, 12.0  # A large job's counters come every 10 s.
_LARGE_JOB = 256
_REWORD_AT, _SETTLED = 0.15, 0.04  # Of the figure that a finding gives.


class SpeedDetector:
    name = "speed"

    def __init__(self) -> None:
        self._paces: dict[int, Pace] = {}
        # For each GPU: its idle percent added up, and its readings. For each rank: those last used.
        self._idle: defaultdict[tuple[str, int], list[int]] = defaultdict(lambda: [0, 0])
        self._idle_before: dict[int, list[int]] = {}
        self._throttled: dict[int, Sequence[str]] = {}
        self._slowdown = Slowdown()
        self._gc_pauses: deque[tuple[float, float]] = deque(maxlen=WINDOW)
        self._gc_until: Timing | None = None
        self._found: dict[str, tuple[Finding, float]] = {}  # By part, with its figure.
        self._figures: dict[str, float] = {}  # At the last look.
        self._causes: dict[tuple[int, ...], tuple[straggling.Cause | None, float]] = {}
        self._due = 0.0

    def observe(self, facts: AttemptFacts, host: str, event: NodeEvent) -> None:
        if isinstance(event, Started) and event.rank in self._paces:  # It may be another program.
            self._paces, self._slowdown, self._gc_until = {}, Slowdown(), None

    def update(self, facts: AttemptFacts, host: str, now: float) -> None:
        for gpu in facts.readings[host].gpus:
            if gpu.utilization is not None:
                idle = self._idle[host, gpu.index]
                idle[0] += 100 - gpu.utilization
                idle[1] += 1

    def findings(self, facts: AttemptFacts, now: float) -> list[Finding]:
        if now >= self._due and facts.readings:
            self._due = now + (_EVERY_IF_LARGE if len(facts.ranks) > _LARGE_JOB else _EVERY)
            moved = [
                p for host, own in facts.readings.items() for p in self._take(facts, host, own)
            ]
            if moved:
                self._slowdown.add(moved, frozenset(self._throttled))
                self._add_gc_pauses(facts)
                self._judge({rank: process.host for rank, process in facts.ranks.items()})
        return [finding for finding, _ in self._found.values()]

    def final(self, facts: AttemptFacts, now: float, known: Sequence[Finding]) -> list[Finding]:
        return list(known)

    def enrich(self, facts: AttemptFacts, finding: Finding) -> Finding:
        if finding.kind != "straggler" or not finding.ranks:
            return finding
        cause, at = self._causes.get(finding.ranks, (None, None))
        if at != self._due:
            new = straggling.cause(finding.ranks, self._paces, self._throttled)
            cause = cause if cause and new and cause.name == new.name else new
            self._causes = {finding.ranks: (cause, self._due)}
        if not cause:
            return finding
        return replace(finding, summary=f"{finding.summary}. {cause.sentence}", fixes=cause.fixes)

    def _take(self, facts: AttemptFacts, host: str, readings: Readings) -> list[Pace]:
        """Returns the ranks that have a new interval."""
        timed = [(r, r.progress.timing) for r in readings.ranks if r.progress and r.progress.timing]
        if not timed:
            return []
        placed = {r.rank: r.gpus[0] for r in readings.ranks if r.gpus}
        if readings.gpus and len(placed) < len(readings.ranks):
            placed |= {rank: b.gpu for rank, b in locate(facts.nodes[host], readings).items()}
        throttled = {gpu.index: gpu.throttled for gpu in readings.gpus}
        uses, moved = _uses(timed), []
        for reading, timing in timed:
            rank, pace = reading.rank, self._paces.get(reading.rank)
            self._throttled.pop(rank, None)
            if reasons := throttled.get(placed.get(rank, -1)):
                self._throttled[rank] = reasons
            if not pace or timing.seconds < pace.timing.seconds:
                self._paces[rank] = Pace(timing)
            elif pace.is_due(timing):
                pace.add(timing, uses[_cores_of(timing)], self._idle_of(host, reading, placed))
                moved.append(pace)
        return moved

    def _idle_of(self, host: str, reading: RankReading, placed: Mapping[int, int]) -> float | None:
        """A GPU whose load is unknown counts as busy, so that nothing is claimed."""
        if reading.rank not in placed:
            backend = reading.progress and reading.progress.backend
            return 0 if reading.devices.cuda_started or backend == "nccl" else None
        new, old = self._idle[host, placed[reading.rank]], self._idle_before.get(reading.rank)
        self._idle_before[reading.rank] = list(new)
        idle, count = (new[0] - old[0], new[1] - old[1]) if old else new
        return min(1, max(0, idle / count / 100)) if count > 0 else 0

    def _add_gc_pauses(self, facts: AttemptFacts) -> None:
        """Ranks that keep step all wait for the longest collection of each step."""
        paces = [pace for rank, pace in self._paces.items() if facts.ranks[rank].has_joined]
        timings = [pace.timing for pace in paces]
        old, new = self._gc_until, min(timings, key=lambda timing: timing.steps, default=None)
        self._gc_until = new
        if old and new and new.seconds > old.seconds:
            longest: dict[int, float] = {}
            for pace in paces:
                last = pace.intervals[-1] if pace.intervals else None
                lost = min(1, last.gpu_idle / last.gc) if last and last.gc > 0 else 1
                for step, seconds in pace.timing.gc_pauses:
                    if old.steps < step <= new.steps:
                        longest[step] = max(seconds * lost, longest.get(step, 0))
            self._gc_pauses.append((sum(longest.values()), new.seconds - old.seconds))

    def _judge(self, hosts: Mapping[int, str]) -> None:
        in_gc = lasting(self._gc_pauses) if len(self._gc_pauses) >= LEAST_INTERVALS else 0
        found = {
            loss.part: (wording.finding(loss, hosts), loss.share)
            for loss in losses.find(self._paces, self._found, in_gc)
        }
        if slowdown := self._slowdown.finding(self._paces, hosts):
            found["slowdown"] = (slowdown, self._slowdown.level)
        last, self._figures = self._figures, {part: figure for part, (_, figure) in found.items()}
        for part, (finding, figure) in found.items():
            known, before = self._found.get(part, (finding, figure))
            is_same = (known.ranks, known.fixes[0].id) == (finding.ranks, finding.fixes[0].id)
            # Or a loss that has ended would be left on record with its last, small share.
            is_settled = abs(figure - last.get(part, figure)) < _SETTLED * figure
            if is_same and (abs(figure - before) < _REWORD_AT * before or not is_settled):
                found[part] = (known, before)
        self._found = found


def _cores_of(timing: Timing) -> tuple[int, int]:
    return (timing.cores.first, timing.cores.allowed) if timing.cores else (0, 0)


def _uses(timed: Sequence[tuple[RankReading, Timing]]) -> dict[tuple[int, int], Use]:
    """For each set of cores that a node's ranks have."""
    used = defaultdict(list)
    for reading, timing in timed:
        used[_cores_of(timing)].append((reading.cpu or 0) / 100)
    on_node = sum(map(sum, used.values()))
    return {cores: Use(len(own), sum(own), len(timed), on_node) for cores, own in used.items()}
