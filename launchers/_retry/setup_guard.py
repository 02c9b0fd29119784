"""Has every node hold the earlier checkpoints while `--setup` runs on any of them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from typing import Any

from msgspec import Struct

from ...probes._bounds import Items, Name
from ...probes._observations import CheckpointMoved
from .._errors import NodeError, NoPython
from .._spec.hosts import Host
from .._spec.job import Job
from .._store.folder import AttemptFolder
from .._sync import transfer
from .._transports.all_nodes import on_all_nodes
from .._transports.channel import Channel
from .._transports.connections import Access


class _Answer(Struct):
    kept: Items[CheckpointMoved] = ()
    is_copying: bool = False
    clients: Name | None = None


class Held(Struct):
    """By host."""

    clients: dict[str, str | None] = {}  # The folder of the scripts for `--setup`'s PATH.
    kept: dict[str, list[CheckpointMoved]] = {}  # Known only afterwards.


@asynccontextmanager
async def holding(
    earlier: dict[str, Any] | None,
    folder: AttemptFolder,
    job: Job,
    access: Access,
    connecting: Callable[[Host], AbstractContextManager[None]],
) -> AsyncIterator[Held]:
    """Over a connection of its own."""
    channels: dict[str, Channel] = {}
    held = Held()

    async def hold(index: int, host: Host) -> None:
        own = job.on(host.name)
        with connecting(host), suppress(NoPython):  # --setup may be what installs it.
            channel = channels[host.name] = await transfer.connect(access, job, host)
            request = {
                "earlier": earlier,
                "owner": folder.spool_name(index),
                "cwd": own.cwd,
                "words": [own.setup or "", *job.command],
                "variables": {k: v for k, v in job.env_on(host.name).items() if v and "/" in v},
            }
            answer = await channel.ask("hold", _Answer, request=request, now=time.time())
            held.clients[host.name] = answer.clients
            while folder.number > 1 and (await channel.ask("copying", _Answer)).is_copying:
                pass

    async def release(host: str, channel: Channel) -> None:
        with suppress(NodeError):  # The holder finishes when it loses its link, too.
            held.kept[host] = list((await channel.ask("release", _Answer)).kept)
        await channel.discard()

    try:
        if earlier:
            await on_all_nodes(hold(index, host) for index, host in enumerate(job.hosts))
        yield held
    finally:
        await asyncio.gather(*(release(host, channel) for host, channel in channels.items()))
