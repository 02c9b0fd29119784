"""`ranktop rm` and `ranktop trim`."""

from __future__ import annotations

import sys
import time
from argparse import Namespace

from ....launchers._client import removal
from ....launchers._errors import UserError
from ....launchers._spec.sizes import in_bytes
from ....launchers._store.folder import RunFolder, all_runs
from ....launchers._store.logs.cuts import LEAST
from ....probes._text import visible
from ..._render.json_output import print_json
from ..._render.words import size
from ..choosing import only_run

_DAY = 24 * 3600


def _chosen(options: Namespace) -> list[RunFolder]:
    if not options.runs and options.older_than is None:
        raise UserError("name the runs to remove, or give --older-than DAYS")
    named = {run.id: run for run in map(only_run, options.runs)}
    runs = list(named.values()) or all_runs()
    if options.older_than is None:
        return runs
    cutoff = time.time() - options.older_than * _DAY
    return [run for run in runs if (ended := removal.ended_at(run)) and ended <= cutoff]


def trim(options: Namespace) -> int:
    run, wanted = only_run(options.run), in_bytes(options.to) or 0
    before, after = removal.trim(run, wanted)
    if options.json:
        print_json({"type": "trimmed", "run": run.id, "before": before, "bytes": after})
    elif after < before:
        print(f"Trimmed the logs of {run.id} from {size(before)} to {size(after)}")
    else:
        print(f"The logs of {run.id} hold {size(after)}, and nothing was trimmed")
    if after > wanted and not options.json:
        print(f"That is over {options.to}: each log keeps {size(LEAST)}, and a live one grows.")
    return 0


def rm(options: Namespace) -> int:
    status, runs = 0, _chosen(options)
    for run in runs:
        held = removal.size_of(run)
        try:
            if not options.dry_run:
                removal.remove(run, options.force)
            elif problem := removal.obstacle(run, options.force):
                raise UserError(f"{run.id} would be kept: {problem}")
        except UserError as error:
            print(f"ranktop: {visible(str(error))}", file=sys.stderr)
            status = 1
            continue
        if options.json:
            print_json({"type": "removed", "run": run.id, "bytes": held})
        else:
            print(f"{'Would remove' if options.dry_run else 'Removed'} {run.id}, {size(held)}")
    if not runs and not options.json:
        print("No run ended that long ago.")
    return status
