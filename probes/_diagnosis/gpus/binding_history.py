"""Which GPU each rank was bound to. It is kept after the rank and its readings have ended."""

from __future__ import annotations

from collections.abc import Iterable

from ..._devices import HOST_ID, DeviceUse, GpuReading, variable_for
from ..._observations import NodeSetting, Readings
from ..facts.attempt import AttemptFacts
from .bindings import Binding, all_gpus, binding_at, chosen_binding, locate, planned_env, visible_to


class BindingHistory:
    def __init__(self, facts: AttemptFacts) -> None:
        self._facts = facts
        self.bindings: dict[int, Binding] = {}  # Where each rank was last found.
        self.present: dict[str, dict[int, Binding]] = {}  # Those in each host's last reading.
        self.readings: dict[str, Readings] = {}
        self.on_nccl: set[int] = set()
        self._uses: dict[int, DeviceUse] = {}
        self._last_alive: dict[int, Readings] = {}
        self._located_from: dict[str, object] = {}
        self.changes = 0  # It rises whenever a binding may have changed.

    def forget(self, rank: int) -> None:
        if binding := self.bindings.pop(rank, None):
            self.present[binding.host].pop(rank, None)
        self._located_from.pop(self._facts.ranks[rank].host, None)
        self.changes += 1
        self._uses.pop(rank, None)
        self._last_alive.pop(rank, None)

    def forget_readings(self, host: str) -> None:
        del self.readings[host]
        self._located_from.pop(host, None)
        self.present[host] = {}
        self.changes += 1

    def record_choice(self, rank: int, use: DeviceUse) -> None:
        self._located_from.pop(self._facts.ranks[rank].host, None)
        self._record_use(rank, use)

    def _record_use(self, rank: int, use: DeviceUse) -> None:
        """A rank's children have hooks too. Only a reading can tell which process is the rank."""
        known = self.use(rank)
        if known.pid in (None, use.pid) and use.revision >= known.revision:
            self._uses[rank] = use

    def update(self, node: NodeSetting, readings: Readings) -> None:
        self.readings[node.host] = readings
        inputs = (
            node,
            [(r.rank, r.gpus, r.devices) for r in readings.ranks],
            [(gpu.index, gpu.uuid, gpu.processes, gpu.unknown) for gpu in readings.gpus],
        )
        if inputs != self._located_from.get(node.host):
            self._located_from[node.host] = inputs
            self._locate(node, readings)
        bindings = self.present[node.host]
        for reading in readings.ranks:
            rank = reading.rank
            if rank in bindings or rank not in self.bindings:
                self._last_alive[rank] = readings
            if reading.progress and "nccl" in (reading.progress.backend or ""):
                self.on_nccl.add(rank)

    def _locate(self, node: NodeSetting, readings: Readings) -> None:
        self.present[node.host] = bindings = locate(node, readings)
        self.bindings |= bindings
        self.changes += 1
        for reading in readings.ranks:
            rank, use = reading.rank, reading.devices
            if use.pid and use.pid != self.use(rank).pid:
                self._uses[rank] = use
            self._record_use(rank, use)

    def use(self, rank: int) -> DeviceUse:
        return self._uses.get(rank) or DeviceUse()

    def node_of(self, rank: int) -> NodeSetting:
        return self._facts.nodes[self._facts.ranks[rank].host]

    def host_id(self, rank: int) -> str | None:
        use = self.use(rank)
        return use.host_id if use.pid else planned_env(self.node_of(rank), rank).get(HOST_ID)

    def variable(self, rank: int) -> str:
        """The one that chooses the rank's GPUs."""
        return self.use(rank).variable or variable_for(all_gpus(self.node_of(rank)))

    def visible(self, rank: int) -> list[int]:
        """The GPUs that the rank sees, in CUDA's order and by nvidia-smi's numbers."""
        return [gpu.index for gpu in visible_to(self.node_of(rank), rank, self.use(rank))]

    def is_hidden(self, binding: Binding) -> bool:
        """Whether the rank's visible devices leave out the GPU that it is on."""
        visible = self.visible(binding.rank)
        return bool(visible) and binding.gpu not in visible

    def cuda_index(self, binding: Binding) -> int:
        """The number by which the rank knows its GPU."""
        visible = self.visible(binding.rank)
        return visible.index(binding.gpu) if binding.gpu in visible else 0

    def binding_at(self, rank: int, index: int) -> Binding | None:
        return binding_at(self.node_of(rank), rank, self.use(rank), index)

    def likely_binding(self, rank: int) -> Binding | None:
        """For a rank that is known to be on some GPU."""
        return self.bindings.get(rank) or chosen_binding(self.node_of(rank), rank, self.use(rank))

    def expected_binding(self, rank: int) -> Binding | None:
        """If nothing else is known, it is the GPU of the rank's local rank."""
        local_rank = self.node_of(rank).ranks.index(rank)
        return self.likely_binding(rank) or self.binding_at(rank, local_rank)

    def ranks_on(self, host: str, gpu: int) -> tuple[int, ...]:
        bindings = map(self.expected_binding, self._facts.nodes[host].ranks)
        return tuple(b.rank for b in bindings if b and b.gpu == gpu)

    def last_reading(self, binding: Binding) -> GpuReading | None:
        """The last reading of the rank's GPU while the rank still used it."""
        readings = self._last_alive.get(binding.rank) or self.readings.get(binding.host)
        gpus = readings.gpus if readings else ()
        return next((gpu for gpu in gpus if gpu.index == binding.gpu), None)


def shared(bindings: Iterable[Binding]) -> dict[str, list[Binding]]:
    """By UUID, the bindings of each device that several ranks use."""
    users: dict[str, list[Binding]] = {}
    for binding in sorted(bindings, key=lambda binding: binding.rank):
        users.setdefault(binding.key, []).append(binding)
    return {key: group for key, group in users.items() if len(group) > 1}
