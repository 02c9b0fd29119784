"""All that is known of an attempt, as the detectors read it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from msgspec.structs import replace

from ..._findings import AllocationEnd, Evidence
from ..._observations import (
    Counts,
    Exited,
    NodeSetting,
    OldStore,
    Pause,
    Progress,
    Raised,
    RankReading,
    Readings,
    Started,
)
from ..._text import name_ranks, name_some, one_line
from ..rules import LogRule, Role
from ..rules.scan import LogMatch, Place, Scanner, scanner

_MATCHES_PER_RULE = 3
_WRITES_KEPT = 64
_QUOTED = 500
_ALIKE = 24  # Lines that end in this many equal letters count as one, whatever their prefixes.

_T = TypeVar("_T")


@dataclass
class Process:
    """A rank. With `rank` None, a node's launcher, or a process that a log doesn't number."""

    rank: int | None
    host: str  # Empty where a saved log doesn't show it.
    is_unnumbered: bool = False
    is_script: bool = False  # The user's sbatch script, in a launcher's place.
    started: Started | None = None
    raised: Raised | None = None
    exited: Exited | None = None
    reading: RankReading | None = None
    last_counts: Counts | None = None
    readings_without_hook: int = 0
    hook_seen: bool = False
    matches: list[LogMatch] = field(default_factory=list)
    old_store: OldStore | None = None
    has_communicated: bool = False  # A collective of its own is known to have finished.
    writing: tuple[str, ...] = ()  # The files that it had open for writing in its last readings.
    at_failure: Progress | None = None  # Where it was when the first rank failed.

    @property
    def is_running(self) -> bool:
        return self.started is not None and self.exited is None

    @property
    def progress(self) -> Progress | None:
        """What its hook last reported."""
        return self.reading.progress if self.reading else None

    @property
    def counts(self) -> Counts | None:
        """None unless they are up to date, which those of a moving rank's heartbeat are not."""
        last, progress = self.last_counts, self.progress
        if last and (self.exited or self.raised or not progress or progress.is_leaving):
            return last
        counts = progress.counts if progress else None
        return counts if counts and counts.new_groups is not None else None

    @property
    def has_joined(self) -> bool:
        return bool(self.progress and self.progress.groups)

    def take(self, reading: RankReading, has_failure: bool) -> None:
        """What it wrote when a rank failed is kept, although it may since have finished."""
        before = self.writing if has_failure or not self.reading else self.reading.writes
        self.reading = reading
        writing = before + reading.writes
        self.writing = writing and tuple(dict.fromkeys(writing))[:_WRITES_KEPT]
        progress = reading.progress
        # A stack comes only after a pause, and a rank that is ending has no counts.
        is_settled = has_failure and self.at_failure and self.at_failure.stack
        for group in progress.groups if progress and not is_settled else ():
            if group.count is not None:
                self.at_failure = progress
                break
        if progress and progress.groups and not progress.silent_for:
            self.has_communicated |= not progress.is_first
        elif progress and any(frame.function == "init_process_group" for frame in progress.stack):
            self.has_communicated = False

    def note(self, match: LogMatch) -> None:
        """Keeps the first matches of each rule, and the latest."""
        alike = [known for known in self.matches if known.rule is match.rule]
        if match not in alike:
            if len(alike) >= _MATCHES_PER_RULE:
                self.matches.remove(alike[-1])
            self.matches.append(match)

    def evidence(self, source: str, text: str, place: Place | None = None) -> Evidence:
        file, line = place or (None, None)
        return Evidence(source, self.rank, self.host or None, text, file, line)

    def quote(self, match: LogMatch) -> Evidence:
        return self.evidence("log", one_line(match.line, _QUOTED), match.place)


