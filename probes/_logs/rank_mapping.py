"""Works out the rank and the host behind each speaker, from all that a run's log shows."""

from __future__ import annotations

from collections.abc import Sequence

from .._diagnosis.failures import signals
from .._diagnosis.rules import Role
from .prefixes import Speaker
from .segment import Remark

_GIVEN_TO_ALL = 8  # Later errors only repeat these, and one rank is enough for each.


def _short(host: str) -> str:
    return host if host.replace(".", "").isdigit() else host.partition(".")[0]


def _is_row(remark: Remark) -> bool:
    return remark.role is Role.ENDING and None not in (remark.speaker.rank, remark.speaker.local)


def _is_launchers(remark: Remark) -> bool:
    stack = remark.exception.stack if remark.exception else ()
    return any("/elastic/agent/" in f.file or "/elastic/rendezvous/" in f.file for f in stack)


class Numbering:
    def __init__(self, remarks: Sequence[Remark]) -> None:
        self._rows = [remark.speaker for remark in remarks if _is_row(remark)]
        self._by_pid: dict[int | None, dict[str, int]] = {}
        self._by_local: dict[int | None, dict[str, int]] = {}
        self._hosts: dict[int, str] = {}
        inits = [r for r in remarks if r.match and r.match.rule.name == "nccl-init"]
        # A rank's number in a communicator is its own only in the one that holds them all.
        largest = max((r.match.number("size") or 0 for r in inits if r.match), default=0)
        for remark in inits:
            if remark.match and remark.match.number("size") == largest > 1:
                self._learn(remark.speaker._replace(rank=remark.match.number("member")))
        for speaker in (*(remark.speaker for remark in remarks), *self._rows):
            self._learn(speaker)
        self._is_nested = any(
            r.speaker.local is not None or (r.match and r.match.rule.name == "job-began")
            for r in remarks
        )
        self._is_one_node = len({_short(r.speaker.host) for r in remarks} - {""}) <= 1

    def _learn(self, speaker: Speaker) -> None:
        if speaker.rank is not None:
            host = _short(speaker.host)
            self._by_pid.setdefault(speaker.pid, {})[host] = speaker.rank
            self._by_local.setdefault(speaker.local, {})[host] = speaker.rank
            if host:
                self._hosts[speaker.rank] = host

    def rank(self, speaker: Speaker) -> int | None:
        if speaker.rank is not None:
            return speaker.rank
        host = _short(speaker.host)
        by_pid = self._by_pid.get(speaker.pid, {}) if speaker.pid is not None else {}
        by_local = self._by_local.get(speaker.local, {}) if speaker.local is not None else {}
        for known, is_unique in ((by_pid, True), (by_local, self._is_one_node)):
            if host in known or (len(known) == 1 and is_unique):
                return known.get(host, next(iter(known.values())))
        if speaker.task is not None and not self._is_nested:
            return speaker.task
        return speaker.spawned if self._is_one_node else None

    def host(self, speaker: Speaker) -> str:
        rank = self.rank(speaker)
        return self._hosts.get(rank, "") if rank in self._hosts else _short(speaker.host)


def failed_ranks(remarks: Sequence[Remark], numbering: Numbering) -> dict[Remark, list[Speaker]]:
    """Gives an unsigned error to the ranks that the launcher says failed.

    Its "Root Cause" is only the first that it noticed, so that holds only where the unsigned
    errors all say the same.
    """
    unsigned = [
        remark
        for remark in remarks
        if remark.role is not Role.ENDING
        and numbering.rank(remark.speaker) is None
        and not _is_launchers(remark)
    ]
    signed = {numbering.rank(r.speaker) for r in remarks if r.role is not Role.ENDING}
    given: dict[Remark, list[Speaker]] = {}
    failed = [
        remark.speaker
        for remark in remarks
        if _is_row(remark)
        and remark.match
        and signals.named_in(remark.match) in (None, "SIGABRT")
        and remark.speaker.rank not in signed
    ]
    rows_of: dict[str, list[Speaker]] = {}
    for row in failed:
        rows_of.setdefault(_short(row.host), []).append(row)
    by_host: dict[str, list[Remark]] = {}
    for remark in unsigned:
        by_host.setdefault(remark.speaker.host, []).append(remark)
    is_one_node = len(rows_of) == len(by_host) == 1
    for host, own in by_host.items():
        telling = [remark for remark in own if remark.role is not Role.SYMPTOM] or own
        said = {
            remark.match.rule.kind if remark.match else remark.exception and remark.exception.name
            for remark in telling
        }
        # The table has its root cause last.
        rows = (failed if is_one_node else rows_of.get(_short(host), []))[::-1]
        if len(said) == 1 and rows:
            nameless = (remark for remark in own if remark.speaker.pid is None)
            given |= {r: rows if n < _GIVEN_TO_ALL else rows[:1] for n, r in enumerate(nameless)}
    return given
