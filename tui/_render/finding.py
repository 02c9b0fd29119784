"""The one layout of a finding: labelled sections, for the terminal, the screen and Markdown."""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...probes._findings import Evidence, Finding, Fix
from ...probes._text import name_ranks, name_some, visible, visible_lines

_LABEL_WIDTH = 12
Steps = Callable[[Fix], list[str]]  # What a fix changes, or how to apply it.


class Section(NamedTuple):
    label: str
    lines: Sequence[str]
    is_quoted: bool = False  # From a log or a stack, so it is never wrapped.


def headline(finding: Finding) -> str:
    """`explain` reads the part in brackets back from saved output."""
    doubt = "" if finding.confidence == "certain" else f", {finding.confidence}"
    return visible(f"{finding.summary} [{finding.kind}{doubt}]")


def shell_steps(fix: Fix) -> list[str]:
    """For a job that ranktop did not start, and so can't retry."""
    hosts: dict[str, list[str]] = {}
    for host, variables in (fix.env or {}).items():
        for name, value in variables.items():
            line = f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
            hosts.setdefault(line, []).append(host)
    return [line if "*" in on else f"{line}  # on {name_some(on)}" for line, on in hosts.items()]


def sections(
    finding: Finding, fixes: Iterable[Fix], steps: Steps = shell_steps, with_files: bool = False
) -> list[Section]:
    """What stands below the headline."""
    affected = [name_ranks(finding.affected_ranks)] if finding.affected_ranks else []
    evidence = [line for item in finding.evidence for line in _evidence_lines(item, with_files)]
    found = [Section("Affected", affected), Section("Evidence", evidence, is_quoted=True)]
    return [section for section in (*found, *fix_sections(fixes, steps)) if section.lines]


def fix_sections(fixes: Iterable[Fix], steps: Steps = shell_steps) -> Iterator[Section]:
    for position, fix in enumerate(fixes):
        if fix.instructions:
            lines = [f"{fix.title}. {fix.instructions}"]
        else:
            proof = ", proven on these nodes" * fix.proven
            lines = [f"{fix.title} [{fix.class_}{proof}]", *steps(fix), f"cost: {fix.cost}"]
        yield Section("Or" if position else "Fix", lines)


def place_in_log(item: Evidence, with_file: bool) -> str:
    if item.line is None:
        return ""
    return f"{item.file}:{item.line}" if with_file else f"line {item.line}"


def _evidence_lines(item: Evidence, with_file: bool) -> list[str]:
    who = item.host if item.rank is None else f"rank {item.rank}"
    lines = visible_lines(item.text).split("\n")
    if place := place_in_log(item, with_file):
        heading = f"{place}, {who}" if who else place
    elif who and lines[1:]:
        heading = f"{who}, {item.source}"
    else:
        return [f"{who}: {lines[0]}"] if who else lines
    return [f"{heading}:", *(f"  {line}" for line in lines)]


def as_text(shown: Iterable[Section], width: int | None = None) -> list[str]:
    """With a width, our own sentences are wrapped to it."""
    text: list[str] = []
    for label, lines, is_quoted in shown:
        rows = list(map(visible, lines))
        if width and not is_quoted:
            rows = [part for row in rows for part in wrapped(row, width - _LABEL_WIDTH)]
        heads = [f"  {label}:", *[""] * len(rows)]
        text += (f"{head:<{_LABEL_WIDTH}}{row}" for head, row in zip(heads, rows, strict=False))
    return text


def wrapped(line: str, width: int) -> list[str]:
    return textwrap.wrap(line, max(width, 28), break_long_words=False, break_on_hyphens=False)
