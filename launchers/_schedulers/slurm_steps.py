"""Reaches a job's nodes with `srun --overlap`, in steps that have all that the job has there."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ...probes._findings import AllocationEnd
from ...probes._node.common.spool import KEEPER, OWNER
from ...probes._text import one_line
from .._detached import exec_line
from .._errors import NodeError, UserError
from .._spec.hosts import parse_hosts
from .._transports.base import Pipe, Transport, shell_script
from .._transports.command import PrefixTransport
from . import shared_step
from .base import Scheduler
from .shared_step import SharedStep
from .slurm_calls import SlurmCalls
from .slurm_commands import for_ranks, step_command
from .together import Together

# srun takes these as options, and would give our one task only one task's share. They describe
# the job, so they are set again inside the step.
_SHARES = (
    "SLURM_CPUS_PER_", "SRUN_CPUS_PER_TASK", "SLURM_GPUS_PER_", "SLURM_TRES_PER_TASK",
    "SLURM_MEM_PER_", "SLURM_THREADS_PER_CORE", "SLURM_HINT", "SLURM_EXACT", "SLURM_EXCLUSIVE",
)  # fmt: skip
_WHOLE_NAMES = ("SLURM_GPUS", "SLURM_GRES")
# These would bind our task to one GPU, or take its input and output.
_DROPPED = (
    "SLURM_TRES_BIND", "SLURM_GPU_BIND", "SLURM_LABELIO", "SLURM_STDOUTMODE", "SLURM_STDINMODE",
    "SLURM_STDERRMODE", "SRUN_INPUT", "SRUN_OUTPUT", "SRUN_ERROR",
)  # fmt: skip
_FRESH_FOR = 10.0  # A requeue keeps the job's id, and changes its nodes.
_AWAIT_CALLERS = 0.02
_AWAIT_OTHERS = 1.0  # For their plans to arrive too.
_LINKS = "ranktop-link"
# srun ends its whole step when it loses one node's output, so there is none. With --verbose it
# says when a task has ended.
_OF_AGENTS = ("--input=none", "--output=none", "--error=none", "--verbose")


def parse_grants(details: str, job_id: str) -> dict[str, str]:
    """Each node's value for --gres, from `scontrol --details show job`."""
    records = re.split(r"(?m)^(?=JobId=)", details)
    # The id of an array's last task also names its siblings.
    own = [record for record in records if record.startswith(f"JobId={job_id} ")] or records
    grants = {}
    for nodes, gres in re.findall(r"(?m)^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)$", "\n".join(own)):
        counted = re.sub(r"\(.*?\)", "", re.sub(r"\(CNT:(\d+)\)", r":\1", gres))
        items = [item for item in counted.split(",") if re.search(r":[1-9]\d*$", item)]
        grants.update({host.name: ",".join(items) for host in parse_hosts(nodes)})
    return grants


