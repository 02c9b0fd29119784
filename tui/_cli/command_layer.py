"""The options that the command itself implies: leading variables, or a pasted launcher line."""

from __future__ import annotations

import os
import re
from itertools import takewhile

from ...launchers._errors import UserError
from ...launchers._pasted import Pasted, leading_variables, understand
from .settings import Options

_PYTHON_LAUNCHERS = ("torchrun", "deepspeed", "accelerate")
_LAUNCHER = re.compile(
    r"(.*/)?(torchrun|deepspeed|accelerate|mpirun|mpiexec|srun)|torch\.distributed\.(run|launch)"
)
_WRAPPERS = re.compile(r"(.*/)?(nohup|time|timeout|nice|uv|poetry|conda|pixi|stdbuf|python[\d.]*)")
_FOLDER = ("-wdir", "--wdir", "-wd", "--wd", "--chdir", "-D")
_OUTPUT = ("-o", "--output", "-e", "--error", "--output-filename", "-output-filename")
_SET_BY_SETUP = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


def from_command(words: list[str], others: Options) -> Options:
    # Under `none` the user means the line to be run as it stands, once on each node.
    if others.get("launcher") != "none":
        if line := understand(words):
            return _from_pasted(line, words, has_setup="setup" in others)
        _refuse_hidden_launcher(words)
    env, command = leading_variables(words)
    return {"command": list(command), "env": [f"{name}={value}" for name, value in env.items()]}


def _refuse_hidden_launcher(words: list[str]) -> None:
    before_script = takewhile(lambda word: not word.endswith((".py", ".sh")), words[1:6])
    hidden = next(filter(_LAUNCHER.fullmatch, before_script), None)
    if hidden and _WRAPPERS.fullmatch(words[0]):
        raise UserError(
            f"{hidden} behind {words[0]} would be started once for each rank. Begin the line with "
            "the launcher, and choose its environment with --python or --setup"
        )


def _from_pasted(line: Pasted, words: list[str], has_setup: bool) -> Options:
    head = words[: -len(line.command)]
    of_slurm = any(os.path.basename(word) == "srun" for word in head)
    folder, arguments = _without_folder(line)
    options = {
        "command": list(line.command),
        "launcher": line.launcher,
        "launcher_arg": arguments,
        "cwd": folder,
        "host_list": line.hosts,
        "hostfile": None if line.hosts else line.hostfile,
        "nodes" if of_slurm else "node_count": line.nodes,
        "slurm": of_slurm,
        "slurm_arg": list(line.slurm_args),
        "nproc_per_node": line.nproc_per_node,
        "total_ranks": None if line.nproc_per_node else line.total_ranks,
        "gpus": line.gpus,
        "node": {host: {"gpus": gpus} for host, gpus in line.gpus_by_host.items()},
        "master_addr": None if line.master_addr in ("localhost", "127.0.0.1") else line.master_addr,
        "master_port": line.master_port,
        "env": [
            name if value is None else f"{name}={value}"
            for name, value in line.env.items()
            # `-x PATH` is there to carry what a setup would have done to the other nodes.
            if value is not None
            or (name in os.environ and not (has_setup and name in _SET_BY_SETUP))
        ],
        **_programs(line, head),
    }
    return {key: value for key, value in options.items() if value}


def _programs(line: Pasted, head: list[str]) -> Options:
    """A launcher that is named by its path brings the Python beside it."""
    for word in head:
        folder, name = os.path.split(word)
        if name.startswith(("mpirun", "mpiexec", "orterun")) and word != "mpirun":
            return {"launcher_program": word, "python": line.python}
        if name in _PYTHON_LAUNCHERS and folder and "=" not in word:
            return {"python": os.path.join(folder, "python")}
    return {"python": line.python}


def _without_folder(line: Pasted) -> tuple[str | None, list[str]]:
    """The keeper sets a rank's folder and output, so these options would do nothing."""
    folder, kept, words = None, [], iter(line.launcher_args)
    for word in words:
        name, _, value = word.partition("=")
        if line.launcher in ("mpirun", "srun") and name in _OUTPUT:
            raise UserError(f"{line.launcher} {name}: leave it out; `ranktop logs` has the output")
        if line.launcher in ("mpirun", "srun") and name in _FOLDER:
            folder = value or next(words, None)
        else:
            kept.append(word)
    return folder, kept
