"""Ranks grouped by where they are, with the user's own frame first."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache

from msgspec.structs import replace

from ..._findings import Evidence, Finding, Fix, manual_fix
from ..._observations import Cause, Stack
from ..._text import name_ranks, name_some, one_line, visible_lines
from ..facts import stacks
from ..facts.attempt import AttemptFacts, Process, group_by
from ..rules import fixes
from .waits import Wait, Waits, WaitType, group_key

_GROUPS_SHOWN = 6
_TRANSFERS_SHOWN = 4


@lru_cache(256)  # Thousands of ranks wait with the same stack.
def user_code_lines(stack: Stack) -> Hashable:
    frames = [frame for frame in stack if frame.own] or stack
    # By the file's name alone: its folder may differ between nodes.
    return tuple(frame.place for frame in frames)


def grouped(waits: Waits) -> list[tuple[list[int], Wait]]:
    """The largest group first."""
    places = {
        r: (w.where, w.peer, _operations(w), user_code_lines(w.stack)) for r, w in waits.items()
    }
    groups = group_by(sorted(waits), places.get)
    return [(ranks, waits[ranks[0]]) for ranks in sorted(groups, key=len, reverse=True)]


def sentence(ranks: Iterable[int], wait: Wait) -> str:
    distinct = set(ranks)
    return f"{name_ranks(distinct)} wait{'s' if len(distinct) == 1 else ''} {wait.where}"


def evidence(waits: Waits, notes: Mapping[int, str]) -> tuple[Evidence, ...]:
    """`notes` has further details of each rank's wait."""
    groups, items = grouped(waits), []
    for ranks, wait in groups[:_GROUPS_SHOWN]:
        frame = stacks.own_frame(wait.stack)
        source = f"\n    {frame.shown_source}" if frame and frame.source else ""
        items.append(sentence(ranks, wait) + notes.get(ranks[0], "") + source)
    if rest := [rank for ranks, _ in groups[_GROUPS_SHOWN:] for rank in ranks]:
        items.append(f"at other lines: {name_ranks(rest)}")
    return tuple(Evidence("stack", None, None, text) for text in items)


def with_stacks(shown: Sequence[int], waits: Waits, facts: AttemptFacts) -> tuple[Evidence, ...]:
    """The stacks of the `shown` ranks, and then every rank's call."""
    own = (facts.ranks[rank].evidence("stack", stacks.show(waits[rank].stack)) for rank in shown)
    return (*own, *evidence(waits, details(waits)))


def with_exception(finding: Finding, facts: AttemptFacts) -> Finding:
    """A rank that hangs while it cleans up has not printed the exception that began it all."""
    for process in map(facts.ranks.__getitem__, finding.ranks):
        if error := process.progress and process.progress.handles:
            place = stacks.at_place(error.stack)
            text = f"{error.name}: {error.message}\n{stacks.show(error.stack)}"
            if finding.kind == "collective-mismatch":
                finding = replace(finding, fixes=(_for_cleanup(process, error), *finding.fixes[1:]))
            return replace(
                finding,
                summary=f"{finding.summary}. Rank {process.rank} raised {error.name}{place}, "
                "and is still in an except or finally block",
                evidence=(process.evidence("exception", text), *finding.evidence),
            )
    return finding


def _for_cleanup(process: Process, error: Cause) -> Fix:
    raised = f"{error.name}: {one_line(error.message, 100)}" if error.message else error.name
    call = stacks.at_place(process.progress.stack) if process.progress else ""
    advice = (
        f"Rank {process.rank} raised {raised.rstrip('.')}. Its except or finally block then "
        f"waits{call} for ranks that have gone on, which hides the error. Remove its cause, and "
        "make no barrier or other collective in that block after an error. If the job should go "
        "on, all_reduce a flag in every step, so that all ranks handle the error together."
    )
    title = f"Fix the {error.name}{stacks.at_place(error.stack)}, and don't wait after it"
    return manual_fix(fixes.SAME_COLLECTIVES.id, title, advice)


def group_keys(wait: Wait) -> Hashable:
    return tuple(map(group_key, wait.groups))


def details(waits: Waits) -> dict[int, str]:
    """What tells apart calls that are at the same line."""
    several_groups = len({group_keys(wait) for wait in waits.values() if wait.groups}) > 1
    found = {}
    for rank, wait in waits.items():
        parts = list(_operations(wait))
        if wait.peer is not None:
            role = "with" if wait.type is WaitType.SEND_RECV else "root"
            parts.append(f"{role} rank {wait.peer}")
        if len(wait.groups) == 1 and several_groups:
            (group,) = wait.groups
            name = f"group {group.name}" + (f" of {name_ranks(group.ranks)}" if group.ranks else "")
            parts.append("the default group" if group.name == "0" else name)
        found[rank] = f" ({', '.join(parts)})" if parts else ""
    return found


def _operations(wait: Wait) -> tuple[str, ...]:
    collectives = [group.unfinished for group in wait.groups] if len(wait.groups) == 1 else []
    known = wait.transfers[:_TRANSFERS_SHOWN] or collectives
    return tuple(
        f"{o.name} of {o.tensors}" for o in known if o and o.tensors and o.name != "barrier"
    )


def report(facts: AttemptFacts, samples: Mapping[int, Stack] | None = None) -> str:
    """Every rank's whole stack, innermost frame first. The smallest groups come first.

    `samples` are stacks of the ranks that make progress, whose readings carry no stack.
    """
    groups: dict[str, list[int]] = {}
    for rank, process in sorted(facts.ranks.items()):
        groups.setdefault(_describe(process, (samples or {}).get(rank)), []).append(rank)
    parts = [
        f"{name_ranks(ranks)} on {name_some(facts.hosts_of(ranks))}{text}"
        for text, ranks in sorted(groups.items(), key=lambda item: len(item[1]))
    ]
    for host, readings in facts.readings.items():
        unranked = {arrival.stack for arrival in readings.arrivals if arrival.known_rank is None}
        parts += sorted(f"no rank yet, on {host}{_in_full(stack)}" for stack in unranked)
    return visible_lines("\n\n".join(parts)) + "\n"


def _describe(process: Process, sample: Stack | None) -> str:
    progress = process.progress
    if process.exited:
        return ": exited"
    if not progress:
        return ": no stack, because it has no hook, has not started or is unreachable"
    if not progress.stack and sample:
        return _in_full(sample, ", sampled while running")
    if not progress.stack:
        return ": its script has ended" if progress.is_leaving else ": still moving"
    age = ", as last seen" if progress.silent_for and not progress.is_spied else ""
    threads = (f"another thread{_in_full(stack)}" for stack in progress.threads)
    workers = (f"DataLoader worker {w.pid}{_in_full(w.stack)}" for w in progress.workers)
    return "\n  ".join([_in_full(progress.stack, age), *threads, *workers])


def _in_full(stack: Stack, note: str = "") -> str:
    lines = [f"{stacks.at_place(stack)}{note}:"]
    for frame in reversed(stack):
        lines.append(f"  {'>' if frame.own else ' '} {frame.file}:{frame.line} in {frame.function}")
        lines += [f"        {frame.shown_source}"] if frame.source else []
    return "\n".join(lines)
