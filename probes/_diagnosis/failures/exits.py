"""Tells the rank that failed from those that it took with it."""

from __future__ import annotations

import re
import zlib
from dataclasses import dataclass

from msgspec.structs import replace

from ..._findings import Confidence, Evidence, Finding, Fix, manual_fix
from ..._observations import Raised
from ..._text import capitalised, name_ranks, one_line, visible
from ..facts import stacks
from ..facts.attempt import Actor, Scene, ranks_of, who
from ..rules import Role, fixes
from ..rules.scan import Clue, Place, clue_of, most_telling, scan, text_of
from . import signals

_LAST_WORDS = 5
_LONGEST_MESSAGE = 4000
# A traceback with more lines than this after it was survived.
_LINES_AFTER_FATAL = 40
_LINES_AFTER_CAUGHT = 8
# As Python writes it, or as a DataLoader quotes its worker's.
_ERRNO = re.compile(r"(?:\A|\nOSError: )\[Errno (\d{1,4})\]")


@dataclass(frozen=True, eq=False)
class Death:
    """Live, a process has one. In a saved log, each of its last words is one."""

    actor: Actor
    at: float
    exception: Raised | None
    clue: Clue | None  # The known message that it died of.
    place: Place | None = None

    @property
    def file(self) -> str | None:
        return self.place.file if self.place else None

    @property
    def is_provoked(self) -> bool:
        return self.clue is not None and self.clue.rule.role in (Role.VICTIM, Role.SYMPTOM)

    @property
    def is_victim(self) -> bool:
        return self.clue is not None and self.clue.rule.role is Role.VICTIM


def death_of(actor: Actor, scene: Scene) -> Death | None:
    """None for one that lives, succeeded, or ended because it was asked to."""
    exited, exception = actor.exited, actor.raised
    if (exited and exited.exit_code == 0) or (not exited and exception and not exception.fatal):
        return None
    if exception and exception.at >= scene.stopping_at.get(actor.host, float("inf")):
        exception = None
    if exited and exited.asked_by and not exception:
        # Without the hook, a rank can be caught between its traceback and its exit.
        printed = None if actor.hook_seen else _printed_exception(actor)
        if not printed or not printed.message or exited.signal != exited.asked_by:
            return None
        if exited.at >= scene.stopping_at.get(actor.host, float("inf")):
            return None
        exception = printed
    if exception:
        return Death(actor, exception.at, exception, clue_of(exception))
    if not exited or not exited.was_seen:
        return None
    exception = None if exited.signal else _printed_exception(actor)
    if exception:
        return Death(actor, exited.at, exception, clue_of(exception))
    # NCCL's watchdog and gloo's threads abort the process; any other signal came from outside.
    spoke = exited.signal in (None, "SIGABRT")
    return Death(actor, exited.at, None, _clue_in(exited.tail[-12000:]) if spoke else None)


def _printed_exception(actor: Actor) -> Raised | None:
    if not actor.exited:
        return None
    # Where the hook saw no exception, the script caught this one and may have lived on.
    lines_after = _LINES_AFTER_CAUGHT if actor.hook_seen else _LINES_AFTER_FATAL
    printed = stacks.last_traceback(
        actor.exited.tail, actor.rank or 0, actor.exited.at, lines_after
    )
    # The rank's helpers write to its log too.
    is_helpers = printed and printed.stack and printed.stack[0].function == "_bootstrap"
    return None if is_helpers and actor.hook_seen else printed


def with_printed_message(actor: Actor) -> Raised | None:
    """The hook doesn't call an exception's own `__str__`, but Python does when it prints it."""
    raised, exited = actor.raised, actor.exited
    if not raised or raised.is_whole or not exited:
        return raised
    # The message may hold a traceback of its own, so it is found by its name.
    heads = re.finditer(
        rf"(?m)^(\[rank\d+\]: )?(?:[\w.<>]+\.)?{re.escape(raised.name)}: ", exited.tail
    )
    head = next(reversed(list(heads)), None)
    if not head:
        return raised
    message = exited.tail[head.end() :].replace(f"\n{head[1] or ''}", "\n").strip()
    return replace(raised, message=message[:_LONGEST_MESSAGE], is_whole=True)


def swallowed(actor: Actor) -> Evidence | None:
    """The exception that a rank printed just before it exited as if all were well."""
    printed = _printed_exception(actor)
    if not printed:
        return None
    text = f"before it left, it printed {one_line(text_of(printed), 160)}"
    return actor.evidence("log", text + stacks.at_place(printed.stack))


def _clue_in(text: str) -> Clue | None:
    return most_telling(scan(text.encode("utf-8", "replace")))


def explain(deaths: list[Death], scene: Scene) -> list[tuple[float, Finding]]:
    """One finding for each distinct way in which ranks died unprovoked, with its time."""
    alike: dict[str, list[Death]] = {}
    for death in sorted(deaths, key=lambda death: death.at):
        alike.setdefault(_signature(death), []).append(death)
    return [(same[0].at, _finding(key, same, scene)) for key, same in alike.items()]


def _signature(death: Death) -> str:
    if death.exception:
        return death.exception.name + stacks.at_place(death.exception.stack)
    assert death.actor.exited
    return f"{death.actor.exited.signal} {death.actor.exited.exit_code}"