class Steps:
    """All of ranktop's steps in one job. Nodes share a step, unless their GPUs differ."""

    def __init__(
        self,
        slurm: Scheduler,
        calls: SlurmCalls,
        job_id: str,
        start_held: Callable[[Sequence[str], Mapping[str, str]], None] | None = None,
        options: Sequence[str] = (),
    ) -> None:
        """Without `start_held` the job is not ours, and our steps always exit with 0.

        Slurm keeps the worst status of a job's steps in its record.
        """
        self._calls, self.job_id = calls, job_id
        self._start_held, self._options = start_held, options
        self._grants: tuple[float, dict[str, str]] | None = None
        self._asking: Together[None, dict[str, str]] = Together(self._ask_for_grants)
        self.why_ended: Together[None, AllocationEnd | None]
        self.why_ended = Together(lambda _: slurm.why_ended(job_id))
        self._starting: dict[tuple[str, bool], Together[str, None]] = {}
        self._holding = Together(self._hold_all, _AWAIT_OTHERS, self._is_everybody)
        self._shared: dict[str, SharedStep] = {}
        self._failures: dict[str, str] = {}  # Such a node must not keep others from starting.
        self.private: set[str] = set()  # srun would copy their secrets to a step's other nodes.
        self._connections: Counter[str] = Counter()

    async def _ask_for_grants(self, _: object) -> dict[str, str]:
        if not self._grants or time.monotonic() > self._grants[0] + _FRESH_FOR:
            await self._calls.require_version()
            failed, text = await self._calls("scontrol", "--details", "show", "job", self.job_id)
            if failed:
                raise UserError(one_line(text, 400))
            self._grants = time.monotonic(), parse_grants(text, self.job_id)
        return self._grants[1]

    async def _granted(self, host: str) -> str | None:
        """None if the node is not the job's."""
        try:
            grants = await self._asking.ask(None)
        except UserError as error:
            raise self.error(host, str(error)) from None
        return grants.get(host, None if grants else "")

    def error(self, host: str, errors: str) -> NodeError:
        problem = f"no step could be started in Slurm job {self.job_id}: {errors}"
        return NodeError(host, problem, "ssh-failure")

    def _step(
        self, hosts: Sequence[str], gres: str, name: str, *options: str
    ) -> tuple[list[str], dict[str, str]]:
        """A command line that lacks only the program, and its environment."""
        kept, restored = {}, []
        for variable, value in for_ranks(self._calls.environment).items():
            if variable.startswith(_SHARES) or variable in _WHOLE_NAMES:
                restored.append(f"{variable}={value}")
            elif not variable.startswith(_DROPPED):
                kept[variable] = value
        kept |= {"RANKTOP_OWN_STEP": "1", OWNER: "step"}  # Or `watch` would take tasks for ranks.
        step = step_command(self.job_id, hosts, name, gres)
        srun = self._calls.argv(*step, *self._options, *options)
        return [*srun, *(["/usr/bin/env", *restored] if restored else ())], kept

    async def open(self, host: str) -> Pipe:
        pipe = await self._open(host)
        self._connections[host] += 1
        counted = [host]

        async def close() -> None:
            if counted:
                self._connections[counted.pop()] -= 1
            await pipe.close()

        return pipe._replace(close=close)

    async def _open(self, host: str) -> Pipe:
        if host not in self.private and (step := self._shared.get(host)):
            if step.reaches(host):
                return step.open(host)
            if step.is_silent_alone(host):
                self._failures[host] = "it is silent"
        gres = await self._granted(host)
        if gres is not None and host not in self.private:
            kind = gres, host in self._failures
            if kind not in self._starting:
                self._starting[kind] = Together(partial(self._share, gres), _AWAIT_CALLERS)
            await self._starting[kind].ask(host)
            if (step := self._shared.get(host)) and step.reaches(host):
                return step.open(host)
            if host in self._failures:
                raise self.error(host, self._failures[host])
        # It is the only one, or is slow to start, or has no Python before --setup.
        # Without --unbuffered, Slurm keeps output until a line is whole.
        argv, variables = self._step([host], gres or "", _LINKS, "--quiet", "--unbuffered")
        if not self._start_held:
            argv += ("/bin/sh", "-c", 'trap : HUP INT TERM USR1 USR2; "$@"; exit 0', "sh")
        # No login shell, as on this machine: the profile would undo the user's environment.
        return await _run(host, [*argv, "/bin/sh", "-c", shell_script(login=False)], variables)

    async def _share(self, gres: str, hosts: list[str]) -> None:
        """One node can fail the whole step, which is then tried with those that did answer."""
        hosts = [
            h for h in dict.fromkeys(hosts) if not (s := self._shared.get(h)) or not s.reaches(h)
        ]
        for host in hosts:
            self._shared.pop(host, None)
            self._failures.pop(host, None)
        while len(hosts) > 1:
            argv, variables = self._step(hosts, gres, _LINKS, "--quiet", *shared_step.OPTIONS)
            try:
                variables |= shared_step.variables()
                srun = await _run(hosts[0], [*argv, *shared_step.PROGRAM], variables)
            except NodeError as error:
                self._failures |= dict.fromkeys(hosts, error.problem)
                return
            step = SharedStep(srun, hosts)
            if await step.has_started():
                self._shared |= dict.fromkeys(hosts, step)
                return
            failed = [host for host in hosts if not step.has_greeted(host)] or hosts
            if not step.has_late_nodes:  # Those get the time that they need in steps of their own.
                self._failures |= dict.fromkeys(failed, one_line(step.errors, 400) or "it ended")
            hosts = sorted({*hosts} - {*failed})

    async def hold(self, host: str, argv: Sequence[str]) -> None:
        await self._holding.ask((await self._granted(host) or "", host, exec_line(*argv)))

    def _is_everybody(self, wishes: list[tuple[str, str, str]]) -> bool:
        return len(wishes) >= len(+self._connections)

    async def _hold_all(self, wishes: list[tuple[str, str, str]]) -> None:
        assert self._start_held
        steps: dict[str, dict[str, str]] = {}
        for gres, host, line in wishes:
            steps.setdefault(gres, {})[host] = line
        for gres, lines in steps.items():
            argv, variables = self._step(list(lines), gres, KEEPER, *_OF_AGENTS)
            argv += ("/bin/sh", "-c", 'shift "$SLURM_PROCID"; eval "$1"', "sh", *lines.values())
            self._start_held(argv, variables)


async def _run(host: str, argv: list[str], variables: Mapping[str, str]) -> Pipe:
    return await PrefixTransport(host, variables, argv).open(login=False)


class StepTransport(Transport):
    def __init__(self, steps: Steps, host: str) -> None:
        self._steps, self._host = steps, host

    async def open(self, login: bool) -> Pipe:
        return await self._steps.open(self._host)

    def error(self, host: str, errors: str) -> NodeError:
        return self._steps.error(host, errors)

    async def why_gone(self) -> AllocationEnd | None:
        return await self._steps.why_ended.ask(None)

    async def hold(self, argv: Sequence[str]) -> None:
        await self._steps.hold(self._host, argv)
