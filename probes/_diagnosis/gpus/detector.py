"""The detector for GPUs: ranks that share one, other processes on it, faults and throttling."""

from __future__ import annotations

from collections.abc import Sequence

from ..._devices import Chose, Xid
from ..._findings import Finding
from ..._observations import NodeEvent, Started
from ..facts.attempt import AttemptFacts
from . import memory
from .binding_history import BindingHistory
from .device_index import BAD_INDEX, as_bad_index
from .health import Health
from .sharing import SharingCheck


class GpuDetector:
    name = "gpus"

    def __init__(self, facts: AttemptFacts) -> None:
        self._history = BindingHistory(facts)
        self._sharing = SharingCheck(self._history)
        self._health = Health(self._history)
        self._has_new_readings = False
        self._sharing_findings: list[Finding] = []

    def observe(self, facts: AttemptFacts, host: str, event: NodeEvent) -> None:
        if isinstance(event, Started) and event.rank is not None:  # It may be a restart.
            self._history.forget(event.rank)
        elif isinstance(event, Chose):
            self._history.record_choice(event.rank, event.use)
        elif isinstance(event, Xid):
            self._health.observe_xid(host, event.gpu, event.code)

    def update(self, facts: AttemptFacts, host: str, now: float) -> None:
        readings = facts.readings[host]
        if readings.gpus and readings is not self._history.readings.get(host):
            self._history.update(facts.nodes[host], readings)
            self._health.update(facts, host, now)
            self._has_new_readings = True

    def findings(self, facts: AttemptFacts, now: float) -> list[Finding]:
        # Who uses a GPU, and whether it is hot, is known only while its node sends readings.
        for host in self._history.readings.keys() - facts.readings.keys():
            self._history.forget_readings(host)
            self._health.forget_slowdowns(host)
            self._has_new_readings = True
        if self._has_new_readings:  # Not in `update`, because it looks at all the nodes.
            self._has_new_readings = False
            self._sharing.update(facts, now)
        sharing = (self._sharing.duplicate(facts), self._sharing.stray_context(facts, now))
        self._sharing_findings = [finding for finding in sharing if finding]
        others = (memory.occupied(facts, self._history), self._health.throttling(facts))
        return [*self._health.faults(facts), *self._sharing_findings, *filter(None, others)]

    def final(self, facts: AttemptFacts, now: float, known: Sequence[Finding]) -> list[Finding]:
        """What was wrong stays as it was last seen."""
        for host in facts.readings:  # The fault that ends a rank may show only afterwards.
            self.update(facts, host, now)
        kept = {finding.id: finding for finding in known}
        for finding in self.findings(facts, now):
            if finding.id not in kept or len(finding.ranks) >= len(kept[finding.id].ranks):
                kept[finding.id] = finding
        return list(kept.values())

    def enrich(self, facts: AttemptFacts, finding: Finding) -> Finding:
        if not facts.ranks.keys() >= set(finding.ranks):
            return finding
        if finding.kind in ("gpu-out-of-memory", memory.OCCUPIED):
            return memory.with_processes(finding, facts, self._history, self._sharing_findings)
        if finding.kind in ("user-exception", "cuda-error", BAD_INDEX):
            finding = as_bad_index(finding, facts, self._history)
        return self._health.with_xids(finding) if finding.kind == "cuda-error" else finding
