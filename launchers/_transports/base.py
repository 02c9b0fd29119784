"""What a transport owes: a shell on a node, as a pipe of bytes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

# Any login shell, csh and fish too, passes this on unchanged. The script follows on its input,
# where nothing needs a second round of quoting and `ps` shows none of it.
SHELL = "command -v bash >/dev/null 2>&1 && exec bash {login} -s; exec sh -s"


class Pipe(NamedTuple):
    read: Callable[[int], Awaitable[bytes]]  # Empty at the end.
    read_errors: Callable[[int], Awaitable[bytes]]
    write: Callable[[bytes], None]
    close: Callable[[], Awaitable[None]]


class Transport(Protocol):
    async def open(self, login: bool) -> Pipe:
        """With `login`, the shell reads the profile, which is where `module` comes from.

        Raises NodeError; so may the pipe's reads, besides OSError.
        """

    async def close(self) -> None: ...


def shell_script(login: bool) -> str:
    return SHELL.format(login="-l" if login else "")
