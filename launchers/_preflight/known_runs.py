"""Lets a node tell the jobs of this machine's runs from those whose run has been deleted."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from .._errors import UserError
from .._store.folder import all_runs, runs_path
from .._transports.channel import Channel


def home_name(machine: str, runs: Path) -> str:
    return f"{machine}:{os.path.realpath(runs)}"


def tell(channel: Channel) -> Channel:
    with suppress(UserError):  # A run that can't be read may well be a job's.
        runs = runs_path()
        tokens = [run.info.token for run in all_runs()] if runs.exists() else []
        channel.send("runs", home=home_name(os.uname().nodename, runs), tokens=tokens)
    return channel
