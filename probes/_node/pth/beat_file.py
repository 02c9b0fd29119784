"""Where an installed hook leaves its heartbeat: in a file that has no name and lies in memory.

It ends with its process however that ends, needs no disk, and can be opened only through
/proc/PID/fd, which is closed to other users and which Yama's limit on ptrace does not cover. The
name of the hook's thread gives the format and the descriptor, and a fork has no such thread.
"""

from __future__ import annotations

import _thread
import os
import stat
from binascii import crc32

from ..common.light import Any, Iterable, suppress
from ..common.quick_json import dumps, loads

# A hook outlives the ranktop that installed it. Raise this when a field changes its meaning.
_FORMAT = 1
_ANY_FORMAT = "ranktop"
_THREAD = f"{_ANY_FORMAT}{_FORMAT}:"
_HEAD = 8  # The length and the checksum, by which a reader tells that it has met a write.
_LARGEST = 1 << 20
_ORDER_AT = 2 * _LARGEST
_TRIES = 3


class BeatFile:
    def __init__(self) -> None:
        self._descriptor = -1
        self._identity: tuple[int, int] | None = None
        self._named: tuple[int, int] | None = None

    def write(self, beat: dict[str, Any]) -> None:
        """From the hook's thread, but for the last one."""
        # The job may have closed the descriptor, and its number may now be one of the job's files.
        if not self._identity or _identity_of(self._descriptor) != self._identity:
            self._descriptor = _open_nameless()
            self._identity = _identity_of(self._descriptor)
        os.pwrite(self._descriptor, _packed(beat), 0)
        named = (beat["thread"], self._descriptor)
        if named != self._named and beat["thread"] == _thread.get_native_id():
            with open("/proc/thread-self/comm", "w") as name:
                name.write(f"{_THREAD}{self._descriptor}")
            self._named = named

    def take_order(self) -> Any:
        """What `ranktop profile` has left behind the heartbeat."""
        with suppress(OSError, ValueError):
            if self._identity and _identity_of(self._descriptor) == self._identity:
                if order := _unpacked(self._descriptor, _ORDER_AT):
                    os.ftruncate(self._descriptor, _ORDER_AT)
                return order
        return None


def _identity_of(descriptor: int) -> tuple[int, int] | None:
    with suppress(OSError):
        info = os.fstat(descriptor)
        return info.st_dev, info.st_ino
    return None


def _open_nameless() -> int:
    import fcntl

    try:
        opened = os.memfd_create("ranktop-heartbeat")
    except (AttributeError, OSError):  # Pythons that are built for an old glibc, as conda's are.
        try:
            opened = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
        except OSError:
            opened = os.open("/tmp", os.O_TMPFILE | os.O_RDWR, 0o600)
    try:
        return fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, 3)  # Not in place of a closed stdout.
    finally:
        os.close(opened)


def is_of_another_format(thread_names: Iterable[str]) -> bool:
    return any(n.startswith(_ANY_FORMAT) and not n.startswith(_THREAD) for n in thread_names)


def _packed(value: object) -> bytes:
    data = dumps(value).encode()
    return len(data).to_bytes(4, "little") + crc32(data).to_bytes(4, "little") + data


def _unpacked(descriptor: int, offset: int) -> Any:
    for _ in range(_TRIES):
        head = os.pread(descriptor, _HEAD, offset)
        if not head:
            break
        size = min(_LARGEST, int.from_bytes(head[:4], "little"))
        data = os.pread(descriptor, size, offset + _HEAD)
        if crc32(data).to_bytes(4, "little") == head[4:]:
            return loads(data)
    return None


def read(pid: int, thread_names: Iterable[str], order: object = None) -> Any:
    """None if that process has no hook. An `order` for a profile is left for a hook that has them.

    The checksum shows that the file is the hook's, before anything is written to it.
    """
    number = next((name[len(_THREAD) :] for name in thread_names if name.startswith(_THREAD)), "")
    path = f"/proc/{pid}/fd/{number}"
    with suppress(OSError, ValueError):
        info = os.stat(path)
        if stat.S_ISREG(info.st_mode) and not info.st_nlink:
            with open(path, "r+b" if order else "rb", buffering=0) as file:
                beat = _unpacked(file.fileno(), 0)
                if order and isinstance(beat, dict) and "profile" in beat:
                    os.pwrite(file.fileno(), _packed(order), _ORDER_AT)
                return beat
    return None
