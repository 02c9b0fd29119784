"""What the user's SSH config means for a host. `ssh -G` is the authority on that."""

from __future__ import annotations

import os
import pwd
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from .._spec.hosts import Address
from .command import output_of

Settings = Mapping[str, str]  # The values of a repeated setting are on lines of their own.
_OFF = (None, "none", "no", "false")
# What a login through asyncssh is given.
HONOURED = (
    "AddressFamily", "BatchMode", "BindAddress", "CertificateFile", "Ciphers", "Compression",
    "ConnectTimeout", "ForwardAgent", "GlobalKnownHostsFile", "HashKnownHosts", "HostKeyAlias",
    "Hostname", "IdentitiesOnly", "IdentityAgent", "IdentityFile", "KbdInteractiveAuthentication",
    "KexAlgorithms", "MACs", "PasswordAuthentication", "Port", "PreferredAuthentications",
    "ProxyJump", "PubkeyAcceptedAlgorithms", "PubkeyAuthentication", "SendEnv",
    "ServerAliveCountMax", "ServerAliveInterval", "SetEnv", "StrictHostKeyChecking", "User",
    "UserKnownHostsFile",
)  # fmt: skip
# These concern a terminal, a forwarding or tuning, or act only together with another setting.
_WITHOUT_EFFECT = re.compile(
    r"host|tag|.*forward.*|gatewayports|permitremoteopen|streamlocal.*|xauthlocation|requesttty"
    r"|remotecommand|escapechar|enableescapecommandline|obscurekeystroketiming|visualhostkey"
    r"|fingerprinthash|log.*|syslogfacility|addkeystoagent|usekeychain|updatehostkeys|checkhostip"
    r"|connectionattempts|numberofpasswordprompts|tcpkeepalive|ipqos|rekeylimit|requiredrsasize"
    r"|casignaturealgorithms|hostbasedaccepted.*|gssapi.*|controlmaster|controlpersist"
    r"|canonical(?!izehostname).*|warnweakcrypto"
)


def ssh_arguments(address: Address, config: str | None, jump: str | None) -> list[str]:
    own = Path.home() / ".ssh" / "config"
    if not config and own.exists() and str(Path.home()) != _account_home():  # ssh ignores HOME.
        config = str(own)
    options = {"-F": config, "-J": jump, "-l": address.user, "-p": address.port}
    given = (word for flag, value in options.items() if value for word in (flag, str(value)))
    return [*given, "--", address.name]


async def settings_for(arguments: list[str]) -> dict[str, str]:
    """Empty without an ssh."""
    status, text = await output_of("ssh", "-G", *arguments)
    settings: dict[str, str] = {}
    for name, _, value in (line.partition(" ") for line in ("" if status else text).splitlines()):
        settings[name] = f"{settings[name]}\n{value}" if name in settings else value
    return settings


def is_on(settings: Settings, name: str) -> bool:
    return settings.get(name) not in _OFF


def values(settings: Settings, name: str) -> list[str]:
    return settings[name].split("\n") if is_on(settings, name) else []


def paths(settings: Settings, name: str) -> list[str]:
    """One in the account's `.ssh` folder is first looked for in that of HOME."""
    found, account, own = [], _account_home(), os.path.expanduser("~/.ssh")
    has_own = os.path.isdir(own)
    for line in values(settings, name):
        for path in re.split(r" (?=[/~.])", line):
            path = re.sub(r"^~(?=/)", lambda _: account, path)
            inside = path.removeprefix(f"{account}/.ssh/")
            if inside != path and has_own:
                found.append(os.path.join(own, inside))
            found.append(os.path.expanduser(path))
    return list(dict.fromkeys(found))


def agent_socket(settings: Settings, name: str = "identityagent") -> str | None:
    given = settings.get(name, "SSH_AUTH_SOCK")
    if given == "yes":
        return agent_socket(settings)
    if given == "SSH_AUTH_SOCK" or given.startswith("$"):
        return os.environ.get(given.strip("${}")) or None
    return None if given in _OFF else os.path.expanduser(given)


def time_to_connect(settings: Settings) -> int:
    given = settings.get("connecttimeout", "")
    return max(15, int(given) if given.isdecimal() else 0)


def is_master(settings: Settings) -> bool:
    return is_on(settings, "controlmaster") and is_on(settings, "controlpath")


def persists(settings: Settings) -> bool:
    """Such a master is a process of its own, which outlives the ssh that made it."""
    return is_master(settings) and is_on(settings, "controlpersist")


async def needs_openssh(settings: Settings, defaults: Settings) -> bool:
    """Whether the config asks for anything that asyncssh is not known to do as ssh does."""
    changed = {name for name, value in settings.items() if value != defaults.get(name)}
    changed -= {name.lower() for name in HONOURED}
    if not all(map(_WITHOUT_EFFECT.fullmatch, changed)):
        return True
    keys, certificates = paths(settings, "identityfile"), paths(settings, "certificatefile")
    if re.search(r"[%$]", "".join([*keys, *certificates, settings.get("proxyjump", "")])):
        return True
    if any(key.endswith("_sk") and os.path.exists(key) for key in keys):
        return True
    # ssh pairs a certificate with a key that only the agent has.
    certificates += (f"{key.removesuffix('.pub')}-cert.pub" for key in keys)
    if agent_socket(settings) and any(map(os.path.exists, certificates)):
        return True
    # Debian turns GSSAPI on for everybody, so only a ticket shows that Kerberos is in use.
    return is_on(settings, "gssapiauthentication") and (await output_of("klist", "-s"))[0] == 0


def _account_home() -> str:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_dir
    return str(Path.home())
