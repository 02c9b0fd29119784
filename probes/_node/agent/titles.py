"""How a process shows in `ps`. One that the job depends on must not match `pkill -f ranktop`."""

from __future__ import annotations

import os

from ..common.light import suppress
from ..common.saved_env import ROOM, ROOM_VALUE
from ..common.spool import KEEPER, VARIABLE

_FIRST_ARGUMENT = 45  # In /proc/PID/stat, after the program's name.


def show_as_keeper(role: object) -> None:
    """`pkill python` then passes it by too."""
    _set_arguments([KEEPER.encode(), str(role).encode()])
    with suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as name:
        name.write(KEEPER.encode())


def show_as(command: list[str]) -> bool:
    return _set_arguments(list(map(os.fsencode, command)))


def mark_as_of_the_job(spool: str) -> bool:
    """In a fork, for which /proc shows its parent's variables. False if that can't be done."""
    mark, room = os.fsencode(f"{VARIABLE}={spool}\0{ROOM}="), f"{ROOM}={ROOM_VALUE}".encode()
    with suppress(OSError, ValueError), open("/proc/self/environ", "rb") as file:
        place = (b"\0" + file.read()).index(b"\0" + room)
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            return len(mark) <= len(room) and bool(
                os.pwrite(memory.fileno(), mark, _addresses()[2] + place)
            )
    return False


def _addresses() -> list[int]:
    """Where the arguments start and end, and where the variables start."""
    with open("/proc/self/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    start, end, variables = map(int, fields[_FIRST_ARGUMENT : _FIRST_ARGUMENT + 3])
    return [start, end, variables]


def shorten_paths(folder: str) -> None:
    """In a launcher, whose command line names files in that folder."""
    with suppress(OSError), open("/proc/self/cmdline", "rb") as file:
        parts = (word.partition(os.fsencode(folder)) for word in file.read().split(b"\0")[:-1])
        _set_arguments([head + b"..." * bool(found) for head, found, _ in parts])


def _set_arguments(words: list[bytes]) -> bool:
    """Python works from its own copy of them. True if they have all been set."""
    with suppress(OSError, ValueError):
        start, end, _ = _addresses()
        if start < end:
            with open("/proc/self/mem", "r+b", buffering=0) as memory:
                line = b"\0".join(words)
                os.pwrite(memory.fileno(), line[: end - start - 1].ljust(end - start, b"\0"), start)
                return len(line) < end - start
    return False
