"""The strips above the panes: the run, its findings, and its ranks by node."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from functools import lru_cache

from textual.content import Content
from textual.widgets import Static

from ...launchers._store import records
from ...launchers._store.records import Record
from ...launchers._store.state import AttemptState
from ...probes._findings import Finding
from ...probes._kinds import kind_of
from ...probes._text import name_ranks, name_some, ranges
from .._render import canary_words, outdated, words
from .._render.side_by_side import how_it_ended
from .marks import MUTED, mark, text

_SHORTEST_COMMAND = 12
_ENDED = ("failed", "stopped")


class Strip(Static):
    """Lays the screen out anew only when its height may have changed."""

    ALLOW_SELECT = False
    _shown: Content | None = None

    def show(self, content: Content) -> None:
        if self._shown is None or not content.is_same(self._shown):
            height = self._height_of(content)
            same_height = bool(self._shown and height and height == self._height_of(self._shown))
            self._shown = content
            self.display = bool(content)
            self.update(content, layout=not same_height)

    def _height_of(self, content: Content) -> int | None:
        """None if it wraps."""
        lines = content.plain.split("\n")
        return len(lines) if content and max(map(len, lines)) <= self.size.width else None


def title(state: AttemptState, attempts: int, now: float, width: int) -> Content:
    number = state.folder.number
    place = f"attempt {number}" + (f" of {attempts}" if number < attempts else "")
    phase = "blocked by a check" if state.end and state.end.held_back else state.shown_phase
    left = Content.assemble(
        text(" ranktop ", "bold $text-primary"),
        text(f"{state.folder.run.id} › {place}  "),
        mark(state.shown_phase, f" {phase}"),
        text(f" {words.duration(state.elapsed(now))}  "),
    )
    plan, began = state.plan, state.start
    shape = words.shape(plan, state.world_size) if plan else ""
    command = words.command_line(began.command) if began else ""
    room = width - left.cell_length - 1
    if began and len(command) + len(shape) + 3 > room:  # Folders go first, then the arguments.
        command = words.command_line([_without_folders(word) for word in began.command])
    shapes = (shape, shape.partition(",")[0], shape.partition(" on ")[0])
    spare = room - min(len(command), _SHORTEST_COMMAND)
    after = text(next((f" · {one}" for one in shapes if one and len(one) + 3 <= spare), ""), MUTED)
    if not command or room < _SHORTEST_COMMAND // 2:
        return left
    details = text(command, MUTED).truncate(room - after.cell_length, ellipsis=True) + after
    return Content.assemble(left, " " * (room - details.cell_length), details)


def _without_folders(word: str) -> str:
    return word.rpartition("/")[2] if re.fullmatch(r"[^\s=]*/[^\s/]+", word) else word


def findings(state: AttemptState, width: int, most: int) -> Content:
    """The root cause in full, with its fix; of the others, a line each."""
    found = [finding for finding in state.findings() if not finding.caused_by]
    lines = []
    for position, finding in enumerate(found[:most]):
        head = mark(finding.severity, f" {finding.kind} ")
        line = Content.assemble(head, text(finding.summary, "" if position else "bold"))
        lines.append(line.truncate(width if position else 2 * width - 12, ellipsis=True))
        if not position and (advice := _advice(finding, len(found) - most, state)):
            lines.append(advice.truncate(width, ellipsis=True))
    for known in state.all(records.Remembered)[: 1 if not found else 0]:
        offer = f" “{known.fix.title}” worked here in {known.worked_in}; r offers it"
        lines.append(mark("info", offer).truncate(width, ellipsis=True))
    lines += (mark(kind, f" {note}").truncate(width, ellipsis=True) for kind, note in _notes(state))
    return Content("\n").join(lines)


def _notes(state: AttemptState) -> Iterator[tuple[str, str]]:
    if reason := state.folder.request.reason:
        yield "info", reason
        if earlier := how_it_ended(state.folder.run, state.folder.number - 1):
            yield "info", earlier
    if waiting := words.restart_wait(state):
        yield "waiting", f"{waiting}; r starts it now"
    if state.end and state.end.no_retry:
        yield "info", f"no automatic retry: {state.end.no_retry}"
    if state.canary and state.canary.state == "running":
        trials = canary_words.trials(state)
        latest = canary_words.trial_line(trials[-1], time.time()) if trials else "starting"
        yield "running", f"canary: {latest}"
    if trouble := outdated.trouble(state):
        yield "warning", f"paused: {trouble}"
    elif backlog := outdated.backlog(state):
        yield "warning", backlog
    away = [node for node in state.all(records.Node) if node.state == "unreachable"]
    if away and state.plan:
        hosts = name_some(node.host for node in away)
        yield "unreachable", f"{hosts}: unreachable, reconnecting; {away[0].reason}"


def _advice(finding: Finding, hidden: int, state: AttemptState) -> Content:
    fix = state.best_fix(finding)
    parts = [(" f ", "evidence" + (f", {hidden} more" if hidden > 0 else ""))]
    if fix and fix.applicable:
        parts.insert(0, (" r ", f"retry{', proven' * bool(fix.proven)}: {fix.title}"))
    if any(fix.id == "debug" for fix in finding.fixes) and not state.end:
        parts.insert(0, (" b ", "pdb prompt"))
    if kind_of(finding.kind).urgent:
        parts.append((" p ", "stacks"))
    if kind_of(finding.kind).suggests_canary:
        parts.append((" c ", "canary"))
    shown = [Content.assemble(text(key, "bold reverse"), text(f" {what}")) for key, what in parts]
    ranks = finding.affected_ranks
    if down := [r for r in ranks if (rank := state.get(records.Rank, r)) and rank.state in _ENDED]:
        shown.append(text(f"affected: {name_ranks(down)}", MUTED))
    return Content.assemble("  ", Content("  ").join(shown))


def ranks_by_node(
    state: AttemptState,
    shown: dict[int, tuple[str, str]],
    page: list[int],
    width: int,
    most_lines: int,
) -> Content:
    """Every rank with its number if that fits; else glyphs alone; else the nodes worth a look."""
    plan = state.plan
    if not plan:
        waits: list[Record] = [*state.all(records.Allocation)[-1:]]
        waits += state.all(records.GpuChoice) if state.phase == "queued" else ()
        waits += state.all(records.Sync)[:most_lines]
        if waits and not state.end:
            return Content("\n").join(text(words.preparation(record) or "") for record in waits)
        if state.folder.wait_left():
            return Content()
        nodes = (mark(n.state, f" {n.host} {n.state}") for n in state.all(records.Node))
        return Content("  ").join(nodes) or text("waiting for the last attempt to end…", MUTED)
    paged = page and len(page) < len(shown)
    hint = [text(f"showing {ranges(page)}; tab for more, h for the map", MUTED)] if paged else []
    states, by_host, groups = _grouped(state, state.revision)
    # Laying out a thousand ranks, only to find that they don't fit, would delay each key.
    for numbered in (True, False) if len(shown) + 4 * len(by_host) <= width * most_lines else ():
        hosts = list(by_host)[: width * most_lines // 4]
        cells = [_node_cell(host, by_host[host], states, numbered) for host in hosts]
        lines = _flow([*hint, *cells] if not numbered else [*cells, *hint], width)
        if len(lines) <= most_lines:
            return Content("\n").join(lines)
    return Content("\n").join(_flow([*hint, *groups], width)[:most_lines])


@lru_cache(1)
def _grouped(
    state: AttemptState, _revision: int
) -> tuple[dict[int, str], dict[str, list[int]], list[Content]]:
    """Each rank's state, each node's ranks, and a cell for each state."""
    states = {rank: name for rank, (name, _) in words.rank_states(state).items()}
    by_host: dict[str, list[int]] = {n.host: [] for n in (state.plan.nodes if state.plan else ())}
    by_host |= state.ranks_by_host()
    by_state: dict[str, list[int]] = {}
    for rank, rank_state in states.items():
        by_state.setdefault(rank_state, []).append(rank)
    groups = sorted(by_state.items(), key=lambda item: len(item[1]))
    cells = [mark(name, f" {name}: {ranges(ranks)}") for name, ranks in groups]
    return states, by_host, cells


def _node_cell(host: str, ranks: list[int], states: dict[int, str], numbered: bool) -> Content:
    marks = (mark(states[r], f" {r}" if numbered else "") for r in ranks)
    return Content.assemble(text(f"{host} ", "bold"), Content(" " * numbered).join(marks))


def _flow(cells: list[Content], width: int) -> list[Content]:
    lines: list[Content] = []
    for cell in cells:
        if lines and lines[-1].cell_length + cell.cell_length + 3 <= width:
            lines[-1] = Content.assemble(lines[-1], "   ", cell)
        else:
            lines += (
                cell.divide(range(width, len(cell), width or 1)) if len(cell) > width else [cell]
            )
    return lines
