"""From a request to a stored plan, with a channel open to every node."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import starmap

from msgspec.structs import replace

from ...probes._bundle import prepare_bundle
from ...probes._diagnosis.checks.report import Level, Report
from ...probes._findings import Evidence, Finding
from ...probes._inspection import Inspection, Packages
from .._background import background
from .._errors import BlockedByCheck, NodeError, NoFolder, SetupFailed, UserError
from .._preflight.free_gpus import planned_gpus
from .._preflight.gpu_order import on_free_gpus
from .._preflight.survey import Survey
from .._retry.earlier import at_risk_from_setup, with_earlier_attempts
from .._retry.policy import changes_of_size
from .._retry.setup_guard import holding
from .._spec.hosts import Host
from .._spec.job import Job, describe_changes
from .._spec.plan import Plan
from .._store import known_fingerprints, records, secrets
from .._store.folder import AttemptFolder, write_whole
from .._store.journal import Journal
from .._store.state import AttemptState
from .._sync import code_record, code_snapshot, delivery, edited_code, transfer
from .._sync.code_snapshot import Code
from .._transports.all_nodes import NodesError, on_all_nodes
from .._transports.channel import Channel
from .._transports.connections import Access
from .drain import drain
from .preload import load_diagnosis

_NO_CHECK = Evidence("check", None, None, "No rank was started. --no-check goes ahead regardless.")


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
        return await asyncio.to_thread(code_snapshot.git_state, job.source)
    return None


async def prepare(
    journal: Journal, job: Job, access: Access, held_gpus: Mapping[str, Sequence[int]] | None = None
) -> list[Channel]:
    """Starts nothing. Raises UserError if the job cannot start, or BlockedByCheck."""
    prepare_bundle()
    folder = journal.state.folder
    on_nodes: dict[str, code_record.OnNode] = {}
    last = AttemptFolder(folder.run, folder.number - 1).plan()
    used = {node.host: node for node in last.nodes} if last else {}
    is_trial = not journal.state.start  # The canary's, which must change nothing on the nodes.
    sent, looking = await keep_code(folder) if job.sync and not is_trial else None, None
    look = partial(code_snapshot.look_and_keep_diff, job, folder)
    if sent:
        job = await _synced(journal, job, sent, access)
    elif not is_trial and not any(job.on(h.name).setup for h in job.hosts):  # It may `git pull`.
        looking = asyncio.create_task(asyncio.to_thread(look))

    survey = Survey(access, job)

    async def connect(host: Host, spool: str) -> Channel:
        try:
            clients = held.clients.get(host.name)
            return await survey.connect(host, spool, only_environment=is_trial, clients=clients)
        except SetupFailed as error:
            if not is_trial:
                said = secrets.of_attempt(folder).mask(error.transcript).encode(errors="replace")
                write_whole(folder.setup_log(job.hosts.index(host)), said, durable=False)
            raise
        except NoFolder:
            if not (is_trial and job.sync):  # A launch would make it.
                raise
        at_home = replace(job, hosts=(replace(host, cwd="~"),))
        return await survey.connect(host, spool, job=at_home, only_environment=True)

    async def visit(index: int, host: Host) -> None:
        with _connecting(journal, host):
            channel = await connect(host, folder.spool_name(index))
        name = host.name
        if index == 0:  # The nodes have work to do from here on.
            background(load_diagnosis())
        journal.add(records.Node(name, "connected"))
        if sent:  # Before the facts, with which the node saves its environment.
            on_nodes[name] = await code_record.compare(channel, job, sent)
        facts = await survey.ask_facts(name, is_launch=True)
        known_fingerprints.store(folder.run, facts.secrets)
        if name in used:
            survey.facts[name] = await drain(channel, facts, used[name], journal)
        versions = _versions(await survey.inspect(name)) if job.check else ()
        journal.add(records.Versions(name, facts.python, *versions))

    async def verify(host: str, code: Code) -> code_record.OnNode:
        on_node = on_nodes.get(host) or await code_record.compare(survey.channels[host], job, code)
        stale = code_record.stale_code(host, job, code, on_node, survey.facts[host].cwd)
        if stale and job.check and folder.request.by == "user":
            raise stale
        return on_node

    try:
        at_risk = None if is_trial else at_risk_from_setup(folder, job)
        async with holding(at_risk, folder, job, access, partial(_connecting, journal)) as held:
            await on_all_nodes(starmap(visit, enumerate(job.hosts)))
        if not is_trial:
            code = sent or await (looking or asyncio.to_thread(look))
            hosts = [host.name for host in job.hosts]
            verified = await on_all_nodes(verify(host, code) for host in hosts)
            await edited_code.guard(folder, job, code, survey.in_order(survey.channels))
            code_record.record(journal, job, code, dict(zip(hosts, verified, strict=True)))
        master = await survey.choose_master()
        await survey.name_peers()
        plan = survey.plan(master, folder.run.id, folder.number)
        plan = with_earlier_attempts(plan, folder, held.kept)
        _keep_size(folder, plan)
        before = _last_gpus(folder)
        plan, news = await on_free_gpus(plan, job, survey.channels, folder.run, before, held_gpus)
        if news and not held_gpus:
            journal.add(news)
        if job.check:
            plan = replace(plan, warnings=_warnings(await _run_checks(survey, plan), journal))
        folder.store_plan(job, plan)
    except BaseException:
        await survey.discard()
        raise
    return survey.in_order(survey.channels)


@contextmanager
def _connecting(journal: Journal, host: Host) -> Iterator[None]:
    journal.update(records.Node(host.name, "connecting"))
    try:
        yield
    except NodeError as error:
        journal.add(records.Node(host.name, "unreachable", error.message))
        raise


async def _synced(journal: Journal, job: Job, code: Code, access: Access) -> Job:
    survey = Survey(access, job)

    async def connect(host: Host) -> None:
        with _connecting(journal, host):
            survey.channels[host.name] = await transfer.connect(access, job, host)

    try:
        await on_all_nodes(map(connect, job.hosts))
        channels = survey.in_order(survey.channels)
        return await delivery.Delivery(journal, job, code).carry_out(channels)
    finally:
        await survey.discard()


def since_last_force(attempts: Sequence[AttemptFolder]) -> Sequence[AttemptFolder]:
    """With `retry --force`, the user has vouched that the attempts before it have ended."""
    return attempts[max((n for n, a in enumerate(attempts) if a.request.force), default=0) :]


async def keep_code(folder: AttemptFolder) -> Code | None:
    """It is first called at once: the user goes on editing while the attempt waits for nodes."""
    return await code_snapshot.to_send(folder) if folder.request.job.sync else None


async def leave_folders(state: AttemptState, access: Access) -> None:
    folder = state.folder
    if folder.job.sync and state.end and len(folder.run.attempts()) <= folder.number:
        await delivery.release(state, access)


def _versions(found: Inspection) -> tuple[str | None, ...]:
    packages = found.packages or Packages()
    driver = found.driver.version if found.driver else None
    return packages.torch, packages.cuda, packages.nccl, driver


def _last_gpus(folder: AttemptFolder) -> dict[str, list[int]]:
    last = AttemptFolder(folder.run, folder.number - 1)
    nodes = plan.nodes if (plan := last.plan()) else ()
    return {node.host: [gpu.index for gpu in planned_gpus(last.job, node)] for node in nodes}


def _keep_size(folder: AttemptFolder, plan: Plan) -> None:
    """Only the user changes the world size."""
    while folder.request.by != "user":
        folder = AttemptFolder(folder.run, folder.number - 1)
        if before := folder.plan():
            if errors := changes_of_size(before, plan):
                raise NodesError(errors)
            return


async def _run_checks(survey: Survey, plan: Plan) -> Report:
    report = Report([host.name for host in survey.job.hosts], at_launch=True)
    await load_diagnosis()
    try:
        await survey.run_checks(plan, report)
    except UserError:
        raise
    except Exception as error:  # A fault in a check is no reason to keep a job from starting.
        traceback.print_exc()
        for channel in survey.channels.values():
            channel.send("unlisten")
        summary = f"The checks stopped early because of a bug in ranktop itself: {error!r}"
        report.fault("launcher", Level.DOUBT, "unknown", (), summary)
    return report


def _warnings(report: Report, journal: Journal) -> tuple[Finding, ...]:
    """Raises BlockedByCheck if there is an error among them."""
    for cell in report.cells():
        if cell.state in ("warning", "error"):
            journal.add(records.Check(cell.host, cell.name, cell.state, cell.value, cell.odd))
    findings = report.findings()
    if findings and findings[0].severity == "error":
        root, *others = (finding for finding in findings if finding.severity != "info")
        raise BlockedByCheck([replace(root, evidence=(*root.evidence, _NO_CHECK)), *others])
    return tuple(findings)
