"""From a request to a stored plan, with a channel open to every node."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from ...probes._observations import NodeFacts
from .._errors import NodeError
from .._job import describe_changes
from .._planner import make_plan
from .._transports.base import Transport
from .._transports.channel import Channel
from .folder import AttemptFolder
from .journal import Journal
from .survey import choose_master, learn_facts, on_all_nodes


def announce(journal: Journal) -> None:
    folder = journal.state.folder
    if journal.state.get("run"):
        return
    job, changes = folder.request.job, []
    if folder.number > 1:
        changes = describe_changes(AttemptFolder(folder.run, folder.number - 1).request.job, job)
    hosts = [host.name for host in job.hosts]
    journal.add("run", command=job.command, hosts=hosts, fix=folder.request.fix, changes=changes)


async def prepare(journal: Journal, transports: Sequence[Transport]) -> list[Channel]:
    """Starts nothing. Raises UserError if the job can't be started."""
    folder = journal.state.folder
    job = folder.request.job
    opened: dict[int, Channel] = {}

    async def visit(index: int) -> NodeFacts:
        host = job.hosts[index].name
        journal.add("node", host=host, state="connecting")
        try:
            opened[index] = await Channel.open(
                transports[index], job, host, folder.spool_name(index)
            )
        except NodeError as error:
            journal.add("node", host=host, state="unreachable", reason=error.problem)
            raise
        journal.add("node", host=host, state="connected")
        return await learn_facts(opened[index], job)

    try:
        facts = await on_all_nodes(map(visit, range(len(job.hosts))))
        channels = [opened[index] for index in sorted(opened)]
        master, facts = await choose_master(channels, facts, job)
        folder.store_plan(make_plan(job, facts, master, folder.run.id, folder.number))
    except BaseException:
        await asyncio.gather(*(channel.discard() for channel in opened.values()))
        raise
    return channels
