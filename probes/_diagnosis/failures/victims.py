"""The best that can be said when the ranks that spoke only waited for a peer, or lost one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from ..._findings import Finding
from ..._text import capitalised, name_ranks
from ..facts import nccl_facts
from ..facts.attempt import Actor, Scene, quote, ranks_of, who
from ..rules import fixes
from ..rules.scan import Clue
from . import exits, log_findings, nccl_addresses
from .exits import Death

ID = "lost-peer"
_FIRST_COLLECTIVES = 3
_LOGS_SEARCHED = 2
_LARGEST_WORLD = 1 << 20  # Numbers of two ranks can run together in a log.
# Operations to which every rank must bring as many elements.
_EVEN = ("ALLREDUCE", "BROADCAST", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_PAIRED = ("SEND", "RECV", "COALESCED")


def explain(victims: Sequence[Death], scene: Scene) -> Finding:
    """Takes them earliest first."""
    kind = log_findings.rule_of(victims[0]).kind
    alike = [death for death in victims if log_findings.rule_of(death).kind == kind]
    if early := left_early(victims, scene):
        return early
    if kind == "collective-timeout":
        return _timeout(alike, scene)
    if kind == "rendezvous-failure":
        return _rendezvous(alike, scene)
    return _lost_peer(victims, scene)


def _said(died: Sequence[Death]) -> list[tuple[Actor, Clue]]:
    return [(death.actor, death.clue) for death in died if death.clue]


def _base(victims: Sequence[Death], kind: str, summary: str) -> Finding:
    raised = next((death for death in victims if death.exception), None)
    return Finding(
        id=ID,
        kind=kind,
        confidence="possible",
        summary=capitalised(summary),
        evidence=(
            *quote(_said(victims), most=2),
            *(log_findings.stack_of(raised) if raised else ()),
        ),
    )


def _blaming(finding: Finding, ranks: tuple[int, ...], scene: Scene) -> Finding:
    return replace(finding, ranks=ranks, hosts=scene.hosts_of(ranks))


def left_early(victims: Sequence[Death], scene: Scene) -> Finding | None:
    left = ranks_of(
        actor
        for actor in scene.ranks.values()
        if actor.exited and actor.exited.exit_code == 0 and not actor.exited.asked_by
    )
    # gloo notices at once that a peer has gone, so one that it timed out on was still there.
    if not left or log_findings.rule_of(victims[0]).name == "gloo-timeout":
        return None
    suffering = name_ranks(ranks_of(death.actor for death in victims))
    summary = f"{name_ranks(left)} finished while {suffering} still had collectives to do"
    finding = _blaming(_base(victims, "rank-stalled", summary), left, scene)
    last_words = (exits.swallowed(scene.ranks[rank]) for rank in left[:_LOGS_SEARCHED])
    evidence = (*filter(None, last_words), *finding.evidence)
    return replace(finding, confidence="likely", evidence=evidence, fixes=(fixes.SAME_COLLECTIVES,))


def _timeout(victims: Sequence[Death], scene: Scene) -> Finding:
    waits = [pair for pair in scene.said("nccl-timeout") if "number" in pair[1].fields]
    if mismatch := _mismatch(waits, scene):
        return mismatch
    waiting = [a for a, clue in _said(victims) if clue.rule.name != "told-of-timeout"]
    call = waits[0][1].fields if waits else None
    where = f"{call['operation']} number {call['number']}" if call else "a collective"
    is_early = bool(call and int(call["number"]) <= _FIRST_COLLECTIVES)
    late, sure = _late(victims, waits, scene)
    waiting = [actor for actor in waiting if actor.rank not in late]
    waited = f"{who(waiting) if waiting else 'the others'} timed out in {where}"
    offered = (fixes.LONGER_TIMEOUT, *log_findings.rule_of(victims[0]).fixes)
    if late:
        summary = f"{waited}, {'waiting' if sure else 'perhaps waiting'} for {name_ranks(late)}"
        offered += (fixes.SAME_COLLECTIVES,)
        offered = (
            (offered[0], fixes.DISABLE_P2P, *offered[1:]) if is_early and not sure else offered
        )
    elif is_early:
        summary = f"{waited}, so transfers between the GPUs may never have worked"
        offered = (fixes.DISABLE_P2P, fixes.NCCL_DEBUG, *offered)
    else:
        summary = f"{waited}, and nothing shows for whom they waited"
        offered = (*offered[1:], fixes.SAME_COLLECTIVES, fixes.NCCL_DEBUG)
    unique = {fix.id: fix for fix in offered}.values()
    finding = _blaming(_base(victims, "collective-timeout", summary), late, scene)
    return replace(
        finding,
        confidence="likely" if sure else "possible",
        fixes=log_findings.usable(unique, scene),
    )


def _late(
    victims: Sequence[Death], waits: list[tuple[Actor, Clue]], scene: Scene
) -> tuple[tuple[int, ...], bool]:
    """The ranks that were waited for, and whether a message shows it."""
    if named := log_findings.culprits(clue for _, clue in scene.said("late-rank")):
        return named, True
    awaited = min((int(clue.fields["number"]) for _, clue in waits), default=0)
    told = scene.said("told-of-timeout")
    enqueued = [(actor, clue.number("enqueued")) for actor, clue in told]
    if behind := ranks_of(a for a, count in enqueued if count is not None and count < awaited):
        return behind, True
    # A launcher soon ends the others, so silence means little unless one rank alone keeps it.
    heard = set(ranks_of(death.actor for death in victims))
    size = nccl_facts.world_size(scene)
    if len(heard) >= 2 and len(heard) == size - 1:
        return tuple(set(range(size)) - heard), False
    return (), False


def _mismatch(waits: list[tuple[Actor, Clue]], scene: Scene) -> Finding | None:
    """Numbers are a group's own, so only ranks whose group may be the whole job are compared."""
    by_number: dict[str, dict[tuple[str, str], list[tuple[Actor, Clue]]]] = {}
    for actor, clue in waits:
        operation = clue.fields["operation"]
        if operation not in _PAIRED and actor.rank in (None, clue.number("rank")):
            call = (operation, clue.fields.get("size", "") if operation in _EVEN else "")
            by_number.setdefault(clue.fields["number"], {}).setdefault(call, []).append(
                (actor, clue)
            )
    number, calls = next(((n, c) for n, c in by_number.items() if len(c) > 1), ("", {}))
    if not calls:
        return None
    groups = {call: list({id(a): a for a, _ in said}.values()) for call, said in calls.items()}
    order = sorted(groups, key=lambda call: len(groups[call]))
    odd = groups[order[0]] if len(groups[order[0]]) < len(groups[order[-1]]) else []
    parts = (
        f"{who(groups[call])} called {call[0]}" + (f" on {call[1]} elements" if call[1] else "")
        for call in order[:3]
    )
    finding = Finding(
        id=ID,
        kind="collective-mismatch",
        confidence="likely",
        summary=f"As collective number {number}, {'; '.join(parts)}",
        evidence=tuple(actor.quote(clue) for actor, clue in (calls[c][0] for c in order[:3])),
        fixes=log_findings.usable((fixes.SAME_COLLECTIVES, fixes.DEBUG_DETAIL), scene),
    )
    return _blaming(finding, ranks_of(odd), scene)


