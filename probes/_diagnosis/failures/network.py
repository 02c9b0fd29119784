"""Network faults: an interface that a node lacks or its peers can't reach, and NCCL's errors."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ..._findings import Evidence, Finding, Fix, manual_fix
from ..._observations import NodeSetting
from ..._text import has, name_some, one_line
from ..facts.attempt import AttemptFacts, Process, quote, ranks_of, who
from ..rules import LogRule, Role, fixes
from ..rules.fixes import GLOO, NCCL
from ..rules.scan import LogMatch
from . import log_findings
from .exits import Death, hosts_of

_BEFORE_MESSAGE = re.compile(r"^.*(?:NCCL WARN |NCCL error in: \S+ )")
_LIBRARY = {GLOO: "gloo", NCCL: "NCCL"}


def is_usable(variable: str, value: str, interfaces: Iterable[str]) -> bool:
    """Gloo needs every name, exactly. NCCL needs one match of its list of prefixes."""
    present = list(interfaces)
    if variable == GLOO:
        return len(value) < 2 or all(name in present for name in value.split(",") if name)
    return len(value) < 2 or any(nccl_lists(value, interface) for interface in present)


def nccl_lists(value: str, interface: str) -> bool:
    exact = value.removeprefix("^").startswith("=")
    entries = value.removeprefix("^").removeprefix("=").split(",")
    names = [name for entry in entries if (name := entry.partition(":")[0])]
    listed = any(interface == name if exact else interface.startswith(name) for name in names)
    return (listed or not names) != value.startswith("^")


def wrong_interfaces(facts: AttemptFacts) -> Iterator[Finding]:
    matches = facts.matches("wrong-interface", Role.CAUSE)
    for variable, library in _LIBRARY.items():
        logged = [(p, m) for p, m in matches if m.rule.name.startswith(library.lower())]
        if _lacking(variable, facts):
            yield _missing(variable, logged, facts)
        elif logged:
            yield _from_log(variable, logged, facts)


def _lacking(variable: str, facts: AttemptFacts) -> list[NodeSetting]:
    read = (node for node in facts.nodes.values() if node.facts.interfaces)
    return [n for n in read if not is_usable(variable, n.env.get(variable, ""), n.facts.interfaces)]


def _missing(variable: str, logged: list[tuple[Process, LogMatch]], facts: AttemptFacts) -> Finding:
    nodes = _lacking(variable, facts)
    hosts = tuple(node.host for node in nodes)
    # Until the library logs an error, the job may not be using it at all.
    failed = bool(logged) or (variable == NCCL and bool(facts.matches("nccl-error", Role.SYMPTOM)))
    value = nodes[0].env[variable]
    source = " in nccl.conf" if nodes[0].facts.nccl_conf.settings.get(variable) == value else ""
    summary = f"{variable}={value}{source}, but {name_some(hosts)} {has(hosts)} no such interface"
    return Finding(
        id=f"wrong-interface-{_LIBRARY[variable].lower()}",
        kind="wrong-interface",
        library=_LIBRARY[variable].lower(),
        severity="error" if failed else "warning",
        ranks=tuple(rank for node in nodes for rank in node.ranks),
        hosts=hosts,
        summary=summary + ("" if failed else f"; {_LIBRARY[variable]} will fail if it is used"),
        evidence=(*quote(logged, most=1), *map(_interfaces_of, nodes[:4])),
        # People set both, and one retry should fix both.
        fixes=(_set_interface(facts, [name for name in _LIBRARY if _lacking(name, facts)]),),
    )


def _from_log(
    variable: str, logged: list[tuple[Process, LogMatch]], facts: AttemptFacts
) -> Finding:
    process, match = logged[0]
    node, library = facts.nodes[process.host], _LIBRARY[variable]
    fix = _set_interface(facts, [variable])
    if match.rule.name.endswith("-unreachable"):
        summary = f"{library} on {process.host} can't reach the address that a peer offered"
        fix = interface_fix(facts, match.rule)
    else:
        named = match.fields.get("interface")
        hosts = sorted({p.host for p, m in logged if m.fields.get("interface") == named})
        summary = (
            f"The job sets {variable}{f'={named}' if named else ''} itself, but "
            f"{name_some(hosts)} {has(hosts)} no such interface"
        )
        advice = (
            f"The script or a configuration file overrides the environment. Change {variable} "
            f"there to {node.facts.master_interface or 'an interface that reaches the master'}."
        )
        by_hand = manual_fix("edit-interface", f"Change {variable} where the job sets it", advice)
        # NCCL also reads files, which the environment outranks.
        fix = fix if library == "NCCL" and variable not in node.env else by_hand
    ranks = ranks_of(process for process, _ in logged)
    return Finding(
        id=f"wrong-interface-{library.lower()}",
        kind="wrong-interface",
        library=library.lower(),
        confidence="likely",
        ranks=ranks,
        hosts=facts.hosts_of(ranks),
        summary=summary,
        evidence=(*quote(logged, most=1), _interfaces_of(node)),
        fixes=(fix,),
    )


def _interfaces_of(node: NodeSetting) -> Evidence:
    listed = (f"{name} ({own[0]})" for name, own in node.facts.interfaces.items() if own)
    return Evidence("node", None, node.host, f"interfaces: {name_some(listed, most=8)}")


def _set_interface(facts: AttemptFacts, variables: list[str]) -> Fix:
    chosen = {host: node.facts.master_interface or "" for host, node in facts.nodes.items()}
    if unknown := [host for host, name in chosen.items() if not name]:
        advice = f"Run `ip route get MASTER_ADDR` on {name_some(unknown)}, and name its device."
        return manual_fix("choose-interface", f"Set {variables[0]} by hand", advice)
    return fixes.set_interface(chosen, variables, ", which reaches the master")


def interface_fix(facts: AttemptFacts, rule: LogRule) -> Fix:
    if any(node.facts.is_bridged for node in facts.nodes.values()):
        return fixes.HOST_NETWORK
    return _set_interface(facts, [GLOO if rule.name.startswith("gloo") else NCCL])


def nccl_error(
    facts: AttemptFacts, deaths: list[Death], has_failed: bool = False
) -> Finding | None:
    """NCCL's errors whose cause no other finding names. `deaths` were of one of them."""
    died = [death.process for death in deaths]
    warnings = facts.matches("nccl-error", Role.WARNING)
    errors = facts.matches("nccl-error", Role.SYMPTOM)
    if not warnings and not errors and not died:
        return None
    processes = died or [process for process, _ in errors or warnings]
    matches = sorted(warnings + errors, key=lambda pair: pair[0] is not processes[0])
    line = matches[0][1].line if matches else "see its log"
    failed = bool(died or (errors and has_failed))
    return Finding(
        id="nccl-error",
        kind="nccl-error",
        severity="error" if failed else "warning",
        confidence="certain" if died else "possible",
        ranks=ranks_of(processes),
        hosts=hosts_of(processes),
        summary=f"NCCL {'failed' if died or errors else 'warns'} in {who(processes)}: "
        + one_line(_BEFORE_MESSAGE.sub("", line), 160),
        evidence=(*quote(matches), *log_findings.first_stack(deaths)),
        fixes=log_findings.usable(_diagnostic_fixes(matches), facts) or (fixes.TRY_CANARY,),
    )


def _diagnostic_fixes(matches: list[tuple[Process, LogMatch]]) -> tuple[Fix, ...]:
    if any("cuMem" in match.line or "include/alloc.h" in match.line for _, match in matches):
        return (fixes.DISABLE_CUMEM_HOST, fixes.NCCL_DEBUG)
    # Without NCCL_DEBUG, an older torch says no more than this of two ranks on one GPU.
    if any("nvalid usage" in match.line or "InvalidUsage" in match.line for _, match in matches):
        return (fixes.NCCL_DEBUG, fixes.OWN_DEVICE)
    return (fixes.NCCL_DEBUG,)
