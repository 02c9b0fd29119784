"""Tells a node that has died from one that only ranktop can't reach, by asking another node."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ...probes._diagnosis.engine import Diagnosis
from .._spec.job import Job
from .node_session import NodeSession

_KNOCK_EVERY = 5.0
_MOST_KNOCKS = 256
_PATIENCE_IF_UNATTENDED = 60.0
_PATIENCE_FOR_THE_LAST = 600.0


class Silences:
    """A node that loses power closes no connection, and its peers wait until their timeout."""

    def __init__(self, sessions: Sequence[NodeSession], diagnosis: Diagnosis, job: Job) -> None:
        self._sessions = sessions
        self._diagnosis = diagnosis
        self._job = job
        self._knock_at = 0.0
        self._witness: NodeSession | None = None
        self._hopeless_since: float | None = None

    def _away(self) -> list[NodeSession]:
        return [s for s in self._sessions if s.unreachable_since and not s.is_settled]

    def review(self) -> None:
        away = self._away()
        self._hear_witness(away)
        patience = self._patience(away) if away else None
        if patience is None:
            self._hopeless_since = None
            return
        self._hopeless_since = self._hopeless_since or time.monotonic()
        if time.monotonic() >= self._hopeless_since + patience:
            self.give_up(after=patience)

    def _hear_witness(self, away: list[NodeSession]) -> None:
        witness = self._witness
        if witness and witness.silent_peers is not None:
            for session in away:
                is_silent = session.node.facts.address in witness.silent_peers
                reason = f"neither {witness.host} nor ranktop reaches it" if is_silent else None
                self._diagnosis.observe_silence(session.host, reason)
            witness.silent_peers = None
        if away and time.monotonic() >= self._knock_at:
            self._knock_at = time.monotonic() + _KNOCK_EVERY
            addresses = [a for s in away[:_MOST_KNOCKS] if (a := s.node.facts.address)]
            asked = (s for s in self._sessions if s.ask("knock", addresses=addresses))
            self._witness = next(asked, None)

    def _patience(self, away: list[NodeSession]) -> float | None:
        """None while they are waited for without end: the network may mend, and the job go on."""
        here = [s for s in self._sessions if s not in away]
        are_silent = all(s.host in self._diagnosis.facts.silent for s in away)
        if self._job.max_restarts or self._job.on_stall == "stop":
            states = {self._diagnosis.rank_state(rank) for s in here for rank in s.node.ranks}
            if are_silent or states == {"waiting"}:
                return self._job.stall_after or _PATIENCE_IF_UNATTENDED
        if are_silent and all(session.is_settled for session in here):
            return self._job.stall_after or _PATIENCE_FOR_THE_LAST
        return None

    def give_up(self, after: float = 0) -> None:
        for session in self._away():
            if time.monotonic() >= (session.unreachable_since or 0) + after:
                session.lose("neither its peers nor ranktop reach it")
