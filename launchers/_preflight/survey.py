"""One visit to a job's nodes, which a launch, `check` and `--dry-run` all make.

It connects to each node and asks for its facts, then picks the master's address, makes the plan and
runs the checks. Each caller decides how far to go, and what to do about an error.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from ...probes._diagnosis.checks.report import Report
from ...probes._inspection import Inspection
from ...probes._observations import NodeFacts
from .._backends import backend_for
from .._backends.planner import make_plan
from .._errors import NodeError
from .._prompts import Question
from .._schedulers.slurm import SlurmScheduler
from .._schedulers.slurm_commands import job_variables
from .._spec.hosts import Host
from .._spec.job import Job
from .._spec.plan import Master, Plan
from .._store.batch.task_prolog import task_prolog
from .._store.known_fingerprints import SALT
from .._transports.channel import Channel
from .._transports.connections import Access
from . import addresses

_T = TypeVar("_T")
Ask = Callable[[Question], str | None]


class NoScript(NodeError):
    """The job's script, module or command is not on the node."""


class NoLauncher(NodeError):
    """The launcher is not installed on the node."""


class Survey:
    def __init__(self, access: Access, job: Job) -> None:
        self.job, self._access = job, access
        # Each is by host, and has only the hosts that got so far.
        self.channels: dict[str, Channel] = {}
        self.facts: dict[str, NodeFacts] = {}
        self.inspections: dict[str, Inspection] = {}

    async def connect(
        self,
        host: Host,
        spool: str,
        job: Job | None = None,
        only_environment: bool = False,
        clients: str | None = None,
    ) -> Channel:
        """Runs `--setup` and starts the job's Python. `job` gives other settings for that."""
        transport = await self._access.transport(self.job, host)
        channel = await Channel.open(
            transport, job or self.job, host.name, spool, None, only_environment, clients
        )
        self.channels[host.name] = channel
        return channel

    async def connect_to_look(self, host: Host, job: Job | None = None) -> Channel:
        """No launch follows, so `--setup` only sets the environment."""
        spool = f"look-{os.urandom(8).hex()}"
        return await self.connect(host, spool, job=job, only_environment=True)

    async def ask_facts(self, host: str, is_launch: bool = False) -> NodeFacts:
        """The facts are kept even if this raises NoScript or NoLauncher."""
        job, backend, module = self.job, backend_for(self.job.launcher), _module_of(self.job)
        facts = self.facts[host] = await self.channels[host].ask(
            "facts",
            NodeFacts,
            files=job.command[:1],
            programs=[str(task_prolog())] if job.script else job.command[:1],
            modules=[*backend.modules, *filter(None, [module])],
            tool=job.launcher_program or backend.tool,
            now=time.time(),
            command=job.command[:4] if job.launcher == "direct" else (),
            about_tool=backend.tool_request(job, host),
            path=job.env_on(host).get("PYTHONPATH"),
            env=job.env_on(host),
            salt=SALT,
            is_launch=is_launch,
        )
        if error := _missing_script(host, facts, job) or _missing_launcher(host, facts, job):
            raise self.channels[host].with_skipped(error)
        return facts

    async def inspect(self, host: str) -> Inspection:
        """Asks for what only the checks need."""
        job, env = self.job, self.job.env_on(host)
        found = await self.channels[host].ask(
            "inspect", Inspection, command=job.command[:2], env=env, has_peers=len(job.hosts) > 1
        )
        self.inspections[host] = found
        return found

    def in_order(self, by_host: dict[str, _T]) -> list[_T]:
        return [by_host[host.name] for host in self.job.hosts]

    async def choose_master(self) -> Master:
        """It also adds to the facts how each node reaches the master, and is reached from it."""
        channels, facts = self.in_order(self.channels), self.in_order(self.facts)
        master, facts = await addresses.choose_master(channels, facts, self.job)
        self.facts = {channel.host: own for channel, own in zip(channels, facts, strict=True)}
        return master

    async def name_peers(self) -> None:
        """For a launcher that logs in to the other nodes, where our names may mean nothing."""
        if backend_for(self.job.launcher).logs_in_to_nodes(self.job):
            first = self.channels[self.job.hosts[0].name]
            names = await addresses.peer_names(first, self.in_order(self.facts), self.job)
            for host, name in zip(self.job.hosts, names, strict=True):
                self.facts[host.name] = replace(self.facts[host.name], peer_name=name)

    def plan(self, master: Master, run: str, attempt: int = 1) -> Plan:
        variables = job_variables(self.job, run)
        return make_plan(self.job, self.in_order(self.facts), master, run, attempt, variables)

    async def run_checks(self, plan: Plan, report: Report) -> None:
        from . import checks  # A launch loads it while the nodes start.

        channels = {channel.host: channel for channel in self.in_order(self.channels)}
        await checks.examine(self.job, plan, channels, self.inspections, report)

    async def discard(self) -> None:
        """Closes the channels, and leaves nothing of ours on the nodes."""
        await asyncio.gather(*(channel.discard() for channel in self.channels.values()))


def with_logins(ask: Ask, work: Callable[[Access], Awaitable[_T]]) -> _T:
    """For a command that has no supervisor. `ask` answers a login's questions."""

    async def answer(question: Question) -> str | None:
        return ask(question)

    async def run() -> _T:
        access = Access(None, Path(), answer, SlurmScheduler)
        try:
            return await work(access)
        finally:
            await access.close()

    return asyncio.run(run())


def _module_of(job: Job) -> str | None:
    return job.command[1].partition(".")[0] if job.command[0] == "-m" else None


def _missing_script(host: str, facts: NodeFacts, job: Job) -> NodeError | None:
    first, module = job.command[0], _module_of(job)
    if job.script:  # The job has its own copy.
        return None
    if module and module not in facts.modules:
        problem, advice = f"{facts.python} finds no module {module} from {facts.cwd}", "Check --cwd"
    elif job.is_script and not module and first not in facts.files:
        problem = f"there is no {first} in {facts.cwd}"
        advice = "Check its name and --cwd. If the node lacks your files, send them with --sync"
    elif job.is_script or job.names_python or first in facts.programs:
        return None
    elif first in facts.files:
        problem = f"{first} can't be run"
        advice = "Make it executable, and give its path, as in ./run.sh"
    else:
        problem, advice = f"there is no command {first}", "Give its path, or load it with --setup"
    return NoScript(host, problem, advice=advice)


def _missing_launcher(host: str, facts: NodeFacts, job: Job) -> NodeError | None:
    backend = backend_for(job.launcher)
    if missing := [name for name in backend.modules if name not in facts.modules]:
        problem = f"{facts.python} has no {missing[0]}, which {job.launcher} needs"
    elif (tool := job.launcher_program or backend.tool) and not facts.tool:
        problem = f"there is no {tool} beside {facts.python} or on PATH"
    else:
        return None
    advice = "Name the job's Python with --python, or load it with --setup"
    return NoLauncher(host, problem, advice=advice)
