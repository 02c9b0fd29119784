"""The system's ssh: as a transport, and as the authority on what the user's config means."""

from __future__ import annotations

import asyncio
import json
import os
import pwd
import shlex
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from .. import _questions
from .._hosts import Address
from .base import shell_script
from .prefix import PrefixTransport, output_of
from .prompter import Login, Prompter

_OFF = (None, "none", "no", "false")
# Set to anything, each needs what asyncssh lacks.
_ONLY_OPENSSH = (
    "controlpath", "knownhostscommand", "pkcs11provider", "hostbasedauthentication",
    "canonicalizehostname", "proxyusefdpass",
)  # fmt: skip


def ssh_arguments(address: Address, config: str | None, jump: str | None) -> list[str]:
    own = Path.home() / ".ssh" / "config"
    with suppress(KeyError):  # ssh ignores HOME, which asyncssh follows.
        if not config and own.exists() and str(Path.home()) != pwd.getpwuid(os.getuid()).pw_dir:
            config = str(own)
    options = {"-F": config, "-J": jump, "-l": address.user, "-p": address.port}
    given = (word for flag, value in options.items() if value for word in (flag, str(value)))
    return [*given, "--", address.name]


async def settings_for(arguments: list[str]) -> dict[str, str]:
    """Empty without an ssh. The values of a repeated setting are on lines of their own."""
    status, text = await output_of("ssh", "-G", *arguments)
    settings: dict[str, str] = {}
    for name, _, value in (line.partition(" ") for line in ("" if status else text).splitlines()):
        settings[name] = f"{settings[name]}\n{value}" if name in settings else value
    return settings


async def needs_openssh(settings: Mapping[str, str]) -> bool:
    if any(settings.get(name) not in _OFF for name in _ONLY_OPENSSH):
        return True
    identities = (Path(path).expanduser() for path in settings.get("identityfile", "").split("\n"))
    if any(path.name.endswith("_sk") and os.path.exists(path) for path in identities):
        return True
    # Debian turns GSSAPI on for everybody, so only a ticket shows that Kerberos is in use.
    return (
        settings.get("gssapiauthentication") == "yes" and (await output_of("klist", "-s"))[0] == 0
    )


class Askpass:
    """Receives the questions of every ssh that we run."""

    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self._logins: dict[str, Login] = {}
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._server: asyncio.Task[asyncio.Server] | None = None

    async def begin(self, host: str) -> tuple[Login, dict[str, str]]:
        """A login, and the variables that lead its ssh here."""
        if self._folder is None:
            self._folder = tempfile.TemporaryDirectory(prefix="ranktop-askpass-")
            self._server = asyncio.create_task(self._serve(Path(self._folder.name)))
        assert self._server
        await self._server
        self._logins[host] = Login(self._prompter, host)
        return self._logins[host], {
            "SSH_ASKPASS": f"{self._folder.name}/askpass",
            "SSH_ASKPASS_REQUIRE": "force",
            "DISPLAY": os.environ.get("DISPLAY", "none"),  # Before 8.4, ssh wants one.
            "RANKTOP_ASK": f"{self._folder.name}/sock",
            "RANKTOP_LOGIN": host,
        }

    async def _serve(self, folder: Path) -> asyncio.Server:
        code = f"import sys; del sys.path[0]; from {_questions.__name__} import askpass; askpass()"
        (folder / "askpass").write_text(
            f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", code])} "$@"\n'
        )
        (folder / "askpass").chmod(0o700)
        return await asyncio.start_unix_server(self._answer, folder / "sock")

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError, KeyError):
            host, text = json.loads(await reader.readline())
            answer = await self._logins[host].ask(text, secret="(yes/no" not in text)
            writer.write(_questions.encode(answer))
        writer.close()

    async def close(self) -> None:
        if self._server and self._folder:
            (await self._server).close()
            self._folder.cleanup()


class OpenSshTransport(PrefixTransport):
    def __init__(
        self, host: str, arguments: list[str], askpass: Askpass, gate: asyncio.Semaphore
    ) -> None:
        super().__init__(host, None)
        self._arguments = arguments
        self._askpass = askpass
        self._gate = gate
        self._login: Login | None = None

    def turn(self) -> asyncio.Semaphore:
        return self._gate

    async def command(self, login: bool) -> tuple[list[str], Mapping[str, str]]:
        self._login, variables = await self._askpass.begin(self._host)
        options = ("ConnectTimeout=15", "RemoteCommand=none", "ClearAllForwardings=yes")
        argv = ["ssh", "-T", "-x", *(f"-o{option}" for option in options), *self._arguments]
        return [*argv, f"sh -c '{shell_script(login)}'"], {**os.environ, **variables}

    def explain(self, errors: str) -> str:
        if self._login and self._login.unanswered:
            return self._login.explain_silence()
        ssh = shlex.join(["ssh", *self._arguments])
        return f"can't log in: {errors.rstrip('.')}. Check that `{ssh}` works"
