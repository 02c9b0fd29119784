"""The questions that probes/_node/sync/receiver.py answers."""

from __future__ import annotations

from msgspec import Struct

from .._transports.channel import Channel


class Run(Struct):
    """One that may be live in a node's folder."""

    token: str
    id: str
    age: float
    machine: str = ""
    path: str = ""  # Of its run folder, on that machine.
    has_processes: bool = False


class Reply(Struct):
    problem: str | None = None
    busy: bool = False
    shared: bool = False
    path: str = ""
    runs: list[Run] = []
    left_out: list[str] = []
    links: list[str] = []
    listed: str = ""  # Paths, each ending in NUL.
    wanted: str = ""  # A 1 or a 0 for each file.
    conflicts: list[str] = []
    kept: list[str] = []
    digests: list[str] = []

    @property
    def paths(self) -> list[str]:
        return self.listed.split("\0")[:-1]


async def ask(channel: Channel, step: str, data: bytes = b"", **fields: object) -> Reply:
    reply = await channel.ask("sync", Reply, data=data, step=step, **fields)
    while reply.busy:
        reply = await channel.ask("sync", Reply, step="wait")
    return reply
