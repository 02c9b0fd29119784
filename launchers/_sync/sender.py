"""--sync: sends the job's folder to the nodes that don't share it."""

from __future__ import annotations

import asyncio
import os
import re
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from shlex import quote

from msgspec.structs import replace

from ...probes._node.common.spool import raw
from ...probes._node.sync.folder import PIECE
from ...probes._text import name_some, one_line, visible
from .._errors import NodeError, NoPython, UserError
from .._preflight.node_facts import on_all_nodes
from .._spec.hosts import Host
from .._spec.job import Job
from .._store import records
from .._store.journal import Journal
from .._store.state import AttemptState
from .._transports.channel import Channel
from .._transports.connections import Access
from . import code_snapshot, live_runs, project_files
from .code_snapshot import Code
from .messages import Reply, ask

_OFFERS_AT_ONCE = 2000
_RELEASE_TIMEOUT = 10
# The commands of a --setup that can give a Python, and that change nothing outside their shell.
_LOADS_ENVIRONMENT = re.compile(
    r"\s*(module|ml|export|spack load|(conda|mamba|micromamba|source) activate"
    r"|(source|\.) \S*(activate|conda\.sh|profile\S*|bashrc|init/\w+))(\s[^`(<>|&]*)?$"
)


def environment_only(job: Job, host: Host) -> Job:
    """The job on one node, outside its folder, with only the harmless part of its --setup."""
    own, plain = job.on(host.name), replace(host, cwd=None, setup=None, python=None)
    commands = filter(_LOADS_ENVIRONMENT.match, re.split(r"&&|[;\n]", own.setup or ""))
    folder = f"~{quote(own.cwd[1:] or '/')}" if own.cwd[0] == "~" else quote(own.cwd)
    setup = "\n".join([f"cd {folder} 2>/dev/null", *commands, ":"])
    return replace(job, hosts=(plain,), cwd="/", setup=setup, python=own.python, sync=False)


async def connect(access: Access, job: Job, host: Host) -> Channel:
    """Without --setup, which may need the files, and which runs only once."""
    transport, loading = await access.transport(job, host), environment_only(job, host)
    spool = f"sync-{os.urandom(8).hex()}"
    for way in (replace(loading, setup=None), loading, replace(loading, python=None)):
        try:
            return await Channel.open(transport, way, host.name, spool)
        except NoPython as error:
            problem = error.message
    raise NodeError(host.name, f"--sync needs a Python before --setup has run, but {problem}")


async def is_in_use(access: Access, job: Job, host: Host) -> bool:
    """Whether a launch would find a live run in the job's folder there."""
    channel = await connect(access, job, host)
    try:
        seen = await ask(channel, "look", folder=job.on(host.name).cwd, inode=None, samples=[])
    finally:
        await channel.discard()
    return any((*live_runs.sort_out([seen], "")[0], *live_runs.of_this_user(job, "")))