def _finding(signature: str, deaths: list[Death], scene: Scene) -> Finding:
    first = next((death.actor for death in deaths if death.actor.rank is not None), deaths[0].actor)
    ranks = ranks_of(death.actor for death in deaths)
    others = [rank for rank in ranks if rank != first.rank]
    then = f" (then {name_ranks(others)})" if others else ""
    earliest = next(death for death in deaths if death.actor is first)
    exception = earliest.exception
    account = _exception(first, exception, earliest.place) if exception else _exit(first)
    errno = exception and _ERRNO.search(exception.message)
    return Finding(
        id=f"{account.kind}-{zlib.crc32(signature.encode('utf-8', 'replace')) & 0xFFFF:04x}",
        kind=account.kind,
        confidence=account.confidence,
        ranks=ranks,
        hosts=scene.hosts_of(ranks) or tuple(filter(None, [first.host])),
        summary=capitalised(f"{who([first])}{then} {account.predicate}"),
        evidence=account.evidence,
        fixes=account.fixes,
        exception=exception.name if exception else None,
        errno=int(errno[1]) if errno else None,
    )


@dataclass(frozen=True)
class _Account:
    kind: str
    predicate: str
    evidence: tuple[Evidence, ...]
    fixes: tuple[Fix, ...] = ()
    confidence: Confidence = "certain"


def _exception(actor: Actor, exception: Raised, logged_at: Place | None) -> _Account:
    text, place = text_of(exception), stacks.at_place(exception.stack)
    items = (
        actor.evidence("stack", stacks.show(exception.stack, most=4)),
        actor.evidence("log", "\n".join(text.split("\n")[:_LAST_WORDS]), logged_at),
    )
    message = one_line(exception.message, 160)
    predicate = f"raised {exception.name}{place}" + (f": {message}" if message else "")
    evidence = tuple(item for item in items if item.text)
    is_launcher = actor.rank is None and not actor.is_unnumbered
    if is_launcher and not any(frame.own for frame in exception.stack):
        return _Account("unknown", predicate, evidence)
    source = " ".join(frame.source for frame in exception.stack if frame.own)
    if exception.name == "BdbQuit":
        predicate = f"stopped at a breakpoint{place}, and the debugger quit: ranks have no input"
        skip = () if "set_trace(" in source else (fixes.SKIP_BREAKPOINTS,)
        return _Account("user-exception", predicate, evidence, (*skip, fixes.REMOVE_PROMPT))
    if exception.name == "EOFError" and "when reading a line" in exception.message:
        predicate = f"called input(){place}, but ranks have no input"
        return _Account("user-exception", predicate, evidence, (fixes.REMOVE_PROMPT,))
    advice = f"No setting mends this. Correct the code{place}, or what it was given; then retry."
    fix = manual_fix("edit-script", f"Mend the {exception.name}{place}", advice)
    if exception is actor.raised or logged_at:
        return _Account("user-exception", predicate, evidence, (fix,))
    more = _last_words(actor) if text.count("\n") >= _LAST_WORDS else ()
    return _Account("user-exception", predicate, (*evidence, *more), (fix,), "likely")


def _last_words(actor: Actor) -> tuple[Evidence, ...]:
    tail = actor.exited.tail if actor.exited else ""
    lines = [line for line in map(visible, tail.split("\n")) if line.strip()]
    return (actor.evidence("log", "\n".join(lines[-_LAST_WORDS:])),) if lines else ()


def _exit(actor: Actor) -> _Account:
    exited = actor.exited
    assert exited
    last_words = _last_words(actor)
    lines = last_words[0].text.split("\n") if last_words else []
    name = exited.signal or signals.reported_by_shell(exited.exit_code)
    if name is None:
        said = f": {one_line(lines[-1], 120)}" if lines else ", and printed nothing"
        return _Account("unknown", f"exited with status {exited.exit_code}{said}", last_words)
    status = name if exited.signal else f"status {exited.exit_code}, a shell's word for {name}"
    ended = actor.evidence("process", f"ended by {status}, which was no part of a stop")
    confidence: Confidence = "certain" if exited.signal else "likely"
    offered = signals.fixes_for(name, actor.host)
    if name in signals.CRASHES:
        stack = stacks.crash_stack(exited.tail)
        shown = (actor.evidence("stack", stacks.show(stack)),) if stack else last_words
        predicate = f"crashed with {name}{stacks.at_place(stack)}"
        return _Account("killed", predicate, (ended, *shown), offered, confidence)
    return _Account("killed", f"was killed by {name}", (ended, *last_words), offered, confidence)


def ended_from_outside(scene: Scene) -> Finding | None:
    """For an attempt that failed although no rank did."""
    asked = [a for a in scene.ranks.values() if a.exited and a.exited.asked_by]
    if not asked or scene.stopped_by_user:
        return None
    first = min(asked, key=lambda actor: actor.exited.at if actor.exited else 0)
    assert first.exited
    name = first.exited.asked_by
    return Finding(
        id="killed-from-outside",
        kind="killed",
        ranks=ranks_of([first]),
        hosts=(first.host,),
        summary=f"The job on {first.host} was ended by {name} from outside ranktop",
        evidence=(first.evidence("process", f"its launcher or another process sent {name}"),),
    )
