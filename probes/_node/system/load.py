"""Whether a rank's processes do anything, from what the kernel counts for them."""

from __future__ import annotations

from typing import Any

from ..common.spool import now
from .processes import MainThread, Process, ProcessTable

# Below all of these a rank does nothing; the hook's own work stays well under them. Its GPU does
# not count: a collective that waits for peers keeps it at 100%.
_IDLE_CPU_PERCENT = 5
_IDLE_BYTES_PER_SECOND = 64 << 10
_IDLE_MAIN_BYTES_PER_SECOND = 8 << 10  # Lower, because no background thread adds to it.
_IDLE_GROWTH_PER_SECOND = 256 << 10  # The kernel doesn't count what a socket's `recv` brings.
_LONG_PAUSE = 4.5
_LONGEST_BURST = 2  # In readings.


class _Pause:
    """How long something has not happened. A background thread's burst doesn't end a long pause."""

    def __init__(self) -> None:
        self._since = now()
        self._bursts = 0

    def update(self, at: float, happened: bool) -> float:
        self._bursts = self._bursts + 1 if happened else 0
        if happened and (at - self._since < _LONG_PAUSE or self._bursts > _LONGEST_BURST):
            self._since = at
        return round(at - self._since, 1)


class Load:
    def __init__(self, table: ProcessTable) -> None:
        self._source = table.source
        self._at: float | None = None
        self._totals: dict[int, tuple[float, int]] = {}
        self._main: MainThread | None = None
        self._logged = self._memory = 0
        self._work, self._data = _Pause(), _Pause()
        self._woken_at = now()

    def update(self, family: list[Process], main: Process, logged: int) -> dict[str, Any]:
        """`logged` is the size of its log: a rank that only says it is waiting does no work."""
        at, cpu, moved = now(), None, True
        totals = {p.pid: (p.cpu_seconds, self._source.io_bytes(p.pid)) for p in family}
        thread, memory = self._source.main_thread(main.pid), sum(p.memory for p in family)
        if self._at is not None:
            gains = [(new, self._totals.get(pid, (0, 0))) for pid, new in totals.items()]
            seconds, printed = at - self._at, max(0, logged - self._logged)
            cpu = round(100 * sum(max(0, new[0] - old[0]) for new, old in gains) / seconds, 1)
            by_all = sum(max(0, new[1] - old[1]) for new, old in gains)
            by_main = thread.io_bytes - self._main.io_bytes if thread and self._main else 0
            moved = (
                by_all - printed >= _IDLE_BYTES_PER_SECOND * seconds
                or by_main - printed >= _IDLE_MAIN_BYTES_PER_SECOND * seconds
                or memory - self._memory >= _IDLE_GROWTH_PER_SECOND * seconds
            )
        if not (thread and thread.is_asleep and thread == self._main):
            self._woken_at = at
        self._at, self._totals, self._main = at, totals, thread
        self._logged, self._memory = logged, memory
        return {
            "cpu": cpu,
            "idle_for": self._work.update(at, moved or (cpu or 0) >= _IDLE_CPU_PERCENT),
            "quiet_for": self._data.update(at, moved),
            "asleep_for": round(at - self._woken_at, 1),
            "awaits_storage": bool(thread and thread.awaits_storage),
        }
