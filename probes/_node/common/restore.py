"""Puts back what a cleaner of /tmp has deleted from a spool.

A deleted file lives on while a process has it open. So the link, the agent and each keeper hold
open the events and one backup of all files that never change, and any of them can restore both.
"""

from __future__ import annotations

import fcntl
import marshal
import os
import stat
import time

from .light import suppress
from .requests import REQUESTS
from .spool import BACKUP, CLAIMS, CODE, EVENTS, HEARTBEATS, SPEC, Spool
from .trim import copy, floor, mark_floor
from .unpack import claim, is_private, make_private

_MARSHAL_VERSION = 4
_CLEANER_TIME = 0.1  # An `rm -r` would fail at what is put back under its hands.


class GuardedSpool(Spool):
    """A spool whose attempt has started."""

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._backup = GrowingFile(self, BACKUP)
        self._events = GrowingFile(self, EVENTS)
        self._names: list[str] = []

    def restore(self) -> None:
        """Does what it can: a full disk only puts it off."""
        with suppress(OSError, EOFError):
            self._names = self._names or list(self._unchanging())
            # A Python that saves bytecode just after a cleaner has been there makes a folder of it.
            if os.path.isdir(self.path(CODE)) and not os.path.islink(self.path(CODE)):
                _move_code_aside(self)
            missing = [name for name in (BACKUP, EVENTS, *self._names) if not self.has(name)]
            if missing:
                time.sleep(_CLEANER_TIME)
            if self.is_removed():
                return
            self.make_folders()
            self._events.restore()
            self._backup.restore()
            for name, content in self._unchanging().items() if missing else ():
                if name in missing and isinstance(content, str):
                    with suppress(FileExistsError):
                        os.symlink(content, self.path(name))
                elif name in missing and isinstance(content, bytes):
                    make_private(os.path.dirname(self.path(name)))
                    with Draft(self.path(name)) as draft, open(draft, "wb", closefd=False) as file:
                        file.write(content)

    def is_removed(self) -> bool:
        """By ranktop, which empties the backup first. A cleaner only deletes it."""
        return not os.fstat(self._backup.descriptor).st_size

    def follow(self) -> None:
        self._events.follow()
        self._backup.follow()

    def events_from(self, offset: int) -> bytes:
        """Also while a cleaner has taken them. A new agent would else start the ranks again."""
        self._events.follow()
        events = self._events.descriptor
        return os.pread(events, max(0, os.fstat(events).st_size - offset), offset)

    def make_folders(self) -> None:
        if not self.is_ours():
            base = os.path.dirname(self.root)
            if os.path.lexists(base) and not self.is_taken():
                os.chmod(base, 0o700)
            claim(base)
        for folder in (HEARTBEATS, CLAIMS, REQUESTS):
            make_private(self.path(folder))

    def is_ours(self) -> bool:
        return is_private(os.path.dirname(self.root))

    def is_taken(self) -> bool:
        """Once the folder is deleted, any user can make one of its name."""
        with suppress(OSError):
            info = os.lstat(os.path.dirname(self.root))
            return info.st_uid != os.getuid() or not stat.S_ISDIR(info.st_mode)
        return False

    def _unchanging(self) -> dict[str, bytes | str]:
        """The content of each file, and the target of each symlink."""
        backup = self._backup.descriptor
        files: dict[str, bytes | str] = marshal.loads(os.pread(backup, os.fstat(backup).st_size, 0))
        return files


def _move_code_aside(spool: Spool) -> None:
    os.rename(spool.path(CODE), spool.path(f"unused-{os.urandom(4).hex()}"))


def begin(spool: Spool, code: str, spec: bytes) -> None:
    """Makes the backup. The spec says that all is there, so it comes last, as in a restore."""
    if spool.has(CODE):  # Of a launch that got no further than this.
        _move_code_aside(spool)
    os.symlink(code, spool.path(CODE))
    files: dict[str, bytes | str] = {}
    for folder, folders, names in os.walk(spool.root):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (os.path.join(folder, name) for name in names):
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    files[path[len(spool.root) + 1 :]] = file.read()
    with open(spool.path(BACKUP), "wb") as backup:
        marshal.dump({**files, CODE: code, SPEC: spec}, backup, _MARSHAL_VERSION)
    spool.mark(EVENTS)
    for folder in (HEARTBEATS, CLAIMS, REQUESTS):
        os.makedirs(spool.path(folder), exist_ok=True)
    with Draft(spool.path(SPEC)) as draft, open(draft, "wb", closefd=False) as written:
        written.write(spec)


class GrowingFile:
    """An open file of the spool, which follows its name when another process has restored it."""

    def __init__(self, spool: Spool, name: str, is_writer: bool = False) -> None:
        self._path = spool.path(name)
        self._is_writer = is_writer
        self.descriptor = self._open()

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_CREAT * self._is_writer, 0o600)

    def is_deleted(self) -> bool:
        """Or replaced. NFS keeps a link to a file that is open."""
        own = os.fstat(self.descriptor)
        with suppress(OSError):
            return not os.path.samestat(own, os.stat(self._path))
        return not own.st_nlink

    def lock(self) -> bool:
        """Never waits, because the holder may be frozen."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)  # Some file systems have no locks.
        return True

    def unlock(self) -> None:
        with suppress(OSError):
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)

    def follow(self) -> None:
        if self.is_deleted() and is_private(os.path.dirname(os.path.dirname(self._path))):
            with suppress(OSError), open(self._path, "r+b", buffering=0) as restored:
                if self._is_writer:  # It may have been restored from an older copy than ours.
                    self._copy_to(restored.fileno())
                os.dup2(restored.fileno(), self.descriptor, inheritable=False)

    def _copy_to(self, other: int) -> None:
        """What that one lacks at its end."""
        start, offset = floor(self.descriptor), os.fstat(other).st_size
        if offset < start:
            mark_floor(other, start)
            os.ftruncate(other, start)
        copy(self.descriptor, other, max(start, offset), os.fstat(self.descriptor).st_size)

    def restore(self) -> None:
        """Every byte keeps its offset."""
        self.follow()
        if not self.is_deleted() or not self.lock():
            return
        try:
            with Draft(self._path) as draft:
                self._copy_to(draft)
        finally:
            self.unlock()
        self.follow()


class Draft:
    """A file that appears whole or not at all. Of two that are written at once, the first stays."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._draft = f"{path}.{os.urandom(4).hex()}.draft"

    def __enter__(self) -> int:
        self._descriptor = os.open(self._draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        return self._descriptor

    def __exit__(self, error: object, *_: object) -> None:
        os.close(self._descriptor)
        try:
            if not error:
                with suppress(FileExistsError):
                    os.link(self._draft, self._path)
        finally:
            os.unlink(self._draft)
