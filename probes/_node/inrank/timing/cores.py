"""How long the rank has waited for a core, and what limits its cores, as the kernel counts."""

from __future__ import annotations

import os
from _thread import get_native_id
from time import monotonic

from ...common.light import Any, suppress

_PERIOD = 4.5
_WORKERS = 4  # These stand for all.


class Cores:
    def __init__(self, cgroups: str = "/sys/fs/cgroup") -> None:
        """It watches the calling thread."""
        self._thread, self._cgroups = get_native_id(), cgroups
        self._read: dict[str, Any] | None = None
        self._at = -_PERIOD
        self._workers: dict[str, tuple[int, int]] = {}
        self._quota: tuple[float, str] | None = None
        self._reads = 0
        self.is_new = False

    def read(self) -> dict[str, Any] | None:
        self.is_new = monotonic() - self._at >= _PERIOD
        if self.is_new:
            self._at, self._read = monotonic(), None
            with suppress(OSError, ValueError, AttributeError):  # Only Linux counts these.
                self._read = self._measure()
        return self._read

    def _measure(self) -> dict[str, Any]:
        if not self._reads % 6:
            self._quota = quota(self._cgroups, _text("/proc/self/cgroup"))
        self._reads += 1
        allowed = os.sched_getaffinity(self._thread)
        found = {
            "at": round(self._at, 3),
            "waited": round(_ran_and_waited(f"self/task/{self._thread}")[1] / 1e9, 3),
            "workers_waiting": self._workers_waiting(),
            "allowed": len(allowed),
            "first": min(allowed),
            "of_node": max(len(allowed), os.cpu_count() or 0),
        }
        if self._quota:
            counts = dict(line.split() for line in _text(self._quota[1]).splitlines())
            found["quota"] = self._quota[0]
            found["periods"] = int(counts.get("nr_periods", 0))
            found["throttled"] = int(counts.get("nr_throttled", 0))
        return found

    def _workers_waiting(self) -> float:
        """The share of the time in which its newest children wanted a core, and had none."""
        before, self._workers = self._workers, {}
        ran = waited = 0
        for pid in _text(f"/proc/self/task/{self._thread}/children").split()[-_WORKERS:]:
            with suppress(ValueError):
                new, old = _ran_and_waited(pid), before.get(pid, (0, 0))
                ran, waited = ran + new[0] - old[0], waited + new[1] - old[1]
                self._workers[pid] = new
        # Workers that mostly sleep, as on slow storage, would gain little from a core.
        return round(waited / max(ran + waited, len(self._workers) * _PERIOD * 0.8e9, 1), 3)


def quota(root: str, memberships: str) -> tuple[float, str] | None:
    """The tightest over the process's cgroup, in cores, and the file that counts its throttling.

    A container may see its own cgroup at the root, whatever the path says.
    """
    found = []
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        top, names = f"{root}/cpu" if controllers else root, path.rstrip("/").split("/")
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for folder in (top + "/".join(names[: depth + 1]) for depth in range(len(names))):
            words = " ".join(_text(f"{folder}/{file}") for file in files).split()
            if len(words) == 2 and words[0].isdecimal():
                found.append((round(int(words[0]) / int(words[1]), 3), f"{folder}/cpu.stat"))
    return min(found, default=None)


def _ran_and_waited(thread: str) -> tuple[int, int]:
    ran, waited, _ = map(int, _text(f"/proc/{thread}/schedstat").split())
    return ran, waited


def _text(path: str) -> str:
    """With few system calls, as each one hands the GIL over and back."""
    with suppress(OSError):
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 8192).decode(errors="replace")
        finally:
            os.close(file)
    return ""
