"""The table of checks against nodes. With many nodes, those with equal results share a column."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

from ...launchers._spec.job import Job, apply_fix, describe_changes
from ...probes._diagnosis.checks.report import NAMES, Cell
from ...probes._findings import Finding
from ...probes._text import count, name_some, visible
from .finding import as_text, headline, sections, wrapped
from .words import GLYPHS

_MARKS = {**GLYPHS, "ok": "✓", "absent": "–"}
_ODD = "◂"
_LABEL = max(map(len, NAMES)) + 2
_NARROWEST = 21
_WIDEST = 36
_Row = Mapping[str, Cell]


def table(hosts: Sequence[str], cells: Sequence[Cell], width: int) -> list[str]:
    rows: dict[str, dict[str, Cell]] = {}
    for cell in cells:
        rows.setdefault(cell.name, {})[cell.host] = cell
    space = max(width - _LABEL, _NARROWEST)
    across = space // _NARROWEST
    groups = [[host] for host in hosts] if len(hosts) <= across else _alike(hosts, rows)
    column = min(_WIDEST, space // min(across, len(groups)))
    lines = []
    for start in range(0, len(groups), across):
        block = groups[start : start + across]
        lines += [""] * bool(start)
        lines.append(_line("", [_cut(_heading(group), column - 2) for group in block], column))
        for name, row in rows.items():
            texts = [_text(row, group, column - 2) for group in block]
            lines += [_line(name, texts, column)] * any(texts)
    notes = [f"{_heading(group)}: {name_some(group, 8)}" for group in groups if len(group) > 2]
    notes += [f"{_ODD} the odd node out"] * any(cell.odd for cell in cells) + _reasons(cells)
    for note in notes:
        lines += textwrap.wrap(visible(note), max(width, 40), subsequent_indent="  ")
    return lines


def _alike(hosts: Sequence[str], rows: Mapping[str, _Row]) -> list[list[str]]:
    """The largest group first."""
    groups: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for host in hosts:
        marks = ((name, row[host].state) for name, row in rows.items() if host in row)
        # Only the first node has a port to check, which doesn't set it apart.
        groups.setdefault(tuple(mark for mark in marks if mark != ("port", "ok")), []).append(host)
    return sorted(groups.values(), key=len, reverse=True)


def _heading(group: Sequence[str]) -> str:
    return ", ".join(group) if len(group) <= 2 else f"{group[0]} +{len(group) - 1}"


def _text(row: _Row, group: Sequence[str], space: int) -> str:
    cells = [row[host] for host in group if host in row]
    if not cells:
        return ""
    first, values = cells[0], {cell.value for cell in cells}
    shared = {value.partition(" ")[0] for value in values}
    value = first.value if len(values) == 1 else count(len(values), "value")
    if len(values) > 1 and len(shared) == 1:
        value = f"{shared.pop()} …"
    odd = f" {_ODD}" * first.odd
    shown = "unknown" if first.state == "unknown" else value
    return _cut(f"{_MARKS[first.state]} {shown}", space - len(odd)) + odd


def _reasons(cells: Sequence[Cell]) -> list[str]:
    hosts: dict[tuple[str, str], list[str]] = {}
    for cell in cells:
        if cell.state == "unknown":
            hosts.setdefault((cell.name, cell.value), []).append(cell.host)
    return [f"? {name} on {name_some(own)}: {why}" for (name, why), own in hosts.items()]


def _cut(text: str, space: int) -> str:
    text = visible(text)
    return text if len(text) <= space else text[: space - 1] + "…"


def _line(label: str, texts: Sequence[str], column: int) -> str:
    return (label.ljust(_LABEL) + "".join(text.ljust(column) for text in texts)).rstrip()


def explained(finding: Finding, job: Job, width: int) -> list[str]:
    if finding.severity == "info":
        has_passed = finding.kind == "canary-passed"
        glyph = GLYPHS["succeeded" if has_passed else "info"]
        head, shown = visible(finding.summary) + " (unlikely to matter here)" * (not has_passed), []
    else:
        glyph, head = GLYPHS[finding.severity], headline(finding)
        shown = sections(
            finding, finding.fixes[:2], lambda fix: describe_changes(job, apply_fix(job, fix))
        )
    first, *rest = wrapped(head, width - 2)
    return [f"{glyph} {first}", *(f"  {line}" for line in rest), *as_text(shown, width)]


def tally(findings: Sequence[Finding], nodes: int) -> str:
    numbers = {name: sum(f.severity == name for f in findings) for name in ("error", "warning")}
    found = " and ".join(count(number, name) for name, number in numbers.items() if number)
    return f"{count(nodes, 'node')} checked: {found or 'no fault found'}"
