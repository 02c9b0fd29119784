"""The background process of one run. It reads requests from the run folder, and writes it.

It is handed the run's lock, and ends when nothing is left to do.
"""

from __future__ import annotations

import asyncio
import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import takewhile
from pathlib import Path

from ...probes._findings import Finding, distinct_fixes
from ...probes._text import name_some
from .. import _prompts, _spawning
from .._background import background, log, run_while
from .._errors import BlockedByCheck, NodeError, UserError
from .._preflight.gpu_queue import taking_gpus
from .._retry import known_fixes
from .._schedulers.allocation import Allocation
from .._schedulers.slurm import SlurmScheduler
from .._spec.plan import NodePlan
from .._store import disk_space, records, requests, shell_secrets
from .._store.folder import AttemptFolder, RunFolder, write_json
from .._store.journal import Journal
from .._store.logs.trimming import Trimmer
from .._store.state import AttemptState
from .._transports.all_nodes import NodesError
from .._transports.channel import Channel
from .._transports.connections import Access
from . import ending, launch
from .preload import load_diagnosis, preloading
from .rebuilding import Essentials

_DELIVER_STOP_FOR = 24 * 3600
_DELIVER_STOP_EVERY = 30
_KEEP_LOGINS_FOR = 600.0
# A launch has the core to itself for so long, unless it waits, as in Slurm's queue.
_PRELOAD_IN_ATTEMPT, _PRELOAD_IN_QUEUE = 0.5, 10.0
_LOAD_DIAGNOSIS_AFTER = 1.0  # Unless a launch has got that far sooner.
_REMOVAL_TIME = 0.5  # For an `rm -r` of the run to finish.


class LeftToSuccessor(Exception):
    """This supervisor can't know how its attempt ends, and a later one will."""


def _is_finished(state: AttemptState) -> bool:
    return bool(state.end) and not requests.canary_is_busy(state)


