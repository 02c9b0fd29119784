"""The background process of one run. It takes its orders from the run folder and writes it.

It is started holding the run's lock, and ends when nothing is left to do.
"""

from __future__ import annotations

import asyncio
import sys
import time
from contextlib import closing
from pathlib import Path

from ...probes._findings import Finding
from ...probes._text import name_some
from .._errors import NodeError, UserError
from .._transports.base import Transport
from .._transports.channel import Channel
from . import launch
from .attempt import Attempt
from .folder import AttemptFolder, RunFolder
from .journal import Journal
from .state import AttemptState
from .survey import NodesError, transport_for

_DELIVER_STOP_FOR = 24 * 3600
_DELIVER_STOP_EVERY = 30


class Supervisor:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._transports: dict[str, Transport] = {}

    async def serve(self) -> None:
        give_up_at = time.monotonic() + _DELIVER_STOP_FOR
        try:
            while True:
                if pending := self._pending():
                    await self._carry_out(pending)
                    give_up_at = time.monotonic() + _DELIVER_STOP_FOR
                elif await self._settle(self._run.attempts()) and time.monotonic() < give_up_at:
                    await self._rest()
                elif not self._pending():
                    return
        finally:
            await asyncio.gather(*(transport.close() for transport in self._transports.values()))

    def _pending(self) -> AttemptFolder | None:
        return next((a for a in self._run.attempts() if not AttemptState.load(a).end), None)

    async def _rest(self) -> None:
        attempts, until = len(self._run.attempts()), time.monotonic() + _DELIVER_STOP_EVERY
        while time.monotonic() < until and len(self._run.attempts()) == attempts:
            await asyncio.sleep(0.2)

    def _transports_of(self, folder: AttemptFolder) -> list[Transport]:
        job = folder.request.job
        for host in job.hosts:
            if host.name not in self._transports:
                self._transports[host.name] = transport_for(host, job, self._run.info.environment)
        return [self._transports[host.name] for host in job.hosts]

    async def _carry_out(self, folder: AttemptFolder) -> None:
        earlier = self._run.attempts()[: folder.number - 1]
        first_seq = AttemptState.load(earlier[-1]).seq + 1 if earlier else 1
        with closing(Journal(folder, first_seq)) as journal:
            launch.announce(journal)
            channels = [] if folder.plan() else await self._launch(journal, earlier)
            if plan := folder.plan():
                await Attempt(journal, plan, self._transports_of(folder)).run(channels)

    async def _launch(self, journal: Journal, earlier: list[AttemptFolder]) -> list[Channel]:
        folder = journal.state.folder
        preparing = asyncio.create_task(self._prepare(journal, earlier))
        while not preparing.done() and not folder.stop_requested():
            await asyncio.wait([preparing], timeout=0.1)
        preparing.cancel()
        try:
            return await preparing
        except asyncio.CancelledError:
            journal.add("end", state="stopped", cause=None)
        except UserError as error:
            cause = _finding_for(error).to_json()
            journal.add("finding", **cause, order=0)
            journal.add("end", state="failed", cause=cause, error=str(error))
        return []

    async def _prepare(self, journal: Journal, earlier: list[AttemptFolder]) -> list[Channel]:
        folder = journal.state.folder
        # A rank that is left over would join the next attempt's rendezvous, or write its files.
        forced = [a.number for a in (*earlier, folder) if a.request.force]
        if hosts := await self._settle(earlier[max(forced, default=1) - 1 :]):
            raise UserError(
                f"{name_some(hosts)}: out of reach, so the last attempt may still run there. "
                f"If you know that it isn't, use `ranktop retry {self._run.id} --force`"
            )
        return await launch.prepare(journal, self._transports_of(folder))

    async def _settle(self, attempts: list[AttemptFolder]) -> list[str]:
        """Tries once more the nodes that never confirmed an end. Returns those that still don't."""
        for folder in attempts:
            if folder.unsettled_hosts() and (plan := folder.plan()):
                with closing(Journal(folder, 1)) as journal:
                    await Attempt(journal, plan, self._transports_of(folder)).run()
        return [host for folder in attempts for host in folder.unsettled_hosts()]


def _finding_for(error: UserError) -> Finding:
    causes = error.errors if isinstance(error, NodesError) else [error]
    of_nodes = [cause for cause in causes if isinstance(cause, NodeError)]
    return Finding(
        id="not-started",
        kind=of_nodes[0].kind if of_nodes else "unknown",
        hosts=tuple(cause.host for cause in of_nodes),
        summary=str(error).replace("\n", "; "),
    )


def main() -> None:
    run = RunFolder(Path(sys.argv[1]))
    try:
        asyncio.run(Supervisor(run).serve())
    except FileNotFoundError:
        if run.path.exists():
            raise
