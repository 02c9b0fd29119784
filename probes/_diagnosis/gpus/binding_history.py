"""Which GPU each rank was bound to. It is kept after the rank and its readings have ended."""

from __future__ import annotations

from collections.abc import Iterable

from ..._devices import DeviceUse, GpuReading
from ..._observations import NodeSetting, Readings
from .bindings import Binding, binding_at, chosen_binding, locate, visible_to


class BindingHistory:
    def __init__(self) -> None:
        self.bindings: dict[int, Binding] = {}  # Where each rank was last found.
        self.present: dict[
            str, dict[int, Binding]
        ] = {}  # By host: those found in its last reading.
        self.readings: dict[str, Readings] = {}
        self.on_nccl: set[int] = set()
        self._uses: dict[int, DeviceUse] = {}
        self._last_alive: dict[int, Readings] = {}

    def forget(self, rank: int) -> None:
        if binding := self.bindings.pop(rank, None):
            self.present[binding.host].pop(rank, None)
        self._uses.pop(rank, None)
        self._last_alive.pop(rank, None)

    def record_use(self, rank: int, use: DeviceUse) -> None:
        """A rank's children have hooks too. Only a reading can tell which process is the rank."""
        known = self.use(rank)
        if known.pid in (None, use.pid) and use.revision >= known.revision:
            self._uses[rank] = use

    def update(self, node: NodeSetting, readings: Readings) -> None:
        self.readings[node.host] = readings
        self.present[node.host] = bindings = locate(node, readings)
        self.bindings |= bindings
        for reading in readings.ranks:
            rank, use = reading.rank, reading.devices
            if use.pid and use.pid != self.use(rank).pid:
                self._uses[rank] = use
            self.record_use(rank, use)
            if rank in bindings or rank not in self.bindings:
                self._last_alive[rank] = readings
            if reading.progress and "nccl" in (reading.progress.backend or ""):
                self.on_nccl.add(rank)

    def use(self, rank: int) -> DeviceUse:
        return self._uses.get(rank) or DeviceUse()

    def likely_binding(self, node: NodeSetting, rank: int) -> Binding | None:
        """For a rank that is known to be on some GPU."""
        return self.bindings.get(rank) or chosen_binding(node, rank, self.use(rank))

    def expected_binding(self, node: NodeSetting, rank: int) -> Binding | None:
        """If nothing else is known, it is the GPU of the rank's local rank."""
        by_local_rank = binding_at(node, rank, self.use(rank), node.ranks.index(rank))
        return self.likely_binding(node, rank) or by_local_rank

    def ranks_on(self, node: NodeSetting, gpu: int) -> tuple[int, ...]:
        bindings = filter(None, (self.expected_binding(node, rank) for rank in node.ranks))
        return tuple(b.rank for b in bindings if gpu == b.gpu)

    def cuda_index(self, node: NodeSetting, binding: Binding) -> int:
        """The number by which the rank knows its GPU."""
        indices = [gpu.index for gpu in visible_to(node, binding.rank, self.use(binding.rank))]
        return indices.index(binding.gpu) if binding.gpu in indices else 0

    def last_reading(self, binding: Binding) -> GpuReading | None:
        """The last reading of the rank's GPU while the rank still used it."""
        readings = self._last_alive.get(binding.rank) or self.readings.get(binding.host)
        return (
            next((g for g in readings.gpus if g.index == binding.gpu), None) if readings else None
        )


def shared(bindings: Iterable[Binding]) -> dict[str, list[Binding]]:
    """By UUID, the bindings of each device that several ranks use."""
    users: dict[str, list[Binding]] = {}
    for binding in sorted(bindings, key=lambda binding: binding.rank):
        users.setdefault(binding.key, []).append(binding)
    return {key: group for key, group in users.items() if len(group) > 1}
