"""Whether systemd ends this user's processes at logout, and the way around that."""

from __future__ import annotations

import os
import pwd
import re
from contextlib import suppress

from ..common.light import Any
from .resources import listed, text_of

_SCOPE = ("systemd-run", "--user", "--scope", "--quiet")
_SYSTEMD = ("usr/lib/systemd", "usr/local/lib/systemd", "run/systemd", "etc/systemd")
_YES = ("yes", "true", "on", "1")


def way_out() -> tuple[str, ...]:
    """What to put before a command that must outlive the login. Empty if none is needed or works.

    Without lingering, the user's own systemd ends at the last logout, with all its scopes.
    """
    with suppress(KeyError, OSError):
        if os.path.exists(f"/var/lib/systemd/linger/{pwd.getpwuid(os.getuid()).pw_name}"):
            from subprocess import DEVNULL, TimeoutExpired, call

            with suppress(TimeoutExpired):
                if (settings() or {}).get("kills") and not call(
                    [*_SCOPE, "true"], stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, timeout=2
                ):
                    return _SCOPE
    return ()


def danger() -> dict[str, object] | None:
    """As the checks report it: `kills` only if there is no way out."""
    found = settings()
    return found and {**found, "kills": found["kills"] and not way_out()}


def settings(root: str = "/", user: str | None = None) -> dict[str, Any] | None:
    """None where logind has no say: without it, and outside a login's session."""
    if re.search(r"/user@\d+|/system\.slice|/slurm", text_of(f"{root}proc/self/cgroup")):
        return None
    files = [f"{root}{folder}/logind.conf" for folder in _SYSTEMD]
    main = next(filter(os.path.exists, reversed(files)), None)
    drop_ins = {name: f"{file}.d/{name}" for file in files for name in listed(f"{file}.d")}
    read = [*filter(None, [main]), *(drop_ins[n] for n in sorted(drop_ins) if n.endswith(".conf"))]
    if not read:
        return None
    # The defaults differ by distribution, and the shipped file shows them as comments.
    values = dict(re.findall(r"(?m)^#(\w+)=(.*)", text_of(read[0])))
    where = read[0]
    for path in read:
        own = dict(re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*)", text_of(path)))
        values.update(own)
        where = path if "KillUserProcesses" in own else where
    user = user or pwd.getpwuid(os.getuid()).pw_name
    only = values.get("KillOnlyUsers", "").split()
    kills = user in only if only else values.get("KillUserProcesses", "").strip().lower() in _YES
    return {
        "kills": kills and user not in values.get("KillExcludeUsers", "root").split(),
        "file": where,
    }
