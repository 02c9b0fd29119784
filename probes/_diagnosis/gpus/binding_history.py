"""What is known of the ranks and their GPUs, kept past the end of a rank and of its readings."""

from __future__ import annotations

from collections.abc import Iterable

from ..._devices import DeviceUse, GpuReading
from ..._observations import NodeSetting, Readings
from ..facts.attempt import AttemptFacts
from .bindings import Seat, chosen_seat, locate, seat_at, visible_to


class Whereabouts:
    def __init__(self) -> None:
        self.seats: dict[int, Seat] = {}  # Where each rank was last found.
        self.present: dict[str, dict[int, Seat]] = {}  # By host: those found in its last reading.
        self.readings: dict[str, Readings] = {}
        self.on_nccl: set[int] = set()
        self._uses: dict[int, DeviceUse] = {}
        self._last_alive: dict[int, Readings] = {}

    def forget(self, rank: int) -> None:
        if seat := self.seats.pop(rank, None):
            self.present[seat.host].pop(rank, None)
        self._uses.pop(rank, None)
        self._last_alive.pop(rank, None)

    def hear(self, rank: int, use: DeviceUse) -> None:
        """A rank's helpers have hooks too. Only a reading can tell which process is the rank."""
        known = self.use(rank)
        if known.pid in (None, use.pid) and use.revision >= known.revision:
            self._uses[rank] = use

    def update(self, facts: AttemptFacts) -> list[str]:
        """Gives the hosts that have a new reading of their GPUs."""
        new = {h: r for h, r in facts.readings.items() if r.gpus and r is not self.readings.get(h)}
        for host, readings in new.items():
            self.readings[host] = readings
            self.present[host] = seats = locate(facts.nodes[host], readings)
            self.seats |= seats
            for reading in readings.ranks:
                rank, use = reading.rank, reading.devices
                if use.pid and use.pid != self.use(rank).pid:
                    self._uses[rank] = use
                self.hear(rank, use)
                if rank in seats or rank not in self.seats:
                    self._last_alive[rank] = readings
                if reading.progress and "nccl" in (reading.progress.backend or ""):
                    self.on_nccl.add(rank)
        return list(new)

    def use(self, rank: int) -> DeviceUse:
        return self._uses.get(rank) or DeviceUse()

    def likeliest_seat(self, node: NodeSetting, rank: int) -> Seat | None:
        """For a rank that is known to be on some GPU."""
        return self.seats.get(rank) or chosen_seat(node, rank, self.use(rank))

    def expected_seat(self, node: NodeSetting, rank: int) -> Seat | None:
        """Failing all else, the GPU of its local rank."""
        by_local_rank = seat_at(node, rank, self.use(rank), node.ranks.index(rank))
        return self.likeliest_seat(node, rank) or by_local_rank

    def ranks_on(self, node: NodeSetting, gpu: int) -> tuple[int, ...]:
        seats = filter(None, (self.expected_seat(node, rank) for rank in node.ranks))
        return tuple(seat.rank for seat in seats if gpu == seat.gpu)

    def cuda_index(self, node: NodeSetting, seat: Seat) -> int:
        """The number by which the rank knows its GPU."""
        indices = [gpu.index for gpu in visible_to(node, seat.rank, self.use(seat.rank))]
        return indices.index(seat.gpu) if seat.gpu in indices else 0

    def last_sight(self, seat: Seat) -> GpuReading | None:
        """The rank's GPU while the rank still held it."""
        readings = self._last_alive.get(seat.rank) or self.readings.get(seat.host)
        return next((g for g in readings.gpus if g.index == seat.gpu), None) if readings else None


def shared(seats: Iterable[Seat]) -> dict[str, list[Seat]]:
    """By UUID, the seats that are on one device with another."""
    users: dict[str, list[Seat]] = {}
    for seat in sorted(seats, key=lambda seat: seat.rank):
        users.setdefault(seat.key, []).append(seat)
    return {key: group for key, group in users.items() if len(group) > 1}
