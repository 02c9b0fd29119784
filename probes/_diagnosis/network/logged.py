"""`slow-network` in saved logs. They must show sockets, several nodes and the hardware."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick
from msgspec.structs import replace

from ..._findings import Evidence, Finding
from ..._text import name_some, one_line, visible
from ..rules.scan import Place, around
from . import reasons
from .reasons import Reason

# What each of NCCL's lines shows: a needle, and the pattern that begins with it.
_SIGNS = {
    "network": ("INFO Using network ", r"(\w+)"),
    "sockets": ("NET/Socket : Using ", r"()"),  # Before 2.6, the only word of the choice.
    "ipoib": ("NET/Socket : Using ", r"(?:.*\])(ib\w*):"),
    "adapter": ("NET/IB : Using ", r"\[0\].*?/(IB|RoCE)"),
    "none": ("NET/IB : No device found", r"()"),
    "closed": ("NET/IB : Unable to open device ", r"(\w+)"),
    "verbs": ("open libibverbs.so", r"(\[\.1\]|\.1)"),
    "efa": ("NET/OFI ", r"(?i:(selected provider is efa|.*GDR-supported instance|.*\.24xl))"),
    "plugin": ("NET/OFI ", r"(.*initialization failed)"),
    "nodes": (" nNodes ", r"([2-9]|\d\d+) "),
    "link": ("[receive] via NET/", r"(Socket)"),
    "NCCL_IB_DISABLE": ("NCCL_IB_DISABLE set by environment to ", r"(\d+)"),
    "NCCL_IB_HCA": ("NCCL_IB_HCA set to ", r"(\S+)"),
}
_PATTERNS = {name: re.compile(re.escape(start) + rest) for name, (start, rest) in _SIGNS.items()}
_NEEDLES = BytesAhoCorasick([start.encode() for start, _ in _SIGNS.values()])
_HOST = re.compile(r"([\w.-]{1,64}):\d{1,9}:\d{1,9} \[-?\d+\] ")
_MOST_LINES = 20_000


class Sign(NamedTuple):
    value: str
    evidence: Evidence


Signs = dict[str, dict[str, Sign]]  # By host, the latest of each kind.


class NetworkLog:
    def __init__(self) -> None:
        self.signs: Signs = {}
        self._lines_left = _MOST_LINES

    def feed(self, data: bytes, first: Place) -> None:
        hits = _NEEDLES.find_matches_as_indexes(data) if self._lines_left else []
        number, counted = first.line, 0
        for start, end in around(data, (hit[1] for hit in hits[: self._lines_left])):
            self._lines_left -= 1
            number, counted = number + data.count(b"\n", counted, start), start
            line = visible(data[start:end].decode("utf-8", "replace"))
            if host := _HOST.search(line):
                evidence = Evidence("log", None, host[1], one_line(line, 300), first.file, number)
                own = self.signs.setdefault(host[1], {})
                for name, pattern in _PATTERNS.items():
                    if found := pattern.search(line):
                        own[name] = Sign(found[1], evidence)


def findings(logs: Iterable[Signs]) -> list[Finding]:
    hosts: Signs = {}
    for signs in logs:
        for host, own in signs.items():
            hosts.setdefault(host, {}).update(own)
    slow = {host: own for host, own in hosts.items() if _uses_sockets(own)}
    has_peers = len(hosts) > 1 or any("nodes" in own or "link" in own for own in hosts.values())
    hardware = (
        (name, own[name])
        for name in ("efa", "adapter", "ipoib", "closed")
        for own in hosts.values()
        if name in own
    )
    if not slow or not has_peers or not (proof := next(hardware, None)):
        return []
    name, sign = proof
    is_roce = name == "adapter" and sign.value == "RoCE"
    fabric = {"efa": "EFA", "closed": "InfiniBand or RoCE"}.get(name, "InfiniBand")
    fabric = "RoCE" if is_roce else fabric
    why = {host: _reasons(own, fabric) for host, own in slow.items()}
    where: dict[str, list[str]] = {}
    for host, some in why.items():
        for reason in some:
            where.setdefault(reason.text, []).append(host)
    every = [reason for some in why.values() for reason in some]
    undone = {r.variable: reasons.UNDONE[r.variable] for r in every if r.variable}
    offered = [reasons.undoing({"*": undone}, fabric)] if undone else []
    offered += (reason.remedy for reason in every if reason.remedy)
    first = next(iter(slow.values()))
    told = ("network" if "network" in first else "sockets", *undone, "closed", "verbs", "plugin")
    quoted = dict.fromkeys((*(first[n].evidence for n in told if n in first), sign.evidence))
    found = reasons.finding(fabric, where, (), quoted, offered, "likely")
    if len(slow) < len(hosts) and name == "adapter":
        mixed = f"NCCL uses TCP sockets on {name_some(slow)}, and {fabric} on other nodes"
        found = replace(found, summary=f"{mixed}: {'; '.join(list(where)[:4])}")
    return [found]


def _uses_sockets(own: dict[str, Sign]) -> bool:
    if "network" in own:
        return own["network"].value == "Socket"
    return "sockets" in own and "adapter" not in own and "efa" not in own


def _reasons(own: dict[str, Sign], fabric: str) -> list[Reason]:
    settings = {name: sign.value for name, sign in own.items()}
    found = reasons.in_settings(settings, fabric == "EFA", has_plugin=False)
    if fabric == "EFA":
        return found or [Reason("the plugin for EFA did not start", reasons.INSTALL_PLUGIN)]
    if "verbs" in own:
        found.append(Reason("NCCL can't load libibverbs", reasons.INSTALL_VERBS))
    elif "closed" in own:
        found.append(Reason("NCCL can't open the adapters", reasons.PASS_DEVICES))
    elif not found and "none" in own and "NCCL_IB_HCA" in own:
        text = f"NCCL found no active port that NCCL_IB_HCA={one_line(settings['NCCL_IB_HCA'], 80)}"
        found.append(Reason(f"{text} matches", reasons.INSTALL_VERBS, "NCCL_IB_HCA"))
    if not found and "none" not in own:
        return [Reason("NCCL seems not to have looked, as with NCCL_NET=Socket", None, "NCCL_NET")]
    remedies = (reasons.INSTALL_VERBS, reasons.PASS_DEVICES, reasons.PORTS_UP)
    return found or [Reason("NCCL found no adapter with an active port", fix) for fix in remedies]
