"""Joins a job's options: ranktop.toml's, a pasted launcher line's, and the command line's."""

from __future__ import annotations

import os
from argparse import Namespace

from ...launchers._errors import UserError
from ...launchers._pasted import Pasted, understand
from .parser import job_option_parser
from .settings import Options, Settings

_ADDED_UP = ("env", "launcher_arg", "slurm_arg")
_NAMING_HOSTS = ("hosts", "hostfile", "host_list")


def gather(typed: Namespace) -> Options:
    """Later layers win. `command` holds the words to run."""
    settings = Settings()
    own = {
        key: value for key, value in vars(typed).items() if key in job_option_parser().destinations
    }
    words = typed.words[1:] if typed.words[:1] == ["--"] else typed.words
    layers = [*settings.defaults, settings.job(typed.job) if typed.job else {}]
    cluster = typed.cluster or _merged(layers).get("cluster")
    if cluster:
        # A cluster that is named on the command line outranks the job's own hosts.
        layers.insert(len(layers) - (not typed.cluster), settings.cluster(cluster))
    command = [*_merged(layers).get("command", ()), *words]
    if not command or not command[0] or command == ["-m"]:
        raise UserError("name a script or a command, as in: ranktop run -n 2 train.py")
    # Under `none` the user means the line to be run as it stands, once on each node.
    as_it_stands = _merged([*layers, own]).get("launcher") == "none"
    pasted = None if as_it_stands else understand(command)
    return _merged(
        [*layers, _from_pasted(pasted, command) if pasted else {"command": command}, own]
    )


def _merged(layers: list[Options]) -> Options:
    merged: Options = {}
    for layer in layers:
        if layer.keys() & _NAMING_HOSTS:
            merged = {key: value for key, value in merged.items() if key not in _NAMING_HOSTS}
        if layer.keys() & {"nproc_per_node", "total_ranks"}:
            merged.pop("total_ranks", None)
            merged.pop("nproc_per_node", None)
        for key, value in layer.items():
            if key == "node":
                value = {**merged.get(key, {}), **value}
            merged[key] = [*merged.get(key, ()), *value] if key in _ADDED_UP else value
    return merged


def _from_pasted(line: Pasted, words: list[str]) -> Options:
    program = next((w for w in words if os.path.basename(w).startswith(("mpi", "orterun"))), None)
    is_loopback = line.master_addr in ("localhost", "127.0.0.1")
    options = {
        "command": list(line.command),
        "launcher": line.launcher,
        "launcher_program": program if line.launcher == "mpirun" and program != "mpirun" else None,
        "launcher_arg": list(line.launcher_args),
        "python": line.python,
        "host_list": line.hosts,
        "hostfile": None if line.hosts else line.hostfile,
        "nodes" if _is_of_slurm(line, words) else "node_count": line.nodes,
        "slurm": _is_of_slurm(line, words),
        "slurm_arg": list(line.slurm_args),
        "nproc_per_node": line.nproc_per_node,
        "total_ranks": None if line.nproc_per_node else line.total_ranks,
        "gpus": line.gpus,
        "node": {host: {"gpus": gpus} for host, gpus in line.gpus_by_host.items()},
        "master_addr": None if is_loopback else line.master_addr,
        "master_port": line.master_port,
        "env": [name if value is None else f"{name}={value}" for name, value in line.env.items()],
    }
    return {key: value for key, value in options.items() if value}


def _is_of_slurm(line: Pasted, words: list[str]) -> bool:
    return any(os.path.basename(word) == "srun" for word in words[: -len(line.command)])
