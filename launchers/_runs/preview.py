"""The plan for `--dry-run`."""

from __future__ import annotations

import asyncio
import os

from msgspec.structs import replace

from ...probes._observations import NodeFacts
from .._hosts import Host
from .._job import Job
from .._plan import Master, Plan
from .._planner import make_plan, needs_facts
from .._transports.channel import Channel
from .survey import learn_facts, on_all_nodes, transport_for

_KEEPER = "<ranktop's keeper, which runs each rank's command>"


def preview(job: Job) -> Plan:
    """Logs in only if the number of ranks depends on the nodes' GPUs."""
    if needs_facts(job):
        facts = asyncio.run(_learn_all(job))
    else:
        facts = [NodeFacts(job.python or "<python>", job.cwd, _KEEPER)] * len(job.hosts)
    address = "127.0.0.1" if len(job.hosts) == 1 else f"<address of {job.hosts[0].name}>"
    master = Master(job.master_addr or address, str(job.master_port or "<free port>"))
    return make_plan(job, facts, master, "<run>", 1)


async def _learn_all(job: Job) -> list[NodeFacts]:
    return await on_all_nodes(_learn(job, host) for host in job.hosts)


async def _learn(job: Job, host: Host) -> NodeFacts:
    transport = transport_for(host, job, None)
    try:
        channel = await Channel.open(transport, job, host.name, f"preview-{os.urandom(8).hex()}")
        try:
            return replace(await learn_facts(channel, job), keeper=_KEEPER)
        finally:
            await channel.discard()
    finally:
        await transport.close()
