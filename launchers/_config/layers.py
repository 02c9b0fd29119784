"""Joins a job's options: ranktop.toml's, a pasted launcher line's, and the command line's."""

from __future__ import annotations

from .._errors import UserError
from .command_layer import from_command
from .settings import Options, Settings

_ADDED_UP = ("env", "launcher_arg", "slurm_arg", "sync_include", "sync_exclude")
_NAMING_HOSTS = ("hosts", "hostfile", "host_list")
_COUNTS = ("nproc_per_node", "total_ranks", "most_per_node")


def gather(own: Options, settings: Settings) -> Options:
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
