"""NCCL's settings files, which fill in the variables that a rank's environment lacks."""

from __future__ import annotations

import os
import pwd
import re
import subprocess
from contextlib import suppress
from typing import Any

from ..common.spool import raw
from ..system import software
from ..system.gpus import GpuSource
from ..system.resources import text_of
from .kept import packages

_COPY = "nccl.conf"
_READS_NAMED_FILE, _READS_HOME_VARIABLE = (2, 23), (2, 30)


def read(
    cwd: str, job_env: dict[str, str | None], gpus: GpuSource, spool: str | None = None
) -> dict[str, Any]:
    """The user's file would bring back what the job unsets, so the spool gets a copy without it."""
    given = {**os.environ, **job_env}
    env = {name: value for name, value in given.items() if value is not None}
    library = "nccl" if gpus.visible_variable.startswith("CUDA") else "rccl"
    unset = given.keys() - env.keys()
    lines, can_be_copied = _users_lines(cwd, env, library, unset)
    kept = [line for line in lines if _name(line) not in unset or not can_be_copied]
    copy = os.path.join(spool, _COPY) if spool and kept != lines else None
    if copy:
        with open(copy, "w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in kept)
    system = _lines(f"/etc/{library}.conf")
    return {"settings": _settings(kept + system), "system": _settings(system), "copy": copy}


def _users_lines(
    cwd: str, env: dict[str, str], library: str, unset: set[str]
) -> tuple[list[str], bool]:
    """And whether this NCCL would read another file in their place."""
    named = env.get("NCCL_CONF_FILE") and os.path.join(cwd, env["NCCL_CONF_FILE"])
    account = ""
    with suppress(KeyError):
        account = f"{pwd.getpwuid(os.getuid()).pw_dir}/.{library}.conf"
    home = f"{env['HOME']}/.{library}.conf" if "HOME" in env else ""
    oldest, newer, newest = map(_lines, (account, named or account, named or home))
    if oldest == newer == newest and unset.isdisjoint(map(_name, newest)):
        return newest, True  # Asking for the version starts a Python.
    version = _READS_NAMED_FILE if library == "rccl" else _version(cwd, env)
    if version < _READS_NAMED_FILE:
        return oldest, False
    return newer if version < _READS_HOME_VARIABLE else newest, True


def _version(cwd: str, env: dict[str, str]) -> tuple[int, ...]:
    with suppress(OSError, subprocess.SubprocessError):
        if text := packages(cwd, env).get("nccl"):
            return tuple(map(int, re.findall(r"\d+", text)))
    return _READS_HOME_VARIABLE


def _lines(path: str) -> list[str]:
    return text_of(os.fsdecode(raw(path))).splitlines()


def _name(line: str) -> str:
    return line.partition("=")[0]


def _settings(lines: list[str]) -> dict[str, str]:
    """NCCL strips neither blanks nor quotes, and a name's first line wins."""
    parts = (line.partition("=") for line in reversed(lines))
    found = software.settings({name: value for name, sign, value in parts if sign})
    return {name: value for name, value in found.items() if name.startswith("NCCL_")}
