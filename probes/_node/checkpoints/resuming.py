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
from .period import Period

_RESUMED = dumps({"resumed": True})
_MOST_LOADS = 256  # A data set may be a million such files.
_STORE_TIMEOUT = 5


def index_name(period: Period) -> str:
    """Of the spool's list of the files that are held."""
    return f"held-{period.name}.json"


class Loads:
    def __init__(self, spool: Spool, period: Period) -> None:
        self._file, self._key = spool.path(f"loads-{period.name}"), f"ranktop/loads/{period.name}"
        self._size = 0
        self._read: list[Any] = []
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

    def note_load(self, path: str, written: float, head: bytes | None = None) -> None:
        self._series.add(_series(path))
        folder = _series(os.path.dirname(path)) if records_progress(path, head) else None
        self._note(dumps({"series": _series(path), "written": written, "folder": folder}))

    def note_write(self, path: str) -> None:
        """A job that goes on with the files that it loaded has resumed."""
        if self._series and _series(path) in self._series:
            self._note(_RESUMED)

    def has_resumed(self) -> bool:
        return _RESUMED in self._own

    def has_node_resumed(self) -> bool:
        self.has_news()
        return any("resumed" in entry for entry in self._read)

    def note_kept(self, path: str, written: float, kept: str) -> None:
        self._append([dumps({"kept": kept, "path": path, "written": written})])

    def kept_by_hook(self) -> dict[tuple[str, float], str]:
        return {(e["path"], e["written"]): e["kept"] for e in self._read if "kept" in e}

    def has_loaded_progress(self) -> bool:
        return any(entry.get("folder") and entry["written"] for entry in self._read)

    def has_news(self) -> bool:
        """Reads what this node's processes have added."""
        with suppress(OSError):
            if os.path.getsize(self._file) != self._size:
                with open(self._file) as file:
                    text = file.read()
                self._size, self._read = len(text), []
                for line in set(text.split("\n")):
                    with suppress(ValueError):  # A full disk may have cut it short.
                        self._read += [loads(line)] if line else []
                return True
        return False

    def supersede_anywhere(self, path: str, written: float) -> bool:
        """Also asks the other nodes, and passes their answer on to this node's holder."""
        self.has_news()
        if not self.supersede(path, written):
            known = len(self._others)
            self._with_store(self._fetch)
            self._append(self._others[known:])
        return self.supersede(path, written)

    def supersede(self, path: str, written: float) -> bool:
        """Whether the attempt has resumed from this checkpoint, or from one that stands for it."""
        series, folder = _series(path), _series(os.path.dirname(path))
        return any(
            "resumed" in entry
            or entry["series"] == series
            or entry["written"] >= written
            or entry["folder"] == folder
            for entry in (*self._read, *map(loads, self._own + self._others))
            if "kept" not in entry
        )

    def _note(self, line: str) -> None:
        if line not in self._own:
            self._own.append(line)
            self._append([line])
            self._publish([line])

    def _append(self, lines: list[str]) -> None:
        with suppress(OSError), open(self._file, "a") as file:
            file.write("".join(f"\n{line}\n" for line in lines))

    def _publish(self, lines: list[str]) -> None:
        def send(store: Any) -> None:
            from zlib import crc32

            for line in lines:
                if store.add(f"{self._key}/seen/{crc32(line.encode())}", 1) == 1:
                    store.set(f"{self._key}/{store.add(self._key, 1)}", line)

        if lines:
            self._with_store(send)

    def _fetch(self, store: Any) -> None:
        known = list(self._others)
        for number in range(len(known), store.add(self._key, 0)):
            known.append(store.get(f"{self._key}/{number + 1}").decode())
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
