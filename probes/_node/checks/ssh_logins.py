"""Tries the logins that mpirun will make from this node."""

from __future__ import annotations

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from ..common.spool import now

_AT_ONCE = 16
_TIMEOUT = 10


def attempt(names: list[str]) -> dict[str, str | None]:
    """Why `ssh` refuses each name, or None where it gets in. One that is slow is left out."""
    problems: dict[str, str | None] = {}
    deadline = now() + _TIMEOUT

    def log_in(name: str) -> None:
        command = ["ssh", "-x", "-o", "BatchMode=yes", "--", name, "true"]
        if now() >= deadline:
            return
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=deadline - now()
            )
        except subprocess.TimeoutExpired:
            return
        except OSError as error:
            problems[name] = f"ssh: {error.strerror}"
        else:
            said = os.fsdecode(done.stderr).strip().rpartition("\n")[2][:300]
            problems[name] = (said or "ssh failed") if done.returncode == 255 else None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(log_in, names))
    return problems