class AttemptFacts:
    def __init__(self, nodes: Sequence[NodeSetting], site_rules: Iterable[LogRule] = ()) -> None:
        self._site_rules = site_rules
        self.nodes = {node.host: node for node in nodes}
        self.ranks = {rank: Process(rank, node.host) for node in nodes for rank in node.ranks}
        self.has_lost_keeper = False
        self.launchers = {node.host: Process(None, node.host) for node in nodes}
        self.unnumbered: list[Process] = []
        self.readings: dict[str, Readings] = {}
        self.unread: dict[str, str] = {}  # Connected nodes that send no readings, and why.
        self.stopping_at: dict[str, float] = {}
        self.lost: dict[str, str] = {}  # Nodes that are gone for good, and why.
        self.silent: dict[str, str] = {}  # Nodes that may yet come back, and why.
        self.allocation_end: AllocationEnd | None = None
        self.stopped_by_user = False
        self.ended = False
        self.has_failure = False  # A process has failed, and not because of a stop.
        self.first_error: LogMatch | None = None  # The known message with which the first did.
        # Detectors keep these up to date, and each rank's state shows them.
        self.stalled: set[int] = set()
        self.waiting: set[int] = set()
        self.connecting: set[int] = set()
        self.got_further = False  # A saved log goes on well past NCCL's start.

    @cached_property
    def scanner(self) -> Scanner:
        return scanner(tuple(self._site_rules))

    @property
    def processes(self) -> tuple[Process, ...]:
        return (*self.ranks.values(), *self.launchers.values(), *self.unnumbered)

    @property
    def is_stopping(self) -> bool:
        return self.stopped_by_user or bool(self.stopping_at)

    @property
    def paused(self) -> list[tuple[Process, Pause]]:
        """Those at pdb's prompt, by rank."""
        pauses = ((host, pause) for host, own in self.readings.items() for pause in own.pauses)
        found = [(self.process(host, pause.rank), pause) for host, pause in pauses]
        return sorted(found, key=lambda pair: (pair[0].rank or 0, pair[0].host))

    def process(self, host: str, rank: int | None) -> Process:
        return self.launchers[host] if rank is None else self.ranks[rank]

    def add_rank(self, host: str, rank: int, in_turn: bool = False) -> bool:
        """False if the rank runs on another node, or has run there and may not move `in_turn`."""
        known = self.ranks.get(rank)
        if known and known.started and (known.host == host or known.is_running or not in_turn):
            return known.host == host
        self.ranks[rank] = Process(rank, host)
        for name, node in self.nodes.items():
            ranks = tuple(r for r, process in sorted(self.ranks.items()) if process.host == name)
            self.nodes[name] = replace(node, ranks=ranks)
        return True

    def hosts_of(self, ranks: Iterable[int]) -> tuple[str, ...]:
        known = (self.ranks[rank].host for rank in sorted(ranks) if rank in self.ranks)
        return tuple(dict.fromkeys(filter(None, known)))

    def matches(self, kind: str | None, *roles: Role) -> list[tuple[Process, LogMatch]]:
        return [
            (p, match)
            for p in self.processes
            for match in p.matches
            if match.rule.role in roles and kind in (None, match.rule.kind)
        ]

    def said(self, *rules: str) -> list[tuple[Process, LogMatch]]:
        return [(p, m) for p in self.processes for m in p.matches if m.rule.name in rules]


def quote(matches: Iterable[tuple[Process, LogMatch]], most: int = 3) -> tuple[Evidence, ...]:
    """Log lines as evidence, one for each distinct message."""
    distinct: dict[str, Evidence] = {}
    for process, match in matches:
        said = "".join(filter(str.isalpha, match.line[-_QUOTED:]))[-_ALIKE:]
        if said not in distinct and len(distinct) < most:
            distinct[said] = process.quote(match)
    return tuple(distinct.values())


def group_by(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    """The items that have the same key, in the order in which each key first appears."""
    groups: dict[Hashable, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def ranks_of(processes: Iterable[Process]) -> tuple[int, ...]:
    return tuple(sorted({p.rank for p in processes if p.rank is not None}))


def who(processes: Sequence[Process]) -> str:
    """Names the processes, as in "ranks 0-3 on n1"."""
    hosts = name_some(p.host for p in processes if p.host)
    if ranks := ranks_of(processes):
        hosts = name_some(a.host for a in processes if a.host and a.rank is not None)
        name = name_ranks(ranks)
    else:
        name = "processes" if ", " in hosts else "a process"
        name = name if processes[0].is_unnumbered else "the launcher"
        name = "the script" if processes[0].is_script else name
    return f"{name} on {hosts}" if hosts else name
