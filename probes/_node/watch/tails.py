"""Follows the files to which other processes write their output."""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from ..common.bounded import within
from ..system.resources import text_of

_BACKLOG = 64 << 10
_MOST_AT_ONCE = 2 << 20  # Of all files together. What comes faster is skipped.
_FILE_LIMIT = 2.0


def stat_of(link: str) -> os.stat_result:
    """A log may lie on the very file system that hangs the job."""
    return within(_FILE_LIMIT, link, lambda: os.stat(link))


class _Tail:
    def __init__(self, link: str) -> None:
        self.path = os.readlink(link)
        self.descriptor = os.open(link, os.O_RDONLY | os.O_NONBLOCK)
        self.offset: int | None = None

    def read(self, most: int) -> tuple[dict[str, Any], bytes]:
        info = os.fstat(self.descriptor)
        size, known = info.st_size, self.offset
        start = max(size - _BACKLOG, 0) if known is None else known if known <= size else 0
        start = max(start, size - most)
        data = os.pread(self.descriptor, size - start, start)
        self.offset = start + len(data)
        if start and start != known:
            data = data[data.find(b"\n") + 1 :]
        return {
            "path": self.path,
            "offset": self.offset - len(data),
            "size": len(data),
            "is_backlog": known is None,
            "silent_for": max(0.0, time.time() - info.st_mtime),
        }, data


@lru_cache(maxsize=1024)
def _file_of_tee(pipe: str) -> str:
    """Empty if no `tee` reads the pipe."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if text_of(f"/proc/{pid}/comm") == "tee\n" and os.readlink(f"/proc/{pid}/fd/0") == pipe:
                return f"/proc/{pid}/fd/3"
    return ""


class Tails:
    def __init__(self) -> None:
        self._open: dict[str, _Tail] = {}
        self._wanted: set[str] = set()

    def of(self, pid: int) -> list[str]:
        """The files behind its stdout and stderr. Reading a pipe would take its data away."""
        names = []
        for link in (f"/proc/{pid}/fd/1", f"/proc/{pid}/fd/2"):
            with suppress(OSError):
                info = stat_of(link)
                if stat.S_ISFIFO(info.st_mode):
                    link = _file_of_tee(os.readlink(link))
                    info = stat_of(link)
                name = f"{info.st_dev}-{info.st_ino}"
                if stat.S_ISREG(info.st_mode) and name not in names:
                    self._open[name] = self._open.get(name) or _Tail(link)
                    names.append(name)
        self._wanted.update(names)
        return names

    def read(self) -> tuple[dict[str, Any], bytes]:
        """A file whose writers have just ended is read one last time."""
        chunks, data, most = {}, {}, _MOST_AT_ONCE // max(1, len(self._open))
        for name, tail in list(self._open.items()):
            with suppress(OSError):
                chunks[name], data[name] = within(_FILE_LIMIT, tail, partial(tail.read, most))
            if name not in self._wanted:
                os.close(self._open.pop(name).descriptor)
        self._wanted = set()
        return chunks, b"".join(data.values())
