"""Which objects the job has loaded from files that a client downloaded. It takes no request."""

from __future__ import annotations

import os

from ...common.light import Any, suppress
from ...common.quick_json import dumps, loads
from ...common.spool import Spool
from ..formats import is_checkpoint
from ..period import Period

_MOST_COMPARED = 256
_MOST_LOADED = 4  # Each takes the next client's command a request.


class Downloads:
    def __init__(self, spool: Spool, period: Period) -> None:
        self._made = spool.path(f"downloads-{period.name}")
        self._loaded = spool.path(f"downloads-loaded-{period.name}")

    def note(self, url: str, target: str) -> None:
        """Of an object or a folder, which is about to be downloaded."""
        _append(self._made, [url, os.path.realpath(target)])

    def on_load(self, path: str) -> None:
        path = os.path.realpath(path)
        for url, target in reversed(_entries(self._made)):
            name, inner = url.rpartition("/")[2], path[len(target) + 1 :]
            if path == target or path.startswith(f"{target}/"):
                if inner == name or inner.startswith(f"{name}/"):
                    inner = inner[len(name) + 1 :]
                if is_checkpoint(path):
                    _append(
                        self._loaded, [f"{url}/{inner}" if inner else url, os.stat(path).st_size]
                    )

    def loaded(self) -> list[tuple[str, int]]:
        """Each with the file's size, for the download may have failed."""
        return list(dict(reversed(_entries(self._loaded))).items())[:_MOST_LOADED]


def _append(path: str, entry: object) -> None:
    with suppress(OSError), open(path, "a") as file:
        file.write(f"\n{dumps(entry)}\n")


def _entries(path: str) -> list[Any]:
    entries = []
    with suppress(OSError), open(path) as file:
        for line in [line for line in file.read().split("\n") if line][-_MOST_COMPARED:]:
            with suppress(ValueError):
                entries.append(loads(line))
    return entries
