"""`ranktop retry`."""

from __future__ import annotations

import sys
from argparse import Namespace

from msgspec.structs import replace

from ....launchers._backends.planner import validate
from ....launchers._client import control
from ....launchers._config.job_options import recovery_fields, refuse_idle_spares
from ....launchers._config.shell_gpus import refuse_ignored_gpus
from ....launchers._config.variables import parse_variables
from ....launchers._retry.edits import Edits
from ....launchers._spec.hosts import parse_hosts
from ....launchers._spec.job import describe_changes
from ....launchers._store import shell_secrets
from ....launchers._store.folder import all_runs
from ....launchers._store.state import AttemptState
from ....launchers._sync.code_record import edits_since
from ....probes._text import name_some, visible
from ..._render.json_output import print_json
from ..._render.words import retry_command
from ..choosing import run_to_act_on
from ..following import follow
from ..own_arguments import hide_from_ps


def retry(options: Namespace) -> int:
    hide_from_ps()
    if not options.run and options.arguments in ((run.id,) for run in all_runs()):
        options.run, options.arguments = options.arguments[0], ()  # As in `retry -- RUN`.
    last = run_to_act_on(options.run).latest()
    fixes = [control.find_fix(last.run, fix_id) for fix_id in dict.fromkeys(options.fix)]
    edits = _edits(options)
    request = control.request_after(last, fixes, edits)
    settings = recovery_fields(vars(options), request.job.hosts)
    if options.no_check:
        settings["check"] = False
    request = replace(request, job=replace(request.job, **settings), force=options.force)
    validate(request.job)
    refuse_ignored_gpus(request.job, last.run.info.environment or {})
    if "spares" in settings:
        refuse_idle_spares(request.job)
    if lacking := shell_secrets.lacking(last, request.job):
        told = f"this shell lacks {name_some(lacking)}, which the launch had and did not keep"
        print(visible(f"ranktop: {told}"), file=sys.stderr)
    changes = describe_changes(last.job, request.job) + edits_since(last, request.job)
    if options.dry_run and options.json:
        print_json({"type": "retry", "run": last.run.id, "changes": changes})
    elif options.dry_run:
        print("\n".join(map(visible, changes or ["nothing changes"])))
    if options.dry_run:
        return 0
    state = AttemptState.load(last)
    offered = next((fix for fix in state.fixes() if fix["applicable"]), None)
    if offered and not changes and not fixes:
        advice = retry_command(state, offered)
        print(f"ranktop: retrying unchanged. To apply the fix instead: {advice}", file=sys.stderr)
    return follow(control.submit(last, request), options, ours=True)


def _edits(options: Namespace) -> Edits:
    without = parse_hosts(",".join(options.without)) if options.without else ()
    return Edits(
        env=parse_variables([*options.env, *(f"-{name}" for name in options.unset)]),
        launcher=options.launcher,
        nproc_per_node=options.nproc_per_node,
        hosts=parse_hosts(",".join(options.hosts)) if options.hosts else None,
        without=tuple(host.name for host in without),
        arguments=(*options.retry_args, *options.arguments),
    )
