"""Picks the master's address and port, and the names by which the first node knows the others."""

from __future__ import annotations

import ipaddress
import secrets
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ...probes._bounds import Int, ManyItems, Name, Text
from ...probes._diagnosis.rules.fixes import HOST_NETWORK
from ...probes._inspection import is_behind_bridge
from ...probes._observations import NodeFacts
from ...probes._text import name_some
from .._errors import NodeError
from .._spec.hosts import parse_address
from .._spec.job import Job
from .._spec.plan import Master
from .._transports.all_nodes import on_all_nodes
from .._transports.channel import Channel

_REACH_TIMEOUT = 3
_NAME_MASTER = "Name an address and an open port with --master-addr and --master-port"
_IN_CONTAINERS = "It seems to be in a container: start the containers with --network=host"


class Listening(Struct):
    port: Int = 0
    problem: Text | None = None


class Reached(Struct):
    problems: ManyItems[Name | None]


class _Route(Struct):
    source: Name | None = None
    interface: Name | None = None
    via_gateway: bool = False
    problem: Text | None = None


class _Names(Struct):
    names: ManyItems[Name | None]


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
            advice = "Leave out --master-addr"
            raise NodeError(channel.host, problem, "rendezvous-failure", advice=advice)
        interface, own = route.interface, route.source
        is_bridged = route.via_gateway and is_behind_bridge(known.in_container, known.interfaces)
        routed.append(
            replace(known, master_interface=interface, address=own, is_bridged=is_bridged)
        )
    return Master(address, str(listening.port)), routed


async def peer_names(first: Channel, facts: Sequence[NodeFacts], job: Job) -> list[str | None]:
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
    return list((await first.ask("names", _Names, peers=peers)).names)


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