class Transfer:
    """One node's part of a sync."""

    def __init__(self, channel: Channel, code: Code) -> None:
        self.host, self._channel, self._code = channel.host, channel, code
        self.folder = ""

    async def ask(self, step: str, data: bytes = b"", **fields: object) -> Reply:
        reply = await ask(self._channel, step, data, **fields)
        if reply.problem:
            raise NodeError(self.host, f"--sync stopped: {one_line(reply.problem, 1000)}")
        self.folder = reply.path or self.folder
        return reply

    async def look(self, cwd: str) -> Reply:
        return await self.ask("look", folder=cwd, **self._code.identity())

    async def offer(self) -> None:
        files = [(path, f.digest, f.mode, f.is_code) for path, f in self._code.files.items()]
        for start in range(0, len(files), _OFFERS_AT_ONCE):
            await self.ask("offer", files=files[start : start + _OFFERS_AT_ONCE])

    async def plan(self, exclude: Sequence[str], dry: bool = False) -> tuple[list[str], Reply]:
        """The files that the node wants, and the rest of its answer."""
        code, unlisted = self._code, (await self.ask("unlisted", dry=dry)).paths
        gone = await asyncio.to_thread(project_files.deleted, code.folder, unlisted, exclude)
        reply = await self.ask("plan", raw("\0".join(gone)))
        if len(reply.wanted) != len(code.files):
            problem = "--sync stopped: its answer does not match the files that were offered"
            raise NodeError(self.host, problem)
        return [p for p, flag in zip(code.files, reply.wanted, strict=True) if flag == "1"], reply

    async def send(self, wanted: Sequence[str], progress: Callable[[int, int], None]) -> int:
        sent, total = 0, sum(self._code.files[path].size for path in wanted)
        await self.ask("update")
        loads = self._archive(wanted)
        while load := await asyncio.to_thread(next, loads, b""):
            progress(sent, total)
            await self.ask("write", load)
            sent += len(load)
        await self.ask("finish")
        return total

    def _archive(self, paths: Sequence[str]) -> Iterator[bytes]:
        """A tar file, in parts. The node has the members' paths and modes from the offer."""
        load = bytearray()
        for number, path in enumerate(paths):
            member = tarfile.TarInfo(str(number))
            member.size = left = self._code.files[path].size
            load += member.tobuf()
            for piece in self._code.read(path):
                load += piece[:left]
                left -= len(piece[:left])
                if len(load) >= PIECE:
                    yield bytes(load)
                    load.clear()
            if left:
                raise UserError(f"{visible(path)} changed while it was being sent. Try again")
            load += bytes(-member.size % tarfile.BLOCKSIZE)
        yield bytes(load) + bytes(2 * tarfile.BLOCKSIZE)


