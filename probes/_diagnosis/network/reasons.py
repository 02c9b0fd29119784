"""Why NCCL passes a node's adapters over, and what brings them back. It follows NCCL's own order:
a plugin, then its InfiniBand transport, then sockets."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..._findings import Confidence, Evidence, Finding, Fix, distinct_fixes, manual_fix
from ..._text import name_some

KIND = "slow-network"
# nccl.conf would fill in a variable that is unset, so a value is better where there is one.
UNDONE = {"NCCL_NET": None, "NCCL_IB_DISABLE": "0", "NCCL_IB_HCA": "", "NCCL_NET_PLUGIN": None}

INSTALL_VERBS = manual_fix(
    "install-verbs",
    "Install libibverbs and its drivers where the job runs",
    "Install libibverbs1 and ibverbs-providers, or rdma-core, also inside a container. "
    "`ibv_devinfo` must then list the adapters there.",
)
PASS_DEVICES = manual_fix(
    "pass-rdma-devices",
    "Give the job access to /dev/infiniband",
    "For Docker, add --device=/dev/infiniband --ulimit memlock=-1. On Kubernetes, request the RDMA "
    "or EFA resource. On a host, load the module ib_uverbs, and let users open its devices.",
)
PORTS_UP = manual_fix(
    "activate-ports",
    "Have the ports brought up",
    "`ibstat` shows their state. Down is the cable or the switch, and Initializing means that no "
    "subnet manager runs.",
)
INSTALL_PLUGIN = manual_fix(
    "install-efa-plugin",
    "Install the plugin that NCCL needs for EFA",
    "Install libfabric and aws-ofi-nccl where the job runs, and put the folder of libnccl-net.so "
    "on LD_LIBRARY_PATH. `fi_info -p efa` must list the adapters. With NCCL_DEBUG=INFO, the "
    "NET/OFI and NET/Plugin lines say why a plugin is refused.",
)


class Reason(NamedTuple):
    text: str
    remedy: Fix | None = None
    variable: str | None = None  # The one to undo, if there is no other remedy.


def in_settings(settings: Mapping[str, str], has_efa: bool, has_plugin: bool) -> list[Reason]:
    """A plugin doesn't read NCCL_IB_DISABLE, and EFA works only through one."""
    causes = {
        "NCCL_NET": settings.get("NCCL_NET", "").lower() == "socket",
        "NCCL_IB_DISABLE": not (has_efa or has_plugin)
        and bool(re.match(r"\s*[-+]?(?:0x)?0*[1-9]", settings.get("NCCL_IB_DISABLE", ""))),
        "NCCL_NET_PLUGIN": has_efa and settings.get("NCCL_NET_PLUGIN", "").lower() == "none",
    }
    return [Reason(f"{n}={settings[n]} is set", variable=n) for n, holds in causes.items() if holds]


def is_chosen(port: str, hca: str) -> bool:
    """Whether NCCL_IB_HCA allows a port such as mlx5_0:1."""
    adapter, _, number = port.rpartition(":")
    is_negated, hca = hca.startswith("^"), hca.removeprefix("^")
    is_exact, hca = hca.startswith("="), hca.removeprefix("=")
    entries = [(*entry.split(":"), "")[:2] for entry in hca.split(",") if entry.partition(":")[0]]
    is_listed = not entries or any(
        (adapter == name if is_exact else adapter.startswith(name))
        and (wanted in ("", "-1") or re.sub(r"\D.*", "", wanted).lstrip("0") == number)
        for name, wanted in entries
    )
    return is_listed != is_negated


def undoing(env: Mapping[str, Mapping[str, str | None]], fabric: str) -> Fix:
    cost = "none, unless it was turned off because it failed"
    return Fix("use-fast-network", f"Let NCCL use {fabric}", "fix", cost, True, env)


def finding(
    fabric: str,
    reasons: Mapping[str, Sequence[str]],
    ranks: tuple[int, ...],
    evidence: Iterable[Evidence],
    offered: Iterable[Fix],
    confidence: Confidence = "certain",
) -> Finding:
    """`reasons` has each one's hosts."""
    hosts = tuple(dict.fromkeys(host for some in reasons.values() for host in some))
    texts = [
        text if len(set(some)) == len(hosts) else f"on {name_some(some)}, {text}"
        for text, some in list(reasons.items())[:4]
    ]
    return Finding(
        id=KIND,
        kind=KIND,
        severity="warning",
        confidence=confidence,
        ranks=ranks,
        hosts=hosts,
        summary=f"NCCL uses TCP sockets although the nodes have {fabric}: {'; '.join(texts)}",
        evidence=tuple(evidence),
        fixes=distinct_fixes(*offered),
    )