def _rendezvous(victims: Sequence[Death], scene: Scene) -> Finding:
    joined = set(ranks_of(actor for actor, _ in scene.said("joined-barrier")))
    size = nccl_facts.world_size(scene)
    # A node's log shows only its own ranks, so the count in the message must agree.
    counted = {clue.number("joined") for _, clue in scene.said("store-timeout", "barrier-waits")}
    is_whole = bool(joined) and len(joined) in counted and size <= _LARGEST_WORLD
    missing = tuple(sorted(set(range(size)) - joined)) if is_whole else ()
    fields = {name: text for _, clue in _said(victims) for name, text in clue.fields.items()}
    if missing:
        summary = f"{name_ranks(missing)} never came to the rendezvous"
    elif "joined" in fields:
        summary = f"Only {fields['joined']} of {fields['size']} came to the rendezvous"
    else:
        waiting = who([death.actor for death in victims])
        master = f" at {fields['peer']}" if "peer" in fields else ""
        summary = f"{waiting} gave up on the rendezvous: the master{master} or a node never came"
    finding = _blaming(_base(victims, "rendezvous-failure", summary), missing, scene)
    return replace(finding, confidence="likely", fixes=(fixes.CHECK_RENDEZVOUS,))


def _lost_peer(victims: Sequence[Death], scene: Scene) -> Finding:
    said = _said(victims)
    suffering = who([actor for actor, _ in said])
    kind = said[0][1].rule.kind
    if scene.nodes:  # A node that had gone would be known to have.
        kind = "unknown" if kind == "node-lost" else kind
    elif peers := _remote_peers(said, scene):
        # A node that reports a lost peer itself was alive.
        alive = {actor.host for actor, _ in said}
        host = min(peers, key=lambda peer: (peer in alive, -peers[peer]))
        summary = f"{suffering} lost the connection to {host}, whose own last words are not here"
        ranks = ranks_of(actor for actor in scene.ranks.values() if actor.host == host)
        finding = _base(victims, "node-lost", summary)
        ranks = () if host in alive else ranks
        return replace(finding, ranks=ranks, hosts=(host,), fixes=(fixes.CHECK_NODE,))
    summary = f"{suffering} lost the connection to a peer, and no rank shows why"
    by_kind = {"nccl-error": [fixes.NCCL_DEBUG], "node-lost": [fixes.CHECK_NODE]}
    offered = log_findings.usable(by_kind.get(kind, []), scene) + (
        () if scene.nodes else (fixes.SHOW_MORE,)
    )
    return replace(_base(victims, kind, summary), fixes=offered)


def _remote_peers(said: Sequence[tuple[Actor, Clue]], scene: Scene) -> Counter[str]:
    known = {actor.host for actor in scene.actors if actor.host}
    by_address = nccl_addresses.hosts_by_address(scene)
    peers = Counter[str]()
    for actor, clue in said:
        peer = clue.fields.get("peer")
        if peer and not nccl_addresses.is_loopback(peer):
            short = peer.partition(".")[0]
            host = by_address.get(peer) or (short if short in known else peer)
            if host != actor.host:
                peers[host] += 1
    return peers
