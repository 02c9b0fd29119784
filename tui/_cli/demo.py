"""`ranktop demo`: real ranks on this machine meet a real fault."""

from __future__ import annotations

import socket
import sys
from argparse import Namespace
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from ...launchers._errors import UserError
from ...launchers._job import Job
from ...launchers._runs import control
from ...launchers._runs.state import AttemptState
from .following import follow, wants_screen
from .json_output import JsonOutput
from .plain_output import PlainOutput

_RANKS = 4


def demo(options: Namespace) -> int:
    if find_spec("torch") is None:
        raise UserError(
            f"the demo trains with torch. Install it: {sys.executable} -m pip install torch"
        )
    present = {name for _, name in socket.if_nameindex()}
    absent = next(name for number in count(7) if (name := f"eth{number}") not in present)
    folder = Path(__file__).parent.with_name("_demo")
    job = Job(
        command=("demo.py",),
        cwd=str(folder),
        nproc_per_node=_RANKS,
        python=sys.executable,
        env={"GLOO_SOCKET_IFNAME": absent},
    )
    first = control.start(job)
    if wants_screen(options):
        return follow(first, options, ours=True)
    out = JsonOutput() if options.json else PlainOutput()
    out.note(
        f"demo: {_RANKS} ranks start with GLOO_SOCKET_IFNAME={absent}, as if from another cluster"
    )
    status = follow(first, options, ours=True)
    state = AttemptState.load(first)
    fix = next((fix for fix in state.fixes() if fix["applicable"]), None)
    if state.phase != "failed" or not fix:
        return status
    out.note(f"demo: retrying with that fix, as `r` does on the full screen: {fix['title']}")
    return follow(control.retry(first, fix), options, ours=True)