class Supervisor:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self.essentials = Essentials(run)
        self._attempts_at_start = len(run.attempts())
        self._finished = 0  # The first attempts, which need not be read again.
        self._confirmed = 0  # The first attempts, of which nothing is left on a node.
        environment = self._environment(run.latest())
        self._access = Access(environment, run.path, self._ask_viewer, SlurmScheduler)
        self._allocation = Allocation(run, SlurmScheduler(self._access.environment, run.path))

    def _environment(self, folder: AttemptFolder) -> dict[str, str] | None:
        return shell_secrets.environment_of(folder)

    async def serve(self) -> None:
        heartbeat = background(self._write_heartbeats())
        trimmer = Trimmer(self._run)
        trimming = background(trimmer.serve())
        background(load_diagnosis(after=_LOAD_DIAGNOSIS_AFTER))
        try:
            async with preloading(after=_PRELOAD_IN_QUEUE):
                while await self._next_task_with_disk_space():
                    pass
            trimming.cancel()
            await trimmer.keep_cap()
        finally:
            trimming.cancel()
            heartbeat.cancel()
            await self._access.close()
            self._run.heartbeat.unlink(missing_ok=True)

    async def _next_task_with_disk_space(self) -> bool:
        """Every task can be resumed from the run's files, so a full disk only interrupts it."""
        with suppress(OSError):
            self._run.disk_full_mark.unlink()
        try:
            return await self._next_task()
        except OSError as error:
            if not disk_space.means_full(error):
                raise
        with suppress(OSError):
            self._run.disk_full_mark.touch()
        has_stop: dict[str, bool] = {}  # By spool.
        while True:
            stops = {
                folder.spool_name(node): self._pass_on_stop(folder, node, planned)
                for folder in self._run.attempts()
                if folder.stop_requested() and (plan := folder.plan())
                for node, planned in enumerate(plan.nodes)
                if not folder.is_settled(node) and not has_stop.get(folder.spool_name(node))
            }
            has_stop.update(zip(stops, await asyncio.gather(*stops.values()), strict=True))
            await asyncio.sleep(2)
            if disk_space.is_back(self._run.path):
                return True

    async def _pass_on_stop(self, folder: AttemptFolder, node: int, plan: NodePlan) -> bool:
        """Writes nothing on this machine. True if the node has the stop."""
        await load_diagnosis()
        from .requests.server import stop_options

        job, spool = folder.job, folder.spool_name(node)
        with suppress(NodeError):
            transport = await self._access.transport(job, job.hosts[node])
            channel = await Channel.open(transport, job, plan.host, spool, plan.facts)
            try:
                channel.send("stop", options=stop_options(folder, "request"))
                return bool(await channel.receive())
            finally:
                await channel.close()
        return False

    async def _next_task(self) -> bool:
        attempts = self._run.attempts()
        states = [AttemptState.load(attempt) for attempt in attempts[self._finished :]]
        # The canary may yet be asked about one that a retry has just followed.
        self._finished += len(list(takewhile(_is_finished, states[:-2])))
        if asked := next((s.folder for s in states if s.end and requests.canary_is_busy(s)), None):
            from .canary import Canary  # Kept off the path of a launch.

            await Canary(self._access, self._allocation).run(asked)
            return True
        if pending := next((state.folder for state in states if not state.end), None):
            if pending.number > self._attempts_at_start and pending.is_from_other_version():
                log.warning("another version of ranktop asked for attempt %d", pending.number)
                return False  # The command that asked starts a supervisor of its own version.
            await self._run_attempt(pending)
            return True
        if not states or not (end := states[-1].end):
            return False
        last = states[-1].folder
        # A retry is likely after a failure. It should need no new allocation and no new password.
        has_failed = end.state == "failed" or ending.was_stalled_out(states[-1])
        may_retry = has_failed and (last.number > 1 or not end.error)
        keep = _KEEP_LOGINS_FOR if self._access.prompter.has_answered else 0
        if last.job.slurm and self._run.holds_allocation():
            keep = last.job.slurm.keep
        tested = requests.last_reply(last, requests.RunCanary)
        until = (tested.at if tested else end.time) + keep
        if (may_retry or tested) and await self._await_request(
            len(attempts), until, until_stop=True
        ):
            return True
        await self._allocation.release()
        if await self._settle(attempts) and time.time() < end.time + _DELIVER_STOP_FOR:
            await self._await_request(
                len(attempts), time.time() + _DELIVER_STOP_EVERY, until_stop=False
            )
            return True
        return len(self._run.attempts()) > len(attempts)

    async def _settle(self, attempts: Sequence[AttemptFolder]) -> list[str]:
        if not attempts:
            return []
        await load_diagnosis()
        from .attempt import settle

        return await settle(attempts, self._access)

    async def _await_request(self, attempts: int, until: float, until_stop: bool) -> bool:
        """True if another attempt, or the canary, was asked for."""
        while len(present := self._run.attempts()) == attempts:
            if requests.waiting(last := present[-1], requests.RunCanary):
                return True
            is_stopped = last.stop_requested() and not requests.last_reply(last, requests.RunCanary)
            if time.time() >= until or (until_stop and is_stopped):
                # A retry asks for its attempt before it stops the last one.
                return len(self._run.attempts()) > attempts
            await asyncio.sleep(0.2)
        return True

    async def _write_heartbeats(self) -> None:
        while True:
            with suppress(OSError):
                write_json(self._run.heartbeat, os.uname().nodename, durable=False)
            self._use_latest_ssh_agent()
            await asyncio.sleep(3)

    def _use_latest_ssh_agent(self) -> None:
        """The one that the first terminal forwarded may have gone with it."""
        with suppress(OSError):
            os.environ["SSH_AUTH_SOCK"] = self._run.ssh_agent.read_text()

    async def _ask_viewer(self, question: _prompts.Question) -> str | None:
        path = _prompts.viewer_socket(self._run.info.token)
        with suppress(OSError, ValueError):
            reader, writer = await asyncio.open_unix_connection(path or "")
            with closing(writer):
                writer.write(_prompts.encode(question))
                answer: str | None = json.loads(await reader.readline())
                return answer
        return None

    async def _run_attempt(self, folder: AttemptFolder) -> None:
        begins_at = time.monotonic() + folder.wait_left()
        while time.monotonic() < begins_at and not folder.stop_requested():
            await asyncio.sleep(0.1)
        earlier = self._run.attempts()[: folder.number - 1]
        first_seq = AttemptState.load(earlier[-1]).seq + 1 if earlier else 1
        self._use_latest_ssh_agent()
        self._access.inherit(self._environment(folder))
        with closing(Journal(folder, first_seq)) as journal:
            await launch.announce(journal)
            channels = [] if folder.plan() else await self._launch(journal, earlier)
            if plan := folder.plan():
                self._run.reserve_number()
                self.essentials.keep(journal.state)
                await load_diagnosis()
                from .attempt import Attempt

                async with preloading(after=_PRELOAD_IN_ATTEMPT):
                    await Attempt(journal, plan, self._access).run(channels)
                self.essentials.release(journal.state)
            await launch.leave_folders(journal.state, self._access)

    async def _launch(self, journal: Journal, earlier: list[AttemptFolder]) -> list[Channel]:
        folder = journal.state.folder
        try:
            preparing = self._prepare(journal, earlier)
            channels = await run_while(lambda: not folder.stop_requested(), preparing)
            if channels is None:
                ending.end(journal, records.End("stopped", None))
            return channels or []
        except BlockedByCheck as blocked:
            for order, finding in enumerate(blocked.findings):
                journal.add(records.FindingRecord.of(finding, order))
            ending.end(journal, records.End("failed", blocked.findings[0], held_back=True))
            return []
        except UserError as error:
            problem = error
        except LeftToSuccessor:
            raise
        except Exception as error:
            if isinstance(error, OSError) and disk_space.means_full(error):
                raise
            log.exception("the launch has failed")
            problem = UserError(f"the launch met a fault in ranktop itself: {error!r}")
        if not earlier:  # The run's folder is about to be removed.
            await self._allocation.release()
        cause = _finding_for(problem)
        journal.add(records.FindingRecord.of(cause, 0))
        ending.end(journal, records.End("failed", cause, error=str(problem)))
        return []

    async def _prepare(self, journal: Journal, earlier: list[AttemptFolder]) -> list[Channel]:
        folder = journal.state.folder
        await launch.keep_code(folder)
        unconfirmed = [*earlier[self._confirmed :], folder]
        # A rank that is left over would join the next attempt's rendezvous, or write its files.
        if hosts := await self._settle(launch.since_last_force(unconfirmed)[:-1]):
            raise UserError(
                f"{name_some(hosts)}: unreachable, so the last attempt may still run there. "
                f"If you know that it isn't, use `ranktop retry {self._run.id} --force`"
            )
        self._confirmed = len(earlier)
        job = await self._allocation.place(folder.request.job, journal)
        if not earlier:
            known_fixes.offer(journal, job)
        async with taking_gpus(journal, job, self._access) as (job, held_gpus):
            return await launch.prepare(journal, job, self._access, held_gpus)


