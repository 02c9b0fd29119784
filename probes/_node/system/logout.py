"""Whether systemd ends this user's processes at logout, and the way around that."""

from __future__ import annotations

import os
import pwd
from contextlib import suppress

_SCOPE = ("systemd-run", "--user", "--scope", "--quiet")


def way_out() -> tuple[str, ...]:
    """What to put before a command that must outlive the login. Empty if none is needed or works.

    Without lingering, the user's own systemd ends at the last logout, with all its scopes.
    """
    with suppress(KeyError, OSError):
        if os.path.exists(f"/var/lib/systemd/linger/{pwd.getpwuid(os.getuid()).pw_name}"):
            from subprocess import DEVNULL, TimeoutExpired, call

            from .resources import logout

            with suppress(TimeoutExpired):
                if (logout() or {}).get("kills") and not call(
                    [*_SCOPE, "true"], stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, timeout=2
                ):
                    return _SCOPE
    return ()


def danger() -> dict[str, object] | None:
    """As the checks report it: `kills` only if there is no way out."""
    from .resources import logout

    found = logout()
    return found and {**found, "kills": found["kills"] and not way_out()}
