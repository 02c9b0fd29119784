"""Loads a job: from ranktop.toml and the options of `ranktop run` to a `Job`."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from msgspec.structs import replace

from .._backends.planner import validate
from .._errors import UserError
from .._spec.hosts import Host, parse_address, parse_hosts
from .._spec.job import Job
from .command_layer import from_command
from .launcher_variables import with_launchers_variables
from .placing import place, with_own_settings
from .settings import Options, Settings, local_paths, paths, read_options, this_folder

_ADDED_UP = ("env", "launcher_arg", "slurm_arg", "sync_include", "sync_exclude")
_NAMING_HOSTS = ("hosts", "hostfile", "host_list")
_COUNTS = ("nproc_per_node", "total_ranks", "most_per_node")
_AS_THEY_ARE = (
    "launcher", "launcher_program", "nproc_per_node", "gpus", "python", "sync", "name", "jump",
    "transport", "exec_prefix", "grace", "stall_after", "on_stall", "sync_overwrite",
)  # fmt: skip


def load_job(
    job: str | None = None, *, folder: str | os.PathLike[str] | None = None, **options: object
) -> Job:
    """The job that `ranktop run` would launch from `folder`. Nothing is run or contacted.

    `job` names a `[jobs.NAME]` table in ranktop.toml, and the options are that file's keys.
    An option that is None counts as not given.
    """
    here = this_folder() if folder is None else Path(os.path.abspath(os.path.expanduser(folder)))
    if not here.is_dir():
        raise UserError(f"{here} is not a folder")
    own: Options = _read_keywords(options) | ({"job": job} if job else {})
    merged = _gather(own, Settings(paths(here)))
    if folder is not None:
        merged |= local_paths(merged, here)
    loaded = _build(merged, merged.get("source") or str(here))
    known = {host.name for host in (*loaded.hosts, *loaded.spares)}
    if loaded.hosts and (unknown := own.get("node", {}).keys() - known):
        raise UserError(f"{min(unknown)} is given settings, but is not one of the job's hosts")
    return loaded


def _read_keywords(keywords: Options) -> Options:
    given = {key: value for key, value in keywords.items() if value is not None}
    hosts, as_objects = given.get("hosts"), {}
    if isinstance(hosts, list | tuple) and any(isinstance(host, Host) for host in hosts):
        if not all(isinstance(host, Host) for host in hosts) or "hostfile" in given:
            raise UserError("load_job takes Host objects only without names and a hostfile")
        parse_hosts(",".join(host.name for host in hosts))  # Refuses bad and repeated names.
        as_objects = {"host_list": tuple(given.pop("hosts"))}
    if given.get("hosts") in ([], ()):  # Or the job would run on this machine.
        raise UserError("the host list is empty. Write it as: hosts=['gpu1', 'gpu2']")
    return read_options(given, "load_job", ("cluster", "command")) | as_objects


def _gather(own: Options, settings: Settings) -> Options:
    """Later layers win. `own` are the caller's options, whose `command` extends a named job's."""
    layers = [*settings.defaults, settings.job(own["job"]) if "job" in own else {}]
    if cluster := settings.cluster_for(own):
        # A cluster that the caller names outranks the job's own hosts.
        layers.insert(len(layers) - ("cluster" not in own), settings.cluster(cluster))
    command = [*_merged(layers).get("command", ()), *own.get("command", ())]
    if not command and "job" in own:
        raise UserError(f'[jobs.{own["job"]}] has no command. Add one: command = "train.py"')
    if not command or not command[0] or command == ["-m"]:
        raise UserError("name a script or a command, as in: ranktop run -n 2 train.py")
    own = {key: value for key, value in own.items() if key != "command"}
    return _merged([*layers, from_command(command, _merged([*layers, own]), own), own])


def _merged(layers: list[Options]) -> Options:
    merged: Options = {}
    for layer in layers:
        if layer.keys() & _NAMING_HOSTS:
            merged = {key: value for key, value in merged.items() if key not in _NAMING_HOSTS}
        if layer.keys() & {"nproc_per_node", "total_ranks"}:
            merged = {key: value for key, value in merged.items() if key not in _COUNTS}
        for key, value in layer.items():
            if key == "node":
                known = merged.get(key, {})
                value = known | {h: _merged([known.get(h, {}), own]) for h, own in value.items()}
            merged[key] = [*merged.get(key, ()), *value] if key in _ADDED_UP else value
    return merged


def _build(options: Options, source: str) -> Job:
    hosts, slurm = place(options)
    env = dict(map(_variable, options.get("env", ())))
    # The ranks must all be told of the same master, under every launcher.
    address, port = env.pop("MASTER_ADDR", None), env.pop("MASTER_PORT", None)
    if port is not None and not (port.isdecimal() and 0 < int(port) < 65536):
        raise UserError(f"-e MASTER_PORT: {port!r} is not a port")
    for hop in options["jump"].split(",") if "jump" in options else ():
        parse_address(hop)
    python = shutil.which("python3")
    tables = [(f"{key}s", options[key]) for key in ("job", "cluster") if options.get(key)]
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
        table=tables[0] if tables else (),
        retry_args=tuple(map(_as_typed, options.get("retry_args", ()))),
        **{key: options[key] for key in _AS_THEY_ARE if key in options},
    )
    job = with_unattended_options(job, options)
    job = replace(job, spares=_resolved(job.spares, source))
    job = with_launchers_variables(job, options.get("starter"))
    validate(job)
    return job


def with_unattended_options(job: Job, options: Options) -> Job:
    """Those that a retry sets in the same way as a launch."""
    keys = ("auto_fix", "max_restarts", "notify")
    job = replace(job, **{key: options[key] for key in keys if key in options})
    if options.get("no_check"):
        job = replace(job, check=False)
    if "spare" not in options:
        return job
    spares = tuple(with_own_settings(host, options) for host in parse_hosts(options["spare"]))
    if both := {host.name for host in job.hosts} & {host.name for host in spares}:
        raise UserError(f"--spare {min(both)}: it is one of the job's own hosts")
    # With an explicit 0, the user has turned a file's restarts off.
    if not job.max_restarts and "max_restarts" not in options:
        raise UserError("--spare is used only by a restart. Add --max-restarts")
    return replace(job, spares=spares)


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
