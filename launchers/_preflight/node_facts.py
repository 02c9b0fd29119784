"""Before a launch: logs in to every node, learns its facts, and picks the master's address."""

from __future__ import annotations

import asyncio
import ipaddress
import secrets
import time
from collections.abc import Awaitable, Iterable, Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ...probes._diagnosis.failures.network import is_behind_bridge
from ...probes._diagnosis.rules.fixes import HOST_NETWORK
from ...probes._observations import NodeFacts
from ...probes._text import name_some
from .._backends import backend_for
from .._errors import NodeError, UserError
from .._spec.hosts import parse_address
from .._spec.job import Job
from .._spec.plan import Master
from .._store.known_fingerprints import SALT
from .._transports.channel import Channel

_T = TypeVar("_T")
_REACH_TIMEOUT = 3
_NAME_MASTER = "Name an address and an open port with --master-addr and --master-port"
_IN_CONTAINERS = "It seems to be in a container: start the containers with --network=host"


class NodesError(UserError):
    """What went wrong on several nodes, with each problem said once."""

    def __init__(self, errors: Sequence[NodeError]) -> None:
        hosts: dict[str, list[str]] = {}
        for error in errors:
            hosts.setdefault(error.message, []).append(error.host)
        lines = [f"{name_some(names)}: {problem}" for problem, names in hosts.items()]
        more = [f"and {len(lines) - 4} more hosts"] if len(lines) > 5 else lines[4:]
        super().__init__("\n".join(lines[:4] + more))
        self.errors = errors


async def on_all_nodes(work: Iterable[Awaitable[_T]]) -> list[_T]:
    """Lets every node finish, so that one message names all that are wrong."""
    results = await asyncio.gather(*work, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException) and not isinstance(result, NodeError):
            raise result
    if errors := [result for result in results if isinstance(result, NodeError)]:
        raise NodesError(errors)
    return [result for result in results if not isinstance(result, BaseException)]


async def learn_facts(channel: Channel, job: Job) -> NodeFacts:
    facts = await ask_facts(channel, job)
    if lack := what_is_lacking(facts, job):
        raise NodeError(channel.host, lack[1], advice=lack[2])
    return facts


def _own_module(job: Job) -> str | None:
    return job.command[1].partition(".")[0] if job.command[0] == "-m" else None


async def ask_facts(channel: Channel, job: Job) -> NodeFacts:
    first, backend, own_module = job.command[0], backend_for(job.launcher), _own_module(job)
    tool = job.launcher_program or backend.tool
    return await channel.ask(
        "facts",
        NodeFacts,
        files=[first],
        programs=[first],
        modules=[*backend.modules, *filter(None, [own_module])],
        tool=tool,
        now=time.time(),
        command=job.command[:4] if job.launcher == "direct" else (),
        about_tool=backend.tool_request(job, channel.host),
        path=job.env_on(channel.host).get("PYTHONPATH"),
        salt=SALT,
    )


def what_is_lacking(facts: NodeFacts, job: Job) -> tuple[str, str, str] | None:
    """The check's name, the problem and the advice."""
    first, backend, own_module = job.command[0], backend_for(job.launcher), _own_module(job)
    tool, name = job.launcher_program or backend.tool, "script"
    advice = "Name the job's Python with --python, or load it with --setup"
    if own_module and own_module not in facts.modules:
        problem = f"{facts.python} finds no module {own_module} from {facts.cwd}"
        advice = "Check --cwd"
    elif job.is_script and not own_module and first not in facts.files:
        problem = f"there is no {first} in {facts.cwd}"
        advice = "Send it with --sync, or change --cwd"
    elif not job.is_script and first not in facts.programs and first in facts.files:
        problem = f"{first} can't be run"
        advice = "Make it executable, and give its path, as in ./run.sh"
    elif not job.is_script and first not in facts.programs:
        problem = f"there is no command {first}"
        advice = "Give its path, or load it with --setup"
    elif missing := [name for name in backend.modules if name not in facts.modules]:
        name = "launcher"
        problem = f"{facts.python} has no {missing[0]}, which {job.launcher} needs"
    elif tool and not facts.tool:
        name = "launcher"
        problem = f"there is no {tool} beside {facts.python} or on PATH"
    else:
        return None
    return name, problem, advice


class Listening(Struct):
    port: int = 0
    problem: str | None = None


