"""The options that describe a job, on the command line and in ranktop.toml."""

from __future__ import annotations

import argparse
from functools import cache
from typing import Any, NoReturn

from .._errors import UserError
from .._launcher_names import LAUNCHERS
from . import values


class _Chained(argparse.Action):
    def __call__(
        self, _parser: object, given: argparse.Namespace, value: Any, option_string: object = None
    ) -> None:
        earlier = getattr(given, self.dest, None)
        setattr(given, self.dest, f"{earlier} && {value}" if earlier else value)


class JobOptionParser(argparse.ArgumentParser):
    """The options that describe a job. One that is not given is absent, so that layers add up."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self._add_placement()
        self._add_start()
        self._add_login()
        self._add_watching()
        self._add_unattended()
        self.destinations = [action.dest for action in self._actions]
        self.switches = [action.dest for action in self._actions if action.nargs == 0]

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def _add_placement(self) -> None:
        add = self.add_argument_group("where").add_argument
        add("-H", "--hosts", action="append", help="as in gpu[01-04],me@box (default: here)")
        add("--hostfile", metavar="FILE", help="as for Open MPI, MPICH, Slurm or DeepSpeed")
        add(
            "-n",
            "--nproc-per-node",
            type=values.ranks,
            metavar="N",
            help="default: slots, GPUs or 1",
        )
        add(
            "--gpus",
            type=values.gpus,
            metavar="LIST",
            help="the GPUs to use on each node, as in 0,2-3",
        )

        add = self.add_argument_group("Slurm: each of these asks for an allocation").add_argument
        add("--slurm", action="store_true", help="with the cluster's defaults")
        add("-N", "--nodes", type=values.up_to_65535, metavar="N", help="how many nodes")
        add("-p", "--partition", metavar="NAME")
        add("-A", "--account", metavar="NAME")
        add("-t", "--time", metavar="LIMIT", help="as for salloc")
        add("--slurm-arg", action="append", metavar="ARG", help="any other option of salloc")
        add(
            "--keep-allocation",
            type=values.seconds,
            metavar="SECONDS",
            help="after a failure (300)",
        )

    def _add_start(self) -> None:
        add = self.add_argument_group("how").add_argument
        add("--launcher", metavar="NAME", help=f"{', '.join(LAUNCHERS)} (default: direct)")
        add("--launcher-arg", action="append", metavar="ARG", help="passed to the launcher")
        add("--launcher-program", metavar="PATH", help="such as mpirun.mpich")
        add("--master-addr", metavar="ADDRESS", help="default: the first host's that all reach")
        add("--master-port", type=values.up_to_65535, metavar="PORT", help="default: a free one")
        add("-e", "--env", action="append", metavar="K=V", help="K alone passes yours on")
        add("--python", metavar="PATH", help="the job's Python on the nodes")
        add(
            "--setup",
            action=_Chained,
            metavar="CMD",
            help="shell commands to run first: 'module load cuda'",
        )
        add("--cwd", metavar="FOLDER", help="the job's folder on the nodes (default: this one)")
        add("--sync", action="store_true", help="send this folder there first")
        add("--sync-include", action="append", metavar="GLOB", help="send it, even if ignored")
        add("--sync-exclude", action="append", metavar="PATTERN", help="as in .gitignore")
        add("--sync-overwrite", action="store_true", help="move aside what is in the way there")
        add("--name", help="of the run (default: the script's)")

    def _add_login(self) -> None:
        add = self.add_argument_group("getting in").add_argument
        add("-F", "--ssh-config", metavar="FILE", help="as in ssh")
        add("-J", "--jump", metavar="HOSTS", help="as in ssh")
        add("--transport", choices=("auto", "asyncssh", "ssh"), help="ssh is the system's")
        add("--exec-prefix", metavar="CMD", help="into a container: 'docker exec -i NAME'")

    def _add_watching(self) -> None:
        add = self.add_argument_group("watching").add_argument
        add(
            "--grace",
            type=values.seconds,
            metavar="SECONDS",
            help="time to stop in (30, more to save)",
        )
        add(
            "--stall-after",
            type=values.seconds,
            metavar="SECONDS",
            help="until a stall is an error",
        )
        add("--on-stall", choices=("wait", "stop"), help="what to do then (default: wait)")
        add("--no-hook", action="store_true", help="load nothing into the ranks: no stalls seen")
        add("--no-check", action="store_true", help="skip the checks that a launch can do without")

    def _add_unattended(self) -> None:
        add, tries = self.add_argument_group("unattended").add_argument, values.tries
        add("--auto-fix", type=tries, metavar="N", help="retry with the best fix, up to N times")
        add("--max-restarts", type=tries, metavar="N", help="restarts after transient faults")
        add("--spare", metavar="HOSTS", help="hosts that replace dead ones in a restart")
        add("--retry-args", type=values.words, metavar="ARGS", help="added to every later attempt")
        add("--notify", metavar="COMMAND", help="run here on a stall, a failure or the end")


job_option_parser = cache(JobOptionParser)
