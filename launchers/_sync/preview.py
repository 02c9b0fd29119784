"""What --sync would do on each node, for `--dry-run`. It writes nothing there."""

from __future__ import annotations

import asyncio
from typing import Any

from .._errors import NodeError
from .._spec.hosts import Host
from .._spec.job import Job
from .._transports.all_nodes import in_background
from .._transports.connections import Access
from . import code_snapshot, live_runs
from .transfer import Transfer, connected


async def changes(access: Access, job: Job) -> list[dict[str, Any]]:
    """A `sync_plan` record for each node."""
    code, hashing = await asyncio.to_thread(code_snapshot.look, job), asyncio.Lock()
    all_files = {"type": "sync_plan", "send": list(code.files), "skipped": code.skipped}
    if job.asks_for_nodes:
        why = "Slurm is yet to name the nodes"
        return [{**all_files, "host": "each node", "folder": job.cwd, "unknown": why}]

    async def compare(node: Transfer, cwd: str) -> dict[str, Any]:
        seen = await node.look(cwd)
        if seen.shared:
            return {"type": "sync_plan", "shared": True}
        async with hashing:
            await in_background(code_snapshot.hash_files, code, code.files)
        await node.offer()
        wanted, reply = await node.plan(job.sync_exclude, dry=True)
        more = {"remove": reply.paths, "kept": reply.kept, "conflicts": reply.conflicts}
        if live := live_runs.in_folder([seen], job).live:
            await node.ask("move", label="<run>", age=0, dry=True)
            more = {"beside": live}
        return {**all_files, "send": wanted, "folder": node.folder, **more}

    async def on_node(host: Host) -> dict[str, Any]:
        cwd = job.on(host.name).cwd
        try:
            async with connected(access, job, host, code) as node:
                return {**await compare(node, cwd), "host": host.name}
        except NodeError as error:
            return {**all_files, "host": host.name, "folder": cwd, "unknown": error.message}

    return await asyncio.gather(*map(on_node, job.hosts))
