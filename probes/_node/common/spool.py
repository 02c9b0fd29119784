"""An attempt's folder on a node. The link, the agent, the keepers and the hooks meet only here."""

from __future__ import annotations

import os
import sys
import time

from .light import suppress
from .quick_json import dumps, loads

TYPE_CHECKING = False  # Importing typing would slow every rank's start.
if TYPE_CHECKING:
    from typing import Any, TypeVar

    _Own = TypeVar("_Own", bound="Spool")

EVENTS = "events"
LAUNCHER = "launcher"
CODE = "code"  # A symlink to the folder of the version that started the attempt.
SPEC = "spec.json"
LAUNCHED_CODE = "in-place.json"  # The hashes of the files that the job runs in place.
STOP = "stop"
FAILED = "failed"
READINGS = "readings.json"
HEARTBEATS = "heartbeats"
PAUSED = "paused-"
CLAIMS = "claims"
DONE = "done"
BACKUP = "backup"
SAVING = "saving"
STEP = f"{CLAIMS}/step"  # Holds the pid of the task of the agent's Slurm step.
TRACER = f"{CLAIMS}/tracer"  # Holds the pid of an agent that traces the keepers.
TERMINATED = f"{CLAIMS}/terminated"  # Holds the time of Slurm's latest SIGTERM.
VARIABLE = "RANKTOP_SPOOL"  # Marks the job's processes.
HOOK = "RANKTOP_HOOK"  # The hook's folder, for an installed hook to find without PYTHONPATH.
OWNER = "RANKTOP_OWNER"  # Marks those, ours, and what `--setup` started.
RANK = "RANKTOP_RANK"  # In a rank: its number, its pid, and "keeper" or "self" for who registered.
FIRST_PYTHON = "RANKTOP_HOOKED"  # In a rank: the pid of its first Python.
LAUNCHERS = "RANKTOP_LAUNCHERS"  # In a launcher: the pids that note how their children end.
KEEPER = "rank_keeper"  # A keeper's name in `ps`.
_TRIES_WHILE_DELETED = 30


def now() -> float:
    """Seconds on a clock that all processes of this node share and nobody can set."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def log_name(rank: int | None) -> str:
    return f"{LAUNCHER}.log" if rank is None else f"rank-{rank}.log"


def asked_note(pid: int) -> str:
    """Holds the signal by which that process was asked to end."""
    return f"{CLAIMS}/asked-{pid}"


def signal_note(number: int) -> str:
    """Holds the time at which one of our processes in a Slurm step got that signal."""
    return f"{CLAIMS}/signal-{number:d}"


def rank_note(pid: int) -> str:
    """Holds the rank as which that process is registered."""
    return f"{CLAIMS}/{pid}"


def status_note(pid: int) -> str:
    """Holds the wait status and the time of that process's end, until that is in the events."""
    return f"{CLAIMS}/status-{pid}"


def guessed_status_note(pid: int) -> str:
    """Holds the wait status that a rank expects to end with, in case nobody sees the real one."""
    return f"{CLAIMS}/guessed-status-{pid}"


def holder_note(rank: int) -> str:
    """Under an sbatch script: holds the pid that has this number, and whether it is sure of it."""
    return f"{CLAIMS}/holder-{rank}"


def retired_note(rank: int, pid: int) -> str:
    """Under an sbatch script: that process has turned out not to be this rank."""
    return f"{CLAIMS}/retired-{rank}-{pid}"


def pause_file(pid: int) -> str:
    """Describes where that process waits at pdb's prompt."""
    return f"{HEARTBEATS}/{PAUSED}{pid}"


def raw(text: str) -> bytes:
    """The bytes that the user typed, whatever this node's locale is."""
    return text.encode("utf-8", "surrogateescape")


