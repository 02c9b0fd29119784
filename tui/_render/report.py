"""A run as one Markdown file, for a bug report or a cluster's admin."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.metadata import version

from ...launchers._client import comparison, time_spent
from ...launchers._store import records, requests
from ...launchers._store.folder import AttemptFolder
from ...launchers._store.state import AttemptState
from ...probes._findings import Finding
from ...probes._text import name_some, ranges, visible
from . import canary_words, words
from .finding import sections
from .outdated import missing_output
from .secrets import masker_for
from .side_by_side import code

_LOG_LINES = 40
_LOG_BYTES = 64 << 10
_MOST_LOGS = 3
_MOST_ROWS = 64
_MOST_STACK_LINES = 300
_LONGEST_LINE = 1000


class _Page:
    """All text goes in as code or escaped, so that no log or name can add markup or a link."""

    def __init__(self, mask: Callable[[str], str]) -> None:
        self._mask = mask
        self.blocks: list[str] = []

    def _escaped(self, text: object) -> str:
        line = self._mask(" ".join(map(visible, str(text).split("\n"))))
        line = re.sub(r"[\\`*\[\]<>|~$&!]|(?<![^\W_])_|_(?![^\W_])|^[#+-]", r"\\\g<0>", line)
        # Otherwise a bug tracker would link an address, a user or an issue.
        return re.sub(r"\S*(?:://|www\.|@|#\d)\S*", lambda m: _as_code(m[0]), line)

    def heading(self, level: int, text: str) -> None:
        self.blocks.append(f"{'#' * level} {self._escaped(text)}")

    def paragraph(self, text: str, label: str = "") -> None:
        self.blocks.append(f"**{label}** " * bool(label) + self._escaped(text))

    def table(self, head: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        lines = [head, ["---"] * len(head), *(map(self._escaped, row) for row in rows[:_MOST_ROWS])]
        self.blocks.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
        if len(rows) > _MOST_ROWS:
            self.paragraph(f"And {len(rows) - _MOST_ROWS} more.")

    def code(self, lines: Iterable[str]) -> None:
        masked = self._mask("\n".join(map(visible, lines))).split("\n")
        text = "\n".join(line[:_LONGEST_LINE] for line in masked)
        fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
        self.blocks.append(f"{fence}text\n{text}\n{fence}")


def _as_code(escaped: str) -> str:
    bare = re.sub(r"\\(.)", r"\1", escaped).replace("`", "'")
    return "`" + bare.replace("|", "\\|") + "`"


def report(states: Sequence[AttemptState], shown: AttemptState) -> str:
    """It has `shown` in full, and all the attempts in a table."""
    page = _Page(masker_for(shown.folder.run))
    _overview(page, shown)
    findings = [finding for finding in shown.findings() if not finding.caused_by]
    cause = shown.end.cause if shown.end else None
    for finding in findings[:_MOST_ROWS]:
        is_cause = cause and cause.id == finding.id
        _finding(page, finding, "Cause" if is_cause else finding.severity.capitalize())
    if stacks := shown.folder.saved_stacks():
        page.heading(2, "Stacks in the latest hang")
        page.code(stacks[:_MOST_STACK_LINES])
    if ras := requests.last_ras_report(shown.folder):
        page.heading(2, f"NCCL's RAS report, from {ras.path.name} in the attempt's folder")
        page.code(ras.lines()[:_MOST_STACK_LINES])
    _logs(page, shown, findings)
    _placement(page, shown)
    _versions(page, shown)
    _variables(page, shown)
    _attempts(page, states)
    if trials := [record for record in shown.all(records.Canary) if record.trial]:
        page.heading(2, "Canary")
        page.code(canary_words.trial_line(trial, time.time()) for trial in trials)
    page.paragraph(
        f"Written by ranktop {version('ranktop')}. The secrets that it knows of are shown as ***."
    )
    return "\n\n".join(page.blocks) + "\n"


def _overview(page: _Page, state: AttemptState) -> None:
    began, plan = state.start, state.plan
    page.heading(1, f"{state.folder.run.id}, attempt {state.folder.number}: {state.shown_phase}")
    started = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(began.time if began else None))
    facts = [f"Started {started}, and ran for {words.duration(state.elapsed(time.time()))}."]
    facts += [f"{words.shape(plan, state.world_size)}."] if plan else ["No rank was started."]
    for held in state.all(records.Allocation)[-1:]:
        facts.append(f"Slurm job {held.job_id}." if state.end else f"{words.preparation(held)}.")
    if began and began.edited:
        facts.append(f"Its code: {code(state)}.")
    elif began and (git := began.git):
        facts.append(f"Commit {git.commit[:12]}{', with uncommitted changes' * git.dirty}.")
    page.paragraph(" ".join(facts))
    page.code([words.command_line(state.folder.job.command)])


def _finding(page: _Page, finding: Finding, label: str) -> None:
    page.heading(2, f"{label}: {finding.kind} ({finding.confidence})")
    page.paragraph(finding.summary)
    for section in sections(finding, finding.fixes):
        if section.is_quoted:
            page.code(section.lines)
        else:
            page.paragraph("; ".join(section.lines), f"{section.label}:")


def _logs(page: _Page, state: AttemptState, findings: Sequence[Finding]) -> None:
    at_fault, affected = (findings[0].ranks, findings[0].affected_ranks) if findings else ((), ())
    known = [rank.rank for rank in state.all(records.Rank)]
    ranks = [*at_fault[: _MOST_LOGS - 1], *affected[:1], *known[:1]]
    sources: list[tuple[str, int | None, int]] = [
        (f"rank {r}", r, 0) for r in list(dict.fromkeys(ranks))[:_MOST_LOGS]
    ]
    if not at_fault and state.folder.job.hosts:
        sources.append((f"the launcher on {state.folder.job.hosts[0].name}", None, 0))
    for name, rank, node in sources:
        if lines := _last_lines(state.folder, rank, node):
            page.heading(2, f"Last lines of {name}")
            if rank is not None and (gap := missing_output(state, rank)):
                page.paragraph(f"Its log has a {gap}.")
            page.code(lines)


def _last_lines(folder: AttemptFolder, rank: int | None, node: int) -> list[str]:
    with suppress(OSError), open(folder.log(rank, node), "rb") as log:
        start = log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        text = log.read(_LOG_BYTES).decode("utf-8", "replace").rstrip("\n")
        # The cut may fall inside a secret, which would then not be recognised.
        whole = re.sub(r"^[^\r\n]*[\r\n]?", "", text) if start else text
        return whole.split("\n")[-_LOG_LINES:] if whole else []
    return []


def _placement(page: _Page, state: AttemptState) -> None:
    alike: dict[tuple[str, str, str], list[int]] = {}
    gpus = {(gpu.host, gpu.index): gpu for gpu in state.all(records.Gpu)}
    for rank in state.all(records.Rank):
        load = state.last_load(rank.rank)
        held = (gpus.get((rank.host, index)) for index in (load.gpus if load else ()))
        devices = "; ".join(f"{g.index}: {g.name or ''} {g.uuid}" for g in held if g)
        key = (rank.host, devices or "none seen", words.rank_state(rank))
        alike.setdefault(key, []).append(rank.rank)
    if alike:
        page.heading(2, "Placement")
        rows = [(ranges(ranks), *key) for key, ranks in alike.items()]
        if len(rows) > _MOST_ROWS:  # Ranks that failed or stalled must not be cut.
            rows.sort(key=lambda row: row[-1] in ("stopped", "succeeded", "running", "waiting"))
        page.table(("Ranks", "Host", "GPUs", "State"), rows)


def _versions(page: _Page, state: AttemptState) -> None:
    alike: dict[tuple[str, ...], list[str]] = {}
    for node in state.all(records.Versions):
        found = (node.torch, node.cuda, node.nccl, node.driver, node.python)
        versions = tuple("none found" if each is None else each or "not checked" for each in found)
        alike.setdefault(versions, []).append(node.host)
    if alike:
        page.heading(2, "Versions")
        rows = [(name_some(sorted(hosts), most=8), *row) for row, hosts in alike.items()]
        page.table(("Hosts", "torch", "CUDA", "NCCL", "Driver", "Python"), rows)


def _variables(page: _Page, state: AttemptState) -> None:
    hosts: dict[str, list[str]] = {}
    nodes = state.plan.nodes if state.plan else ()
    for node in nodes:
        for name, value in node.env.items():
            if not name.startswith("RANKTOP_"):
                setting = f"unset {name}" if value is None else f"{name}={value}"
                hosts.setdefault(setting, []).append(node.host)
    if hosts:
        page.heading(2, "Variables")
        page.code(
            setting + ("" if len(names) == len(nodes) else f"  # on {name_some(names)}")
            for setting, names in sorted(hosts.items())
        )


def _attempts(page: _Page, states: Sequence[AttemptState]) -> None:
    rows = []
    for state in states[-_MOST_ROWS:]:
        facts = comparison.summary(state)
        outcome = f"{state.shown_phase}, {words.duration(facts.elapsed)}"
        cause = facts.cause.summary if facts.cause else ""
        number = f"{state.folder.number} ({facts.by})"
        rows.append((number, "; ".join(facts.changes), outcome, facts.step or "", cause))
    page.heading(2, "Attempts")
    page.table(("Attempt", "Changed", "Outcome", "Got to", "Cause"), rows)
    page.paragraph("; ".join(words.time_spent(time_spent.total(states))) + ".", "Time:")