class Delivery:
    """Brings an attempt's code to its nodes, and changes nothing under another run."""

    def __init__(self, journal: Journal, job: Job, code: Code) -> None:
        self._journal, self._job, self._code = journal, job, code
        self._attempt = attempt = journal.state.folder
        self._token = attempt.run.info.token
        earlier = attempt.run.attempts()[: attempt.number - 1]
        self._ran_on = {host.name for a in earlier if a.plan() for host in a.job.hosts}
        began = (AttemptState.load(a).start for a in (*earlier, attempt))
        self._beside: list[str] = next((list(r.beside) for r in began if r and r.beside), [])
        self._live: list[str] = []
        self._ended: list[str] = []
        self._live_since = time.monotonic()
        self._folders: dict[str, str] = {}
        self._left_out: set[str] = set()
        self._links: set[str] = set()

    async def carry_out(self, channels: Sequence[Channel]) -> Job:
        """Returns the job with the folders in which it is to run."""
        job, code = self._job, self._code
        nodes = [Transfer(channel, code) for channel in channels]
        seen = await on_all_nodes(node.look(job.on(node.host).cwd) for node in nodes)
        for node, reply in zip(list(nodes), seen, strict=True):
            if reply.shared:
                nodes.remove(node)
                self._journal.add(records.Sync(node.host, files=0, sent=0, bytes=0))
        if not nodes:
            return job
        if code.skipped and self._attempt.request.by == "user":
            self._journal.add(records.Code(skipped=tuple(code.skipped[:100])))
        await code_snapshot.in_thread(code_snapshot.hash_files(code, code.files))
        code_snapshot.store(code, self._attempt)
        await self._choose_folder(nodes, seen)
        await on_all_nodes(map(self._to_node, nodes))
        if self._folders:
            left_out, links = (tuple(sorted(each)[:100]) for each in (self._left_out, self._links))
            beside = tuple(self._beside)
            self._journal.add(
                records.Code(folders=self._folders, beside=beside, left_out=left_out, links=links)
            )
        hosts = (replace(host, cwd=self._folders.get(host.name, host.cwd)) for host in job.hosts)
        return replace(job, hosts=tuple(hosts))

    def _note_runs(self, seen: Sequence[Reply]) -> None:
        live, self._ended = live_runs.sort_out(seen, self._token)
        live += live_runs.of_this_user(self._job, self._token)
        self._live = list(dict.fromkeys(map(live_runs.name, live)))
        self._live_since = time.monotonic() - max((run.age for run in live), default=0)

    async def _claim(self, node: Transfer) -> Reply:
        run = self._attempt.run
        ours = {"token": self._token, "id": run.id, "machine": run.info.machine}
        return await node.ask("claim", run={**ours, "path": str(run.path)}, ended=self._ended)

    async def _choose_folder(self, nodes: Sequence[Transfer], seen: Sequence[Reply]) -> None:
        """For all nodes at once, because they may share a disk and write one checkpoint."""
        self._note_runs(seen)
        if self._beside or self._ran_on:
            return
        if not self._live:
            self._note_runs(await on_all_nodes(map(self._claim, nodes)))
            if self._live:
                await on_all_nodes(node.ask("release", ended=[self._token]) for node in nodes)
        self._beside = self._live

    async def _move(self, node: Transfer) -> None:
        label, age = f"{self._attempt.run.id}-{self._token}", time.monotonic() - self._live_since
        reply = await node.ask("move", label=label, age=age, dry=False)
        self._left_out.update(reply.left_out)
        self._links.update(reply.links)
        self._folders[node.host] = node.folder

    async def _to_node(self, node: Transfer) -> None:
        try:
            await node.offer()
            if self._beside:
                await self._move(node)
            await self._send(node, *await self._plan(node))
        except UserError:  # Another node may be waiting for this one's lock.
            with suppress(NodeError):
                await node.ask("release", ended=[self._token])
            raise

    async def _plan(self, node: Transfer) -> tuple[list[str], Reply]:
        live, _ = live_runs.sort_out([await self._claim(node)], self._token)
        is_moved = node.host in self._folders
        others = [*map(live_runs.name, live), *(() if is_moved else self._live)]
        wanted, reply = await node.plan(self._job.sync_exclude)
        if not others or not (changed := [*wanted, *reply.paths]):
            return wanted, reply
        if is_moved or node.host in self._ran_on:  # Its checkpoints are there.
            raise NodeError(
                node.host,
                f"--sync would change {name_some(map(visible, changed))} under {others[0]}, which "
                f"is live in {node.folder}. Retry when that has ended, or launch a new run",
            )
        await node.ask("release", ended=[self._token])
        await self._move(node)
        return await self._plan(node)

    async def _send(self, node: Transfer, wanted: list[str], reply: Reply) -> None:
        conflicts = set(reply.conflicts)
        if self._attempt.request.by != "user":  # A restart puts the launch's code back.
            conflicts -= self._code.digests(only_code=True).keys()
        if conflicts and not self._job.sync_overwrite:
            names = name_some(sorted(conflicts), 5)
            raise NodeError(
                node.host,
                f"--sync won't overwrite what was put or changed there: {names}. "
                "Leave that out with --sync-exclude, or have it moved aside with --sync-overwrite",
            )
        told_at = time.monotonic()

        def progress(sent: int, total: int) -> None:
            nonlocal told_at
            if sent < total and time.monotonic() >= told_at + 1:
                told_at = time.monotonic()
                self._journal.add(records.Sync(node.host, len(wanted), sent, total, node.folder))

        total = await node.send(wanted, progress)
        named = (tuple(paths[:100]) for paths in (reply.paths, reply.kept, reply.conflicts))
        self._journal.add(records.Sync(node.host, len(wanted), total, total, node.folder, *named))


async def release(state: AttemptState, access: Access) -> None:
    """Tells the folders that the run has ended, for the launches from other machines."""
    folder, job = state.folder, state.folder.job
    code_snapshot.drop_copies(folder)

    async def tell(host: Host) -> None:
        if (sent := state.get(records.Sync, host.name)) and (place := sent.folder):
            channel = await connect(access, job, host)
            try:
                await ask(channel, "look", folder=place, inode=None, samples=[])
                await ask(channel, "release", ended=[folder.run.info.token])
            finally:
                await channel.discard()

    settled = [host for host in job.hosts if host.name not in folder.unsettled_hosts()]
    with suppress(UserError, asyncio.TimeoutError):
        await asyncio.wait_for(on_all_nodes(map(tell, settled)), _RELEASE_TIMEOUT)
