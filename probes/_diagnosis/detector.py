"""What the engine asks of a detector. A detector does no I/O and reads no clock."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from .._findings import Finding
from .._observations import NodeEvent
from .facts.attempt import AttemptFacts


class Detector(Protocol):
    name: str  # The engine stores it in `Finding.detector`.

    def observe(self, facts: AttemptFacts, host: str, event: NodeEvent) -> None:
        """Takes each event of a node, before `facts` does."""

    def update(self, facts: AttemptFacts, host: str, now: float) -> None:
        """Called when `facts` has new readings from the host, until the attempt begins to end."""

    def findings(self, facts: AttemptFacts, now: float) -> list[Finding]:
        """All that is wrong now. A finding keeps its id, and is resolved once it is left out."""

    def final(self, facts: AttemptFacts, now: float, known: Sequence[Finding]) -> list[Finding]:
        """Replaces `findings` once the attempt begins to end.

        `known` are this detector's open findings, which an earlier supervisor may have raised.
        """

    def enrich(self, facts: AttemptFacts, finding: Finding) -> Finding:
        """Adds what this detector knows to a finding that it did not raise."""
