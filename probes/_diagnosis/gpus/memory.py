"""Who holds a GPU's memory: other processes on the job's GPUs, and all when it runs out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..._devices import GpuProcess, GpuReading
from ..._findings import Evidence, Finding, Fix, distinct_fixes, manual_fix
from ..._observations import NodeSetting
from ..._text import capitalised, count, name_ranks
from ..facts.attempt import AttemptFacts
from .binding_history import BindingHistory
from .bindings import Binding, all_gpus, earlier_pids
from .reassignment import fix_avoiding

OCCUPIED = "gpu-occupied"
# Shares of a GPU's memory. The larger is asked for where the process or the rank's GPU is unsure.
_NOTABLE_SHARE = 0.05
_LARGE_SHARE = 0.5
_MOST_PROCESSES = 5
_NAMED_GPU = re.compile(r"\bGPU (\d{1,3})\b")


@dataclass(frozen=True)
class _Occupancy:
    """The GPU or MIG instance of one rank."""

    binding: Binding
    total: int | None
    used: int | None
    processes: tuple[GpuProcess, ...]  # The largest first.
    foreign: tuple[GpuProcess, ...]  # Those that are proven not to be the job's.
    host_used: int | None  # If the memory is the host's.

    def is_share(self, memory: int | None, share: float) -> bool:
        if memory is None or not self.total:
            return share < _LARGE_SHARE
        return memory >= share * self.total

    def name(self, process: GpuProcess) -> str:
        if process.rank is not None:
            return f"rank {process.rank}"
        if process.is_ours:
            return f"pid {process.pid} of this job"
        if process not in self.foreign:
            return f"pid {process.pid} (unidentified; in a container it may be a rank)"
        if process.command is None:
            return f"pid {process.pid} (not of this job, and not visible from it)"
        return f"pid {process.pid} ({process.owner})"

    def share_of(self, process: GpuProcess) -> str:
        amount = "memory" if process.memory is None else _gib(process.memory)
        total = f" of {_gib(self.total)}" if self.total and process.memory is not None else ""
        return f"{self.name(process)} holds {amount}{total} on {self.binding.where}"

    def evidence(self) -> list[Evidence]:
        texts = [self.share_of(p) for p in self.processes[:_MOST_PROCESSES]]
        if not texts and self.used and self.total:
            texts = [f"{_gib(self.used)} of {_gib(self.total)} are in use; no process is listed"]
        if self.host_used and self.total:
            used = f"{_gib(self.host_used)} of {_gib(self.total)}"
            texts.append(f"The GPU shares the host's memory, of which {used} are in use")
        return [Evidence("gpu", None, self.binding.host, text) for text in texts]


def _gib(size: int) -> str:
    return f"{size / (1 << 30):.{0 if size >= 10 << 30 else 1}f} GiB"


def _occupancy(binding: Binding, gpu: GpuReading, history: BindingHistory) -> _Occupancy:
    processes = sorted(gpu.processes, key=lambda process: -(process.memory or 0))
    if binding.key.startswith("MIG-"):
        processes = [p for p in processes if p.instance == binding.key or p.rank == binding.rank]
    foreign = [p for p in processes if p.rank is None and not p.is_ours]
    if foreign:
        earlier = earlier_pids(history.node_of(binding.rank))
        foreign = [h for h in foreign if h.pid in earlier or _is_no_rank(binding, h, history)]
    part = next((instance for instance in gpu.instances if instance.uuid == binding.key), gpu)
    total, used = part.memory_total, part.memory_used
    return _Occupancy(binding, total, used, tuple(processes), tuple(foreign), gpu.host_memory_used)


def _is_no_rank(binding: Binding, process: GpuProcess, history: BindingHistory) -> bool:
    """A pid that matches no rank proves nothing, unless the ranks' own pids do match."""
    on_node = map(history.bindings.get, history.node_of(binding.rank).ranks)
    matched = [b and b.known_by == "pid" for b in on_node]
    if process.command is not None:
        return any(matched)
    in_other_container = any(
        s.key == binding.key and s.host != binding.host for s in history.bindings.values()
    )
    return all(matched) and not in_other_container


