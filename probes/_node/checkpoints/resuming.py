"""What an attempt has loaded of the earlier attempts' checkpoints, in any of its ranks.

A load alone doesn't show that a job has resumed, for an earlier attempt may also have downloaded
weights or cached its data. A node's processes share what they know through the spool, and nodes
through the store of the process group, without which no rank could pass on what it loaded.
"""

from __future__ import annotations

import _thread
import os
import sys
from itertools import groupby

from ..common.light import Any, Callable, suppress
from ..common.quick_json import dumps, loads
from ..common.spool import Spool
from .formats import records_progress

_LOADS = "loads"
_KEY = "ranktop/loads"
_RESUMED = dumps({"resumed": True})
_MOST_LOADS = 256  # A data set may be a million such files.
_STORE_TIMEOUT = 5


class Loads:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._series: set[str] = set()
        self._own: list[str] = []  # As JSON, like the next.
        self._others: list[str] = []
        self._store_pid = 0  # The store is not held: its server must end with the group.

    def joined(self, _group: object) -> None:
        self._store_pid, self._others = os.getpid(), []
        self._publish(self._own)

    def wants_more(self) -> bool:
        worker = sys.modules.get("torch.utils.data._utils.worker")
        is_loader = getattr(worker, "_worker_info", None) is not None
        return len(self._own) < _MOST_LOADS and _RESUMED not in self._own and not is_loader

    def note_load(self, path: str, written: float) -> None:
        self._series.add(_series(path))
        folder = _series(os.path.dirname(path)) if records_progress(path) else None
        self._note(dumps({"series": _series(path), "written": written, "folder": folder}))

    def note_write(self, path: str) -> None:
        """A job that goes on with the files that it loaded has resumed."""
        if self._series and _series(path) in self._series:
            self._note(_RESUMED)

    def supersede(self, path: str, written: float) -> bool:
        """Whether the attempt has resumed from this checkpoint, or from one that stands for it."""

        def does(entry: dict[str, Any]) -> bool:
            return "resumed" in entry or bool(
                entry["series"] == _series(path)
                or entry["written"] >= written
                or entry["folder"] == _series(os.path.dirname(path))
            )

        if any(does(loads(line)) for line in (*self._own, *self._on_this_node())):
            return True
        self._with_store(self._fetch)
        return any(does(loads(line)) for line in self._others)

    def _note(self, line: str) -> None:
        if line not in self._own:
            self._own.append(line)
            with suppress(OSError), open(self._spool.path(_LOADS), "a") as file:
                file.write(f"\n{line}\n")
            self._publish([line])

    def _on_this_node(self) -> list[str]:
        with suppress(OSError), open(self._spool.path(_LOADS)) as file:
            return [line for line in set(file.read().split("\n")) if line.endswith("}")]
        return []

    def _publish(self, lines: list[str]) -> None:
        def send(store: Any) -> None:
            from zlib import crc32

            for line in lines:
                if store.add(f"{_KEY}/seen/{crc32(line.encode())}", 1) == 1:
                    store.set(f"{_KEY}/{store.add(_KEY, 1)}", line)

        if lines:
            self._with_store(send)

    def _fetch(self, store: Any) -> None:
        known = list(self._others)
        for number in range(len(known), store.add(_KEY, 0)):
            known.append(store.get(f"{_KEY}/{number + 1}").decode())
        self._others = known

    def _with_store(self, work: Callable[[Any], None]) -> None:
        """With a limit, because a rank must be able to save when the master is gone."""
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        # A forked child shares its parent's connection.
        if self._store_pid != os.getpid() or not c10d or not c10d.is_initialized():
            return
        done = _thread.allocate_lock()
        done.acquire()

        def run() -> None:
            with suppress(Exception):
                work(c10d._get_default_store())
            done.release()

        _thread.start_new_thread(run, ())
        if not done.acquire(timeout=_STORE_TIMEOUT):
            self._store_pid = 0


def _series(path: str) -> str:
    """The same for paths that differ only in numbers, such as steps and ranks."""
    return "".join(
        "0" if is_digit else "".join(run) for is_digit, run in groupby(path, str.isdigit)
    )
