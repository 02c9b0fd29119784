"""Joins a job's options: ranktop.toml's, a pasted launcher line's, and the command line's."""

from __future__ import annotations

from argparse import Namespace

from .._errors import UserError
from .._spec.plan import NO_COMMAND
from .command_layer import from_command
from .job_parser import job_option_parser
from .settings import Options, Settings

_ADDED_UP = ("env", "launcher_arg", "slurm_arg", "sync_include", "sync_exclude")
_NAMING_HOSTS = ("hosts", "hostfile", "host_list")
_COUNTS = ("nproc_per_node", "total_ranks", "most_per_node")


def gather(typed: Namespace) -> Options:
    """Later layers win. `command` holds the words to run."""
    settings = Settings()
    own = {
        key: value for key, value in vars(typed).items() if key in job_option_parser().destinations
    }
    if gpus_on := getattr(typed, "gpus_on", None):
        own["node"] = {host: {"gpus": gpus} for host, gpus in gpus_on}
    words = typed.words[1:] if typed.words[:1] == ["--"] else typed.words
    layers = [*settings.defaults, settings.job(typed.job) if typed.job else {}]
    cluster = typed.cluster or _merged(layers).get("cluster")
    if cluster:
        # A cluster that is named on the command line outranks the job's own hosts.
        layers.insert(len(layers) - (not typed.cluster), settings.cluster(cluster))
    command = [*_merged(layers).get("command", ()), *words]
    if not command and getattr(typed, "command", None) == "check":
        command = list(NO_COMMAND)
    if not command or not command[0] or command == ["-m"]:
        raise UserError("name a script or a command, as in: ranktop run -n 2 train.py")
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
