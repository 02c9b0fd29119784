"""The addresses that the nodes offered each other, as a saved log shows them."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from ..._findings import Evidence, Finding, Fix
from ..._text import name_some
from ..facts.attempt import AttemptFacts, Process
from ..rules import fixes
from ..rules.scan import LogMatch

# Interfaces that lead to containers, virtual machines or a tunnel, and not to the other nodes.
VIRTUAL = ("docker", "br-", "veth", "virbr", "cni", "flannel", "vmnet", "lxcbr", "lxdbr", "usb")
_OF_A_HOST = (*VIRTUAL, "ib")
# A saved log has only the address to go by. These are Docker's, Compose's and Podman's defaults.
_CONTAINER_NETWORKS = (*(f"172.{number}.0." for number in range(17, 31)), "10.88.0.")


def _offers(facts: AttemptFacts) -> dict[str, tuple[Process, LogMatch]]:
    found: dict[str, tuple[Process, LogMatch]] = {}
    for process, match in facts.said("nccl-bootstrap"):
        found.setdefault(process.host, (process, match))
    return found


def hosts_by_address(facts: AttemptFacts) -> dict[str, str]:
    return {match.fields["address"]: host for host, (_, match) in reversed(_offers(facts).items())}


def is_loopback(address: str) -> bool:
    return address.startswith(("127.", "localhost")) or address == "::1"


def _why_wrong(offers: dict[str, tuple[Process, LogMatch]]) -> tuple[str, list[str]] | None:
    by_address: dict[str, list[str]] = {}
    for host, (_, match) in offers.items():
        by_address.setdefault(match.fields["address"], []).append(host)
    for address, hosts in by_address.items():
        interface = offers[hosts[0]][1].fields["interface"]
        if is_loopback(address):
            return f"offered its loopback address, {address}", hosts
        if len(hosts) > 1:
            return f"offered one address, {address} on {interface}", hosts
        if interface.startswith(VIRTUAL):
            return f"offered {address} on {interface}, which is local to that node", hosts
    return None


def wrong_offer(facts: AttemptFacts, failures: Iterable[Evidence]) -> Finding | None:
    """For a job whose NCCL never connected, or failed to."""
    offers = _offers(facts)
    wrong = _why_wrong(offers) if len(offers) > 1 else None
    if not wrong:
        return None
    what, hosts = wrong
    shown = [offers[host] for host in dict.fromkeys([*hosts, *offers])][:3]
    return Finding(
        id="log-nccl-unreachable",
        kind="wrong-interface",
        confidence="likely",
        hosts=tuple(hosts),
        summary=f"NCCL on {name_some(hosts)} {what}, so the other nodes can't reach it",
        evidence=(*(process.quote(match) for process, match in shown), *failures),
        fixes=_fixes((fixes.NAME_NCCL_INTERFACE,), [offers[host][1] for host in hosts]),
    )


def with_offers(finding: Finding, logged: Iterable[LogMatch], facts: AttemptFacts) -> Finding:
    """For a connection that failed."""
    offers = list(_offers(facts).values())[:3]
    return replace(
        finding,
        evidence=(*finding.evidence, *(process.quote(match) for process, match in offers)),
        fixes=_fixes(finding.fixes, [*logged, *(match for _, match in offers)]),
    )


def _fixes(usual: tuple[Fix, ...], matches: list[LogMatch]) -> tuple[Fix, ...]:
    addresses = [match.fields.get("address") or match.fields.get("peer", "") for match in matches]
    if any(match.fields.get("interface", "").startswith(_OF_A_HOST) for match in matches):
        return usual  # A container with a network of its own would not see that interface.
    if any(address.startswith(_CONTAINER_NETWORKS) for address in addresses):
        return (fixes.HOST_NETWORK, *usual)
    return (fixes.IPV4_ONLY, *usual) if any(":" in address for address in addresses) else usual
