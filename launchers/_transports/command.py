"""A shell behind a command on this machine. With no prefix, this machine itself."""

from __future__ import annotations

import asyncio
import os
import signal
from asyncio.subprocess import PIPE
from collections.abc import Mapping, Sequence
from contextlib import suppress

from .._errors import NodeError
from .base import Pipe, Transport, shell_script


class PrefixTransport(Transport):
    def __init__(
        self, host: str, environment: Mapping[str, str] | None, argv: Sequence[str] = ()
    ) -> None:
        self._host, self._argv = host, list(argv)
        self._environment = environment
        self._pid: int | None = None  # Of the latest command.

    def _kill(self, pid: int) -> None:
        os.killpg(pid, signal.SIGKILL)

    async def command(self, login: bool) -> tuple[list[str], Mapping[str, str] | None]:
        # Never a login shell: the profile would undo the environment that the user launched from.
        return self._argv or ["/bin/sh", "-c", shell_script(login=False)], self._environment

    async def open(self, login: bool) -> Pipe:
        argv, environment = await self.command(login)
        try:
            process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                env=environment,
                limit=4 << 20,
                start_new_session=True,
            )
        except OSError as error:
            raise NodeError(self._host, f"{argv[0]} can't be run here: {error.strerror}") from None
        self._pid = process.pid
        stdin, stdout, stderr = process.stdin, process.stdout, process.stderr
        assert stdin and stdout and stderr

        async def close() -> None:
            stdin.close()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(process.wait(), 2)
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    self._kill(process.pid)

        return Pipe(stdout.read, stderr.read, stdin.write, close)


async def output_of(
    *argv: str, environment: Mapping[str, str] | None = None, timeout: float = 30
) -> tuple[int, str]:
    """A short command's exit status and output; if it failed, its errors."""
    try:
        process = await asyncio.create_subprocess_exec(
            *argv, stdin=asyncio.subprocess.DEVNULL, stdout=PIPE, stderr=PIPE, env=environment
        )
    except OSError as error:
        return 127, f"{argv[0]}: {error.strerror}"
    try:
        out, errors = await asyncio.wait_for(process.communicate(), timeout)
    except asyncio.TimeoutError:
        process.kill()
        return 124, f"{argv[0]} did not answer in {timeout:g} s"
    return process.returncode or 0, os.fsdecode(errors if process.returncode else out).strip()
