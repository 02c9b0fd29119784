"""The commands that follow a run: run and attach."""

from __future__ import annotations

import sys
from argparse import Namespace

from ....launchers._client import control
from ....launchers._config.shell_gpus import refuse_ignored_gpus
from ....launchers._errors import UserError
from ....launchers._spec.job import Job, apply_fix
from ....launchers._store.folder import Applied, find_run
from ....probes._node.system import logout
from ..._render.json_output import print_json
from ..._render.plain_output import plan_lines
from ..._render.sync_words import print_preview
from ..._render.words import command_line
from ..following import follow
from ..terminal import ask


def run(options: Namespace) -> int:
    # Imported here, because `attach` needs none of it and must paint quickly.
    from ....launchers._backends.planner import needs_facts
    from ....launchers._config import trust
    from ..loading import job_from, require_trust

    try:
        job, fixes = _with_remembered(job_from(options), options.fix)
        refuse_ignored_gpus(job)
        if not options.dry_run:
            _warn_of_logout(job)
            trust.agree_to_all()
            return follow(control.start(job, fixes), options, ours=True)
    except UserError:
        from ..choosing import note_refusal

        if not options.dry_run:
            note_refusal()
        raise
    from ....launchers._preflight.preview import preview
    from ..._render.secrets import salloc_line

    if job.sync or needs_facts(job):  # Any other preview is a safe way to read someone else's job.
        require_trust(options)
    plan = preview(job, ask, print_json if options.json else print_preview).to_event()
    if options.json:
        print_json({"type": "plan", **plan})
    else:
        if job.slurm and not job.slurm.borrowed:
            print(command_line(salloc_line(job)))
        print("\n".join(plan_lines(plan)))
    return 0


def _warn_of_logout(job: Job) -> None:
    """The checks say it of the nodes."""
    if (logout.danger() or {}).get("kills"):
        is_held_here = job.slurm or not all(map(job.uses_ssh, job.hosts))
        loss = "That ends the job" if is_held_here else "Nothing then watches or restarts the job"
        print(
            "ranktop: systemd ends your processes on this machine when you log out "
            f"(KillUserProcesses). {loss}. To prevent it, first run: loginctl enable-linger",
            file=sys.stderr,
        )


def _with_remembered(job: Job, ids: list[str]) -> tuple[Job, tuple[Applied, ...]]:
    from ....launchers._retry import known_fixes

    suiting = [memory for memory in (known_fixes.load() if ids else ()) if memory.suits(job)]
    applied = []
    for fix_id in dict.fromkeys(ids):
        memory = next((memory for memory in suiting if memory.fix.id == fix_id), None)
        if not memory:
            problem = f"no fix {fix_id!r} has worked on these nodes"
            raise UserError(f"{problem}. `ranktop fixes` lists those that are remembered")
        job = apply_fix(job, memory.fix)
        applied.append(Applied(memory.fix, memory.against))
    return job, tuple(applied)


def attach(options: Namespace) -> int:
    return follow(find_run(options.run).latest(), options, ours=False)
