"""How each host of a job is reached."""

from __future__ import annotations

import os
import re
import resource
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from .._spec.hosts import Host
from .._spec.job import Job
from .base import Transport
from .command import PrefixTransport
from .prompter import Ask, Prompter, node_account

if TYPE_CHECKING:
    from .ssh import SshHosts


_FILES_FOR_A_HOST = 8  # The system's ssh takes three pipes, and more while it starts.
_OTHER_FILES = 128


class _Scheduler(Protocol):
    def transport(self, job_id: str, host: str, is_private: bool) -> Transport: ...


class Access:
    def __init__(
        self,
        environment: Mapping[str, str] | None,
        records: Path,
        ask: Ask,
        scheduler: Callable[[Mapping[str, str], Path], _Scheduler] | None = None,
    ) -> None:
        """`environment` is the launching shell's; `records` a folder for detached programs."""
        self._inherited = dict(environment or ())
        self.environment: Mapping[str, str] = self._inherited or os.environ
        self.prompter = Prompter(ask)
        self._scheduler = scheduler(self.environment, records) if scheduler else None
        self._ssh: dict[Hashable, SshHosts] = {}  # A retry may log in another way.
        self._sharing: tuple[Host, ...] = ()
        self._nodes: set[Hashable] = set()  # Those of earlier attempts too.

    def inherit(self, environment: Mapping[str, str] | None) -> None:
        """In place, because others hold it: each attempt has its own shell's secrets."""
        if environment:
            self._inherited.clear()
            self._inherited.update(environment)

    def _share_passwords(self, job: Job) -> None:
        if job.hosts != self._sharing:
            self._sharing = job.hosts
            self._nodes.update(node_account(job, host) for host in job.hosts)
            self.prompter.share(self._nodes)

    async def transport(self, job: Job, host: Host) -> Transport:
        _allow_open_files(_FILES_FOR_A_HOST * len(job.hosts) + _OTHER_FILES)
        if job.allocation_id:
            assert self._scheduler
            return self._scheduler.transport(job.allocation_id, host.name, job.has_own_secret(host))
        if not job.uses_ssh(host):
            return PrefixTransport(host.name, self.environment)
        with importing_asyncssh():
            from .ssh import SshHosts

        self._share_passwords(job)
        way = (job.ssh_config, job.jump, job.transport)
        if way not in self._ssh:
            self._ssh[way] = SshHosts(job, self.prompter)
        return await self._ssh[way].transport(host)

    async def close(self) -> None:
        for hosts in self._ssh.values():
            await hosts.close()


def _allow_open_files(needed: int) -> None:
    """Only where it is needed, because ranks on this machine inherit the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < needed:
        with suppress(OSError, ValueError):  # macOS has a lower limit than the one that it names.
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard)
            )


@contextmanager
def importing_asyncssh() -> Iterator[None]:
    """Its deprecations are not the user's concern, and OpenSSH has no X.509 certificates."""
    import ctypes.util

    search = ctypes.util.find_library
    ctypes.util.find_library = lambda name: _find_library(name, search)
    sys.modules.setdefault("asyncssh.crypto.x509", None)  # type: ignore[arg-type]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        ctypes.util.find_library = search


def _find_library(name: str, search: Callable[[str], str | None]) -> str | None:
    """Python's own search runs ldconfig, gcc and ld, for each name that asyncssh tries."""
    file, folders = f"lib{name}.so", os.environ.get("LD_LIBRARY_PATH", "").split(":")
    if sys.platform == "linux" and not any(os.path.exists(f"{f}/{file}") for f in folders):
        with suppress(OSError):
            known = Path("/etc/ld.so.cache").read_bytes()
            found = re.search(re.escape(file.encode()) + rb"\.\d+(?=\0)", known)
            if found or file.encode() not in known:
                return found[0].decode() if found else None
    return search(name)
