"""The plan for `--dry-run`."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...probes._node.checkpoints.shell_guard import for_a_look
from ...probes._observations import NodeFacts
from .._backends.planner import make_plan, needs_facts
from .._errors import UserError
from .._prompts import Question
from .._schedulers.slurm import SlurmScheduler
from .._spec.hosts import Host, share_out
from .._spec.job import Job
from .._spec.plan import NO_COMMAND, Master, Plan
from .._transports.channel import Channel
from .._transports.connections import Access
from .node_facts import ask_facts, learn_facts, on_all_nodes

_SPOOL = "<spool>"


def preview(
    job: Job,
    ask: Callable[[Question], str | None],
    tell: Callable[[dict[str, Any]], None] | None = None,
) -> Plan:
    """`tell` hears what --sync would do on each node."""

    async def ask_here(question: Question) -> str | None:
        return ask(question)

    return asyncio.run(preview_through(Access(None, Path(), ask_here, SlurmScheduler), job, tell))


async def preview_through(
    access: Access, job: Job, tell: Callable[[dict[str, Any]], None] | None = None
) -> Plan:
    """Logs in only to count GPUs or to compare files, and allocates nothing."""
    try:
        if job.sync and tell:
            from .._sync.preview import changes

            for record in await changes(access, job):
                tell(record)
        return await _plan(access, job)
    finally:
        await access.close()


async def _plan(access: Access, job: Job) -> Plan:
    if job.slurm and not job.hosts:
        count = job.slurm.nodes or 1
        hosts = tuple(Host(f"<node {n}>") for n in range(1, count + 1))
        job = replace(job, hosts=share_out(hosts, job.slurm.tasks))
    if not needs_facts(job):
        own = (job.on(host.name) for host in job.hosts)
        facts = [NodeFacts(node.python or "<python>", node.cwd, _SPOOL) for node in own]
    elif job.asks_for_nodes:
        raise UserError("--dry-run can't count the GPUs without starting something. Give -n")
    else:
        facts = await on_all_nodes(_learn(job, host, access) for host in job.hosts)
    address = "127.0.0.1" if len(job.hosts) == 1 else "<address of the first host>"
    master = Master(job.master_addr or address, str(job.master_port or "<free port>"))
    return make_plan(job, facts, master, "<run>", 1)


async def _learn_before_sync(job: Job, host: Host, access: Access) -> NodeFacts:
    """Only its GPUs: the folder and what --setup gives are yet to come."""
    from .._sync.sender import connect

    own, channel = job.on(host.name), await connect(access, job, host)
    try:
        known = await ask_facts(channel, replace(job, command=NO_COMMAND, launcher="direct"))
    finally:
        await channel.discard()
    return replace(known, python=own.python or "<python>", cwd=own.cwd, spool=_SPOOL, tool=None)


async def _learn(job: Job, host: Host, access: Access) -> NodeFacts:
    if job.sync:
        return await _learn_before_sync(job, host, access)
    transport = await access.transport(job, host)
    spool, prelude = f"preview-{os.urandom(8).hex()}", for_a_look(may_change_code=False)
    channel = await Channel.open(transport, job, host.name, spool, prelude=prelude)
    try:
        return replace(await learn_facts(channel, job), spool=_SPOOL)
    finally:
        await channel.discard()
