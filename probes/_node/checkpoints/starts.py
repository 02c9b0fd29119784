"""Has the earlier checkpoints held before each start of the ranks, also a launcher's restart.

The agent runs the holder. A keeper, or the hook in a launcher, waits until it is ready.
"""

from __future__ import annotations

import os
import select
import sys
import time

from ..common.light import Any, suppress
from ..common.quick_json import dumps, loads
from ..common.spool import CLAIMS, EVENTS, SPEC, STOP, VARIABLE, Spool, log_name, now

EARLIER = "RANKTOP_EARLIER"  # In a rank: what `Period` takes.
READY, FINISH = b"ready\n", b"finish\n"
COPYING, COPIED = b"copying\n", b"copied\n"  # Only for `--setup`, which has no spool.
_OF_THE_PERIOD = ("run", "attempt", "since", "until", "ran")
MOST_SEEN = 256  # Of a node's files.
_LONGEST_WAIT = 20.0
_LONGEST_STANDSTILL = 300.0  # Of the copies, as on a file server that hangs.
_SAY_EVERY = 10.0
_LONGEST_FINISH = 90.0
_POLL = 0.25
_MAIN = "import sys; sys.path[0] = sys.argv[1]; from {0}.holder import main; main()"


def before_rank(spool: Spool, spec: Any, rank: int | None) -> str | None:
    """For a keeper. Gives the value of EARLIER, if there is anything earlier."""
    restart = 0
    if spec["restarts"] and rank is not None:
        # torchrun doesn't count a restart that another node has caused.
        restart = max(_latest_restart(spool), int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))
        while not spool.note(f"{CLAIMS}/start-{restart}-{rank}", True):
            restart += 1
    return _await_holder(spool, spec, restart, rank)


def before_restart() -> None:
    """For a torchrun that the job's own command has started. Its ranks inherit the variable."""
    spool = Spool(os.environ[VARIABLE])
    if earlier := _await_holder(spool, spool.read(SPEC), _latest_restart(spool) + 1):
        os.environ[EARLIER] = earlier


def _await_holder(spool: Spool, spec: Any, restart: int, rank: int | None = None) -> str | None:
    if not _has_earlier(spec, restart):
        return None
    if restart:
        spool.note(f"{CLAIMS}/restart-{restart}", time.time())
    deadline = now() + _LONGEST_WAIT
    while now() < deadline and not spool.has(f"{CLAIMS}/held-{restart}"):
        time.sleep(0.01)
    deadline, before, say_at = now() + _LONGEST_STANDSTILL, None, 0.0
    while now() < deadline and (progress := spool.noted(f"{CLAIMS}/copying-{restart}")):
        if spool.has(f"{CLAIMS}/copied-{restart}") or spool.has(STOP):
            break
        if progress != before:
            deadline, before = now() + _LONGEST_STANDSTILL, progress
            if now() >= say_at and progress[1]:
                say_at = now() + _SAY_EVERY
                _say_progress(spool, rank, *progress[:2])
        time.sleep(0.05)
    return dumps(_period(spool, spec, restart))


def _say_progress(spool: Spool, rank: int | None, done: int, total: int) -> None:
    with suppress(OSError), open(spool.open_for_append(log_name(rank)), "w") as log:
        log.write(
            "ranktop: copying the earlier checkpoints, so that this attempt can't destroy them: "
            f"{done / 2**30:.1f} of {total / 2**30:.1f} GiB\n"
        )


def is_stopped_before_the_copies(spool: Spool) -> bool:
    """A rank that started now could still destroy a checkpoint, in the moment until its signal."""
    restart = _latest_restart(spool)
    is_copying = spool.has(f"{CLAIMS}/copying-{restart}")
    return is_copying and spool.has(STOP) and not spool.has(f"{CLAIMS}/copied-{restart}")


def _has_earlier(spec: Any, restart: int) -> bool:
    return bool(spec.get("earlier") and (restart or spec["earlier"]["attempt"] > 1))