class Reached(Struct):
    problems: list[str | None]


class _Route(Struct):
    source: str | None = None
    interface: str | None = None
    via_gateway: bool = False
    problem: str | None = None


class _Names(Struct):
    names: list[str | None]


async def choose_master(
    channels: Sequence[Channel], facts: Sequence[NodeFacts], job: Job
) -> tuple[Master, list[NodeFacts]]:
    """Also adds to each node's facts the interface by which it reaches the master."""
    first, token = channels[0], secrets.token_hex(8)
    alone = len(channels) == 1
    listening = await first.ask(
        "listen", Listening, port=job.master_port, token=token, loopback=alone
    )
    if listening.problem:
        advice = "Leave out --master-port, and a free one is picked"
        problem = f"port {job.master_port} can't be used: {listening.problem}"
        raise NodeError(first.host, problem, "port-in-use", advice=advice)
    address = job.master_addr or "127.0.0.1"
    if not job.master_addr and not alone:
        address = await _reachable_address(channels, facts[0], listening.port, token)
    routes = await on_all_nodes(
        channel.ask("route", _Route, address=address) for channel in channels
    )
    routed = []
    for channel, known, route in zip(channels, facts, routes, strict=True):
        if route.problem:
            problem = f"it has no way to the master's address, {address}: {route.problem}"
            raise NodeError(
                channel.host, problem, "rendezvous-failure", advice="Leave out --master-addr"
            )
        interface, own = route.interface, route.source
        is_bridged = route.via_gateway and is_behind_bridge(known.in_container, known.interfaces)
        routed.append(
            replace(known, master_interface=interface, address=own, is_bridged=is_bridged)
        )
    return Master(address, str(listening.port)), routed


async def name_peers(first: Channel, facts: list[NodeFacts], job: Job) -> list[NodeFacts]:
    """For a launcher that logs in from the first node, where our names may mean nothing."""
    if job.launcher != "mpirun" or job.slurm:
        return facts
    peers = [
        {
            "names": [parse_address(host.address or host.name).name, known.hostname],
            "addresses": [
                a
                for own in known.interfaces.values()
                for a in own
                if known is facts[0] or not ipaddress.ip_address(a).is_loopback
            ],
        }
        for host, known in zip(job.hosts, facts, strict=True)
    ]
    peers[0]["names"] = [facts[0].hostname]  # Under any other name it would log in to itself.
    names = (await first.ask("names", _Names, peers=peers)).names
    return [replace(known, peer_name=name) for known, name in zip(facts, names, strict=True)]


async def _reachable_address(
    channels: Sequence[Channel], master: NodeFacts, port: int, token: str
) -> str:
    candidates = _candidates(master)
    refusals: dict[str, dict[str, str]] = {address: {} for address in candidates}
    # The likeliest goes alone, so that the usual launch never waits for another's timeout.
    for addresses in (candidates[:1], candidates[1:]):
        calls = [(address, port, token) for address in addresses]
        answers = await on_all_nodes(
            channel.ask("reach", Reached, calls=calls, timeout=_REACH_TIMEOUT)
            for channel in channels[1:]
        )
        for position, address in enumerate(addresses):
            for channel, answer in zip(channels[1:], answers, strict=True):
                if problem := answer.problems[position]:
                    refusals[address][channel.host] = problem
            if not refusals[address]:
                return address
    best = min(candidates, key=lambda address: len(refusals[address]))
    hosts, problem = name_some(refusals[best]), next(iter(refusals[best].values()))
    is_contained = is_behind_bridge(master.in_container, master.interfaces)
    raise NodeError(
        channels[0].host,
        f"{hosts} can't reach it on port {port} at any of its addresses ({best}: {problem})",
        "rendezvous-failure",
        advice=_IN_CONTAINERS if is_contained else _NAME_MASTER,
        fixes=[HOST_NETWORK] if is_contained else [],
    )


def _candidates(master: NodeFacts) -> list[str]:
    """The login's own comes first. Loopback serves where all the hosts are one machine."""
    own = [ipaddress.ip_address(a) for addresses in master.interfaces.values() for a in addresses]
    usable = [address for address in own if not (address.version == 6 and address.is_link_local)]
    usable.sort(key=lambda a: (str(a) != master.login_address, a.is_loopback, a.version))
    return list(dict.fromkeys(map(str, usable))) or ["127.0.0.1"]
