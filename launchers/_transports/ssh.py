"""SSH hosts: the connections of a run, and the choice between asyncssh and the system's ssh."""

from __future__ import annotations

import asyncio
import os
import socket
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import asyncssh

from .._background import background
from .._errors import NodeError, UserError
from .._spec.hosts import Address, Host, parse_address
from .._spec.job import Job
from . import openssh
from .base import Pipe, Transport, shell_script
from .prompter import Login, Prompter, node_account
from .ssh_login import FAILURES, SshLogin, read_without_ssh
from .ssh_settings import Settings, is_on, needs_openssh, settings_for, ssh_arguments

# sshd begins to drop logins when 10 are pending.
_LOGINS_AT_ONCE = 8
_ALL_LOGINS_AT_ONCE = 128  # Each takes our CPU, and has a time limit.
_HOSTS_FOR_A_JUMP = 512  # On one connection: its sshd needs a file for each, and may open 1,024.
_MOST_HOPS = 8
_Connection = asyncssh.SSHClientConnection
_Route = tuple[Address, ...]  # The jump hosts, then the host.


class SshHosts:
    def __init__(self, job: Job, prompter: Prompter) -> None:
        self._job = job
        self._prompter = prompter
        self._askpass = openssh.Askpass(prompter)
        self._asking_ssh = asyncio.Semaphore(16)
        self._gates: dict[object, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_LOGINS_AT_ONCE)
        )
        self._all_logins = asyncio.Semaphore(_ALL_LOGINS_AT_ONCE)
        self._behind: dict[_Route, dict[str, int]] = defaultdict(dict)  # Numbers each jump's hosts.
        self._settings: dict[Address | None, asyncio.Task[Settings]] = {}
        self._connections: dict[object, asyncio.Task[_Connection]] = {}

    async def transport(self, host: Host) -> Transport:
        job, address = self._job, parse_address(host.address or host.name)
        settings, defaults = await asyncio.gather(*map(self._settings_of, (address, None)))
        route = await self._route(address, job.jump or settings.get("proxyjump"))
        hops = [await self._settings_of(hop) for hop in route or (address,)]
        # asyncssh would let in a host that such a list revokes.
        wanted = job.transport == "ssh" or any(is_on(hop, "revokedhostkeys") for hop in hops)
        if job.transport == "auto" and defaults and not wanted:
            wanted = route is None or any([await needs_openssh(hop, defaults) for hop in hops])
        account = node_account(job, host)
        if not wanted:
            return _AsyncSshTransport(self, host.name, route or (address,), account)
        proxy = job.jump or settings.get("proxyjump") or settings.get("proxycommand")
        gate = self._gates[proxy or (settings.get("hostname"), settings.get("port"))]
        # The hops are unknown behind a ProxyCommand, or on a route that only ssh understands.
        is_route_known = not proxy or bool(route and "proxycommand" not in hops[0])
        target = openssh.Target(
            ssh_arguments(address, job.ssh_config, job.jump),
            account,
            (job.ssh_config, proxy) if proxy else None,
            settings,
            hops[:-1] if is_route_known else None,
        )
        return openssh.OpenSshTransport(host.name, target, self._askpass, gate)

    async def _settings_of(self, address: Address | None) -> Settings:
        """With None, those of an ssh that has no config."""
        if address not in self._settings:
            self._settings[address] = asyncio.create_task(self._read_settings(address))
        return await asyncio.shield(self._settings[address])

    async def _read_settings(self, address: Address | None) -> Settings:
        if address is None:
            return await settings_for(["-F", os.devnull, "any"])
        config = self._job.ssh_config
        async with self._asking_ssh:
            settings = await settings_for(ssh_arguments(address, config, None))
        return settings or read_without_ssh(address, config)

    async def _route(self, address: Address, jump: str | None) -> _Route | None:
        """None where only ssh understands the names of the jump hosts."""
        route: _Route = (address,)
        while jump and len(route) < _MOST_HOPS:
            try:
                route = (*map(parse_address, jump.split(",")), *route)
            except UserError:
                return None
            jump = (await self._settings_of(route[0])).get("proxyjump")
        return route

    async def connection(
        self, label: str, route: _Route, account: Hashable = None, number: int = 0
    ) -> _Connection:
        """A live one is used again, so that a retry asks for no second code.

        One without a node's `account` is to a jump host, and is shared by all that ask for
        the same `number`.
        """
        key = label if account else (route, number)
        task = self._connections.get(key)
        if task is None or (task.done() and (task.exception() or task.result().is_closed())):
            task = asyncio.create_task(self._log_in(label, route, account))
            self._connections[key] = task
        return await asyncio.shield(task)

    async def _log_in(self, label: str, route: _Route, account: Hashable) -> _Connection:
        *hops, address = route
        tunnel, config = None, self._job.ssh_config
        if hops:
            behind = self._behind[tuple(hops)]
            number = behind.setdefault(label, len(behind)) // _HOSTS_FOR_A_JUMP
            try:
                tunnel = await self.connection(hops[-1].name, tuple(hops), number=number)
            except NodeError as error:
                problem = f"by way of {error.host}: {error.problem}"
                raise type(error)(label, problem, error.kind, advice=error.advice) from None
        settings = await self._settings_of(address)
        questions = Login(self._prompter, label, account or ("jump", config, route))
        login = SshLogin(label, address, config, settings, questions, is_jump=not account)
        gate = self._gates[settings.get("hostname", address.name), settings.get("port")]
        async with gate, self._all_logins:
            return await login.connect(tunnel)

    async def close(self) -> None:
        for task in reversed(self._connections.values()):
            if task.done() and not task.exception():
                task.result().close()
            task.cancel()
        await asyncio.sleep(0.01)  # So that the disconnect messages are sent.
        await self._askpass.close()


