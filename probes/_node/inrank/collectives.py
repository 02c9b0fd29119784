"""From inside a rank: its process groups, and how far their collectives have come.

All of it is torch's private state, so every part may be absent.
"""

from __future__ import annotations

import sys

from ..common.light import Any, suppress
from ..common.quick_json import loads
from .wrapping import C10D

_LIBRARY = "torch._C._distributed_c10d"
_GLOO_RECORDER, _NCCL_RECORDER = "_dump_fr_trace_json", "_dump_nccl_trace_json"
LISTED_MEMBERS = 64


def table(name: str) -> dict[Any, Any]:
    """One of torch's tables of groups, which moved into `_world` in 1.13."""
    c10d = sys.modules.get(C10D)
    found = getattr(getattr(c10d, "_world", None), name, None) or getattr(c10d, f"_{name}", None)
    return dict(found or {})


def groups() -> list[dict[str, Any]]:
    """Each with the operations that it has begun. Names are the same on every rank."""
    members = table("pg_group_ranks")
    found = []
    for group, name in table("pg_names").items():
        count = None
        with suppress(Exception):
            count = group._get_sequence_number_for_group()
        ranks = members.get(group, ())
        listed = sorted(ranks) if len(ranks) <= LISTED_MEMBERS else []
        found.append({"name": str(name), "count": count, "ranks": listed})
    return found


def backend() -> str | None:
    names = {str(entry[0]) for entry in table("pg_map").values()}
    if "undefined" in names:  # No backend was named, so the tensors' device decides.
        uses_cuda = getattr(sys.modules.get("torch.cuda"), "_initialized", False)
        names = names - {"undefined"} | {"nccl" if uses_cuda else "gloo"}
    return ",".join(sorted(names)) or None


def statuses(recorder: str) -> list[tuple[int, int]]:
    """The last operation begun and the last finished, for each group that has had one."""
    with suppress(Exception):
        dump = loads(getattr(sys.modules[_LIBRARY], recorder)(False, False))
        return [
            (int(s["last_enqueued_collective"]), max(0, int(s["last_completed_collective"])))
            for s in dump["pg_status"].values()
        ]
    return []


def nccl_is_pending() -> bool:
    return any(begun > done for begun, done in statuses(_NCCL_RECORDER))


class Recorder:
    """torch's Flight Recorders. NCCL's entries are never read, because that queries CUDA."""

    def __init__(self) -> None:
        self._gloo: list[tuple[int, int]] = []
        self._nccl: list[tuple[int, int]] = []
        self._unfinished: dict[str, dict[str, Any]] | None = None

    def counters(self) -> list[tuple[int, int]]:
        gloo = statuses(_GLOO_RECORDER)
        if gloo != self._gloo:
            self._gloo, self._unfinished = gloo, None
        self._nccl = statuses(_NCCL_RECORDER)
        return [*self._gloo, *self._nccl]

    def mark_pending(self, groups: list[dict[str, Any]], is_still: bool) -> bool | None:
        """Notes in each group whether it has unfinished work. Returns whether any has."""
        if not self._gloo and not self._nccl:
            has_recorder = hasattr(sys.modules.get(_LIBRARY), _GLOO_RECORDER)
            return False if has_recorder and all(group["count"] == 0 for group in groups) else None
        behind = [begun for begun, done in self._gloo if begun > done]
        # gloo's threads finish out of order, so only the entries are sure. They cost up to 0.1 s.
        if behind and is_still and self._unfinished is None:
            self._unfinished = _unfinished_on_gloo()
        unfinished = self._unfinished or {}
        behind = behind if self._unfinished is None else []
        behind += [begun for begun, done in self._nccl if begun > done]
        for group in groups:
            group["unfinished"] = unfinished.get(group["name"])
            # The recorder's keys are this process's own, so a group is known by its count.
            group["pending"] = bool(group["unfinished"]) or group["count"] in behind
        return bool(behind or unfinished)

    def has_finished_any(self, on_nccl: bool) -> bool | None:
        known = self._nccl if on_nccl else self._gloo
        return any(done for _, done in known) if known else None


def _unfinished_on_gloo() -> dict[str, dict[str, Any]] | None:
    """The oldest unfinished collective of each group."""
    with suppress(Exception):
        dump = loads(getattr(sys.modules[_LIBRARY], _GLOO_RECORDER)(True, True))
        return {
            str(entry["process_group"][0]): {
                "name": entry["profiling_name"].rpartition(":")[2],
                "number": entry["collective_seq_id"],
                "tensors": ", ".join(
                    f"{kind.lower()}{size}"
                    for kind, size in zip(entry["input_dtypes"][:3], entry["input_sizes"])
                ),
            }
            for entry in reversed(dump["entries"])
            if not entry["retired"]
        }
    return None
