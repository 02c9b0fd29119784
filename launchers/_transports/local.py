"""This machine, without SSH."""

from __future__ import annotations

import asyncio
from asyncio.subprocess import PIPE
from collections.abc import Mapping
from contextlib import suppress

from .base import Pipe, shell_script


class LocalTransport:
    def __init__(self, environment: Mapping[str, str] | None) -> None:
        self._environment = environment

    async def open(self, login: bool) -> Pipe:
        # Never a login shell: the profile would undo the environment that the user launched from.
        process = await asyncio.create_subprocess_exec(
            "/bin/sh",
            "-c",
            shell_script(login=False),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=self._environment,
            limit=4 << 20,
        )
        stdin, stdout, stderr = process.stdin, process.stdout, process.stderr
        assert stdin and stdout and stderr

        async def close() -> None:
            stdin.close()
            try:
                await asyncio.wait_for(process.wait(), 2)
            except asyncio.TimeoutError:
                with suppress(ProcessLookupError):
                    process.kill()

        return Pipe(stdout.read, stderr.read, stdin.write, close)

    async def close(self) -> None:
        pass
