"""The commands that follow a run: run, retry and attach."""

from __future__ import annotations

import sys
from argparse import Namespace

from ...launchers._job import salloc_arguments
from ...launchers._runs import control
from ...launchers._runs.folder import find_run
from ...launchers._runs.state import AttemptState
from .._words import command_line, retry_command
from .asking import run_to_act_on
from .following import follow
from .job_options import job_from
from .json_output import print_json
from .plain_output import plan_lines
from .terminal import ask


def run(options: Namespace) -> int:
    job = job_from(options)
    if not options.dry_run:
        return follow(control.start(job), options, ours=True)
    from ...launchers._runs.preview import preview

    plan = preview(job, ask).to_event()
    if options.json:
        print_json({"type": "plan", **plan})
    else:
        if job.slurm and not job.slurm.borrowed:
            print(command_line(["salloc", *salloc_arguments(job, "RUN")]))
        print("\n".join(plan_lines(plan)))
    return 0


def retry(options: Namespace) -> int:
    last = run_to_act_on(options.run).latest()
    fix = control.find_fix(last.run, options.fix) if options.fix else None
    state = AttemptState.load(last)
    offered = next((fix for fix in state.fixes() if fix["applicable"]), None)
    if offered and not fix:
        advice = retry_command(state, offered)
        print(f"ranktop: retrying unchanged. To apply the fix instead: {advice}", file=sys.stderr)
    return follow(control.retry(last, fix, options.force), options, ours=True)


def attach(options: Namespace) -> int:
    return follow(find_run(options.run).latest(), options, ours=False)
