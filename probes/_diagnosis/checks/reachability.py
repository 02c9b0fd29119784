"""Whether the other nodes reach the address that NCCL and gloo would offer, and which they do.

Each node calls only its two neighbours in a ring, so the work grows with the number of nodes.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from ..._findings import Fix, manual_fix
from ..._inspection import Address, Call, is_behind_bridge
from ..._text import has, name_some
from ..rules import fixes
from ..rules.fixes import GLOO, NCCL
from .addresses import Choice, choose, is_link_local, nccl_settings, on_interface
from .report import Level, Report
from .site import Site

_VARIABLE = {"nccl": NCCL, "gloo": GLOO}
_TITLE = {"nccl": "NCCL", "gloo": "gloo"}
_MOST_INTERFACES = 16
_OPEN_PORTS = manual_fix(
    "open-ports",
    "Let the nodes reach each other on every port",
    "NCCL and gloo listen on ports that the system picks (net.ipv4.ip_local_port_range), so the "
    "master's is not enough. Open that range between the nodes, in the firewall or security group.",
)


def _first_calls(site: Site) -> list[Call]:
    def offered(host: str) -> Iterable[Address]:
        return (a for library in _VARIABLE for a in choose(library, site.found[host]).addresses)

    return _ring(site, offered)


def _likely_calls(site: Site) -> list[Call]:
    """These come first, because a side network that swallows packets would delay the launch."""
    usual = {node.host: node.facts.master_interface for node in site.nodes}
    return _search(site, lambda host, name: name.startswith("ib") or name == usual[host])


def _last_calls(site: Site) -> list[Call]:
    is_done = len(_working_interfaces(site)) == len(site.nodes)
    return [] if is_done else _search(site, lambda host, name: True)


ROUNDS = (_first_calls, _likely_calls, _last_calls)


def _search(site: Site, is_tried: Callable[[str, str], bool]) -> list[Call]:
    """For an interface that works, if one that would be chosen doesn't."""
    choices = [choose(library, found) for found in site.found.values() for library in _VARIABLE]
    lacks = any(choice.is_known and not choice.addresses for choice in choices)
    if not lacks and not any(call.problem for call in site.calls):
        return []
    made = {Call(call.caller, call.host, call.ip) for call in site.calls}
    calls = _ring(site, lambda h: (a for a in _candidates(site, h) if is_tried(h, a.interface)))
    return [call for call in calls if call not in made]


def _ring(site: Site, addresses: Callable[[str], Iterable[Address]]) -> list[Call]:
    hosts = list(site.found)
    calls = (
        Call(caller, host, address.ip)
        for position, host in enumerate(hosts)
        if host not in site.unheard
        for address in addresses(host)
        for caller in (hosts[position - 1], hosts[(position + 1) % len(hosts)])
        if caller != host
    )
    return list(dict.fromkeys(calls))


def _candidates(site: Site, host: str) -> list[Address]:
    """Each interface's first address, which is what naming it would give."""
    network = site.found[host].network
    if not network:
        return []
    names = dict.fromkeys(address.interface for address in network.addresses)
    first = filter(None, (on_interface(name, network) for name in names))
    usable = [address for address in first if address.is_running and not is_link_local(address)]
    return usable[:_MOST_INTERFACES]


def judge(site: Site, report: Report) -> None:
    choices = {
        library: {host: choose(library, found) for host, found in site.found.items()}
        for library in _VARIABLE
    }
    lacking, failed = {}, {}
    for library, chosen in choices.items():
        for host, choice in chosen.items():
            _note(site, report, f"{library}-address", host, choice)
        lacking[library] = [h for h, c in chosen.items() if c.is_known and not c.addresses]
        offers = [(host, a.ip) for host, choice in chosen.items() for a in choice.addresses]
        order = {offer: position for position, offer in enumerate(offers)}
        calls = (call for call in site.calls if call.problem and (call.host, call.ip) in order)
        failed[library] = sorted(calls, key=lambda call: order[call.host, call.ip])
    broken = [library for library in _VARIABLE if lacking[library] or failed[library]]
    if not broken:
        return
    working = _working_interfaces(site)
    offered = _fixes_for(site, broken, working)
    for library in broken:
        chosen = choices[library]
        if lacking[library]:
            _lacks(site, report, library, {h: chosen[h] for h in lacking[library]}, offered)
        else:
            _unreachable(site, report, library, chosen, failed[library], working, offered)


def _note(site: Site, report: Report, name: str, host: str, choice: Choice) -> None:
    if len(site.nodes) == 1 and (choice.addresses or not choice.is_known):
        report.note(host, name, "no peers", "absent")
    elif not choice.is_known:
        report.note(host, name, choice.reason, "unknown")
    elif host in site.unheard:
        report.note(host, name, f"it can't listen: {site.unheard[host]}", "unknown")
    else:
        shown = ", ".join(f"{address.interface} {address.ip}" for address in choice.addresses)
        report.note(host, name, shown or "no such interface")


