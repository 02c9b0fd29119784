"""Finds the earlier checkpoints in a few seconds, even in a folder with millions of files."""

from __future__ import annotations

import heapq
import os
import re
import stat
from contextlib import suppress
from itertools import count, islice
from typing import Any, Iterable, Iterator, NamedTuple

from ..common.spool import now
from .aside import is_kept
from .formats import is_checkpoint, is_named_so
from .period import Period

HELD = "held-"  # Begins the name of a folder of links, which the search stays out of.
_SECONDS = 3.0
_MOST_ENTRIES = 200_000
_MOST_FILES = 4096
_THOROUGH = 20  # Times the limits on the search, once the job no longer waits for it.
_MOST_BESIDE = 64
_BATCH = 1000
_LONGEST_TEXT = 256 << 10
_PASSED_OVER = {".git", "__pycache__", "node_modules", "site-packages", "conda-meta"}
_PROMISING = re.compile(r"(?i)ckpt|checkpoint|out|save|model|weights")
_PATH = re.compile(r"(?<![\w/.:}])(?:~|\.\.|\$\{?\w+\}?|/[\w.@+-]+)(?:/[\w.@+${}-]+)+")


class Found(NamedTuple):
    path: str
    info: os.stat_result
    is_checkpoint: bool  # Or else it lies beside one, like its config.


def named_places(words: Iterable[str], variables: dict[str, str]) -> Iterator[str]:
    """The paths in a command and in the scripts and configs that it names, and in its variables."""
    texts = list(words)
    for name in {name for word in texts for name in re.split(r"[\s=;]+", word)}:
        with suppress(OSError, ValueError):
            if os.path.isfile(name) and os.path.getsize(name) <= _LONGEST_TEXT:
                with open(name, encoding="utf-8") as file:
                    texts.append(file.read())
    texts += [value for name, value in variables.items() if _PROMISING.search(name)]
    for path in dict.fromkeys(path for text in texts for path in _PATH.findall(text)):
        yield os.path.expanduser(re.sub(r"\$\{?(\w+)\}?", lambda m: variables.get(m[1], "?"), path))


def checkpoints(
    period: Period,
    likely: list[str],
    possible: Iterable[str],
    seen: Iterable[str] = (),
    is_thorough: bool = False,
) -> tuple[list[Found], bool]:
    """The newest first, and whether it has looked everywhere.

    A place may be a folder or a file. No limit applies to those `seen`.
    """
    search, files = _Search(period), set(seen)
    for path in files:
        with suppress(OSError):
            search.look_at(path)
    for share, paths in ((1.0, likely), (0.1, possible)):
        for path in paths:
            with suppress(OSError):
                if os.path.isdir(path):
                    search.add_folder(path, share)
                else:
                    search.look_at(os.path.realpath(path))
    is_whole = search.run(_THOROUGH if is_thorough else 1)
    return search.result(os.getcwd(), files), is_whole


class _Search:
    """A folder divides its share of the effort among its subfolders, so a data set comes last."""

    def __init__(self, period: Period) -> None:
        self._period = period
        self._queue: list[tuple[float, int, str, Any]] = []
        self._order = count()
        self._seen: set[str] = set()
        self._files: dict[str, Found] = {}

    def add_folder(self, path: str, share: float) -> None:
        heapq.heappush(self._queue, (-share, next(self._order), os.path.realpath(path), None))

    def run(self, effort: int) -> bool:
        deadline, entries = now() + _SECONDS * effort, 0
        while self._queue and now() < deadline and entries < _MOST_ENTRIES * effort:
            share, _, folder, listing = heapq.heappop(self._queue)
            if listing is None and folder in self._seen:
                continue
            self._seen.add(folder)
            with suppress(OSError):
                listing = listing or os.scandir(folder)
                batch = list(islice(listing, _BATCH))
                entries += len(batch)
                if len(batch) == _BATCH:
                    heapq.heappush(self._queue, (share / 4, next(self._order), folder, listing))
                self._read(folder, batch, -share, deadline)
        return not self._queue and now() < deadline

    def _read(self, folder: str, batch: list[Any], share: float, deadline: float) -> None:
        info = os.stat(folder)
        is_everyones = info.st_mode & stat.S_ISVTX and info.st_mode & stat.S_IWOTH
        # Where no file was added, an old one can only have been written again under its name.
        has_new_files = self._period.may_have_changed(folder, info)
        folders = []
        for entry in sorted(batch, key=lambda entry: not is_named_so(entry.path)):
            with suppress(OSError):
                if entry.name in _PASSED_OVER or (is_kept(entry.path) and HELD in entry.name):
                    continue
                if entry.is_dir():
                    folders += [] if is_everyones else [entry]
                elif now() < deadline and (has_new_files or is_named_so(entry.path)):
                    self.look_at(os.path.realpath(entry) if entry.is_symlink() else entry.path)
        promising = [entry for entry in folders if _PROMISING.search(entry.name)]
        for entry in folders:
            rivals = promising if _PROMISING.search(entry.name) else folders
            path = os.path.realpath(entry) if entry.is_symlink() else entry.path
            heapq.heappush(self._queue, (-share / (len(rivals) + 1), next(self._order), path, None))

    def look_at(self, path: str) -> None:
        info = os.lstat(path)
        if stat.S_ISREG(info.st_mode) and self._period.may_be_from_ranks(path, info):
            is_wanted = is_checkpoint(path) or (is_kept(path) and info.st_size > len("*\n"))
            self._files[path] = Found(path, info, is_wanted)

    def result(self, job: str, seen: set[str]) -> list[Found]:
        files = sorted(self._files.values(), key=lambda found: -found.info.st_mtime)
        every = (found for found in files if found.is_checkpoint)
        wanted = [found for n, found in enumerate(every) if n < _MOST_FILES or found.path in seen]
        most = len(wanted) + _MOST_FILES
        room = {os.path.dirname(found.path): _MOST_BESIDE for found in wanted}
        for found in files:
            folder = os.path.dirname(found.path)
            if not found.is_checkpoint and folder != job and room.get(folder):
                room[folder] -= 1
                wanted.append(found)
        return wanted[:most]
