"""From `ranktop run`'s options to a job."""

from __future__ import annotations

import os
import shutil
from argparse import Namespace

from ...launchers._errors import UserError
from ...launchers._hosts import LOCAL, Host, parse_hosts
from ...launchers._job import DEFAULT_GRACE, Job
from ...launchers._planner import validate


def job_from(options: Namespace) -> Job:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words or not words[0]:
        raise UserError("name a script or a command, as in: ranktop run -n 2 train.py")
    env = dict(map(_variable, options.env))
    # The ranks must all be told of the same master, under every launcher.
    address, port = env.pop("MASTER_ADDR", None), env.pop("MASTER_PORT", None)
    if port is not None and not (port.isdecimal() and 0 < int(port) < 65536):
        raise UserError(f"-e MASTER_PORT: {port!r} is not a port")
    python = shutil.which("python3")
    job = Job(
        command=tuple(map(_as_typed, words)),
        cwd=_folder(options.cwd),
        hosts=parse_hosts(",".join(options.hosts)) if options.hosts else (Host(LOCAL),),
        launcher=options.launcher,
        launcher_args=tuple(options.launcher_arg),
        nproc_per_node=options.nproc_per_node,
        gpus=options.gpus,
        env=env,
        python=options.python,
        shell_python=python and os.path.abspath(python),
        setup=options.setup and _as_typed(options.setup),
        master_addr=options.master_addr or address,
        master_port=options.master_port or (int(port) if port else None),
        ssh_config=_ssh_config(options.ssh_config),
        hook=not options.no_hook,
        grace=DEFAULT_GRACE if options.grace is None else options.grace,
        stall_after=options.stall_after,
        on_stall=options.on_stall,
    )
    validate(job)
    return job


def _as_typed(text: str) -> str:
    """The same bytes, held in the way that nodes expect whatever the locale here is."""
    return os.fsencode(text).decode("utf-8", "surrogateescape")


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not name or any(character.isspace() for character in name):
        raise UserError(f"-e {text!r}: write NAME=VALUE, or NAME alone to pass on this shell's")
    if not has_value and name not in os.environ:
        raise UserError(f"-e {name}: it is not set in this shell. Write -e {name}=VALUE")
    return _as_typed(name), _as_typed(value if has_value else os.environ[name])


def _folder(given: str | None) -> str:
    if given and (given.startswith(("/", "~/")) or given == "~"):
        return _as_typed(given)
    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise UserError("this folder no longer exists. Change to another, or give --cwd") from None
    # The path as the shell shows it: what a link points to may be called otherwise on a node.
    shown = os.environ.get("PWD", "")
    if not given and os.path.isabs(shown) and os.path.realpath(shown) == here:
        here = shown
    return _as_typed(os.path.normpath(os.path.join(here, given or "")))


def _ssh_config(given: str | None) -> str | None:
    if given is None:
        return None
    path = os.devnull if given == "none" else os.path.abspath(os.path.expanduser(given))
    if os.path.isdir(path) or not os.access(path, os.R_OK):
        raise UserError(f"-F {given}: there is no such file to read")
    return path
