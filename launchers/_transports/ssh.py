"""SSH through asyncssh, with the user's config, agent and known hosts."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import asyncssh

from .._errors import NodeError
from .._hosts import Host
from .base import Pipe, shell_script
from .known_hosts import KnownHosts

_LOGIN_TIMEOUT = 15


class SshTransport:
    def __init__(self, host: Host, config: str | None) -> None:
        self._host = host
        self._config = config
        self._connection: asyncssh.SSHClientConnection | None = None

    async def open(self, login: bool) -> Pipe:
        await self.close()
        known_hosts = KnownHosts()
        try:
            self._connection = await asyncio.wait_for(self._connect(known_hosts), _LOGIN_TIMEOUT)
            process = await self._connection.create_process(
                f"sh -c '{shell_script(login)}'", encoding=None, request_pty=False
            )
        except (OSError, ValueError, asyncssh.Error, asyncio.TimeoutError) as error:
            problem = self._explain(error, known_hosts)
            raise NodeError(self._host.name, problem, "ssh-failure") from error

        async def close() -> None:
            process.close()

        reads = (self._reporting(process.stdout.read), self._reporting(process.stderr.read))
        return Pipe(*reads, process.stdin.write, close)

    async def _connect(self, known_hosts: KnownHosts) -> asyncssh.SSHClientConnection:
        user, name = self._host.login
        settings: dict[str, Any] = {"config": [self._config] if self._config else ()}
        if user:
            settings["username"] = user
        options = asyncssh.SSHClientConnectionOptions(host=name, **settings, known_hosts=None)
        trusted = known_hosts.load(options.config)
        # asyncssh's first choice, ChaCha20, is several times slower here than AES-GCM.
        if options.config.get("Ciphers") is None:
            settings["encryption_algs"] = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com"
        return await asyncssh.connect(name, known_hosts=trusted, **settings)

    def _reporting(
        self, read: Callable[[int], Awaitable[bytes]]
    ) -> Callable[[int], Awaitable[bytes]]:
        async def reporting(size: int) -> bytes:
            try:
                return await read(size)
            except asyncssh.Error as error:
                raise NodeError(self._host.name, error.reason, "ssh-failure") from error

        return reporting

    def _explain(self, error: Exception, known_hosts: KnownHosts) -> str:
        ssh = f"`ssh {f'-F {self._config} ' if self._config else ''}{self._host.name}`"
        if isinstance(error, socket.gaierror):
            return "no such host. Check its spelling, or give it a HostName in your SSH config"
        if isinstance(error, asyncssh.HostKeyNotVerifiable):
            if known_hosts.knew_host:
                return (
                    f"its host key has changed. If that is expected, {ssh} says how to replace it"
                )
            return f"its host key is not known. Run {ssh} once to check and store it"
        if isinstance(error, asyncssh.PermissionDenied):
            return (
                f"it refused your keys ({error.reason}). Load the right one with `ssh-add`, "
                f"or install it with `ssh-copy-id {self._host.name}`"
            )
        if isinstance(error, asyncio.TimeoutError | TimeoutError):
            return f"no answer in {_LOGIN_TIMEOUT} s. Check that it is up, and that {ssh} works"
        if isinstance(error, ConnectionRefusedError):
            return f"it refused the connection. Check that sshd runs there, and that {ssh} works"
        if isinstance(error, ValueError):
            return (
                f"your SSH config or key can't be read: {error}. Mend it, or name another with -F"
            )
        return f"can't log in: {error}. Check that {ssh} works"

    async def close(self) -> None:
        if self._connection:
            self._connection.close()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._connection.wait_closed(), 1)
            self._connection = None
