"""From `ranktop run`'s options to a job."""

from __future__ import annotations

import os
import re
import shutil
from argparse import Namespace
from typing import Any

from msgspec.structs import replace

from ...tui._cli.own_arguments import hide_from_ps
from .._backends.planner import validate
from .._errors import UserError
from .._spec.hosts import Host, parse_address, parse_hosts
from .._spec.job import Job
from .launcher_variables import with_launchers_variables
from .layers import gather
from .placing import place, with_own_settings

_AS_THEY_ARE = (
    "launcher", "launcher_program", "nproc_per_node", "gpus", "python", "sync", "name", "jump",
    "transport", "exec_prefix", "grace", "stall_after", "on_stall", "sync_overwrite",
)  # fmt: skip


def job_from(typed: Namespace) -> Job:
    hide_from_ps()
    options = gather(typed)
    hosts, slurm = place(options)
    for name, _ in getattr(typed, "gpus_on", None) or ():
        if hosts and all(host.name != name for host in hosts):
            raise UserError(f"--gpus-on {name}: it is not one of the job's hosts")
    env = dict(map(_variable, options.get("env", ())))
    # The ranks must all be told of the same master, under every launcher.
    address, port = env.pop("MASTER_ADDR", None), env.pop("MASTER_PORT", None)
    if port is not None and not (port.isdecimal() and 0 < int(port) < 65536):
        raise UserError(f"-e MASTER_PORT: {port!r} is not a port")
    for hop in options["jump"].split(",") if "jump" in options else ():
        parse_address(hop)
    source = options.get("source") or _this_folder()
    python = shutil.which("python3")
    cluster = typed.cluster or options.get("cluster")
    job = Job(
        command=tuple(map(_as_typed, options["command"])),
        source=source,
        cwd=_on_nodes(options.get("cwd", "."), source),
        cwd_given="cwd" in options,
        sync_include=tuple(options.get("sync_include", ())),
        sync_exclude=tuple(map(_as_typed, options.get("sync_exclude", ()))),
        hosts=_resolved(hosts, source),
        slurm=slurm and replace(slurm, own_settings=_resolved(slurm.own_settings, source)),
        launcher_args=tuple(options.get("launcher_arg", ())),
        env=env,
        host_env={
            host: dict(map(_variable, own["env"]))
            for host, own in options.get("node", {}).items()
            if "env" in own
        },
        shell_python=python and os.path.abspath(python),
        setup=_as_typed(options.get("setup", "")) or None,
        master_addr=options.get("master_addr") or address,
        master_port=options.get("master_port", int(port) if port else None),
        ssh_config=_ssh_config(options.get("ssh_config")),
        hook=not options.get("no_hook"),
        check=not options.get("no_check"),
        table=("jobs", typed.job) if typed.job else ("clusters", cluster) if cluster else (),
        retry_args=tuple(map(_as_typed, options.get("retry_args", ()))),
        **recovery_fields(options, hosts),
        **{key: options[key] for key in _AS_THEY_ARE if key in options},
    )
    job = replace(job, spares=_resolved(job.spares, source))
    job = with_launchers_variables(job, options.get("starter"))
    validate(job)
    if "max_restarts" not in options:  # With 0, the user has turned a file's restarts off.
        refuse_idle_spares(job)
    return job


def refuse_idle_spares(job: Job) -> None:
    if job.spares and not job.max_restarts:
        raise UserError("--spare is used only by a restart. Add --max-restarts")


def recovery_fields(options: dict[str, Any], hosts: tuple[Host, ...]) -> dict[str, Any]:
    keys = ("auto_fix", "max_restarts", "notify")
    fields: dict[str, Any] = {key: options[key] for key in keys if key in options}
    if "spare" in options:
        fields["spares"] = tuple(
            with_own_settings(h, options) for h in parse_hosts(options["spare"])
        )
        if both := {host.name for host in hosts} & {host.name for host in fields["spares"]}:
            raise UserError(f"--spare {min(both)}: it is one of the job's own hosts")
    return fields


def _as_typed(text: str) -> str:
    """The same bytes, held in the way that nodes expect whatever the locale here is."""
    try:
        return os.fsencode(text).decode("utf-8", "surrogateescape")
    except UnicodeEncodeError:  # It came from a file, not through the locale.
        return text


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not name or any(character.isspace() for character in name):
        shown = re.sub(r"(?s)(?<=\S[\s=]).+|(?<=^=).+", "…", text)  # The rest may be a secret.
        raise UserError(f"-e {shown!r}: write NAME=VALUE, or NAME alone to pass on this shell's")
    if not has_value and name not in os.environ:
        raise UserError(f"-e {name}: it is not set in this shell. Write -e {name}=VALUE")
    return _as_typed(name), _as_typed(value if has_value else os.environ[name])


def _this_folder() -> str:
    """As the shell shows it: what a link points to may be called otherwise on a node."""
    here, shown = os.getcwd(), os.environ.get("PWD", "")
    return shown if os.path.isabs(shown) and os.path.realpath(shown) == here else here


def _resolved(hosts: tuple[Host, ...], source: str) -> tuple[Host, ...]:
    return tuple(replace(host, cwd=host.cwd and _on_nodes(host.cwd, source)) for host in hosts)


def _on_nodes(folder: str, source: str) -> str:
    at_home = folder == "~" or folder.startswith("~/")
    return _as_typed(folder if at_home else os.path.normpath(os.path.join(source, folder)))


def _ssh_config(given: str | None) -> str | None:
    if given is None:
        return None
    path = os.devnull if given == "none" else os.path.abspath(os.path.expanduser(given))
    if os.path.isdir(path) or not os.access(path, os.R_OK):
        raise UserError(f"-F {given}: there is no such file to read")
    return path
