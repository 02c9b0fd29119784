"""`slow-network` in a live job, from what the agents have seen of each rank's adapters."""

from __future__ import annotations

from ..._findings import Evidence, Finding, Fix, manual_fix
from ..._observations import Adapters, NodeSetting
from ..._text import name_some, one_line
from ..facts.attempt import AttemptFacts
from . import reasons
from .reasons import Reason

_MOST_EVIDENCE = 3


class SlowNetwork:
    def __init__(self) -> None:
        self._seen: dict[tuple[str, int], Adapters] = {}
        self._found: list[Finding] | None = []

    def observe(self, host: str, event: Adapters) -> None:
        self._seen[host, event.rank], self._found = event, None

    def findings(self, facts: AttemptFacts) -> list[Finding]:
        if self._found is None:
            self._found = self._judge(facts)
        return self._found

    def _judge(self, facts: AttemptFacts) -> list[Finding]:
        hosts = {process.host for process in facts.ranks.values()}
        # Beside a node without an adapter, sockets are the only network that all have.
        if len(hosts) < 2 or hosts - {
            h for (h, _), seen in self._seen.items() if _has_fabric(seen)
        }:
            return []
        slow = [
            (facts.nodes[host], seen, why)
            for (host, _), seen in sorted(self._seen.items(), key=lambda item: item[0][1])
            if (why := _reasons(seen, facts.nodes[host]))
        ]
        if not slow:
            return []
        fabric = _fabric(slow[0][1])
        where: dict[str, list[str]] = {}
        by_hand: list[Fix] = []
        undone: dict[str, str | None] = {}
        for node, seen, why in slow:
            for reason in why:
                where.setdefault(reason.text, []).append(node.host)
                if remedy := reason.remedy or _in_script(reason.variable or "", seen, node):
                    by_hand.append(remedy)
                elif name := reason.variable:
                    undone[name] = _undone(name, node, fabric)
        # Variables alone would leave some nodes on sockets, and NCCL fails on such a mixture.
        offered = by_hand or [reasons.undoing({"*": undone}, fabric)]
        if by_hand and undone:
            advice = f"Once the rest is repaired, unset {name_some(undone)} too."
            offered.append(manual_fix("unset-variables", "Then let NCCL choose", advice))
        shown = list({node.host: seen for node, seen, _ in reversed(slow)}.items())[::-1]
        evidence = (_evidence(host, seen) for host, seen in shown[:_MOST_EVIDENCE])
        ranks = tuple(seen.rank for _, seen, _ in slow)
        return [reasons.finding(fabric, where, ranks, evidence, offered)]


def _has_fabric(seen: Adapters) -> bool:
    """Many boards have an Ethernet port that could do RoCE, and that nobody has plugged in."""
    return any(
        port.state == "ACTIVE" or port.fabric != "RoCE" or port.name.startswith("mlx")
        for port in seen.ports
    )


def _fabric(seen: Adapters) -> str:
    return min(seen.ports, key=lambda port: (port.state != "ACTIVE", port.fabric)).fabric


def _reasons(seen: Adapters, node: NodeSetting) -> list[Reason]:
    """Empty if the rank has a fast network."""
    settings = {**node.facts.nccl_conf.settings, **seen.settings}
    if seen.has_nvlink_between_nodes and settings.get("NCCL_MNNVL_ENABLE") != "0":
        return []
    has_efa = _fabric(seen) == "EFA"
    # MPI or NVSHMEM may be what holds a device open, so the settings come first.
    found = reasons.in_settings(settings, has_efa, bool(seen.plugin) and seen.is_open)
    has_looked = not found
    active = [port.name for port in seen.ports if port.state == "ACTIVE"]
    hca = settings.get("NCCL_IB_HCA", "")
    is_left_out = active and not any(reasons.is_chosen(port, hca) for port in active)
    if is_left_out and not has_efa and not (seen.plugin and seen.is_open):
        text = f"NCCL_IB_HCA={one_line(hca, 80)} matches no active port"
        found.append(Reason(text, variable="NCCL_IB_HCA"))
    if has_efa and has_looked and not seen.plugin and not seen.is_open:
        found.append(Reason("NCCL has loaded no plugin for EFA", reasons.INSTALL_PLUGIN))
    if seen.is_open:
        return found
    if not active:
        found.append(Reason("no port is active", reasons.PORTS_UP))
    if not seen.may_open:
        text = "the job may not open /dev/infiniband/uverbs*"
        text = text if seen.has_devices else "the job has no /dev/infiniband"
        found.append(Reason(text, reasons.PASS_DEVICES))
    if not seen.has_verbs and (has_looked or not seen.can_find_verbs):
        found.append(Reason("NCCL can't load libibverbs", reasons.INSTALL_VERBS))
    if not found and has_efa:
        found.append(Reason(f"{seen.plugin} has opened no adapter", reasons.INSTALL_PLUGIN))
    return found or [Reason("libibverbs has opened no adapter", reasons.INSTALL_VERBS)]


def _in_script(name: str, seen: Adapters, node: NodeSetting) -> Fix | None:
    """A value that the job's own code sets would win over a retry's."""
    given = {**node.env, **node.rank_env.get(seen.rank, {})}.get(name)
    line = seen.set_at.get(name)
    if not line and seen.settings.get(name, given) == given:
        return None
    place = f"{line.place} sets it" if line else "A script of the job sets it"
    advice = f"{place}, so a retry's variables can't undo it. Remove that line."
    return manual_fix(f"remove-{name.lower().replace('_', '-')}", f"Don't set {name}", advice)


def _undone(name: str, node: NodeSetting, fabric: str) -> str | None:
    """Only a value overrides the system's nccl.conf."""
    if name not in node.facts.nccl_conf.system or reasons.UNDONE[name] is not None:
        return reasons.UNDONE[name]
    if name == "NCCL_NET":
        return "Libfabric" if fabric == "EFA" else "IB"
    return "libnccl-net.so"


def _evidence(host: str, seen: Adapters) -> Evidence:
    ports = name_some(f"{port.name} ({port.fabric}, {port.state})" for port in seen.ports)
    use = "" if seen.is_open else ", and the rank has none of them open"
    return Evidence("process", seen.rank, host, f"The node's ports are {ports}{use}")