async def _acknowledge_at_once(connection: _Connection) -> None:
    """Until a session runs, sshd holds a packet back for our ACK, which Linux delays by 40 ms."""
    with suppress(AttributeError, OSError):  # Only Linux has it, and a tunnel has no socket.
        for doublings in range(6):
            await asyncio.sleep(0.001 * 2**doublings)
            own = connection.get_extra_info("socket")
            own.setsockopt(socket.IPPROTO_TCP, getattr(socket, "TCP_QUICKACK"), 1)  # noqa: B009


class _AsyncSshTransport(Transport):
    is_ssh = True

    def __init__(self, hosts: SshHosts, label: str, route: _Route, account: Hashable) -> None:
        self._hosts = hosts
        self._label = label
        self._route = route
        self._account = account

    async def open(self, login: bool) -> Pipe:
        connection = await self._hosts.connection(self._label, self._route, self._account)
        command = f"sh -c '{shell_script(login)}'"
        try:
            opening: Any = connection.create_process(command, encoding=None, request_pty=False)
            acknowledging = background(_acknowledge_at_once(connection))
            try:
                process: asyncssh.SSHClientProcess[bytes] = await asyncio.wait_for(opening, 10)
            finally:
                acknowledging.cancel()
        except FAILURES as error:
            connection.abort()
            problem = f"it gave no session: {str(error) or 'no answer'}"
            raise NodeError(self._label, problem, "ssh-failure") from error

        async def close() -> None:
            process.close()

        reads = (partial(self._read, process.stdout), partial(self._read, process.stderr))
        return Pipe(*reads, process.stdin.write, close)

    def error(self, host: str, errors: str) -> NodeError:
        problem = f"the login gave no shell: {errors or 'it said nothing'}"
        return NodeError(host, problem, "ssh-failure")

    async def _read(self, stream: asyncssh.SSHReader[bytes], size: int) -> bytes:
        try:
            return await stream.read(size)
        except asyncssh.Error as error:
            raise NodeError(self._label, error.reason, "ssh-failure") from error