def _working_interfaces(site: Site) -> dict[str, Address]:
    """Of those that both neighbours reach: InfiniBand's, else the one that leads to the master."""
    working = {}
    failed = {(call.host, call.ip) for call in site.calls if call.problem}
    answered = {(call.host, call.ip) for call in site.calls} - failed
    for node in site.nodes:
        own = _candidates(site, node.host)
        reached = [a for a in own if len(site.nodes) == 1 or (node.host, a.ip) in answered]
        usual = node.facts.master_interface
        reached.sort(key=lambda a: (not a.interface.startswith("ib"), a.interface != usual))
        if reached:
            working[node.host] = reached[0]
    return working


def _fixes_for(site: Site, broken: list[str], working: Mapping[str, Address]) -> list[Fix]:
    """One retry should fix both libraries."""
    without = [site.found[node.host].network for node in site.nodes if node.host not in working]
    if without:
        is_contained = any(
            is_behind_bridge(network.in_container, (a.interface for a in network.addresses))
            for network in filter(None, without)
        )
        return [fixes.HOST_NETWORK, _OPEN_PORTS][:: 1 if is_contained else -1]
    names = {host: address.interface for host, address in working.items()}
    why = ", which the other nodes reach" * (len(working) > 1)
    fix = fixes.set_interface(names, [_VARIABLE[library] for library in broken[::-1]], why)
    env = dict(fix.env or {})
    for host, address in working.items() if "nccl" in broken else ():
        family = "AF_INET6" if ":" in address.ip else "AF_INET"
        if nccl_settings(site.found[host]).get("NCCL_SOCKET_FAMILY", family) != family:
            env[host] = {**env[host], "NCCL_SOCKET_FAMILY": family}
    return [replace(fix, env=env)]


def _level(site: Site, library: str) -> Level:
    level = site.level_for(library)
    by_rank = site.sets_by_rank(_VARIABLE[library])
    if by_rank or "interface" in (site.signs or ()) or "_IFNAME" in " ".join(site.command):
        return Level.UNRELATED
    return max(level, Level.LIKELY) if site.may_set("interface") else level


def _lacks(
    site: Site, report: Report, library: str, choices: Mapping[str, Choice], offered: list[Fix]
) -> None:
    hosts = list(choices)
    summary = f"{choices[hosts[0]].reason}, but {name_some(hosts)} {has(hosts)} no such interface"
    level = min(_level(site, library), Level.UNLIKELY)
    if not all(choice.is_sure for choice in choices.values()):
        level = max(level, Level.LIKELY)
    evidence = (
        (host, f"interfaces: {name_some((a.interface for a in _candidates(site, host)), 8)}")
        for host in hosts
    )
    report.fault(f"{library}-address", level, "wrong-interface", hosts, summary, offered, evidence)


def _unreachable(
    site: Site,
    report: Report,
    library: str,
    choices: Mapping[str, Choice],
    failed: list[Call],
    working: Mapping[str, Address],
    offered: list[Fix],
) -> None:
    level = _level(site, library)
    needed = [call for call in failed if library == "nccl" or _gloo_makes(call, choices)]
    # Silence may be a slow network, and a firewall may treat the job otherwise than us.
    is_proven = any(
        call.problem != "timed out"
        and (call.host in working or _is_local_to(call, site))
        and choices[call.host].is_sure
        for call in needed
    )
    if not is_proven:
        level = max(level, Level.LIKELY if needed else Level.UNLIKELY)
    first = (needed or failed)[0]
    hosts = list(dict.fromkeys(call.host for call in failed))
    interface = next(a.interface for a in choices[first.host].addresses if a.ip == first.ip)
    summary = (
        f"{_TITLE[library]} on {first.host} offers {first.ip} ({interface}), "
        f"which {first.caller} can't reach"
    )
    if others := [host for host in hosts if host != first.host]:
        summary += f", and the same on {name_some(others)}"
    if len(working) == len(site.nodes):
        summary += f"; {name_some(address.interface for address in working.values())} works"
    else:
        summary += f"; no interface of {name_some(h for h in site.found if h not in working)} works"
    evidence = [
        *site.start_of(library),
        (first.host, f"{first.ip} is {_because(choices[first.host].reason)}"),
        *((call.caller, f"to {call.host} at {call.ip}: {call.problem}") for call in failed),
    ]
    report.fault(f"{library}-address", level, "wrong-interface", hosts, summary, offered, evidence)


def _because(reason: str) -> str:
    return f"chosen by {reason}" if "=" in reason else reason


def _gloo_makes(call: Call, choices: Mapping[str, Choice]) -> bool:
    """Of two ranks, only the one with the greater address connects."""
    own = choices[call.caller].addresses
    return not own or ipaddress.ip_address(own[0].ip).packed >= ipaddress.ip_address(call.ip).packed


def _is_local_to(call: Call, site: Site) -> bool:
    """Whether the address means the caller itself there, or nothing: no firewall is to blame."""
    network = site.found[call.caller].network
    is_callers = bool(network and any(address.ip == call.ip for address in network.addresses))
    is_unrouted = call.problem == "Network is unreachable"
    return is_callers or is_unrouted or ipaddress.ip_address(call.ip).is_loopback
