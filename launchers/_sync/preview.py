"""What --sync would do on each node, for `--dry-run`. It writes nothing there."""

from __future__ import annotations

import asyncio
from typing import Any

from .._errors import NodeError
from .._spec.hosts import Host
from .._spec.job import Job
from .._transports.connections import Access
from . import code_snapshot, live_runs
from .code_snapshot import Code
from .sender import Transfer, connect


async def changes(access: Access, job: Job) -> list[dict[str, Any]]:
    code = await asyncio.to_thread(code_snapshot.look, job)
    if job.asks_for_nodes:
        return [_all_files("each node", job.cwd, code, "Slurm is yet to name the nodes")]
    hashing = asyncio.Lock()

    async def on_node(host: Host) -> dict[str, Any]:
        channel = await connect(access, job, host)
        try:
            node = Transfer(channel, code)
            seen = await node.look(job.on(host.name).cwd)
            if seen.shared:
                return {"type": "sync_plan", "host": host.name, "shared": True}
            async with hashing:
                await code_snapshot.in_thread(code_snapshot.hash_files(code, code.files))
            await node.offer()
            wanted, reply = await node.plan(job.sync_exclude, dry=True)
            record = {"type": "sync_plan", "host": host.name, "send": wanted}
            if live := [*live_runs.sort_out([seen], "")[0], *live_runs.of_this_user(job, "")]:
                await node.ask("move", label="<run>", age=0, dry=True)
                record["beside"] = list(dict.fromkeys(map(live_runs.name, live)))
            else:
                record |= {"remove": reply.paths, "kept": reply.kept, "conflicts": reply.conflicts}
            return {**record, "folder": node.folder, "skipped": code.skipped}
        finally:
            await channel.discard()

    async def or_all_files(host: Host) -> dict[str, Any]:
        try:
            return await on_node(host)
        except NodeError as error:
            return _all_files(host.name, job.on(host.name).cwd, code, error.message)

    return await asyncio.gather(*map(or_all_files, job.hosts))


def _all_files(host: str, folder: str, code: Code, why: str) -> dict[str, Any]:
    files = {"send": list(code.files), "skipped": code.skipped}
    return {"type": "sync_plan", "host": host, "folder": folder, **files, "unknown": why}
