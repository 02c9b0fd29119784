"""The parent of one rank, or of the launcher: sends its output to a file and records its end.

A launcher starts keepers in place of the script, so ranks look alike under every launcher, with
or without the hook. A keeper holds no pipe, so the rank runs on if it is killed.
"""

from __future__ import annotations

import os
import resource
import signal
import sys
from contextlib import suppress

from .spool import LAUNCHER, SPEC, VARIABLE, Spool, log_name, raw

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)


def main() -> None:
    spool = Spool.around_this_code()
    spec = spool.read(SPEC)
    role = sys.argv[1] if len(sys.argv) > 1 else os.environ["RANK"]
    rank = None if role == LAUNCHER else int(role)
    process = _find_process(spec, rank)
    environment = _environment(spool, spec, process, rank)

    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    child = os.fork()
    if child == 0:
        _become(spool, rank, spec["cwd"], process["argv"], environment)
    with suppress(OSError):  # Both sides set it, so it holds whichever runs first.
        os.setpgid(child, child)
    restart = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) if spec["launcher"] else 0
    spool.emit("started", rank=rank, pid=child, keeper=os.getpid(), restart=restart)
    status, asked_by = _wait(child)
    spool.emit_exit(rank, status, asked_by)
    _end_like(status)


def _find_process(spec: dict[str, Any], rank: int | None) -> Any:
    if rank is None:
        return spec["launcher"]
    for process in spec["ranks"]:
        if process["rank"] == rank:
            return process
    sys.exit(f"ranktop: the launcher started rank {rank} on a node that the plan does not give it")


def _environment(
    spool: Spool, spec: dict[str, Any], process: dict[str, Any], rank: int | None
) -> dict[bytes, bytes]:
    environment = {raw(name): raw(value) for name, value in spec["default_env"].items()}
    environment.update(os.environb)
    for name, value in {**spec["env"], **process["env"]}.items():
        if value is None:
            environment.pop(raw(name), None)
        else:
            environment[raw(name)] = raw(value)
    environment[raw(VARIABLE)] = os.fsencode(spool.root)
    environment[b"PWD"] = raw(spec["cwd"])
    if rank is not None and spec["hook"]:
        hook = os.fsencode(spool.path("code", "ranktop_node", "hook"))
        theirs = environment.get(b"PYTHONPATH")
        environment[b"PYTHONPATH"] = hook + b":" + theirs if theirs else hook
        environment[b"RANKTOP_KEEPER"] = f"{rank}:{os.getpid()}".encode()
    return environment


def _become(
    spool: Spool, rank: int | None, cwd: str, argv: list[str], environment: dict[bytes, bytes]
) -> NoReturn:
    try:
        os.setpgid(0, 0)
        for number in (*_FORWARDED, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        log = spool.open_for_append(log_name(rank))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.chdir(raw(cwd))
        os.execvpe(raw(argv[0]), [raw(word) for word in argv], environment)
    except OSError as error:
        os.write(2, raw(f"ranktop: cannot start {argv[0]}: {error.strerror}\n"))
    finally:
        os._exit(127)


def _wait(child: int) -> tuple[int, int | None]:
    """Returns the wait status, and the first signal by which the child was asked to end."""
    asked: list[int] = []

    def forward(number: int, _frame: object) -> None:
        if number in _ENDING:
            # ranktop and the launcher both ask. A second signal would cut into the handler
            # that is saving a checkpoint.
            if asked:
                return
            asked.append(number)
        with suppress(OSError):
            os.killpg(child, number)
            if number in _ENDING:
                os.killpg(child, signal.SIGCONT)

    for number in _FORWARDED:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
    status = os.waitpid(child, 0)[1]
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    return status, asked[0] if asked else None


def _end_like(status: int) -> NoReturn:
    """Lets the launcher see what it would have seen without a keeper."""
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The child's core file is the useful one.
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (number,))
        os.kill(os.getpid(), number)
    os._exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 1)
