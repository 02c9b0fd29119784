"""Has the nodes call each other, and gives all that is known of them to the checks."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from ...probes._bounds import MAX_RANKS, Name
from ...probes._diagnosis.checks import judging, reachability
from ...probes._diagnosis.checks.report import Report
from ...probes._diagnosis.checks.site import Site
from ...probes._inspection import Call, Inspection
from .._backends import backend_for
from .._spec.job import Job
from .._spec.plan import NO_COMMAND, Plan
from .._transports.all_nodes import on_all_nodes
from .._transports.channel import Channel
from .addresses import Listening, Reached

_CALL_TIMEOUT = 1.5  # Enough for a lost SYN to be sent again.


class _Logins(Struct):
    problems: Annotated[dict[Name, Name | None], Meta(max_length=MAX_RANKS)]


async def examine(
    job: Job,
    plan: Plan,
    channels: Mapping[str, Channel],
    found: Mapping[str, Inspection],
    report: Report,
) -> None:
    site = Site(
        [node.setting() for node in plan.nodes],
        {node.host: found[node.host] for node in plan.nodes},
        () if job.command == NO_COMMAND else job.command,
        in_slurm=plan.in_slurm,
        has_launcher_args=bool(job.launcher_args) or not _is_stock(job.launcher_program),
    )
    if len(channels) > 1:
        await _try_addresses(site, channels)
        if backend_for(job.launcher).logs_in_to_nodes(job):
            await _try_logins(site, channels[job.hosts[0].name], report)
    judging.judge(site, report)


def _is_stock(program: str | None) -> bool:
    """A wrapper may log in by other means. MPICH's own would hang at a refused login."""
    return not program or bool(
        re.fullmatch(r"(.*/)?mpi(run|exec)(\.(mpich|hydra|openmpi))?", program)
    )


async def _try_addresses(site: Site, channels: Mapping[str, Channel]) -> None:
    tokens = {host: secrets.token_hex(8) for host in channels}
    listening = await on_all_nodes(
        channel.ask("listen", Listening, port=0, token=tokens[host], loopback=False)
        for host, channel in channels.items()
    )
    listeners = dict(zip(channels, listening, strict=True))
    site.unheard = {
        host: listener.problem for host, listener in listeners.items() if listener.problem
    }

    async def make(caller: str, calls: list[Call]) -> list[Call]:
        asked = [(call.ip, listeners[call.host].port, tokens[call.host]) for call in calls]
        reached = await channels[caller].ask("reach", Reached, calls=asked, timeout=_CALL_TIMEOUT)
        answers = zip(calls, reached.problems, strict=True)
        return [replace(call, problem=problem) for call, problem in answers]

    for wanted in reachability.ROUNDS:
        by_caller: dict[str, list[Call]] = {host: [] for host in channels}
        for call in wanted(site):
            by_caller[call.caller].append(call)
        made = await on_all_nodes(make(host, calls) for host, calls in by_caller.items() if calls)
        site.calls += (call for calls in made for call in calls)
    for channel in channels.values():
        channel.send("unlisten")


async def _try_logins(site: Site, first: Channel, report: Report) -> None:
    names = {n.host: n.facts.peer_name or n.facts.address or n.host for n in site.nodes[1:]}
    problems = (await first.ask("logins", _Logins, names=list(names.values()))).problems
    for host, name in names.items():
        if name in problems:
            site.logins[host] = problems[name]
        else:
            why = f"ssh from {first.host} did not answer in time"
            report.note(host, "launcher", why, "unknown")
