"""Decides whose child a rank is, and in which session it runs."""

from __future__ import annotations

import os
import sys

from ..common.light import suppress

_SET_CHILD_SUBREAPER = 36


def adopt_orphans(is_wanted: bool = True) -> bool:
    """A daemon that a rank forks then stays below us, even if it clears its environment."""
    if sys.platform != "linux":
        return False
    import ctypes

    return not ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, int(is_wanted), 0, 0, 0)


def fork_apart(keeps_orphans: bool) -> int:
    """Like `os.fork`. The child leads a process group, in a session that it doesn't lead.

    In its parent's session, a paused rank would get SIGHUP at that parent's death. As a session's
    leader it could not call `os.setpgrp`. So a process in between makes the session, and ends.
    """
    if not adopt_orphans():
        return _fork_group()
    (told, tell), (adopted, adopt) = os.pipe(), os.pipe()
    if between := os.fork():
        os.close(tell)
        os.waitpid(between, 0)
        adopt_orphans(keeps_orphans)
        pid = int(os.read(told, 32) or 0)
        for descriptor in (told, adopted, adopt):
            os.close(descriptor)
        return pid or sys.exit("ranktop: cannot start a process for the rank")
    is_child = False
    try:
        os.setsid()
        if pid := _fork_group():
            os.write(tell, b"%d" % pid)
        is_child = not pid
    finally:
        if not is_child:
            os._exit(0)
    for descriptor in (told, tell, adopt):
        os.close(descriptor)
    os.read(adopted, 1)  # The rank must not see its parent change.
    os.close(adopted)
    return 0


def _fork_group() -> int:
    pid = os.fork()
    with suppress(OSError):  # Both sides set it, so it holds whichever runs first.
        os.setpgid(pid, pid)
    return pid
