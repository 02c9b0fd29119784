"""Tells a node that has died from one that only ranktop can't reach, by asking another node."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ...probes._diagnosis.engine import Diagnosis
from .._spec.job import Job
from .node_session import NodeSession

_PROBE_EVERY = 5.0
_MOST_PROBED = 256
_TIMEOUT_IF_UNATTENDED = 60.0
_TIMEOUT_AFTER_OTHERS_END = 600.0


class Liveness:
    """A node that loses power closes no connection, and its peers wait until their timeout."""

    def __init__(self, sessions: Sequence[NodeSession], diagnosis: Diagnosis, job: Job) -> None:
        self._sessions = sessions
        self._diagnosis = diagnosis
        self._job = job
        self._probe_at = 0.0
        self._prober: NodeSession | None = None
        self._timing_since: float | None = None

    def _unreachable(self) -> list[NodeSession]:
        return [s for s in self._sessions if s.unreachable_since and not s.is_settled]

    def review(self) -> None:
        unreachable = self._unreachable()
        self._probe(unreachable)
        timeout = self._timeout(unreachable) if unreachable else None
        if timeout is None:
            self._timing_since = None
            return
        self._timing_since = self._timing_since or time.monotonic()
        if time.monotonic() >= self._timing_since + timeout:
            self.give_up(after=timeout)

    def _probe(self, unreachable: list[NodeSession]) -> None:
        prober = self._prober
        if prober and prober.silent_peers is not None:
            for session in unreachable:
                is_silent = session.node.facts.address in prober.silent_peers
                reason = f"neither {prober.host} nor ranktop reaches it" if is_silent else None
                self._diagnosis.observe_silence(session.host, reason)
            prober.silent_peers = None
        if unreachable and time.monotonic() >= self._probe_at:
            self._probe_at = time.monotonic() + _PROBE_EVERY
            addresses = [a for s in unreachable[:_MOST_PROBED] if (a := s.node.facts.address)]
            asked = (s for s in self._sessions if s.ask("probe", addresses=addresses))
            self._prober = next(asked, None)

    def _timeout(self, unreachable: list[NodeSession]) -> float | None:
        """None if there is no limit, because the network may recover and the job go on."""
        others = [s for s in self._sessions if s not in unreachable]
        are_silent = all(s.host in self._diagnosis.facts.silent for s in unreachable)
        if self._job.max_restarts or self._job.on_stall == "stop":
            states = {self._diagnosis.rank_state(rank) for s in others for rank in s.node.ranks}
            if are_silent or states == {"waiting"}:
                return self._job.stall_after or _TIMEOUT_IF_UNATTENDED
        if are_silent and all(session.is_settled for session in others):
            return self._job.stall_after or _TIMEOUT_AFTER_OTHERS_END
        return None

    def give_up(self, after: float = 0) -> None:
        for session in self._unreachable():
            if time.monotonic() >= (session.unreachable_since or 0) + after:
                session.lose("neither its peers nor ranktop reach it")
