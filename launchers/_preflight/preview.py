"""The plan for `--dry-run`. What is picked only at the launch stands in <angle brackets>."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ...probes._observations import NodeFacts
from .._backends.planner import needs_facts
from .._errors import UserError
from .._spec.hosts import Host, share_out
from .._spec.job import Job
from .._spec.plan import NO_COMMAND, Master, Plan
from .._sync import transfer
from .._sync.preview import changes
from .._transports.all_nodes import on_all_nodes
from .._transports.connections import Access
from .survey import Ask, Survey, with_logins

_SPOOL = "<spool>"


def preview(job: Job, ask: Ask, on_sync: Callable[[dict[str, Any]], None]) -> Plan:
    """`on_sync` is told what --sync would do on each node."""

    async def work(access: Access) -> Plan:
        for record in await changes(access, job) if job.sync else ():
            on_sync(record)
        return await preview_plan(access, job)

    return with_logins(ask, work)


async def preview_plan(access: Access, job: Job) -> Plan:
    """Logs in only to count GPUs, and allocates nothing."""
    if job.slurm and not job.hosts:
        hosts = tuple(Host(f"<node {n + 1}>") for n in range(job.slurm.nodes or 1))
        job = replace(job, hosts=share_out(hosts, job.slurm.tasks))
    if needs_facts(job) and job.asks_for_nodes:
        raise UserError("--dry-run can't count the GPUs without starting something. Give -n")
    only_gpus = replace(job, command=NO_COMMAND, launcher="direct", launcher_program=None)
    survey = Survey(access, only_gpus if job.sync else job)

    async def visit(host: Host) -> None:
        own = job.on(host.name)
        python = own.python or "<python>"
        if not needs_facts(job):
            facts = NodeFacts(python, own.cwd, _SPOOL)
        elif job.sync:  # The folder and all that --setup gives are yet to come.
            survey.channels[host.name] = await transfer.connect(access, job, host)
            facts = replace(await survey.ask_facts(host.name), python=python, cwd=own.cwd)
        else:
            await survey.connect_to_look(host)
            facts = await survey.ask_facts(host.name)
        survey.facts[host.name] = replace(facts, spool=_SPOOL)

    try:
        await on_all_nodes(map(visit, job.hosts))
    finally:
        await survey.discard()
    survey.job = job
    address = "127.0.0.1" if len(job.hosts) == 1 else "<address of the first host>"
    master = Master(job.master_addr or address, str(job.master_port or "<free port>"))
    return survey.plan(master, "<run>")