def occupied(facts: AttemptFacts, history: BindingHistory) -> Finding | None:
    crowded: list[tuple[_Occupancy, GpuProcess]] = []
    for host, readings in history.readings.items():
        gpus = {g.index: g for g in readings.gpus for p in g.processes if not p.is_ours}
        for rank in facts.nodes[host].ranks if gpus else ():
            binding = history.expected_binding(rank)
            if binding and binding.gpu in gpus:
                found = _occupancy(binding, gpus[binding.gpu], history)
                for process in found.foreign:
                    is_sure = rank in history.bindings and process.command is not None
                    if found.is_share(process.memory, _NOTABLE_SHARE if is_sure else _LARGE_SHARE):
                        crowded.append((found, process))
    if not crowded:
        return None
    first, process = crowded[0]
    bindings = [found.binding for found, _ in crowded]
    ranks = tuple(sorted({b.rank for b in bindings}))
    there = name_ranks(b.rank for b in bindings if b.key == first.binding.key)
    summary = f"{first.binding.where}, for {there}, is in use by {first.name(process)}"
    if more := len({b.key for b in bindings}) - 1:
        summary += f", and {count(more, 'more GPU')} {'is' if more == 1 else 'are'} too"
    is_sure = first.binding.rank in history.bindings and process.command is not None
    lines = (Evidence("gpu", None, found.binding.host, found.share_of(h)) for found, h in crowded)
    return Finding(
        id=OCCUPIED,
        kind=OCCUPIED,
        severity="warning",
        confidence="certain" if is_sure else "likely",
        ranks=ranks,
        hosts=facts.hosts_of(ranks),
        summary=capitalised(summary),
        evidence=tuple(dict.fromkeys(lines))[:8],
        fixes=_fixes_for_occupied(facts, history, crowded),
    )


def _fixes_for_occupied(
    facts: AttemptFacts, history: BindingHistory, crowded: Sequence[tuple[_Occupancy, GpuProcess]]
) -> tuple[Fix, ...]:
    first, process = crowded[0]
    advice = (
        f"Wait for {first.name(process)} on {first.binding.host} to end, or end it if it is yours "
        "(an earlier job may have left it); then retry."
    )
    by_hand = manual_fix("free-gpu", f"Free {first.binding.where}", advice)
    busy = {found.binding.key for found, _ in crowded} | _busy_elsewhere(facts, history)
    away = fix_avoiding(facts, history, busy, "use-free-gpus", "Use the GPUs that are free")
    return (by_hand, *away) if away and away[0].nproc_per_node else (*away, by_hand)


def _busy_elsewhere(facts: AttemptFacts, history: BindingHistory) -> set[str]:
    """The devices that the job doesn't use, and that are busy too."""
    own = {b.key for b in history.bindings.values()}
    keys = {
        p.instance or gpu.uuid or str(gpu.index)
        for node in facts.nodes.values()
        for gpu in _gpus_now(node, history)
        for p in gpu.processes
        if p.rank is None
        and not p.is_ours
        and (p.memory is None or p.memory >= _NOTABLE_SHARE * (gpu.memory_total or 0))
    }
    return keys - own


def _gpus_now(node: NodeSetting, history: BindingHistory) -> Sequence[GpuReading]:
    """A job may be over before its first reading."""
    if readings := history.readings.get(node.host):
        return readings.gpus
    return [
        GpuReading(gpu.index, gpu.uuid, memory_total=gpu.memory_total, processes=gpu.processes)
        for gpu in all_gpus(node)
    ]


def with_processes(
    finding: Finding, facts: AttemptFacts, history: BindingHistory, sharing: Iterable[Finding]
) -> Finding:
    """For a rank that ran out of memory, or was refused a GPU. `sharing` may have the fix."""
    places = [at for rank in finding.ranks if (at := _at_failure(finding, facts, history, rank))]
    if not places:
        return finding
    first, summary, fixes = places[0], finding.summary, finding.fixes
    crowded = [(p, h) for p in places for h in p.foreign if p.is_share(h.memory, _NOTABLE_SHARE)]
    peers = [p for p in first.processes if p.rank not in (None, first.binding.rank)]
    sizes = [p.memory for p in peers if p.memory is not None]
    if crowded:
        summary += f"; {crowded[0][0].share_of(crowded[0][1])}"
        fixes = (*_fixes_for_occupied(facts, history, crowded), *fixes)
    elif peers and first.is_share(sum(sizes) if sizes else None, _NOTABLE_SHARE):
        others = name_ranks(h.rank for h in peers if h.rank is not None)
        summary += f"; {first.binding.where} also holds {others}"
        fixes = (*(fix for placement in sharing for fix in placement.fixes), *fixes)
    shown = dict.fromkeys(item for found in places[:2] for item in found.evidence())
    evidence = (*finding.evidence, *shown)
    return replace(finding, summary=summary, evidence=evidence, fixes=distinct_fixes(*fixes))


def _at_failure(
    finding: Finding, facts: AttemptFacts, history: BindingHistory, rank: int
) -> _Occupancy | None:
    process = facts.ranks[rank]
    logged = [process.raised.message] if process.raised else []
    logged += [item.text for item in finding.evidence if item.rank == rank and item.source == "log"]
    named = _NAMED_GPU.search("\n".join(logged))
    binding = history.bindings.get(rank)
    # torch names the GPU, which need not be the rank's own.
    by_name = history.binding_at(rank, int(named[1])) if named else None
    if by_name and (not binding or by_name.gpu in binding.others):
        binding = by_name
    binding = binding or history.expected_binding(rank)
    if not binding:
        return None
    gpus = {gpu.index: gpu for gpu in _gpus_now(history.node_of(rank), history)}
    gpu = history.last_reading(binding) or gpus.get(binding.gpu)
    return _occupancy(binding, gpu, history) if gpu else None
