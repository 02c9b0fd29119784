"""Whether a rank that is being stopped is saving its work, from what the kernel shows of it."""

from __future__ import annotations

import os
import re
import stat
import time
from contextlib import suppress

from ..common.bounded import within
from ..common.spool import Spool, log_name, now
from ..system.processes import Process, ProcessTable

_BYTES_PER_SECOND = 32 << 10  # Far above the hook's own writes.
# Also with a draft's ending after it. Not the formats that a job streams its results into.
_CHECKPOINT = re.compile(
    r"(?i)(\.(pt|pth|safetensors|bin|distcp|npz|pkl|pickle|msgpack)\b|ckpt|checkpoint)[^/]*$"
    r"(?<!\.log)(?<!\.txt)(?<!\.out)(?<!\.err)(?<!\.csv)(?<!\.json)(?<!\.jsonl)"
)
_STAT_LIMIT = 0.5
_IN_PROGRESS_FOR = 10.0  # Since a checkpoint's last write.


def written_files(table: ProcessTable, spool: Spool, processes: list[Process]) -> dict[str, float]:
    """The files that they have open for writing, with the time of each one's last change."""
    found = {}
    for process in processes:
        for path, name in table.source.open_files(process.pid).items():
            if name.startswith("/") and not name.startswith(("/dev/", "/memfd:", spool.root)):
                with suppress(OSError):
                    # The link's own mode shows how the file was opened.
                    if os.lstat(path).st_mode & stat.S_IWUSR and (at := _changed_at(path, name)):
                        found[name] = at
    return found


def _changed_at(path: str, name: str) -> float | None:
    try:
        info = within(_STAT_LIMIT, name, lambda: os.stat(path))
    except TimeoutError:  # NFS first sends all that was written.
        return time.time() if _CHECKPOINT.search(name) else None
    return info.st_mtime if stat.S_ISREG(info.st_mode) else None


def checkpoint_in_progress(files: dict[str, float]) -> str | None:
    """A log is open all the time, so only a file's name tells that a signal should wait for it."""
    recent = (name for name, at in files.items() if abs(time.time() - at) < _IN_PROGRESS_FOR)
    return next(filter(_CHECKPOINT.search, recent), None)


class Writes:
    """Of one rank's processes."""

    def __init__(self, table: ProcessTable, spool: Spool, rank: int | None) -> None:
        self.file: str | None = None  # The latest that it wrote to.
        self._table, self._spool = table, spool
        self._log = spool.path(log_name(rank))
        self._at: float | None = None
        self._files: dict[str, float] = {}
        self._totals: dict[int, int] = {}
        self._logged = 0

    def have_gone_on(self, processes: list[Process]) -> bool:
        """Since the last call. What it prints doesn't count, and what it uploads does."""
        source, at, logged = self._table.source, now(), self._logged
        files = written_files(self._table, self._spool, processes)
        totals = {process.pid: source.written_bytes(process.pid) for process in processes}
        with suppress(OSError):
            logged = os.stat(self._log).st_size
        changed = [name for name in files if files[name] != self._files.get(name)]
        written = sum(total - self._totals.get(pid, 0) for pid, total in totals.items())
        written -= logged - self._logged
        since, self._at = self._at, at
        self._files, self._totals, self._logged = files, totals, logged
        if since is None:
            return False
        self.file = next(filter(_CHECKPOINT.search, changed), changed[0] if changed else self.file)
        threads = filter(None, (source.main_thread(process.pid) for process in processes))
        is_flushing = bool(files) and any(thread.awaits_storage for thread in threads)
        return bool(changed) or is_flushing or written >= _BYTES_PER_SECOND * (at - since)
