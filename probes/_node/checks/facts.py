"""What a plan needs to know of this node."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from ..common.bounded import answer_or_exit, within
from ..common.fingerprints import fingerprints
from ..common.secret_names import secrets_in_variables
from ..common.spool import raw
from ..system import credential_files, network, software
from ..system.gpu_processes import devices
from ..system.gpus import GpuSource
from ..system.resources import text_of
from . import nccl_conf, own_launcher

_CONF_LIMIT = 10.0


def gather(cwd: str, spool: str, gpus: GpuSource, request: dict[str, Any]) -> dict[str, Any]:
    connection = os.environ.get("SSH_CONNECTION", "").split()
    clock_ahead = time.time() - request.get("now", 0)
    in_files = credential_files.secrets({**os.environ, **request.get("env", {})}, cwd)
    return {
        "clock_ahead": clock_ahead,
        "python": sys.executable,
        "python_version": sys.version.split()[0],
        "cwd": cwd,
        "env": software.settings(os.environ),
        "nccl_conf": _nccl_conf(cwd, spool, gpus, request.get("env", {})),
        "interfaces": network.interfaces(),
        "in_container": network.in_container(),
        "login_address": connection[2] if len(connection) == 4 else None,
        "gpus": devices(gpus),
        **gpus.condition(),
        "files": [name for name in request["files"] if is_file(cwd, name)],
        "programs": [name for name in request["programs"] if _can_run(cwd, name)],
        "modules": [name for name in request["modules"] if _can_import(cwd, name, request["path"])],
        "tool": request["tool"] and _find_tool(request["tool"], cwd, request["about_tool"]),
        "hostname": os.uname().nodename,
        "is_root": os.geteuid() == 0,
        "secrets": fingerprints((*secrets_in_variables(os.environ), *in_files), request["salt"]),
        "own_launcher": answer_or_exit(
            "reading the script", own_launcher.find, cwd, request.get("command") or []
        ),
        "time": time.time(),
    }


def _nccl_conf(cwd: str, spool: str, gpus: GpuSource, env: dict[str, Any]) -> dict[str, Any]:
    """A job that has no use for NCCL may run although its home folder hangs."""
    try:
        return within(_CONF_LIMIT, "nccl.conf", lambda: nccl_conf.read(cwd, env, gpus, spool))
    except OSError:
        return {"is_known": False}


def _within(cwd: str, name: str) -> bytes:
    return os.path.join(raw(cwd), raw(name))


def is_file(cwd: str, name: str) -> bool:
    return answer_or_exit(f"the file system of {name}", os.path.isfile, _within(cwd, name))


def _can_run(cwd: str, name: str) -> bool:
    program = _within(cwd, name) if "/" in name else raw(name)
    return bool(answer_or_exit(f"the search for {name} on PATH", shutil.which, program))


def _can_import(cwd: str, name: str, path: str | None) -> bool:
    env = os.environ if path is None else {**os.environ, "PYTHONPATH": path}
    what = f"{sys.executable}, asked for the module {name},"
    with suppress(ChildProcessError):  # As when the module's package is missing.
        return bool(answer_or_exit(what, software.search, name, cwd, env).file)
    return False


def _find_tool(name: str, cwd: str, about: dict[str, Any]) -> dict[str, Any] | None:
    """A launcher is looked for beside the job's Python first."""
    folders = os.pathsep.join((os.path.dirname(sys.executable), os.environ.get("PATH", "")))
    path = answer_or_exit(f"the search for {name} on PATH", shutil.which, name, path=folders)
    if not path:
        return None
    found: dict[str, Any] = {"path": path}
    if "version" in about:
        options = {"stdin": subprocess.DEVNULL, "capture_output": True}
        asked = answer_or_exit(f"{path} --version", subprocess.run, [path, "--version"], **options)
        found["version"] = os.fsdecode(asked.stdout + asked.stderr)[:200]
    if "config" in about:
        what, named = "the file system of accelerate's config", (about["config"], about["home"])
        found.update(answer_or_exit(what, _accelerate_config, cwd, *named))
    return found


def _accelerate_config(cwd: str, config: str, home: str | None) -> dict[str, Any]:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = home or os.environ.get("HF_HOME", f"{cache}/huggingface")
    path = os.path.expanduser(config or f"{home}/accelerate/default_config.yaml")
    text = text_of(os.fsdecode(_within(cwd, path)))

    def value(key: str) -> str:
        """In YAML or in JSON."""
        found = re.search(rf"""(?m)(?:^|[{{,]) *"?{key}"? *: *("[^"]*"|'[^']*'|[^#\n}}]*)""", text)
        return re.sub(r"""[\s"'\[\]]|,\s*(".*)?$""", "", found[1]) if found else ""

    counts = {key: value(key) for key in ("num_processes", "num_machines")}
    return {
        "mode": value("distributed_type"),
        "gpu_ids": "all" if value("gpu_ids") in ("", "null") else value("gpu_ids"),
        **{key: int(number) for key, number in counts.items() if number.isdecimal()},
    }