class Spool:
    def __init__(self, root: str) -> None:
        self.root = root

    @classmethod
    def around_this_code(cls: type[_Own]) -> _Own:
        package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        return cls(os.path.dirname(os.path.dirname(package)))

    def path(self, *names: str) -> str:
        return os.path.join(self.root, *names)

    def script(self, role: str) -> str:
        return self.path(CODE, f"ranktop_{role}.py")

    def command(self, role: str) -> list[str]:
        """Runs our code untouched by the job's packages and PYTHON* variables."""
        return [sys.executable, "-E", "-s", "-S", self.script(role)]

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path(name))

    def logs(self) -> list[str]:
        with suppress(OSError):
            return [name for name in os.listdir(self.root) if name.endswith(".log")]
        return []

    def read(self, name: str) -> Any:
        try:
            with open(self.path(name), "rb") as file:
                return loads(file.read())
        except (OSError, ValueError):
            return None

    def write(self, name: str, value: object) -> None:
        draft = self.path(f"{name}.{os.getpid()}.draft")
        with open(draft, "w") as file:
            file.write(dumps(value))
        os.replace(draft, self.path(name))

    def open_for_append(self, name: str) -> int:
        return os.open(self.path(name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def mark(self, name: str) -> None:
        """An empty file, which even a full disk takes."""
        with suppress(OSError):
            os.close(self.open_for_append(name))

    def note(self, name: str, value: object) -> bool:
        """Up to 59 bytes, in a symlink, which takes no disk block. False if the name is taken."""
        try:
            os.symlink(dumps(value), self.path(name))
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def renew_note(self, name: str, value: object) -> None:
        draft = f"{name}.{os.getpid()}.draft"
        self.note(draft, value)
        with suppress(OSError):
            os.replace(self.path(draft), self.path(name))

    def noted(self, name: str) -> Any:
        try:
            return loads(os.readlink(self.path(name)))
        except OSError:
            return None

    def remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self.path(name))

    def asked_by(self, pid: int) -> int | None:
        """The signal by which that process was asked to end. A cleaner may have taken its note."""
        number: int | None = self.noted(asked_note(pid))
        if not number and not self.has(EVENTS):
            self.restore()
        with suppress(OSError, ValueError), open(self.path(EVENTS), "rb") as file:
            asked = (loads(line.strip()) for line in file if line.startswith(b'{"type":"asked"'))
            return number or next((e["signal"] for e in asked if e["pid"] == pid), None)
        return number

    def follow(self) -> None:
        """For one that holds files open: takes up those that another process has restored."""

    def restore(self) -> None:
        """A cleaner has been here. Those who hold the files open put them back."""
        time.sleep(0.1)

    def emit(self, kind: str, **fields: object) -> bool:
        return self.append({"type": kind, "at": now(), **fields})

    def append(self, event: dict[str, object]) -> bool:
        """In one write, so that writers need no lock. False if a full disk dropped it."""
        line = f"\n{dumps(event)}\n".encode()  # The first newline closes a record that was torn.
        for _ in range(_TRIES_WHILE_DELETED):
            try:
                descriptor = os.open(self.path(EVENTS), os.O_WRONLY | os.O_APPEND)
                try:
                    is_whole = os.write(descriptor, line) == len(line)
                    if os.fstat(descriptor).st_nlink:
                        return is_whole
                finally:
                    os.close(descriptor)
            except FileNotFoundError:
                self.restore()
            except OSError:
                break
        return False

    def register(
        self, rank: int | None, pid: int, keeper: int | None = None, **fields: object
    ) -> None:
        """The one way by which a process becomes known as a rank, or with None as the launcher."""
        if rank is not None:
            self.renew_note(rank_note(pid), rank)
        self.emit("started", rank=rank, pid=pid, keeper=keeper, **fields)

    def emit_exit(
        self,
        rank: int | None,
        status: int | None,
        asked_by: int | None,
        left: list[int] | None = None,
        dropped: bytes = b"",
        at: float | None = None,
    ) -> None:
        """Records a wait status, or None where nobody saw it, with the end of the log."""
        code = killer = None
        if status is not None and os.WIFSIGNALED(status):
            killer = os.WTERMSIG(status)
        elif status is not None:
            code = os.WEXITSTATUS(status)
        self.emit(
            "exited",
            at=at or now(),
            rank=rank,
            exit_code=code,
            signal=_signal_name(killer),
            asked_by=_signal_name(asked_by),
            **self.end_of_log(rank, dropped),
            left=left or [],
        )

    def end_of_log(self, rank: int | None, dropped: bytes = b"") -> dict[str, object]:
        """The fields for the record of an exit."""
        size = 0
        with suppress(OSError):
            size = os.stat(self.path(log_name(rank))).st_size
        return {"tail": self.tail(rank) + dropped.decode("utf-8", "replace"), "log_size": size}

    def tail(self, rank: int | None, size: int = 32 << 10) -> str:
        try:
            with open(self.path(log_name(rank)), "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - size))
                return file.read(size).decode("utf-8", "replace")
        except OSError:
            return ""


def _signal_name(number: int | None) -> str | None:
    if number is None:
        return None
    import signal

    try:
        return signal.Signals(number).name
    except ValueError:
        return f"SIG{number}"
