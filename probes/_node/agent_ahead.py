"""A fork of the link that waits to become the agent, which saves a node the start of a Python.

It is made before the link has a thread or has opened NVML, neither of which survives a fork.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
import time
from array import array
from contextlib import suppress

from .agent.titles import show_as
from .common import saved_env
from .common.spool import Spool

_AWAIT_ANSWER = 5.0


class AgentAhead:
    def __init__(self, spool: Spool) -> None:
        self._socket, theirs = socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            try:
                _become_agent(spool, theirs)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(1)
        theirs.close()

    @classmethod
    def if_possible(cls, spool: Spool) -> AgentAhead | None:
        is_own_step = "RANKTOP_OWN_STEP" in os.environ  # The agent gets another.
        if sys.platform == "linux" and threading.active_count() == 1 and not is_own_step:
            with suppress(OSError):
                return cls(spool)
        return None

    def start(self, lock: int) -> bool:
        """False if another agent has to be started. It has done nothing by then."""
        with suppress(OSError), self._socket:
            self._socket.settimeout(_AWAIT_ANSWER)
            self._socket.sendmsg(
                [b"?"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [lock]))]
            )
            if self._socket.recv(1):
                return bool(self._socket.send(b"!"))
        self.kill()
        self.wait(1)
        return False

    def dismiss(self) -> None:
        """Unless it has been started."""
        if self._socket.fileno() >= 0:
            self._socket.close()
            self.kill()
            self.wait(1)

    def poll(self) -> None:
        with suppress(ChildProcessError):
            if self._pid and not os.waitpid(self._pid, os.WNOHANG)[0]:
                return
        self._pid = 0

    def kill(self) -> None:
        self.poll()
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)

    def wait(self, seconds: float) -> None:
        for _ in range(int(seconds * 1000)):
            self.poll()
            if not self._pid:
                return
            time.sleep(0.001)


def _become_agent(spool: Spool, link: socket.socket) -> None:
    """It holds nothing of the link's, and ends with the link until it is told to start."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(nothing, descriptor)
    os.closerange(3, link.fileno())
    os.closerange(link.fileno() + 1, max(map(int, os.listdir("/dev/fd"))) + 1)
    from .agent.agent import main

    if not link.recvmsg(1, socket.CMSG_SPACE(4))[1]:  # The lock, which stays open.
        return
    errors = spool.open_for_append("agent.err")
    os.dup2(errors, 1)
    os.dup2(errors, 2)
    os.close(errors)
    environment = saved_env.load(spool)
    os.environ.clear()
    os.environ.update(environment)
    if show_as(spool.command("agent")) and link.send(b".") and link.recv(1):
        link.close()
        main()
