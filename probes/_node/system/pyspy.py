"""Stacks from outside a process, by py-spy, for where the hook can't speak.

py-spy only reads the process's memory: it neither pauses nor signals it.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import threading
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import Any, Callable

from ..common.bounded import within
from ..common.frames import describe_lines
from ..common.spool import Spool

WANTED = "py-spy-wanted"
_SENT = "py-spy"
_REFUSED = "py-spy-refused"
_DENIED = "ptrace is denied on the node, so py-spy can't read it"
_OLDEST = (0, 4, 2)
_TIME_LIMIT = 10
_SEARCH_LIMIT = 2
_TRIES = 3  # The memory of a running process can change under the reader.
_Reader = Callable[[Any, int], "dict[str, Any]"]


def platform() -> str:
    return f"{sys.platform} {os.uname().machine}"


def installed() -> str | None:
    """None too where its folders hang, which may be just what the ranks are stuck on."""
    from shutil import which

    def search() -> str | None:
        return which("py-spy", path=os.path.dirname(sys.executable)) or which("py-spy")

    with suppress(TimeoutError):
        return within(_SEARCH_LIMIT, "the search for py-spy", search)
    return None


@lru_cache(maxsize=None)
def _is_new_enough(program: str) -> bool:
    """An older one can't read the latest Pythons."""

    def version() -> tuple[int, ...]:
        said = subprocess.run([program, "--version"], capture_output=True, timeout=_SEARCH_LIMIT)
        return tuple(map(int, re.findall(rb"\d+", said.stdout)))

    with suppress(OSError, subprocess.TimeoutExpired):
        return within(_SEARCH_LIMIT, "py-spy --version", version) >= _OLDEST
    return False


def receive(spool: Spool, packed: bytes, problem: str | None) -> None:
    """Takes the supervisor's answer to `WANTED`."""
    draft = spool.path(f"{_SENT}.draft")
    if not problem:
        try:
            with open(draft, "wb") as file:
                file.write(zlib.decompress(packed))
            os.chmod(draft, 0o700)
            os.replace(draft, spool.path(_SENT))
        except OSError as error:
            problem = f"py-spy could not be stored on the node: {error.strerror}"
    with suppress(OSError):
        if problem:
            spool.write(_REFUSED, problem)
        os.unlink(spool.path(WANTED))


class Spy:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._seen: dict[tuple[int, float], dict[str, Any]] = {}
        self._asked: set[tuple[int, float]] = set()

    def program(self) -> tuple[str | None, str | None]:
        """Its path, or why there is none. Neither while it is being sent."""
        if self._spool.has(_SENT):
            return self._spool.path(_SENT), None
        program, problem = installed(), self._spool.read(_REFUSED)
        if program and (problem or _is_new_enough(program)):
            return program, None
        if not problem:
            self._spool.mark(WANTED)
        return None, problem

    def stack_of(self, pid: int, since: float) -> dict[str, Any]:
        """A `stack` or a `problem`, taken once for each pause. Empty until it is there."""
        key = (pid, since)
        self._asked.add(key)
        if key not in self._seen:
            program, problem = self.program()
            if not program:
                return {"problem": problem} if problem else {}
            result = self._seen[key] = {}
            threading.Thread(target=lambda: result.update(dump(program, pid)), daemon=True).start()
        return dict(self._seen[key])

    def forget_the_rest(self) -> None:
        self._seen = {key: seen for key, seen in self._seen.items() if key in self._asked}
        self._asked = set()


def dump(program: str, pid: int, read: _Reader | None = None) -> dict[str, Any]:
    """`read` makes something else than one `stack` of py-spy's threads."""
    # A timeout on py-spy is not enough: it may outlast a kill, and source files may hang too.
    try:
        return within(_TIME_LIMIT, ("py-spy", pid), lambda: _dump(program, pid, read or _stack))
    except (TimeoutError, subprocess.TimeoutExpired):
        return {"problem": f"py-spy gave no answer in {_TIME_LIMIT} s"}
    except Exception as error:  # It would end its thread unseen.
        return {"problem": f"py-spy's answer could not be read: {error!r}"}


def _dump(program: str, pid: int, read: _Reader) -> dict[str, Any]:
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    for _ in range(_TRIES):
        try:
            done = subprocess.run(command, capture_output=True, timeout=_TIME_LIMIT)
        except OSError as error:
            return {"problem": f"py-spy can't run on the node: {error.strerror}"}
        # Not by its exit status, which the agent's own reaping can take away.
        with suppress(ValueError, LookupError, TypeError):
            return read(json.loads(done.stdout), pid)
        if (problem := problem_in(done.stderr)) == _DENIED:
            break
    return {"problem": problem}


def problem_in(errors: bytes) -> str:
    said = errors.decode("utf-8", "replace").strip()
    if any(words in said.lower() for words in ("permission denied", "not permitted")):
        return _DENIED
    return "py-spy failed: " + (said.split("\n")[0][:200] or "it found no stack")


def _stack(threads: list[dict[str, Any]], pid: int) -> dict[str, Any]:
    """Of the thread that holds the GIL, else of the main one."""
    thread = min(
        (thread for thread in threads if thread["frames"]),
        key=lambda t: (
            not t["owns_gil"],
            t["os_thread_id"] != pid,
            t["thread_name"] != "MainThread",
        ),
    )
    lines = [
        (f["filename"], f["line"], f["name"].rpartition(".")[2]) for f in reversed(thread["frames"])
    ]
    return {"stack": describe_lines(lines, with_source=True)}
