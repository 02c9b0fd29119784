"""Jobs that ranktop started and whose run folder has been deleted, so that no command has them."""

from __future__ import annotations

import os
import time

from ..common.spool import DONE, SPEC, STOP, Spool, now
from .processes import Process, ProcSource
from .removal import remove

_RUNS = "runs.json"
_LONGEST_STOP = 100


def learn_runs(own: Spool, home: str, tokens: list[str]) -> None:
    """`home` names the asker's machine and its folder of runs, and `tokens` are those runs'."""
    own.write(_RUNS, {"home": home, "tokens": tokens, "at": now()})


def is_abandoned(process: Process, root: str) -> bool:
    """Only the machine that launched it can tell, and only of a job older than its list."""
    runs = Spool.around_this_code().read(_RUNS)
    if not runs or ProcSource().age(process) < now() - runs["at"]:
        return False
    token = os.path.basename(root).split("-")[-3:-2]
    is_listed = any(known in token for known in runs["tokens"])
    return not is_listed and (Spool(root).read(SPEC) or {}).get("home") == runs["home"]


def end(roots: set[str]) -> None:
    """As `stop` would."""
    spools, deadline = list(map(Spool, roots)), now() + _LONGEST_STOP
    for spool in spools:
        spool.mark(STOP)
    while now() < deadline and not all(spool.has(DONE) for spool in spools):
        time.sleep(0.1)
    for spool in spools:
        remove(spool)
