"""`ranktop attach`."""

from __future__ import annotations

from argparse import Namespace

from ....launchers._client.control import find_run
from ..following import follow


def attach(options: Namespace) -> int:
    return follow(find_run(options.run).latest(), options, ours=False)
