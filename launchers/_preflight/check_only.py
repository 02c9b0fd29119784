"""The checks alone, for `ranktop check`. It keeps no run, and a bad node hides no other."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path

from msgspec import Struct, convert, to_builtins
from msgspec.structs import replace

from ...probes._diagnosis.checks.report import Level, Report
from ...probes._findings import manual_fix
from ...probes._inspection import Inspection, Leftover, Script
from ...probes._node.checkpoints.shell_guard import for_a_look
from ...probes._node.checks import script
from ...probes._observations import NodeFacts
from ...probes._text import name_some
from .._backends.planner import make_plan, visible_gpus
from .._errors import NodeError, NoFolder, NoPython, UserError
from .._prompts import Question
from .._schedulers.slurm import SlurmScheduler
from .._spec.hosts import Host
from .._spec.job import Job
from .._spec.plan import NO_COMMAND, Master, Plan
from .._sync import code_record, code_snapshot, live_runs
from .._transports.channel import Channel
from .._transports.connections import Access
from . import checks, known_runs
from .node_facts import NodesError, ask_facts, choose_master, name_peers, what_is_lacking

Left = Mapping[str, Sequence[Leftover]]
Consent = Callable[[Left], Left]  # Gives those that may be ended.
_KINDS = {"login": "ssh-failure", "gpus": "bad-device-index", "launcher": "launcher-mismatch"}
_SUBJECTS = {"gpus": "choice of GPUs", "port": "master's address or port", "python": "Python"}


class _Cleared(Struct):
    alive: list[int]


def check_nodes(job: Job, ask: Callable[[Question], str | None], may_clear: Consent) -> Report:
    if job.asks_for_nodes:
        raise UserError(
            "check asks Slurm for no nodes. Run it inside `salloc`; `ranktop run` checks the "
            "nodes that it is granted"
        )

    async def ask_here(question: Question) -> str | None:
        return ask(question)

    return asyncio.run(Checkup(job, Access(None, Path(), ask_here, SlurmScheduler)).run(may_clear))


class Checkup:
    def __init__(self, job: Job, access: Access) -> None:
        self._job = job
        self._access = access
        self._report = Report([host.name for host in job.hosts], at_launch=False)
        self._channels: dict[str, Channel] = {}
        self._facts: dict[str, NodeFacts] = {}
        self._found: dict[str, Inspection] = {}
        self._refusals: dict[tuple[str, str, str], list[NodeError]] = {}

    async def run(self, may_clear: Consent) -> Report:
        try:
            await asyncio.gather(*map(self._visit, self._job.hosts))
            await self._clear(may_clear)
            try:
                await self._examine()
            except (NodeError, NodesError) as error:  # A node went away meanwhile.
                self._refuse_all("login", error)
        finally:
            await asyncio.gather(*(channel.discard() for channel in self._channels.values()))
            await self._access.close()
        for (name, kind, _), errors in self._refusals.items():
            hosts = sorted((error.host for error in errors), key=self._report.hosts.index)
            self._tell(name, kind, errors[0], hosts)
        return self._report

    def _refuse(self, name: str, error: NodeError) -> None:
        kind = error.kind if error.kind != "unknown" else _KINDS.get(name, "unknown")
        self._refusals.setdefault((name, kind, error.message), []).append(error)
        self._report.note(error.host, name, "no")

    def _refuse_all(self, name: str, error: NodeError | NodesError) -> None:
        for own in error.errors if isinstance(error, NodesError) else [error]:
            self._refuse(name, own)

    def _tell(self, name: str, kind: str, error: NodeError, hosts: list[str]) -> None:
        advice = error.advice
        remedy = manual_fix(f"mend-{name}", f"Mend the {_SUBJECTS.get(name, name)}", f"{advice}.")
        remedies = list(error.fixes) or ([remedy] if advice else [])
        summary = f"{name_some(hosts)}: {error.message if error.output else error.problem}"
        self._report.fault(name, Level.CERTAIN, kind, hosts, summary, remedies)

    async def _visit(self, host: Host) -> None:
        name, note = host.name, self._report.note
        try:
            self._channels[name] = known_runs.tell(await self._open(host))
            await self._look(name)
        except NodeError as error:
            steps = {NoFolder: ["login", "folder"], NoPython: ["login", "folder", "python"]}
            *passed, failed = steps.get(type(error), ["login"])
            for step in passed:
                note(name, step, "yes")
            self._refuse(failed, error)

    async def _open(self, host: Host) -> Channel:
        """Under --sync nothing is sent, so the folder may be yet to come."""
        job, spool = replace(self._job, sync=False), f"check-{os.urandom(8).hex()}"
        transport = await self._access.transport(job, host)
        if self._job.sync and job.on(host.name).setup:
            from .._sync import sender

            if await sender.is_in_use(self._access, job, host):  # --setup might change its files.
                job = sender.environment_only(job, host)
        prelude = for_a_look(may_change_code=not any(live_runs.of_this_user(self._job, "")))
        try:
            return await Channel.open(transport, job, host.name, spool, prelude=prelude)
        except NoFolder:
            if not self._job.sync:
                raise
        at_home = replace(job, hosts=(replace(host, cwd="~"),))
        return await Channel.open(transport, at_home, host.name, spool, prelude=prelude)

    async def _look(self, host: str) -> None:
        job, channel, note = self._job, self._channels[host], self._report.note
        asked = replace(job, command=NO_COMMAND) if job.sync else job
        facts = await ask_facts(channel, asked)
        found = await checks.inspect(channel, asked)
        if job.sync:
            ours = script.read(job.source or job.cwd, list(job.command))
            found = replace(found, script=convert(ours, Script) if ours else None)
        note(host, "login", "yes")
        note(host, "folder", "by --sync" if job.sync else "yes")
        note(host, "python", facts.python_version)
        note(host, "launcher", job.launcher)
        if job.command != NO_COMMAND:
            note(host, "script", "yes")
        if lack := what_is_lacking(facts, asked):
            self._refuse(lack[0], NodeError(host, lack[1], advice=lack[2]))
        elif not job.sync and job.command != NO_COMMAND:
            on_node = await code_record.compare(channel, job, self._code)
            try:
                code_record.refuse_stale(host, job, self._code, on_node, facts.cwd)
            except NodeError as error:
                self._refuse("script", error)
        self._facts[host], self._found[host] = facts, found

    @cached_property
    def _code(self) -> code_snapshot.Code:
        return code_snapshot.look(self._job)

    async def _clear(self, may_clear: Consent) -> None:
        hosts = [host for host in self._report.hosts if host in self._found]
        left = {host: ranks for host in hosts if (ranks := self._found[host].leftovers)}
        # In a thread, so that the links hear from us while the user thinks.
        agreed = await _in_background(lambda: may_clear(left)) if left else {}

        async def clear(host: str) -> None:
            try:
                await self._channels[host].ask(
                    "clear", _Cleared, leftovers=to_builtins(agreed[host])
                )
                await self._look(host)
            except NodeError as error:
                del self._found[host]
                self._refuse("login", error)

        await asyncio.gather(*map(clear, agreed))

    async def _examine(self) -> None:
        job = replace(self._job, hosts=tuple(h for h in self._job.hosts if h.name in self._found))
        if not job.hosts:
            return
        channels = [self._channels[host.name] for host in job.hosts]
        facts = [self._facts[host.name] for host in job.hosts]
        master, first = Master("", ""), job.hosts[0].name
        try:
            if first == self._job.hosts[0].name:
                master, facts = await choose_master(channels, facts, job)
                self._report.note(first, "port", f"{job.master_port or 'any'} is free")
        except (NodeError, NodesError) as error:
            self._refuse_all("port", error)
        facts = await name_peers(channels[0], facts, job)
        found = [self._found[host.name] for host in job.hosts]
        await checks.examine(job, self._plan(job, facts, master), channels, found, self._report)

    def _plan(self, job: Job, facts: list[NodeFacts], master: Master) -> Plan:
        """With all their GPUs for the nodes that lack one of those asked for."""
        hosts = []
        for host, known in zip(job.hosts, facts, strict=True):
            try:
                visible_gpus(job.on(host.name), host, known)
                hosts.append(replace(host, gpus=job.on(host.name).gpus))
            except NodeError as error:
                self._refuse("gpus", error)
                hosts.append(
                    replace(
                        host, gpus=None, slots=host.slots or (None if known.gpus_are_counted else 1)
                    )
                )
        return make_plan(replace(job, hosts=tuple(hosts), gpus=None), facts, master, "check", 1)


async def _in_background(work: Callable[[], Left]) -> Left:
    """Not asyncio's own thread, which Ctrl-C would have to wait for."""
    answer: Future[Left] = Future()

    def run() -> None:
        try:
            answer.set_result(work())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(answer)
