"""Ranks that wait only for each other: in calls that don't match, or all in the same one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ..._findings import Confidence, Evidence, Finding, Fix, manual_fix
from ..._observations import Progress
from ..._text import capitalised, name_ranks, name_some
from ..facts import stacks
from ..facts.attempt import AttemptFacts, group_by
from ..rules import fixes
from . import stack_groups
from .wait_graph import WaitGroup, call_key
from .waits import Wait, Waits, WaitType, group_key, on_nccl


def finding(deadlock: Sequence[WaitGroup], waits: Waits, facts: AttemptFacts) -> Finding:
    inside = {rank: waits[rank] for w in deadlock for rank in w.ranks}
    progress = [own for rank in inside if (own := facts.ranks[rank].progress)]
    sides = group_by(sorted(inside), lambda rank: _side(waits[rank]))
    is_first_collective = all(each.is_first for each in progress)
    # NCCL's calls return at once, so each rank stops at whichever line next needs the GPU.
    is_unnamed = all(w.type is WaitType.COLLECTIVE and not w.call for w in inside.values())
    in_one_group = len({_groups(wait) for wait in inside.values()}) == 1
    send_recvs = [wait for wait in inside.values() if wait.type is WaitType.SEND_RECV]
    if len(send_recvs) == len(inside):
        is_hang = all(_is_matched(rank, inside) for rank in inside)
    else:
        is_hang = len(sides) == 1 or (is_first_collective and is_unnamed and in_one_group)
    if is_hang or all(w.all_have_begun for w in deadlock):
        return _hang(inside, waits, progress, is_first_collective and not send_recvs, facts)
    return _mismatch(sides, waits, facts)


def _groups(wait: Wait) -> Hashable:
    return tuple(map(group_key, wait.groups))


def _side(wait: Wait) -> Hashable:
    if wait.type is WaitType.SEND_RECV:
        return wait.call, stack_groups.user_code_lines(wait.stack)
    return wait.type, call_key(wait), _groups(wait), wait.peer


def _is_matched(rank: int, inside: Waits) -> bool:
    """Whether a send has its matching receive, so that only the transfer can be at fault."""
    wait = inside[rank]
    other = None if wait.peer is None else inside.get(wait.peer)
    if not other or other.peer != rank or _groups(other) != _groups(wait):
        return False
    return ("send" in (wait.call or "")) != ("send" in (other.call or ""))


def _hang(
    inside: Waits,
    waits: Waits,
    progress: Sequence[Progress],
    is_first_collective: bool,
    facts: AttemptFacts,
) -> Finding:
    _, wait = stack_groups.grouped(inside)[0]
    ranks = [rank for rank, other in waits.items() if rank in inside or other.where == wait.where]
    who = f"all {len(ranks)} ranks" if len(ranks) == len(facts.ranks) > 1 else name_ranks(ranks)
    nouns = {WaitType.COLLECTIVE: "collective", WaitType.SEND_RECV: "transfer"}
    what = nouns.get(wait.type, "call")
    is_first_collective = is_first_collective and wait.type is WaitType.COLLECTIVE
    summary = f"{who} {'are' if len(ranks) > 1 else 'is'} inside the same "
    summary += f"{'first ' if is_first_collective else ''}{what}, which doesn't finish: "
    summary += f"{wait.call or 'a call'}{stacks.at_place(wait.stack)}"
    hosts = facts.hosts_of(ranks)
    nccl = any(map(on_nccl, progress)) and wait.type is not WaitType.MPI
    is_sure = all(
        each.is_surely_waiting and each.type is not WaitType.UNKNOWN for each in inside.values()
    )
    return Finding(
        id="collective-hang",
        kind="collective-hang",
        severity="warning",
        confidence="likely" if is_sure else "possible",
        affected_ranks=tuple(sorted(waits)),
        hosts=hosts,
        summary=capitalised(summary),
        evidence=_evidence([min(inside)], waits, facts),
        fixes=_for_hang(hosts, nccl, is_first_collective, wait, facts),
    )


def _for_hang(
    hosts: Sequence[str], nccl: bool, is_first_collective: bool, wait: Wait, facts: AttemptFacts
) -> tuple[Fix, ...]:
    nodes = [facts.nodes[host] for host in hosts]
    # P2P transfers are between the GPUs of one node. If one has worked, P2P is not at fault.
    may_be_p2p = is_first_collective and any(
        len(node.ranks) > 1 and node.env.get("NCCL_P2P_DISABLE") != "1" for node in nodes
    )
    advice = "No rank is missing. Check that the calls agree in sizes, types and tags"
    if len(hosts) > 1:
        advice += f", and that {name_some(hosts)} reach each other on every port"
    by_hand = manual_fix("check-transfer", "Find what blocks the transfer", f"{advice}.")
    checks = (fixes.DEBUG_DETAIL,) if wait.type is WaitType.COLLECTIVE else ()
    if not nccl:
        return (by_hand, *checks)
    return (*((fixes.DISABLE_P2P,) if may_be_p2p else ()), fixes.NCCL_DEBUG, *checks, by_hand)


def _mismatch(sides: list[list[int]], waits: Waits, facts: AttemptFacts) -> Finding:
    def votes(side: list[int]) -> tuple[int, bool, bool]:
        """Ranks outside the deadlock vote too. In a tie, torch's own calls win."""
        wait = waits[side[0]]
        alike = sum(_side(other) == _side(wait) for other in waits.values())
        return alike, wait.type is not WaitType.MPI, wait.call == "backward"

    scores = [votes(side) for side in sides]
    odd = [side for side, score in zip(sides, scores, strict=True) if score < max(scores)]
    ranks = tuple(sorted(rank for side in odd or sides for rank in side))
    blamed = {rank: waits[rank] for rank in ranks}
    others = {rank: wait for rank, wait in waits.items() if rank not in blamed}
    details = _details(waits)
    groups = [*stack_groups.grouped(blamed)[:2], *stack_groups.grouped(others)[:1]][: 3 - (not odd)]
    needs_details = len({wait.where for _, wait in groups}) < len(groups) or len(sides) == 1
    clauses = [
        stack_groups.sentence(same, wait) + (details.get(same[0], "") if needs_details else "")
        for same, wait in groups
    ]
    if rest := blamed.keys() - {rank for same, _ in groups for rank in same}:
        clauses.append(f"and so on for {name_ranks(rest)}")
    is_named = all(waits[side[0]].call for side in sides)
    is_clear = len(odd) == 1 and min(scores)[0] < max(scores)[0]
    confidence: Confidence = "certain" if is_clear else "likely"
    first = blamed[ranks[0]]
    advice = (
        "Every rank must make the same calls, on the same groups and in the same order, and each "
        f"send needs its receive. Find out why {name_ranks(ranks)} reached the call"
        f"{stacks.at_place(first.stack)}."
    )
    shown = [same[0] for same, _ in stack_groups.grouped(blamed)[:2]]
    return Finding(
        id=f"collective-mismatch-{ranks[0]}",
        kind="collective-mismatch",
        severity="warning",
        confidence=confidence if is_named else "possible",
        ranks=ranks,
        affected_ranks=tuple(sorted(others)),
        hosts=facts.hosts_of(ranks),
        summary=f"The ranks' calls don't match: {'; '.join(clauses)}",
        evidence=_evidence(shown, waits, facts),
        fixes=(
            manual_fix(fixes.SAME_COLLECTIVES.id, fixes.SAME_COLLECTIVES.title, advice),
            *(() if is_named else (fixes.DEBUG_DETAIL,)),
        ),
    )


def _evidence(shown: Sequence[int], waits: Waits, facts: AttemptFacts) -> tuple[Evidence, ...]:
    own = (facts.ranks[rank].evidence("stack", stacks.show(waits[rank].stack)) for rank in shown)
    return (*own, *stack_groups.evidence(waits, _details(waits)))


def _details(waits: Waits) -> dict[int, str]:
    """What tells apart calls that are at the same line."""
    several_groups = len({_groups(wait) for wait in waits.values() if wait.groups}) > 1
    details = {}
    for rank, wait in waits.items():
        group = wait.groups[0] if len(wait.groups) == 1 else None
        parts = []
        if group and group.unfinished and group.unfinished.name != "barrier":
            parts.append(f"{group.unfinished.name} of {group.unfinished.tensors}")
        if wait.peer is not None:
            role = "with" if wait.type is WaitType.SEND_RECV else "root"
            parts.append(f"{role} rank {wait.peer}")
        if group and several_groups:
            name = f"group {group.name}" + (f" of {name_ranks(group.ranks)}" if group.ranks else "")
            parts.append("the default group" if group.name == "0" else name)
        details[rank] = f" ({', '.join(parts)})" if parts else ""
    return details
