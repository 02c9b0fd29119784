"""What the GPUs' readings show to be wrong."""

from __future__ import annotations

from collections.abc import Sequence

from ..._devices import Chose, Xid
from ..._findings import Finding
from ..._observations import NodeEvent, Started
from ..facts.attempt import AttemptFacts
from . import memory
from .binding_history import Whereabouts
from .device_index import BAD_INDEX, as_bad_index
from .health import Health
from .memory import OCCUPIED
from .sharing import Placement


class Devices:
    def __init__(self) -> None:
        self._whereabouts = Whereabouts()
        self._placement = Placement(self._whereabouts)
        self._health = Health(self._whereabouts)
        self._has_news = False
        self._misplaced: list[Finding] = []

    def observe(self, facts: AttemptFacts, host: str, event: NodeEvent) -> None:
        if isinstance(event, Started) and event.rank is not None:  # It may be starting anew.
            self._whereabouts.forget(event.rank)
        elif isinstance(event, Chose):
            self._whereabouts.hear(event.rank, event.use)
        elif isinstance(event, Xid):
            self._health.observe_xid(host, event.gpu, event.code)

    def update(self, facts: AttemptFacts, now: float) -> None:
        """After each node's readings, until the attempt begins to end."""
        hosts = self._whereabouts.update(facts)
        for host in hosts:
            self._health.update(facts, host, now)
        self._has_news |= bool(hosts)

    def findings(self, facts: AttemptFacts, now: float) -> list[Finding]:
        self._forget_old_readings(facts)
        if self._has_news:  # Not with each node's reading, as it looks at all the nodes.
            self._has_news = False
            self._placement.update(facts, now)
        misplaced = (self._placement.duplicate(facts), self._placement.stray_context(facts, now))
        self._misplaced = [finding for finding in misplaced if finding]
        found = (
            *self._health.faults(facts),
            *self._misplaced,
            memory.occupied(facts, self._whereabouts),
            self._health.throttling(facts),
        )
        return [finding for finding in found if finding]

    def _forget_old_readings(self, facts: AttemptFacts) -> None:
        """Who holds a GPU, and whether it is hot, is known only while its node is read."""
        for host in self._whereabouts.readings.keys() - facts.readings.keys():
            del self._whereabouts.readings[host]
            self._whereabouts.present[host] = {}
            self._health.forget_slowdowns(host)
            self._has_news = True

    def last_findings(
        self, facts: AttemptFacts, now: float, known: Sequence[Finding]
    ) -> list[Finding]:
        """What was wrong stays as last seen, also for a supervisor that never saw the readings."""
        self.update(facts, now)  # The fault that ends a rank may show only afterwards.
        kept = {finding.id: finding for finding in known if _is_ours(finding)}
        for finding in self.findings(facts, now):
            if finding.id not in kept or len(finding.ranks) >= len(kept[finding.id].ranks):
                kept[finding.id] = finding
        return list(kept.values())

    def enrich(self, finding: Finding, facts: AttemptFacts) -> Finding:
        """Adds what the readings know to a finding that came from a log or a death."""
        if _is_ours(finding) or not facts.ranks.keys() >= set(finding.ranks):
            return finding
        if finding.kind in ("gpu-out-of-memory", OCCUPIED):
            return memory.with_holders(finding, facts, self._whereabouts, self._misplaced)
        if finding.kind in ("user-exception", "cuda-error", BAD_INDEX):
            finding = as_bad_index(finding, facts, self._whereabouts)
        return self._health.with_xids(finding, facts) if finding.kind == "cuda-error" else finding


def _is_ours(finding: Finding) -> bool:
    return finding.detector == "gpus"
