"""The known-hosts files, read as OpenSSH reads them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh.config import SSHConfig

_DEFAULTS = {
    "UserKnownHostsFile": ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"],
    "GlobalKnownHostsFile": ["/etc/ssh/ssh_known_hosts"],
}


class KnownHosts:
    """asyncssh alone skips the system's file, fails on a missing one, and takes `none` as
    leave to trust anybody."""

    def __init__(self) -> None:
        self.knew_host = False

    def load(self, config: SSHConfig) -> Callable[[str, str, int | None], Any]:
        known = asyncssh.SSHKnownHosts()
        for option, default in _DEFAULTS.items():
            paths: Any = config.get(option, default)
            for path in paths or ():
                with suppress(OSError):
                    _load_lines(known, Path(path).expanduser().read_text(errors="replace"))

        def match(host: str, address: str, port: int | None) -> Any:
            found = known.match(host, address, port)
            self.knew_host = bool(found[0])
            return found

        return match


def _load_lines(known: asyncssh.SSHKnownHosts, text: str) -> None:
    for line in text.splitlines():
        with suppress(ValueError):  # One damaged line spoils only itself.
            known.load(line)
