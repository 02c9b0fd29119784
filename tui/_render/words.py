"""Wording that the full screen and the plain output share."""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence
from functools import lru_cache
from math import ceil

from ...launchers._client.time_spent import TimeSpent
from ...launchers._spec import script_lines
from ...launchers._spec.job import Job
from ...launchers._store import records
from ...launchers._store.folder import RunFolder
from ...launchers._store.records import Record
from ...launchers._store.state import AttemptState
from ...probes._findings import Finding, Fix
from ...probes._kinds import kind_of
from ...probes._text import count, name_some, ranges, visible
from .sync_words import code, side_effects

GLYPHS = {
    "starting": "○",
    "queued": "○",
    "connecting": "○",
    "running": "●",
    "connected": "●",
    "waiting": "◐",
    "paused": "◆",
    "stalled": "▲",
    "stopping": "◐",
    "succeeded": "✓",
    "failed": "✗",
    "stopped": "■",
    "preempted": "■",
    "requeued": "○",
    "unknown": "?",
    "unreachable": "?",
    "error": "✗",
    "warning": "▲",
    "info": "i",
}
_DRAIN = {
    "waiting": "waiting for the last attempt's memory on GPU {} to be released",
    "released": "the GPUs' memory is released",
    "held": "memory on GPU {} is still in use; starting anyway",
}


def is_trouble(finding: Finding) -> bool:
    """An error, or a hang that was seen. A check's warning is neither."""
    is_hang = kind_of(finding.kind).urgent and bool(finding.detector)
    return finding.severity == "error" or (is_hang and finding.severity == "warning")


def duration(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d {hour:02}:{minute:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def time_spent(spent: TimeSpent) -> list[str]:
    least = min(1, max(spent.seconds.values()))
    shown = {part: seconds for part, seconds in spent.seconds.items() if seconds >= least > 0}
    parts = ", ".join(f"{part.replace('_', ' ')} {duration(took)}" for part, took in shown.items())
    lost = spent.gpu_hours_lost or 0
    hours = f"{lost:,.0f}" if lost >= 10 else f"{lost:.2f}"
    return [parts or "not started", *[f"{hours} GPU-hours lost"] * (lost >= 0.005)]


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def size(value: float) -> str:
    for unit in ("B", "K", "M", "G"):
        if value < 999.5:
            return f"{value:.1f}{unit}" if value < 9.95 and unit == "G" else f"{value:.0f}{unit}"
        value /= 1024
    return f"{value:.1f}T"


def command_line(words: Sequence[str]) -> str:
    return visible(shlex.join(words).replace("\n", "\\n").replace("\r", "\\r"))


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [visible("  ".join(map(str.ljust, row, widths)).rstrip()) for row in rows]


def gpu_use(gpu: records.Gpu) -> str:
    used = "?" if gpu.memory_used is None else size(gpu.memory_used)
    return f"{'?' if gpu.utilization is None else gpu.utilization}%, {used}"


def rank_state(rank: records.Rank) -> str:
    if rank.saving:
        return "saving"
    if rank.killed:
        return f"{rank.state}: killed"
    if rank.state == "failed":
        return "failed: " + (rank.signal or f"exit {rank.exit_code}")
    return rank.state


def rank_states(state: AttemptState) -> dict[int, tuple[str, str]]:
    """Each rank's state and label on the screen, where only the culprit shows as failed."""
    return _rank_states(state, state.revision)


@lru_cache(1)  # Not worked out for each key: there may be thousands of ranks.
def _rank_states(state: AttemptState, _revision: int) -> dict[int, tuple[str, str]]:
    found = state.findings()
    has_culprit = found and (found[0].ranks or found[0].hosts)
    victims = set(found[0].affected_ranks if has_culprit else ())
    unreachable = set(state.unreachable_hosts())

    def shown(rank: records.Rank) -> tuple[str, str]:
        if rank.state in ("failed", "stopped") and rank.rank in victims:
            return "stopped", "affected"
        if rank.host in unreachable and rank.state not in ("succeeded", "failed", "stopped"):
            return "unreachable", "unreachable"
        return rank.state, rank_state(rank)

    return {rank.rank: shown(rank) for rank in state.ranks()}


def preparation(record: Record) -> str | None:
    """For the events that come before the launch."""
    match record:
        case records.Allocation():
            why = f" ({record.reason})" if record.reason else ""
            is_expected = record.start and record.state == "pending"
            when = f", expected at {record.start}" if is_expected else ""
            return f"Slurm job {record.job_id} is {record.state}{why}{when}"
        case records.GpuChoice(state="waiting"):
            return f"waiting for free GPUs. In the way: {record.reason}"
        case records.GpuChoice(state="shared"):
            return f"the job shares {record.reason}. --wait-for-gpus waits for free ones"
        case records.GpuChoice() if any(record.gpus.values()):
            each = (f"GPU {ranges(own)} on {host}" for host, own in record.gpus.items() if own)
            return f"using {name_some(each)}" + f", and not {record.reason}" * bool(record.reason)
        case records.Sync(files=0):
            return f"{record.host} is up to date{side_effects(record)}"
        case records.Sync():
            amount = f"{size(record.sent)} of {size(record.bytes)}{side_effects(record)}"
            return f"{record.host}: sending {count(record.files, 'file')}, {amount}"
        case records.Code():
            return code(record)
        case records.Drain():
            return f"{record.host}: {_DRAIN[record.state].format(ranges(record.gpus))}"
    return None


def restart_wait(state: AttemptState) -> str | None:
    left = state.folder.wait_left()
    return f"waiting {ceil(left)} s more before the restart" if left else None


def shape(plan: records.Plan, ranks: int | None = None) -> str:
    nodes = count(len(plan.nodes), "node")
    ranks = ranks or plan.world_size  # An sbatch script's are not known beforehand.
    return f"{count(ranks, 'rank')} on " * bool(ranks) + f"{nodes}, {plan.launcher}"


# Fixes that need something typed. Without it, a retry would repeat the mistake.
_TO_TYPE = {
    "choose-python": " --python PATH",
    "correct-command": " --replace-args -- ARG...",
    "correct-path": " --replace-command -- SCRIPT ARG...",
}


def retry_command(state: AttemptState, fix: Fix | None) -> str:
    command = f"ranktop retry {state.folder.run.id}"
    if not fix:
        return command
    if fix.applicable:
        return f"{command} --fix {fix.id}"
    # An sbatch script is edited instead, and a retry reads it again.
    return command if state.folder.job.script else command + _TO_TYPE.get(fix.id, "")


def remembered(record: records.Remembered, run_id: str) -> str:
    worked = f"fixed {record.against} on these nodes in {record.worked_in}"
    how = f"ranktop retry {run_id} --fix {record.id}"
    return f"“{record.fix.title}” {worked}. It is not applied. To apply it: {how}"


def how_to_attach(run: RunFolder) -> str:
    state = "is still stopping" if run.latest().stop_requested() else "keeps running"
    return f"Detached; {run.id} {state}. Watch it again with: ranktop attach {run.id}"


def overridden_variables(job: Job) -> list[str]:
    """Said before an sbatch script waits in the queue for a fix that would do nothing."""
    return [
        f"{line} sets {name} itself, which overrides the value from ranktop. Edit that line"
        for name, line in script_lines.overridden(job).items()
    ]
