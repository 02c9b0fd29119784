"""From a request to a stored plan, with a channel open to every node."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from ...probes._bundle import prepare_bundle
from ...probes._diagnosis.checks.report import Level, Report
from ...probes._findings import Evidence, Finding
from ...probes._inspection import Inspection, Packages
from ...probes._observations import NodeFacts
from .._backends.planner import make_plan
from .._errors import BlockedByCheck, NodeError, UserError
from .._preflight import checks
from .._preflight.node_facts import NodesError, choose_master, learn_facts, name_peers, on_all_nodes
from .._retry.earlier import guard_for_shell, with_earlier_attempts
from .._retry.policy import changes_of_size
from .._spec.hosts import Host
from .._spec.job import Job, describe_changes
from .._spec.plan import Plan
from .._store import known_fingerprints, records
from .._store.folder import AttemptFolder
from .._store.journal import Journal
from .._store.state import AttemptState
from .._sync import code_record, code_snapshot
from .._sync.code_snapshot import Code
from .._transports.channel import Channel
from .._transports.connections import Access
from .drain import drain

_WAY_PAST = Evidence("check", None, None, "No rank was started. --no-check goes ahead regardless.")


async def announce(journal: Journal) -> None:
    folder = journal.state.folder
    if journal.state.start:
        return
    job, changes = folder.job, []
    if folder.number > 1:
        changes = describe_changes(AttemptFolder(folder.run, folder.number - 1).job, job)
    hosts, git = tuple(host.name for host in job.hosts), await _expected_commit(folder)
    journal.add(records.Run(job.name, job.command, hosts, git, folder.request.fix, tuple(changes)))


async def _expected_commit(folder: AttemptFolder) -> records.Git | None:
    """None where only the nodes can tell. A `code` record follows if they say otherwise."""
    job = folder.job
    if job.sync and folder.request.by != "user":
        before = AttemptState.load(AttemptFolder(folder.run, folder.number - 1))
        return before.start.git if before.start else None
    if job.source and (job.sync or code_record.runs_in_place(job)):
        git = await asyncio.to_thread(code_snapshot.git_state, job.source)
        return records.Git(**git) if git else None
    return None


async def prepare(journal: Journal, job: Job, access: Access) -> list[Channel]:
    """Starts nothing. Raises UserError if the job cannot start, or BlockedByCheck."""
    prepare_bundle()
    folder = journal.state.folder
    opened: dict[int, Channel] = {}
    found: dict[int, Inspection] = {}
    on_nodes: dict[str, code_record.OnNode] = {}
    last = AttemptFolder(folder.run, folder.number - 1).plan()
    used = {node.host: node for node in last.nodes} if last else {}
    sent, looking = await keep_code(folder) if job.sync else None, None
    if sent:
        job = await _synced(journal, job, sent, access)
    elif not any(job.on(host.name).setup for host in job.hosts):  # Which might `git pull` here.
        looking = asyncio.create_task(asyncio.to_thread(code_snapshot.look, job))

    prelude = guard_for_shell(folder)

    async def visit(index: int) -> NodeFacts:
        host = job.hosts[index]
        with _connecting(journal, host):
            transport = await access.transport(job, host)
            spool = folder.spool_name(index)
            channel = await Channel.open(transport, job, host.name, spool, prelude=prelude)
        opened[index] = channel
        journal.add(records.Node(host.name, "connected"))
        if sent:  # Before the facts, with which the node saves its environment.
            on_nodes[host.name] = await code_record.compare(channel, job, sent)
        facts = await learn_facts(channel, job)
        known_fingerprints.store(folder.run, facts.secrets)
        if host.name in used:
            facts = await drain(channel, facts, used[host.name], journal)
        if job.check:
            found[index] = await checks.inspect(channel, job)
        journal.add(records.Versions(host.name, facts.python, *_versions(found.get(index))))
        return facts

    try:
        facts = await on_all_nodes(map(visit, range(len(job.hosts))))
        channels = [opened[index] for index in sorted(opened)]
        code = sent or await (looking or asyncio.to_thread(code_snapshot.look, job))

        async def verify(channel: Channel, cwd: str) -> None:
            host = channel.host
            on_nodes[host] = on_nodes.get(host) or await code_record.compare(channel, job, code)
            if job.check and folder.request.by == "user":
                code_record.refuse_stale(host, job, code, on_nodes[host], cwd)

        await on_all_nodes(map(verify, channels, (known.cwd for known in facts)))
        if journal.state.start:  # A canary's trial has none.
            code_record.record(journal, job, code, {c.host: on_nodes[c.host] for c in channels})
        master, facts = await choose_master(channels, facts, job)
        facts = await name_peers(channels[0], facts, job)
        plan = make_plan(job, facts, master, folder.run.id, folder.number)
        plan = with_earlier_attempts(plan, folder)
        _keep_size(folder, plan)
        if job.check:
            report = await _examined(job, plan, channels, [found[n] for n in sorted(found)])
            plan = replace(plan, warnings=_heed(report, journal))
        folder.store_plan(job, plan)
    except BaseException:
        await asyncio.gather(*(channel.discard() for channel in opened.values()))
        raise
    return channels


@contextmanager
def _connecting(journal: Journal, host: Host) -> Iterator[None]:
    journal.update(records.Node(host.name, "connecting"))
    try:
        yield
    except NodeError as error:
        journal.add(records.Node(host.name, "unreachable", error.message))
        raise


async def _synced(journal: Journal, job: Job, code: Code, access: Access) -> Job:
    from .._sync import sender

    channels: list[Channel] = []

    async def connect(host: Host) -> None:
        with _connecting(journal, host):
            channels.append(await sender.connect(access, job, host))

    try:
        await on_all_nodes(map(connect, job.hosts))
        channels.sort(key=lambda channel: channel.host)
        return await sender.Delivery(journal, job, code).carry_out(channels)
    finally:
        await asyncio.gather(*(channel.discard() for channel in channels))
        if not journal.state.start:  # A canary's trial, which needs none of the files.
            await sender.release(journal.state, access)


async def keep_code(folder: AttemptFolder) -> Code | None:
    """It is first called at once: the user goes on editing while the attempt waits for nodes."""
    return await code_snapshot.to_send(folder) if folder.request.job.sync else None


async def leave_folders(state: AttemptState, access: Access) -> None:
    folder = state.folder
    if folder.job.sync and state.end and len(folder.run.attempts()) <= folder.number:
        from .._sync import sender

        await sender.release(state, access)


def _versions(found: Inspection | None) -> tuple[str | None, ...]:
    if not found:
        return ()
    packages = found.packages or Packages()
    driver = found.driver.version if found.driver else None
    return packages.torch, packages.cuda, packages.nccl, driver


def _keep_size(folder: AttemptFolder, plan: Plan) -> None:
    """Only the user changes the world size."""
    while folder.request.by != "user":
        folder = AttemptFolder(folder.run, folder.number - 1)
        if before := folder.plan():
            if errors := changes_of_size(before, plan):
                raise NodesError(errors)
            return


async def _examined(
    job: Job, plan: Plan, channels: list[Channel], found: list[Inspection]
) -> Report:
    report = Report([host.name for host in job.hosts], at_launch=True)
    try:
        await checks.examine(job, plan, channels, found, report)
    except UserError:
        raise
    except Exception as error:  # A fault in a check is no reason to keep a job from starting.
        traceback.print_exc()
        for channel in channels:
            channel.send("unlisten")
        summary = f"The checks were cut short by a fault in ranktop itself: {error!r}"
        report.fault("launcher", Level.DOUBT, "unknown", (), summary)
    return report


def _heed(report: Report, journal: Journal) -> tuple[Finding, ...]:
    for cell in report.cells():
        if cell.state in ("warning", "error"):
            journal.add(records.Check(cell.host, cell.name, cell.state, cell.value, cell.odd))
    findings = report.findings()
    if findings and findings[0].severity == "error":
        root, *others = (finding for finding in findings if finding.severity != "info")
        raise BlockedByCheck([replace(root, evidence=(*root.evidence, _WAY_PAST)), *others])
    return tuple(findings)
