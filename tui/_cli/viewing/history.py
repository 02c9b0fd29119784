"""The commands that show what happened earlier: attempts, their code, and fixes."""

from __future__ import annotations

import shutil
import sys
import time
from argparse import Namespace

import msgspec

from ....launchers._client import comparison, control, time_spent
from ....launchers._client.control import find_run
from ....launchers._config import save_fix
from ....launchers._errors import UserError
from ....launchers._retry import known_fixes
from ....launchers._store.state import AttemptState
from ....probes._text import count, name_some, visible
from ..._render.json_output import print_json
from ..._render.side_by_side import code, side_by_side
from ..choosing import chosen_attempt


def attempts(options: Namespace) -> int:
    states = [AttemptState.load(attempt) for attempt in find_run(options.run).attempts()]
    if options.json:
        for state, spent in zip(states, time_spent.of_each(states), strict=True):
            print_json(comparison.summary(state).to_json() | spent.to_json(), state)
    else:
        print("\n".join(side_by_side(states, shutil.get_terminal_size((120, 24)).columns)))
        if kept := [state.folder for state in states if comparison.uncommitted_diff(state)]:
            command = f"ranktop diff {kept[-1].run.id} --attempt {kept[-1].number}"
            print(f"\nTo see the uncommitted changes: {command}")
    return 0


def diff(options: Namespace) -> int:
    state = AttemptState.load(chosen_attempt(options))
    lines = comparison.diff_lines(state)
    about = f"{state.folder.run.id}, attempt {state.folder.number}: {code(state)}"
    if not lines and state.start and state.start.git and state.start.git.dirty:
        about += ", of which no diff was kept"
    print(f"ranktop: {about}", file=sys.stderr)
    # A pipe gets the bytes as they are, for git apply.
    for line in map(visible, lines) if sys.stdout.isatty() else lines:
        sys.stdout.buffer.write(line.encode("utf-8", "surrogateescape") + b"\n")
    return 0


def fixes(options: Namespace) -> int:
    if options.forget:
        return _forget(options.forget)
    if not options.export and not options.save:
        return _list(options)
    last = find_run(options.run).latest()
    chosen = [control.find_fix(last.run, id) for id in options.fix]
    chosen = chosen or [a.fix for a in last.request.fixes if a.fix.class_ != "diagnostic"]
    if not chosen:
        raise UserError(f"{last.run.id} has no fix applied. Name one that it offers with --fix")
    if options.export:
        lines = save_fix.export_lines(last, chosen)
    else:
        lines = save_fix.save(last.job, chosen)
    print("\n".join(map(visible, lines)))
    return 0


def _list(options: Namespace) -> int:
    known = known_fixes.load()
    if options.run:
        job = find_run(options.run).latest().job
        known = [memory for memory in known if memory.suits(job)]
    for memory in known:
        if options.json:
            fields = {"id": memory.fix.id, "against": memory.against, "worked_in": memory.run}
            fix = msgspec.to_builtins(memory.fix)
            print_json({"type": "remembered", **fields, "hosts": memory.hosts, "fix": fix})
        else:
            day = time.strftime("%b %d", time.localtime(memory.time))
            print(visible(f"{memory.fix.id}: {memory.fix.title} [{memory.fix.class_}]"))
            where = f"on {name_some(memory.hosts)} in {memory.run}, {day}"
            print(visible(f"  fixed {memory.against} {where}"))
    if not known and not options.json:
        print("No fix is remembered yet. ranktop remembers a fix when a retry with it works.")
    return 0


def _forget(fix_id: str) -> int:
    forgotten = sum(memory.fix.id == fix_id for memory in known_fixes.load())
    if not forgotten:
        raise UserError(f"no fix {fix_id!r} is remembered. `ranktop fixes` lists them")
    known_fixes.change(lambda known: [memory for memory in known if memory.fix.id != fix_id])
    print(f"Forgot {fix_id}, for {count(forgotten, 'set')} of nodes")
    return 0
