"""The commands that answer and return: ls, status and logs."""

from __future__ import annotations

import os
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Iterator

from ....launchers._client import control
from ....launchers._client.events import Feed
from ....launchers._errors import UserError
from ....launchers._store.folder import AttemptFolder, all_runs, find_run
from ....launchers._store.state import LIVE, AttemptState, Record
from ....probes._text import count, name_some, visible
from ..._render import outdated, words
from ..._render.json_output import print_json
from ..._render.plain_output import explanation, prefixed, verdict
from ..._render.sync_words import own_folders
from ..choosing import latest_states


def chosen_attempt(options: Namespace) -> AttemptFolder:
    run = find_run(options.run)
    if options.attempt is None:
        return run.latest()
    attempts = run.attempts()
    if not 1 <= options.attempt <= len(attempts):
        raise UserError(f"{run.id} has {count(len(attempts), 'attempt')}, counted from 1")
    return AttemptFolder(run, options.attempt)


def _summary(state: AttemptState) -> Record:
    began, plan = state.get("run") or {}, state.get("plan") or {}
    if not began and state.folder.request.wait:  # It has yet to begin, as the last one did.
        last = AttemptState.load(AttemptFolder(state.folder.run, state.folder.number - 1))
        began = {**(last.get("run") or {}), "time": None}
    return {
        "type": "summary",
        "state": state.phase,
        "started": began.get("time"),
        "elapsed": round(state.elapsed(time.time()), 3),
        "name": began.get("name"),
        "git": began.get("git"),
        "hosts": [node["host"] for node in plan["nodes"]] if plan else began.get("hosts", []),
        "world_size": plan.get("world_size"),
        "command": began.get("command", []),
        "cause": state.end and state.end["cause"],
        "out_of_date": None if state.end else outdated.trouble(state),
        "stale": {host: state.old_since(host) for host in state.hosts_with_old_readings()},
    }


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(visible("  ".join(map(str.ljust, row, widths)).rstrip()))


def _state_in_brief(state: AttemptState) -> str:
    notes = [finding["kind"] for finding in state.findings() if finding["severity"] != "info"]
    if not state.end:
        away = state.unreachable_hosts()
        notes += [f"{name_some(away, most=1)} out of reach"] if away else []
        notes += filter(None, [words.restart_wait(state)])
        old = state.hosts_with_old_readings()
        notes += [f"old readings of {name_some(old, most=1)}"] if old else []
        notes = ["out of date"] if outdated.silent_supervisor(state) else notes
        notes = ["disk full here"] if state.folder.run.trouble() else notes
    return state.phase + (f" ({notes[0]})" if notes else "")


def _present_gpus(state: AttemptState) -> list[Record]:
    """What a node said before it went out of reach, or fell silent, is no reading."""
    away = state.unreachable_hosts()
    return [g for g in state.all("gpu") if g["host"] not in away and not state.old_since(g["host"])]


def ls(options: Namespace) -> int:
    rows: list[tuple[str, ...]] = []
    for state in latest_states(all_runs(), patience=2):
        run = _summary(state)
        if options.json:
            print_json(run, state)
            continue
        rows.append(
            (
                state.folder.run.id,
                _state_in_brief(state),
                str(state.folder.number),
                time.strftime("%b %d %H:%M", time.localtime(run["started"])),
                words.duration(run["elapsed"]),
                str(run["world_size"] or "-"),
                name_some(run["hosts"], most=2),
                words.command_line(run["command"])[:60],
            )
        )
    if rows:
        _print_table(
            [("RUN", "STATE", "TRY", "STARTED", "TIME", "RANKS", "HOSTS", "COMMAND"), *rows]
        )
    elif not options.json:
        print("No runs yet. Start one with `ranktop run`, or try `ranktop demo`.")
    return 0


def status(options: Namespace) -> int:
    state = control.present_state(chosen_attempt(options))
    if trouble := outdated.trouble(state):
        print(f"ranktop: this is out of date, for {trouble}", file=sys.stderr)
    if options.json:
        present = (*state.all("node"), *state.all("rank"), *_present_gpus(state))
        resolved = (finding for finding in state.all("finding") if finding["status"] != "open")
        for record in (_summary(state), *present, *state.findings(), *resolved):
            print_json(record, state)
        return 0
    took = words.duration(state.elapsed(time.time()))
    print(f"{state.folder.run.id}, attempt {state.folder.number}: {state.phase}, {took}")
    if waiting := words.restart_wait(state):
        print(f"{waiting}; `ranktop retry` starts at once, and `ranktop stop` calls it off")
    if git := (state.get("run") or {}).get("git"):
        print(visible(f"commit {git['commit'][:12]}" + ", with uncommitted changes" * git["dirty"]))
    if "folders" in (began := state.get("run") or {}):
        print(visible(f"its output is in {own_folders(began)}"))
    for allocation in state.all("allocation")[-1:]:
        print(visible(words.allocation(allocation)))
    for node in state.all("node"):
        if node["state"] != "connected":
            print(visible(f"{node['host']} is {node['state']}: {node.get('reason', 'logging in')}"))
    if ranks := sorted(state.all("rank"), key=lambda rank: rank["rank"]):
        _print_table([("RANK", "HOST", "PID", "STATE", "GPU"), *_rank_rows(ranks, state)])
    if state.end:
        print("\n" + "\n".join(verdict(state)))
    for finding in () if state.end else state.findings():
        if not finding["caused_by"]:
            print(f"\n{finding['severity']}\n" + "\n".join(explanation(finding, state)))
    if state.folder.stacks.exists() and not state.end:
        print(visible(f"\nAll stacks in the latest hang: {state.folder.stacks}"))
    return 0


def _rank_rows(ranks: list[Record], state: AttemptState) -> Iterator[tuple[str, ...]]:
    held: dict[int, list[str]] = {}
    for gpu in _present_gpus(state):
        busy = "?" if gpu["utilization"] is None else gpu["utilization"]
        used = "?" if gpu["memory_used"] is None else words.size(gpu["memory_used"])
        for number in gpu["ranks"] or ():
            held.setdefault(number, []).append(f"{gpu['index']}: {busy}%, {used}")
    away = {*state.unreachable_hosts(), *state.hosts_with_old_readings()}
    for rank in ranks:
        is_unheard = rank["host"] in away and rank["state"] in LIVE
        told = words.rank_state(rank) + ", when last heard" * is_unheard
        gpus = "; ".join(
            held.get(rank["rank"], [outdated.old_readings(state, rank["host"]) or "-"])
        )
        yield (str(rank["rank"]), rank["host"], str(rank["pid"] or "-"), told, gpus)


def logs(options: Namespace) -> int:
    attempt = chosen_attempt(options)
    state = control.present_state(attempt)
    if options.rank is None:
        feed = Feed(attempt)
        for record in feed.read_new():
            if record["type"] == "output":
                sys.stdout.write(prefixed(record, feed.lines(record)))
            elif record["type"] == "gap":
                print(visible(f"ranktop: {outdated.gap(record)}"))
        return 0
    if not state.get("rank", options.rank):
        ranks = count(len(state.all("rank")), "rank")
        raise UserError(f"{attempt.run.id} has no rank {options.rank}: it has {ranks}, from 0")
    if missing := outdated.missing_output(state, options.rank):
        print(f"ranktop: rank {options.rank}'s log has a {missing}", file=sys.stderr)
    path = attempt.log(options.rank, 0)
    if os.path.exists(path):
        with open(path, "rb") as log:
            shutil.copyfileobj(log, sys.stdout.buffer)
    return 0
