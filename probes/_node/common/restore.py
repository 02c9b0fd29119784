"""Puts back what a cleaner of /tmp has deleted from a spool.

A deleted file lives on while a process has it open. So the link, the agent and each keeper hold
open the events and one backup of all files that never change, and any of them can restore both.
So can each rank's hook. Restoring makes a copy, and the holders take it up one after another.
"""

from __future__ import annotations

import fcntl
import marshal
import os
import stat
import sys
import time

from .light import Iterator, suppress
from .quick_json import loads
from .requests import REQUESTS
from .spool import BACKUP, CLAIMS, CODE, EVENTS, HEARTBEATS, SPEC, Spool
from .trim import copy, floor, skip_to
from .unpack import claim, is_private, make_private

_MARSHAL_VERSION = 4
_CLEANER_TIME = 0.1  # An `rm -r` would fail at what is put back under its hands.
_MOST_FOR_OLDER_COPIES = 16 << 20  # A holder that is stuck must not cost the disk a second log.


class GuardedSpool(Spool):
    """A spool whose attempt has started."""

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._backup = GrowingFile(self, BACKUP)
        try:
            self._events = GrowingFile(self, EVENTS)
        except OSError:
            os.close(self._backup.descriptor)  # A hook tries again and again.
            raise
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

    def started_as(self, rank: int | None) -> list[int]:
        """The pids that have been registered as that rank, the latest last."""
        pids = []
        for line in self.events_from(0).splitlines():
            with suppress(ValueError):
                if line.startswith(b'{"type":"started"') and (event := loads(line))["rank"] == rank:
                    pids.append(event["pid"])
        return pids

    def close(self) -> None:
        os.close(self._backup.descriptor)
        os.close(self._events.descriptor)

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
            if os.path.isfile(path) and path != spool.path(EVENTS):  # --setup may have had some.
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

    def __init__(
        self, spool: Spool, name: str, is_writer: bool = False, is_intact: bool = False
    ) -> None:
        """With `is_intact`, no cleaner can have been at it, which saves a search of /proc."""
        self._spool, self.name, self._path = spool, name, spool.path(name)
        self._is_writer = is_writer
        self._older: list[str] | None = [] if is_intact else None  # None until they are looked for.
        self._older_until = 0
        self.descriptor = self._open(is_intact)

    def _open(self, is_intact: bool) -> int:
        """A new file would take the place of one that a cleaner has deleted under its writer."""
        with suppress(FileNotFoundError):
            return os.open(self._path, os.O_RDWR)
        for held in () if is_intact else self._held_copies():
            with suppress(OSError):
                return self._open_held(held)
        return os.open(self._path, os.O_RDWR | os.O_CREAT * self._is_writer, 0o600)

    def _places(self) -> list[str]:
        return [self._path]

    def _names_in_proc(self) -> set[str]:
        places = [f"{os.path.realpath(f)}/{name}" for f, name in map(os.path.split, self._places())]
        return {place + end for place in places for end in ("", " (deleted)")}

    def _held_copies(self) -> list[str]:
        """Their paths in /proc, the longest first."""
        names, sizes = self._names_in_proc(), {}
        for held in _own_descriptors():
            with suppress(OSError):
                if os.readlink(held) in names:
                    sizes[held] = os.stat(held).st_size
        return sorted(sizes, key=lambda held: -sizes[held])

    def _open_held(self, held: str) -> int:
        """Its holder may by now have a file of the job under that number."""
        found = os.open(held, os.O_PATH)
        try:
            own = f"/proc/self/fd/{found}"
            if os.readlink(own) in self._names_in_proc() and os.fstat(found).st_uid == os.getuid():
                return os.open(own, os.O_RDWR)
            raise FileNotFoundError(held)
        finally:
            os.close(found)

    def catch_up(self) -> None:
        """With the longest copy that any process holds."""
        for held in self._held_copies():
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                with open(self._open_held(held), "rb", buffering=0) as longest:
                    copy_the_rest(longest.fileno(), self.descriptor)
                return

    def older_copies(self) -> list[str]:
        """They are looked for once for each copy that we take up."""
        if self._older is None:
            self._older = self._held_copies()
            self._older_until = os.fstat(self.descriptor).st_size + _MOST_FOR_OLDER_COPIES
        return self._older

    def fill_older_copies(self, size: int) -> None:
        """Until their holders have followed, for one of them may be the last to survive."""
        older, still_held = self.older_copies(), []
        for held in older if size <= self._older_until else ():
            with suppress(OSError), open(self._open_held(held), "rb", buffering=0) as file:
                is_near = os.fstat(file.fileno()).st_size >= size - _MOST_FOR_OLDER_COPIES
                if is_near and not os.path.sameopenfile(file.fileno(), self.descriptor):
                    copy_the_rest(self.descriptor, file.fileno())
                    still_held.append(held)
        self._older = still_held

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
                    copy_the_rest(self.descriptor, restored.fileno())
                self._take_up(restored.fileno())

    def _take_up(self, other: int) -> None:
        os.dup2(other, self.descriptor, inheritable=False)
        self._older = None

    def restore(self) -> None:
        """Every byte keeps its offset."""
        self.follow()
        if not self.is_deleted() or not self.lock():
            return
        try:
            self.catch_up()
            with Draft(self._path) as draft:
                copy_the_rest(self.descriptor, draft)
        finally:
            self.unlock()
        self.follow()


def copy_the_rest(source: int, target: int) -> None:
    """What the target lacks at its end."""
    start = floor(source)
    if os.fstat(target).st_size < start:
        skip_to(target, start)
    copy(source, target, os.fstat(target).st_size, os.fstat(source).st_size)


def _own_descriptors() -> Iterator[str]:
    """Of all this user's processes."""
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid == os.getuid():
                yield from (f"/proc/{pid}/fd/{number}" for number in os.listdir(f"/proc/{pid}/fd"))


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
