"""`ranktop status`."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from msgspec import to_builtins

from ....launchers._client import comparison, control, time_spent
from ....launchers._progress.attempts import progress_of
from ....launchers._progress.words import in_a_line
from ....launchers._store import records
from ....launchers._store.folder import AttemptFolder
from ....launchers._store.records import Record
from ....launchers._store.requests import last_ras_report
from ....launchers._store.state import LIVE, AttemptState
from ....probes._text import name_some, visible
from ..._render import outdated, words
from ..._render.json_output import print_json
from ..._render.plain_output import explanation, verdict
from ..._render.side_by_side import code
from ..._render.sync_words import own_folders
from ..choosing import chosen_attempt


def summary(state: AttemptState) -> dict[str, Any]:
    return own_facts(state) | time_spent.up_to(state).to_json()


def own_facts(state: AttemptState) -> dict[str, Any]:
    start, plan, cause = state.start, state.plan, state.end.cause if state.end else None
    if not start and state.folder.request.wait:  # It will begin as the last attempt did.
        start = AttemptState.load(AttemptFolder(state.folder.run, state.folder.number - 1)).start
    start = start or records.Run(None, (), (), None, None, ())
    return {
        "type": "summary",
        "state": state.phase,
        "interrupted": state.interrupted,
        "started": start.time if state.start else None,
        "ended": state.end.time if state.end else None,
        "elapsed": round(state.elapsed(time.time()), 3),
        "name": start.name,
        "git": to_builtins(start.git),
        "edited": start.edited,
        "diff": str(diff) if (diff := comparison.uncommitted_diff(state)) else None,
        "hosts": [node.host for node in plan.nodes] if plan else start.hosts,
        "world_size": state.world_size,
        "command": start.command,
        "array_index": batch.array_index if (batch := state.folder.job.batch) else None,
        "cwd": plan.nodes[0].cwd if plan and plan.nodes else state.folder.job.cwd,
        "launched_from": state.folder.job.source,
        "logs": str(state.folder.path),
        **progress_of(state).to_json(),
        "cause": cause and records.finding_json(cause),
        "ras_report": str(ras.path) if (ras := last_ras_report(state.folder)) else None,
        "out_of_date": None if state.end else outdated.trouble(state),
        "backlog": {late.host: late.seconds for late in state.backlogs()},
        "stale": {host: state.old_since(host) for host in state.hosts_with_old_readings()},
    }


def _present_gpus(state: AttemptState) -> list[records.Gpu]:
    """Leaves out the nodes that are unreachable, or whose readings are old."""
    gpus, unreachable = state.all(records.Gpu), state.unreachable_hosts()
    return [gpu for gpu in gpus if gpu.host not in unreachable and not state.old_since(gpu.host)]


def status(options: Namespace) -> int:
    state = control.present_state(chosen_attempt(options))
    if trouble := outdated.trouble(state):
        print(f"ranktop: this is out of date, because {trouble}", file=sys.stderr)
    if options.json:
        present: list[Record] = [*state.all(records.Node), *state.all(records.Rank)]
        present += _present_gpus(state) + state.findings()
        present += (each for each in state.all(records.FindingRecord) if each.status != "open")
        print_json(summary(state), state)
        for record in present:
            print_json(record, state)
        return 0
    took = words.duration(state.elapsed(time.time()))
    print(f"{state.folder.run.id}, attempt {state.folder.number}: {state.shown_phase}, {took}")
    if waiting := words.restart_wait(state):
        print(f"{waiting}; `ranktop retry` starts at once, and `ranktop stop` cancels it")
    print(*words.table(list(_particulars(state))), sep="\n")
    if state.start and (state.start.git or state.start.edited):
        print(visible(code(state)))
    if state.start and state.start.folders:
        print(visible(f"its output is in {own_folders(state.start.folders)}"))
    waits: list[Record] = [*state.all(records.Allocation)[-1:]]
    if state.end and state.folder.job.batch:  # Its job has ended with it.
        waits.clear()
    waits += state.all(records.GpuChoice) if state.phase == "queued" else ()
    for wait in waits:
        print(visible(words.preparation(wait) or ""))
    if backlog := outdated.backlog(state):
        print(visible(backlog))
    for node in state.all(records.Node):
        if node.state != "connected":
            print(visible(f"{node.host} is {node.state}: {node.reason or 'logging in'}"))
    if ranks := state.ranks():
        head = ("RANK", "HOST", "PID", "STATE", "GPU", "SINCE")
        print(*words.table([head, *_rank_rows(ranks, state)]), sep="\n")
    if state.end:
        print("\n" + "\n".join(verdict(state)))
    for finding in () if state.end else state.findings():
        if not finding.caused_by:
            print(f"\n{finding.severity}, as of {words.moment(finding.time)}")
            print("\n".join(explanation(finding, state)))
    if state.folder.stacks.exists() and not state.end:
        print(visible(f"\nAll stacks in the latest hang: {state.folder.stacks}"))
    if ras := last_ras_report(state.folder):
        print("\n" + visible(f"NCCL's latest RAS report: {ras.path}"))
    return 0


def _particulars(state: AttemptState) -> Iterator[tuple[str, str]]:
    attempt, facts, stopping = state.folder, own_facts(state), state.get(records.Stopping)
    if progress := in_a_line(progress_of(state)):
        yield "Progress:", progress
    if attempt.number > 1:
        yield "Launched:", f"{words.moment(attempt.run.info.created)}, as attempt 1"
    if state.start:
        yield "Started:", words.moment(state.start.time)
    if stopping:
        why = "after a failure" if stopping.reason == "failure" else "on request"
        why = "because of a hang" if stopping.on_stall else why
        yield "Stopped:" if state.end else "Stopping:", f"{words.moment(stopping.time)}, {why}"
    if state.end:
        yield "Ended:", words.moment(state.end.time)
    yield "Time:", "; ".join(words.time_spent(time_spent.up_to(state)))
    if facts["command"]:
        yield "Command:", words.command_line(facts["command"])
    hosts_by_folder: dict[str, list[str]] = {}
    for node in state.plan.nodes if state.plan else ():
        hosts_by_folder.setdefault(node.cwd, []).append(node.host)
    folders = [f"{path} on {name_some(hosts)}" for path, hosts in hosts_by_folder.items()]
    yield "Folder:", name_some(folders) or facts["cwd"]
    if facts["launched_from"] not in (None, *hosts_by_folder, facts["cwd"]):
        yield "From:", facts["launched_from"]
    if facts["diff"]:
        yield "Diff:", facts["diff"]
    for log in attempt.setup_logs()[:1]:
        yield "Setup:", str(log)
    if printed := state.all(records.Output):
        yield "Last line:", words.moment(max(output.time for output in printed))
    numbers = [rank.rank for rank in state.ranks()]
    others = f" (to rank-{numbers[-1]}.log)" if len(numbers) > 1 else ""
    yield "Logs:", f"{attempt.log(numbers[0], 0)}{others}" if numbers else str(attempt.path)


def _rank_rows(ranks: list[records.Rank], state: AttemptState) -> Iterator[tuple[str, ...]]:
    held: dict[int, list[str]] = {}
    for gpu in _present_gpus(state):
        for number in gpu.ranks or ():
            held.setdefault(number, []).append(f"{gpu.index}: {words.gpu_use(gpu)}")
    unreachable = {*state.unreachable_hosts(), *state.hosts_with_old_readings()}
    for rank in ranks:
        is_old = rank.host in unreachable and rank.state in LIVE
        label = words.rank_state(rank) + ", when last heard" * is_old
        gpus = "; ".join(held.get(rank.rank, [outdated.old_readings(state, rank.host) or "-"]))
        yield (
            str(rank.rank),
            rank.host,
            str(rank.pid or "-"),
            label,
            gpus,
            words.moment(rank.time),
        )