def _finding_for(error: UserError) -> Finding:
    causes = error.errors if isinstance(error, NodesError) else [error]
    of_nodes = [cause for cause in causes if isinstance(cause, NodeError)]
    return Finding(
        id="not-started",
        kind=of_nodes[0].kind if of_nodes else "unknown",
        hosts=tuple(cause.host for cause in of_nodes),
        summary=str(error).replace("\n", "; "),
        fixes=distinct_fixes(*(fix for cause in of_nodes for fix in cause.fixes)),
    )


def log_failures() -> None:
    """Standard error is supervisor.log."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    faulthandler.enable()
    sys.excepthook = lambda _, error, __: log.critical("the supervisor has failed", exc_info=error)
    threading.excepthook = lambda died: log.error("a thread has failed", exc_info=died.exc_value)


def main() -> None:
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm's warning, inside a batch job.
        signal.signal(number, lambda *_: None)
    run = RunFolder(Path(_spawning.receive_run()))
    log_failures()
    supervisor = None
    try:
        os.chdir(run.path)
        with suppress(OSError):  # Relative paths in an SSH config start from there.
            os.chdir(run.latest().request.job.source or ".")
        supervisor = Supervisor(run)
        asyncio.run(supervisor.serve())
    except (OSError, UserError):
        time.sleep(_REMOVAL_TIME)
        if (run.path / "run.json").exists():
            raise
        if supervisor and supervisor.essentials.rebuild():
            with run.try_lock() as lock:  # A new file. We still hold the one that was deleted.
                if lock is not None:
                    _spawning.start(run.path, lock, run.supervisor_log)
