"""The options that describe a job, on the command line and in ranktop.toml."""

from __future__ import annotations

import argparse
from functools import cache
from typing import Any, NoReturn

from .._errors import UserError
from .._launcher_names import LAUNCHERS
from .values import gpus, metric, ranks, seconds, size, tries, up_to_65535, words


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
        add = self.add_argument_group("where to run").add_argument
        add("-H", "--hosts", action="append", help="such as gpu[01-04],me@box")
        add("--hostfile", metavar="FILE", help="an Open MPI, MPICH, Slurm or DeepSpeed hostfile")
        add("-n", "--nproc-per-node", type=ranks, metavar="N", help="ranks on each node")
        add("--gpus", type=gpus, metavar="LIST", help="the GPUs to use on each node, such as 0,2-3")
        add("--free-gpus", type=up_to_65535, metavar="N", help="take any N free GPUs of the hosts")
        add("--wait-for-gpus", action="store_true", help="start once the GPUs are free")

        add = self.add_argument_group("Slurm (each of these asks for an allocation)").add_argument
        add("--slurm", action="store_true", help="use the cluster's defaults")
        add("--batch", action="store_true", help="as a batch job, with no process left here")
        add("-N", "--nodes", type=up_to_65535, metavar="N", help="the number of nodes")
        add("-p", "--partition", metavar="NAME", help="as for salloc")
        add("-A", "--account", metavar="NAME", help="as for salloc")
        add("-t", "--time", metavar="LIMIT", help="as for salloc")
        add("--slurm-arg", action="append", metavar="ARG", help="any other option of salloc")
        keep = "keep it this long after a failure, for a retry (default: 300)"
        add("--keep-allocation", type=seconds, metavar="SECONDS", help=keep)

    def _add_start(self) -> None:
        add = self.add_argument_group("how to start the ranks").add_argument
        add("--launcher", metavar="NAME", help=", ".join(LAUNCHERS))
        add("--launcher-arg", action="append", metavar="ARG", help="pass this to the launcher")
        add("--launcher-program", metavar="PATH", help="such as mpirun.mpich")
        add("--master-addr", metavar="ADDRESS", help="default: an address of the first host")
        add("--master-port", type=up_to_65535, metavar="PORT", help="default: a free port")
        add("-e", "--env", action="append", metavar="K=V", help="set a variable; K alone copies it")
        add("--python", metavar="PATH", help="the job's Python on the nodes")
        add("--setup", action=_Chained, metavar="CMD", help="run this first: 'module load cuda'")
        add("--cwd", metavar="FOLDER", help="the job's folder on the nodes (default: this one)")
        add("--sync", action="store_true", help="copy this folder to the nodes first")
        add(
            "--sync-include", action="append", metavar="GLOB", help="copy it even if git ignores it"
        )
        add("--sync-exclude", action="append", metavar="PATTERN", help="don't copy these files")
        add("--sync-overwrite", action="store_true", help="move a node's conflicting files aside")
        add("--name", help="the run's name (default: the script's)")
        own = "show this in place of the loss: a name, or a line such as 'got {reward}'"
        add("--metric", type=metric, metavar="PATTERN", help=own)
        most = "trim the middle of the run's logs here to stay below this, such as 10G"
        add("--max-log-size", type=size, metavar="SIZE", help=most)

    def _add_login(self) -> None:
        add = self.add_argument_group("how to connect").add_argument
        add("-F", "--ssh-config", metavar="FILE", help="as for ssh")
        add("-J", "--jump", metavar="HOSTS", help="as for ssh")
        add("--transport", choices=("auto", "asyncssh", "ssh"), help="ssh is the system's client")
        add("--exec-prefix", metavar="CMD", help="enter a container: 'docker exec -i NAME'")

    def _add_watching(self) -> None:
        add = self.add_argument_group("checks, hangs and stopping").add_argument
        grace = "how long ranks get to stop (default: 30, or longer while they save)"
        add("--grace", type=seconds, metavar="SECONDS", help=grace)
        add("--stall-after", type=seconds, metavar="SECONDS", help="when a stall becomes an error")
        add("--on-stall", choices=("wait", "stop"), help="what to do then (default: wait)")
        paused = "stop the job if no prompt is open at a breakpoint for this long (default: 1800)"
        add("--breakpoint-timeout", type=seconds, metavar="SECONDS", help=paused)
        add("--no-hook", action="store_true", help="load nothing into the ranks; stalls go unseen")
        add("--no-check", action="store_true", help="skip the optional checks before the launch")

    def _add_unattended(self) -> None:
        add = self.add_argument_group("automatic retries").add_argument
        add("--auto-fix", type=tries, metavar="N", help="retry with the best fix, up to N times")
        add("--max-restarts", type=tries, metavar="N", help="restarts after transient faults")
        add("--spare", metavar="HOSTS", help="hosts that replace dead ones in a restart")
        add("--retry-args", type=words, metavar="ARGS", help="add these to every later attempt")
        add("--notify", metavar="COMMAND", help="run this here on a pause, a failure or the end")


job_option_parser = cache(JobOptionParser)
