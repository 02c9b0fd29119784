"""Works out the rank and the host behind each source, from all that a run's log shows."""

from __future__ import annotations

from collections.abc import Sequence

from .._diagnosis.failures import signals
from .._diagnosis.rules import Role
from .prefixes import Source
from .segment import Entry

_GIVEN_TO_ALL = 8  # Later errors only repeat these, and one rank is enough for each.


def _short(host: str) -> str:
    return host if host.replace(".", "").isdigit() else host.partition(".")[0]


def _is_row(entry: Entry) -> bool:
    return entry.role is Role.ENDING and None not in (entry.source.rank, entry.source.local)


def _is_launchers(entry: Entry) -> bool:
    stack = entry.exception.stack if entry.exception else ()
    return any("/elastic/agent/" in f.file or "/elastic/rendezvous/" in f.file for f in stack)


class RankMapping:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._by_pid: dict[int | None, dict[str, int]] = {}
        self._by_local: dict[int | None, dict[str, int]] = {}
        self._hosts: dict[int, str] = {}
        inits = [(e.source, e.match) for e in entries if e.match and e.is_of("nccl-init")]
        # A rank's number in a communicator is its own only in the one that holds them all.
        largest = max((match.number("size") or 0 for _, match in inits), default=0)
        for source, match in inits:
            if match.number("size") == largest > 1:
                self._learn(source._replace(rank=match.number("member")))
        for entry in sorted(entries, key=_is_row):  # A launcher's table has the last word.
            self._learn(entry.source)
        self._is_nested = any(e.source.local is not None or e.is_of("job-began") for e in entries)
        self._is_one_node = len({_short(r.source.host) for r in entries} - {""}) <= 1

    def _learn(self, source: Source) -> None:
        if source.rank is not None:
            host = _short(source.host)
            self._by_pid.setdefault(source.pid, {})[host] = source.rank
            self._by_local.setdefault(source.local, {})[host] = source.rank
            if host:
                self._hosts[source.rank] = host

    def rank(self, source: Source) -> int | None:
        if source.rank is not None:
            return source.rank
        host = _short(source.host)
        by_pid = self._by_pid.get(source.pid, {}) if source.pid is not None else {}
        by_local = self._by_local.get(source.local, {}) if source.local is not None else {}
        for known, is_unique in ((by_pid, True), (by_local, self._is_one_node)):
            if host in known or (len(known) == 1 and is_unique):
                return known.get(host, next(iter(known.values())))
        if source.task is not None and not self._is_nested:
            return source.task
        return source.spawned if self._is_one_node else None

    def host(self, source: Source) -> str:
        rank = self.rank(source)
        return self._hosts.get(rank, "") if rank in self._hosts else _short(source.host)


def failed_ranks(entries: Sequence[Entry], mapping: RankMapping) -> dict[Entry, list[Source]]:
    """Attributes an error without a rank to the ranks that the launcher says failed.

    Its "Root Cause" is only the first that it noticed, so that holds only where the unattributed
    errors all say the same.
    """
    unattributed = [
        entry
        for entry in entries
        if entry.role is not Role.ENDING
        and mapping.rank(entry.source) is None
        and not _is_launchers(entry)
    ]
    attributed = {mapping.rank(r.source) for r in entries if r.role is not Role.ENDING}
    given: dict[Entry, list[Source]] = {}
    failed = [
        entry.source
        for entry in entries
        if _is_row(entry)
        and entry.match
        and signals.named_in(entry.match) in (None, "SIGABRT")
        and entry.source.rank not in attributed
    ]
    rows_of: dict[str, list[Source]] = {}
    for row in failed:
        rows_of.setdefault(_short(row.host), []).append(row)
    by_host: dict[str, list[Entry]] = {}
    for entry in unattributed:
        by_host.setdefault(entry.source.host, []).append(entry)
    is_one_node = len(rows_of) == len(by_host) == 1
    for host, own in by_host.items():
        specific = [entry for entry in own if entry.role is not Role.SYMPTOM] or own
        said = {
            entry.match.rule.kind if entry.match else entry.exception and entry.exception.name
            for entry in specific
        }
        # The table has its root cause last.
        rows = (failed if is_one_node else rows_of.get(_short(host), []))[::-1]
        if len(said) == 1 and rows:
            nameless = (entry for entry in own if entry.source.pid is None)
            given |= {r: rows if n < _GIVEN_TO_ALL else rows[:1] for n, r in enumerate(nameless)}
    return given