def _period(spool: Spool, spec: Any, restart: int) -> dict[str, Any]:
    period = {name: spec["earlier"][name] for name in _OF_THE_PERIOD}
    if restart:
        until = spool.noted(f"{CLAIMS}/restart-{restart}") or time.time()
        period.update(restart=restart, until=until, ran=[*period["ran"], [period["until"], until]])
    return period


def _latest_restart(spool: Spool) -> int:
    with suppress(OSError):
        names = (name.partition("-") for name in os.listdir(spool.path(CLAIMS)))
        return max((int(number) for kind, _, number in names if kind == "restart"), default=0)
    return 0


def _written(spool: Spool, field: str) -> list[str]:
    """The folders or the files that the ranks were seen to write, the latest first."""
    found = []
    with suppress(OSError), open(spool.path(EVENTS), "rb") as file:
        for line in (line for line in file if line.startswith(b'{"type":"writes"')):
            with suppress(ValueError):
                found.append(loads(line.strip()).get(field))
    return list(filter(None, reversed(found)))


class HolderProcess:
    def __init__(self, request: dict[str, Any]) -> None:
        import subprocess

        top = __file__
        for _ in __name__.split("."):
            top = os.path.dirname(top)
        command = [sys.executable, "-E", "-s", "-S", "-c", _MAIN.format(__package__), top]
        pipe = subprocess.PIPE
        self._process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0)
        self._send(dumps(request).encode() + b"\n")
        is_copying = self._read(_LONGEST_WAIT) == COPYING
        self._copy_deadline = now() + _LONGEST_STANDSTILL * is_copying

    def is_copying(self) -> bool:
        """Waits a while for it to end."""
        line = self._read(_SAY_EVERY) if now() < self._copy_deadline else b""
        if line == COPYING:
            self._copy_deadline = now() + _LONGEST_STANDSTILL
        return line not in (COPIED, b"")

    def has_died(self) -> bool:
        return self._read(0) == b""

    def finish(self) -> list[Any]:
        """Gives what it has kept, or could not."""
        self._send(FINISH)
        while (line := self._read(_LONGEST_FINISH)) in (READY, COPYING, COPIED):
            pass
        return list(loads(line.strip())) if line else []

    def _send(self, data: bytes) -> None:
        with suppress(OSError):
            while data:
                data = data[self._process.stdin.write(data) :]

    def _read(self, seconds: float) -> bytes | None:
        output = self._process.stdout
        return output.readline() if select.select([output], [], [], seconds)[0] else None


class HolderHost:
    """For a thread of the agent. It keeps a holder running for the latest start of the ranks."""

    def __init__(self, spool: Spool, spec: Any) -> None:
        import threading

        self._spool, self._spec = spool, spec
        self._holder: HolderProcess | None = None
        self._restart = 0
        self.has_ended = threading.Event()

    def run(self) -> None:
        for report in (self._spec.get("earlier") or {}).get("kept_from_setup", ()):
            self._spool.append({**report, "at": now()})
        while True:
            restart = max(self._restart, _latest_restart(self._spool))
            if self._holder and self._holder.has_died():
                self._holder = None
            if self._holder and restart > self._restart:
                self._holder.finish()
                self._holder = None
            if not self._holder and _has_earlier(self._spec, restart):
                self._holder, self._restart = HolderProcess(self._request(restart)), restart
            if self._holder:
                self._spool.note(f"{CLAIMS}/held-{restart}", True)
            if self.has_ended.wait(_POLL):
                break
        if self._holder:
            self._holder.finish()

    def _request(self, restart: int) -> dict[str, Any]:
        spec, spool = self._spec, self._spool
        seen = {
            "folders": [*_written(spool, "folder"), *spec["earlier"]["folders"]],
            "files": [*_written(spool, "file")[:MOST_SEEN], *spec["earlier"].get("files", ())],
        }
        return {
            "earlier": {**spec["earlier"], **_period(spool, spec, restart), **seen},
            "spool": spool.root,
            "owner": os.path.basename(spool.root),
            "cwd": spec["cwd"],
            "hook": spec["hook"],
            "words": (spec["ranks"] or [spec["launcher"] or spec["script"]])[0]["argv"],
            "variables": {name: value for name, value in spec["env"].items() if value},
        }
