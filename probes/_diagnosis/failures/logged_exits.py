"""What a launcher or a shell says in a saved log of how a process ended."""

from __future__ import annotations

from collections.abc import Sequence

from ..._findings import Finding
from ..._text import capitalised
from ..facts.attempt import Scene, quote, ranks_of, who
from ..rules import Role, fixes
from ..rules.scan import Clue
from . import log_findings, signals
from .exits import Death


def is_from_outside(clue: Clue) -> bool:
    return clue.rule.kind == "killed" and clue.rule.name != "crashed"


def is_a_cause(clue: Clue) -> bool:
    """SIGTERM is not: it is how launchers and schedulers end the rest of a failed job."""
    return bool(clue.rule.says) or signals.named_in(clue) not in (None, "SIGTERM")


def causes(ended: Sequence[Death], scene: Scene) -> list[tuple[float, Finding]]:
    alike: dict[str | None, list[Death]] = {}
    for death in ended:
        if death.clue and is_a_cause(death.clue):
            key = death.clue.rule.says or signals.named_in(death.clue)
            alike.setdefault(key, []).append(death)
    return [(same[0].at, _finding(same, scene)) for same in alike.values()]


def came_first(ended: Sequence[Death], victims: Sequence[Death]) -> bool:
    """Whether a rank failed without a word before anybody lost a peer."""
    return any(
        _status(death)
        and death.actor.rank is not None
        and all(
            v.at > death.at and v.file == death.file and v.actor is not death.actor for v in victims
        )
        for death in ended[:16]
    )


def left_unheard(ended: Sequence[Death], died: Sequence[Death]) -> list[Death]:
    """Ranks that failed without a word, where all that is heard is signed by other ranks.

    A launcher notices an exit late, so its peers' complaints often come before its own report.
    """
    heard = {d.actor.rank for d in died if not (d.clue and d.clue.rule.role is Role.ENDING)}
    if None in heard:
        return []
    return [
        d for d in ended if _status(d) and d.actor.rank is not None and d.actor.rank not in heard
    ]


def last_resort(ended: Sequence[Death], scene: Scene) -> Finding:
    """A status that no SIGTERM came before is the process's own doing."""
    asked = [d for d in ended if d.clue and (is_from_outside(d.clue) or signals.named_in(d.clue))]
    if asked and (asked[0] is ended[0] or not any(_status(death) for death in ended)):
        return _finding(asked, scene)
    failed = [death for death in ended if _status(death)]
    actors = [death.actor for death in failed or ended]
    how = f"exited with status {_status(failed[0])}" if failed else "failed"
    return Finding(
        id="log-failed",
        kind="unknown",
        confidence="possible",
        ranks=ranks_of(actors),
        hosts=tuple(dict.fromkeys(actor.host for actor in actors if actor.host)),
        summary=capitalised(f"{who(actors)} {how}, and the log doesn't show why"),
        evidence=quote([(death.actor, death.clue) for death in ended if death.clue]),
        fixes=(fixes.SHOW_MORE,),
    )


def _status(death: Death) -> int | None:
    return death.clue.number("code") if death.clue and not signals.named_in(death.clue) else None


def _finding(same: Sequence[Death], scene: Scene) -> Finding:
    said = [(death.actor, death.clue) for death in same if death.clue]
    first = said[0][1]
    if first.rule.says:
        return log_findings.finding(same, scene)
    name = signals.named_in(first) or "SIGTERM"
    actors = [actor for actor, _ in said]
    summary = (
        f"{who(actors)} {'crashed with' if name in signals.CRASHES else 'was killed by'} {name}"
    )
    if is_from_outside(first):
        summary, actors = f"The job was ended from outside, by {name}", []
    elif len(ranks_of(actors)) > 1:
        summary = summary.replace(" was killed", " were killed")
    hosts = tuple(dict.fromkeys(actor.host for actor in actors if actor.host))
    return Finding(
        id=f"log-{name.lower().replace(' ', '-')}",
        kind="killed",
        ranks=ranks_of(actors),
        hosts=hosts,
        summary=capitalised(summary),
        evidence=quote(said, most=2),
        fixes=signals.fixes_for(name, hosts[0] if hosts else ""),
    )
