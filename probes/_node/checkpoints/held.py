"""Holds on to the earlier checkpoints, whatever program comes to destroy them.

A hard link outlasts a removal or a rename. Against a write in place there is a copy, or a lease:
the kernel then makes a writer wait until the copy is made. The links have names that no job
looks for. Nodes that share a disk share them, and the last node to finish removes them.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Iterator

from . import aside
from .period import Period
from .search import HELD, Found

ANYWHERE, BESIDE_IT, ON_THE_NODE = "anywhere", "beside it", "on the node"
_COPY, _CLAIM, _DROPPED, _NODE = ".copy", ".claim", ".dropped", "node-"
_FIELDS = ("st_mode", "st_dev", "st_ino", "st_size", "st_mtime", "st_mtime_ns")
_SET_LEASE, _GET_LEASE = getattr(fcntl, "F_SETLEASE", 0), getattr(fcntl, "F_GETLEASE", 0)
_NODE_IS_GONE_AFTER = 120
_SHOWN_EVERY = 32 << 20


class Folders:
    """Those in which this node has links or copies."""

    def __init__(self, period: Period, name: str, node: str) -> None:
        self.name = os.path.join(period.run, HELD + name)
        self._marker = _NODE + node
        self._joined: set[str] = set()

    def join(self, file: str) -> None:
        folder = os.path.dirname(file)
        if folder not in self._joined and folder.endswith(self.name):
            _touch(os.path.join(folder, self._marker))
            self._joined.add(folder)

    def is_shared(self, file: str) -> bool:
        return os.path.dirname(file) in self._joined

    def show_presence(self) -> set[str]:
        """Returns the names of the files that some node has dropped."""
        dropped: set[str] = set()
        for folder in list(self._joined):
            with suppress(OSError):
                _touch(os.path.join(folder, self._marker))
                dropped.update(n[: -len(_DROPPED)] for n in os.listdir(folder) if _DROPPED in n)
        return dropped

    def clear_older(self, intact: set[str]) -> None:
        """Those that an earlier attempt left, because its nodes died."""
        runs = {os.path.dirname(folder) for folder in self._joined}
        for run in {*runs, os.path.abspath(os.path.join(aside.FOLDER, os.path.dirname(self.name)))}:
            with suppress(OSError):
                for name in os.listdir(run):
                    if name.startswith(HELD) and name != os.path.basename(self.name):
                        _clear(os.path.join(run, name), intact)

    def leave(self, intact: set[str]) -> None:
        for folder in self._joined:
            with suppress(OSError):
                _touch(marker := os.path.join(folder, self._marker))
                alive_since = os.stat(marker).st_mtime - _NODE_IS_GONE_AFTER
                os.unlink(marker)
                if not any(at > alive_since for at in _presences(folder)):
                    _clear(folder, intact)


def _presences(folder: str) -> Iterator[float]:
    for name in os.listdir(folder):
        with suppress(FileNotFoundError):
            if name.startswith(_NODE):
                yield os.stat(os.path.join(folder, name)).st_mtime


def _clear(folder: str, intact: set[str]) -> None:
    """A checkpoint that nobody has accounted for, and whose original is gone, is kept."""
    names = set(os.listdir(folder))
    for name in (name for name in {n.partition(".")[0] for n in names} if name.startswith("c-")):
        if name not in intact and name + _DROPPED not in names:
            _recover(os.path.join(folder, name))
    for name in names:
        _remove(os.path.join(folder, name))
    run = os.path.dirname(folder)
    with suppress(OSError):
        os.rmdir(folder)
        os.rmdir(run)
        if os.listdir(top := os.path.dirname(run)) == [".gitignore"]:
            os.unlink(os.path.join(top, ".gitignore"))
        os.rmdir(top)


def _recover(link: str) -> None:
    for path in (link, link + _COPY):
        with suppress(FileNotFoundError):
            info = os.stat(path)
            if link.endswith(f"-{info.st_size}-{int(info.st_mtime * 1000)}"):
                if info.st_nlink == 1:
                    folder = os.path.join(os.path.dirname(os.path.dirname(link)), "recovered")
                    os.makedirs(folder, exist_ok=True)
                    os.rename(path, os.path.join(folder, os.path.basename(link)))
                return


class Held:
    """One file."""

    def __init__(self, found: Found, folders: Folders) -> None:
        self.path, self.info, self.is_checkpoint = found
        self._folders = folders
        self.is_kept = aside.is_kept(self.path)
        kind = "k" if self.is_kept else "c" if self.is_checkpoint else "b"
        info = self.info
        self.name = f"{kind}-{info.st_ino}-{info.st_size}-{int(info.st_mtime * 1000)}"
        self.link = self.copy = ""
        self.is_leased = self.is_dropped = self.needs_copy = False
        self.copied = 0  # Bytes.
        self._descriptor: int | None = None

    def to_json(self) -> dict[str, Any]:
        info = {field: getattr(self.info, field) for field in _FIELDS}
        return {"path": self.path, "is_checkpoint": self.is_checkpoint, "link": self.link, **info}

    @classmethod
    def from_json(cls, stored: dict[str, Any], folders: Folders) -> Held:
        info: Any = SimpleNamespace(**{field: stored[field] for field in _FIELDS})
        held = cls(Found(stored["path"], info, stored["is_checkpoint"]), folders)
        held.link = stored["link"]
        return held

    def make_link(self) -> None:
        def store(target: str) -> str:
            self._folders.join(target)
            if not os.path.exists(target + _DROPPED):
                with suppress(FileExistsError):
                    os.link(self.path, target)
            return target

        with suppress(OSError):
            if self.link:
                self._folders.join(self.link)
            elif self.is_intact():
                self.link = aside.put(store, self._places(self.name, elsewhere=False)) or ""

    def open(self) -> None:
        """The descriptor outlasts even a `git clean` that takes the link."""
        with suppress(OSError):
            self._descriptor = os.open(self.source() or "", os.O_RDONLY)

    def lease(self) -> bool:
        """It fails on most network file systems, and for a file that another user owns."""
        with suppress(OSError):
            if _SET_LEASE and self._descriptor is not None:
                fcntl.fcntl(self._descriptor, _SET_LEASE, fcntl.F_RDLCK)
                self.is_leased = True
        return self.is_leased

    def has_writer_waiting(self) -> bool:
        with suppress(OSError):
            if self.is_leased and self._descriptor is not None:
                return fcntl.fcntl(self._descriptor, _GET_LEASE) != fcntl.F_RDLCK
        return False

    def end_lease(self) -> None:
        was_leased, self.is_leased = self.is_leased, False
        with suppress(OSError):
            if was_leased and self._descriptor is not None:
                fcntl.fcntl(self._descriptor, _SET_LEASE, fcntl.F_UNLCK)

    def make_copy(self, spare: float = 0, where: str = ANYWHERE) -> None:
        """Raises OSError if no disk has room."""

        def goes_on(copied: int) -> bool:
            if self.link and copied // _SHOWN_EVERY != self.copied // _SHOWN_EVERY:
                with suppress(OSError):  # Its size tells the other nodes how far the copy is.
                    os.truncate(self.link + _CLAIM, copied // _SHOWN_EVERY)
            self.copied = copied
            return not self.is_dropped

        def store(target: str) -> str:
            self._folders.join(target)
            aside.copy(source, self.info, target, spare, goes_on)
            if self.is_dropped:
                _remove(target)
            return target

        if source := self.source() or "":
            name = self.name + _COPY
            places = self._places(name, elsewhere=where == ANYWHERE)
            if where == ON_THE_NODE:
                places = aside.on_nodes_disk(self._folders.name, name)
            self.copy = aside.put(store, places) or ""
            self.copied = self.info.st_size

    def has_copy(self) -> bool:
        return any(os.path.exists(path) for path in self._copies())

    def claim(self) -> bool:
        """False if another node is making the copy."""
        with suppress(OSError):
            try:
                if self._folders.is_shared(self.link):
                    os.close(os.open(self.link + _CLAIM, os.O_CREAT | os.O_EXCL, 0o600))
            except FileExistsError:
                return False
        return True

    def claimed(self) -> int:
        """How many bytes another node has copied, or -1 if none is at it."""
        with suppress(OSError):
            return os.path.getsize(self.link + _CLAIM) * _SHOWN_EVERY
        return -1

    def give_up_claim(self) -> None:
        if self.link:
            _remove(self.link + _CLAIM)

    def remove_copy(self) -> None:
        for path in self._copies():
            _remove(path)

    def is_intact(self) -> bool:
        return aside.is_unchanged(self.path, self.info)

    def has_another_name(self) -> bool:
        """As after a rename."""
        with suppress(OSError):
            return aside.is_unchanged(self.link, self.info) and os.stat(self.link).st_nlink > 1
        return False

    def source(self) -> str | None:
        """A path that still has its content."""
        opened = "" if self._descriptor is None else f"/proc/self/fd/{self._descriptor}"
        paths = (self.link, *self._copies(), self.path, opened)
        return next((path for path in paths if aside.is_unchanged(path, self.info)), None)

    def drop(self, for_all_nodes: bool = True) -> None:
        self.is_dropped = True
        self.end_lease()
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
        if for_all_nodes and self._folders.is_shared(self.link):
            with suppress(OSError):
                _touch(self.link + _DROPPED)
        for path in filter(None, (self.link, *self._copies())):
            if for_all_nodes or not self._folders.is_shared(path):
                _remove(path)

    def _copies(self) -> set[str]:
        return {path for path in (self.copy, self.link and self.link + _COPY) if path}

    def _places(self, name: str, elsewhere: bool) -> Iterator[str]:
        folder = self._folders.name
        return aside.places(self.path, self.info.st_dev, folder, name, elsewhere=elsewhere)


def waiting_writers(held: Held) -> Iterator[int]:
    """The pids of those that wait for its lease. The kernel lists them under the lease's number."""
    with suppress(OSError), open("/proc/locks") as file:
        rows = [line.split() for line in file if "LEASE" in line]
        ours = {row[0] for row in rows if row[5].endswith(f":{held.info.st_ino}")}
        yield from (int(row[5]) for row in rows if row[0] in ours and row[1] == "->")


def _touch(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    os.utime(path)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
