"""From a request to a stored plan, with a channel open to every node."""

from __future__ import annotations

import asyncio
import traceback

from msgspec import to_builtins
from msgspec.structs import replace

from ...probes._bundle import prepare_bundle
from ...probes._diagnosis.checks.report import Level, Report
from ...probes._findings import Evidence, Finding
from ...probes._inspection import Inspection, Packages
from ...probes._observations import NodeFacts
from .._errors import HeldBack, NodeError, UserError
from .._job import Job, describe_changes
from .._plan import Plan
from .._planner import make_plan
from .._transports.access import Access
from .._transports.channel import Channel
from .._transports.prefix import output_of
from . import checks, known_fingerprints
from .drain import drain
from .earlier import with_earlier_attempts
from .folder import AttemptFolder
from .journal import Journal
from .recovery import changes_of_size
from .survey import NodesError, choose_master, learn_facts, name_peers, on_all_nodes

_WAY_PAST = Evidence("check", None, None, "No rank was started. --no-check goes ahead regardless.")


async def announce(journal: Journal) -> None:
    folder = journal.state.folder
    if journal.state.get("run"):
        return
    job, changes = folder.job, []
    if folder.number > 1:
        changes = describe_changes(AttemptFolder(folder.run, folder.number - 1).job, job)
    journal.add(
        "run",
        name=job.name,
        command=job.command,
        hosts=[host.name for host in job.hosts],
        git=await _git_state(job.source) if job.source else None,
        fix=folder.request.fix,
        changes=changes,
    )


async def _git_state(folder: str) -> dict[str, object] | None:
    """Untracked files don't make a tree dirty: a job's own output is usually among them."""
    query = ("--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no")
    status, text = await output_of("git", "-C", folder, *query, patience=5)
    lines = text.splitlines()
    if status or not lines or lines[0].endswith("(initial)"):
        return None
    return {"commit": lines[0].split()[-1], "dirty": not lines[-1].startswith("#")}


async def prepare(journal: Journal, job: Job, access: Access) -> list[Channel]:
    """Starts nothing. Raises UserError if the job can't be started, HeldBack if it would fail."""
    prepare_bundle()
    folder = journal.state.folder
    opened: dict[int, Channel] = {}
    found: dict[int, Inspection] = {}
    last = AttemptFolder(folder.run, folder.number - 1).plan()
    used = {node.host: node for node in last.nodes} if last else {}
    if job.sync:
        from . import sync

        listing = await asyncio.to_thread(sync.list_files, job.source or job.cwd)

    async def visit(index: int) -> NodeFacts:
        host = job.hosts[index]
        journal.add("node", host=host.name, state="connecting")
        try:
            transport = await access.transport(job, host)
            if job.sync:
                await sync.to_node(transport, job, index, listing, journal)
            channel = await Channel.open(transport, job, host.name, folder.spool_name(index))
        except NodeError as error:
            journal.add("node", host=host.name, state="unreachable", reason=error.problem)
            raise
        opened[index] = channel
        journal.add("node", host=host.name, state="connected")
        facts = await learn_facts(channel, job)
        known_fingerprints.store(folder.run, facts.secrets)
        if host.name in used:
            facts = await drain(channel, facts, used[host.name], journal)
        if job.check:
            found[index] = await checks.inspect(channel, job)
        journal.add("versions", host=host.name, python=facts.python, **_versions(found.get(index)))
        return facts

    try:
        facts = await on_all_nodes(map(visit, range(len(job.hosts))))
        channels = [opened[index] for index in sorted(opened)]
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


def _versions(found: Inspection | None) -> dict[str, str | None]:
    if not found:
        return {}
    packages = found.packages or Packages()
    driver = found.driver.version if found.driver else None
    return {"torch": packages.torch, "cuda": packages.cuda, "nccl": packages.nccl, "driver": driver}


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
            journal.add("check", **to_builtins(cell))
    findings = report.findings()
    if findings and findings[0].severity == "error":
        root, *others = (finding for finding in findings if finding.severity != "info")
        raise HeldBack([replace(root, evidence=(*root.evidence, _WAY_PAST)), *others])
    return tuple(findings)
