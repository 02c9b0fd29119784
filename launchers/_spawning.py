"""Starts a supervisor. It is handed its run afterwards, and so can load while a job is read."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from ..probes._node.system.logout import way_out

SUPERVISOR = "ranktop.launchers._runs.supervisor"
# The first process ends at once, so that a viewer neither waits for imports nor keeps a zombie.
# Those imports make no garbage, and asyncio does without `ssl`.
_DETACH = (
    "import gc, os, sys; os.fork() and os._exit(0); del sys.path[0]; gc.disable(); "
    "sys.modules['ssl'] = None; import asyncio; del sys.modules['ssl']; "
    f"from {SUPERVISOR} import main; main()"
)
# Jobs that wait in the queue have this line, so it and the roles stay the same in every version.
_BATCH = "import sys; del sys.path[0]; from ranktop.launchers._runs.batch.main import main; main()"


class _Starting:
    def __init__(self, label: str, errors: int) -> None:
        """The label is only for `ps`."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._first = subprocess.Popen(
                [*way_out(), sys.executable, "-c", _DETACH, label],
                cwd="/",
                stdin=theirs.fileno(),
                stdout=errors,
                stderr=errors,
                start_new_session=True,
            )

    def hand_over(self, run: str, lock: int, log: int) -> None:
        """A lock that is on its way is held. If the supervisor has died, it is free again."""
        with suppress(ConnectionError):
            socket.send_fds(self._socket, [os.fsencode(run)], [lock, log])
        self.let_go()

    def let_go(self) -> None:
        self._socket.close()
        self._first.wait()


_ahead: list[_Starting] = []


def let_go_ahead() -> None:
    while _ahead:
        _ahead.pop().let_go()


def start_ahead() -> None:
    """For the next run of this process. Without one it ends when this process does."""
    let_go_ahead()
    with suppress(OSError):
        _ahead.append(_Starting(os.environ.get("RANKTOP_HOME", ""), subprocess.DEVNULL))


def start(run: os.PathLike[str], lock: int, log_path: os.PathLike[str]) -> None:
    with open(log_path, "ab") as log:
        starting = _ahead.pop() if _ahead else _Starting(os.fspath(run), log.fileno())
        starting.hand_over(os.fspath(run), lock, log.fileno())


def batch_command(python: str, role: str) -> list[str]:
    """It lacks only the folders to work on."""
    return [python, "-c", _BATCH, role]


def start_tender(
    runs: Sequence[os.PathLike[str]], locks: Sequence[int], log_path: os.PathLike[str], wait: float
) -> None:
    """It asks Slurm about batch runs, acts on the answer and ends. It has their locks till then."""
    let_go_ahead()
    with open(log_path, "ab") as log:
        tender = subprocess.Popen(
            [*batch_command(sys.executable, "tender"), *runs],
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=locks,
            start_new_session=True,
        )
    reaper = threading.Thread(target=tender.wait, daemon=True)
    reaper.start()
    reaper.join(wait)


def receive_run() -> str:
    """In the supervisor, which from then on holds the run's lock and writes to its log."""
    with socket.socket(fileno=os.dup(0)) as starter:
        run, descriptors, _, _ = socket.recv_fds(starter, 1 << 16, 2)
    if not run:
        sys.exit(0)
    lock, log = descriptors
    os.set_inheritable(lock, False)
    with open(os.devnull) as nothing:
        for source, target in ((nothing.fileno(), 0), (log, 1), (log, 2)):
            os.dup2(source, target)
    os.close(log)
    return os.fsdecode(run)
