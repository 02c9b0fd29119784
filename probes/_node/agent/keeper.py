"""Starts one rank, or the launcher, moves its output to a file and records its end.

A launcher starts keepers in place of the script, so ranks look alike under every launcher, with
or without the hook. Under a Python launcher the keeper steps aside, and the launcher's child
becomes the rank. Elsewhere it is the rank's parent. If it is killed, the agent does its work.
"""

from __future__ import annotations

import os
import resource
import sys
import time

from ..checkpoints import starts
from ..common import output, saved_env
from ..common.light import Any, NoReturn, signal, suppress
from ..common.requests import post_stop
from ..common.restore import GuardedSpool
from ..common.spool import (
    CLAIMS,
    DONE,
    FAILED,
    FIRST_PYTHON,
    HOOK,
    LAUNCHER,
    LAUNCHERS,
    RANK,
    SPEC,
    STOP,
    TERMINATED,
    VARIABLE,
    Spool,
    asked_note,
    now,
    raw,
    signal_note,
    status_note,
)
from .agent_host import HANDLED, WARNINGS, wake_on_child_exit
from .forking import adopt_orphans, fork_apart
from .pumping import close_inherited, pump_to_the_end, pump_until
from .titles import mark_as_of_the_job, show_as_keeper

AS = "--ranktop-as"  # How the agent names the role. A launcher names it in a variable.
_SPEC_TIMEOUT = 120
_LOOK_EVERY = 0.1
_LONGEST_KILL_WAIT = 900
TAKEN = 98  # The exit status of a keeper whose rank has one already.


class Keeper:
    def __init__(self, spool: Spool, arguments: list[str]) -> None:
        self._spec = _await_spec(spool)
        self._spool = GuardedSpool(spool.root)
        by_agent = arguments[:1] == [AS]
        role = arguments[1] if by_agent else os.environ[self._spec["rank_variable"]]
        self._rank = None if role == LAUNCHER else int(role)
        # An agent that takes over can't know which keepers the killed one had just started.
        if by_agent and not spool.note(f"{CLAIMS}/keeper-{role}", os.getpid()):
            os._exit(TAKEN)
        show_as_keeper(role)
        self._process = self._find_process()
        self._added = [] if by_agent else arguments
        self._child = 0
        self._status: int | None = None

    def _find_process(self) -> Any:
        if self._rank is None:
            return self._spec["launcher"]
        for process in self._spec["ranks"]:
            if process["rank"] == self._rank:
                return process
        sys.exit(f"ranktop: the launcher put rank {self._rank} on another node than the plan does")

    def run(self) -> NoReturn:
        remote = self._spec["started_by"] == "remote" and self._rank is not None
        if remote:  # The agent is not above us, and learns from us of the daemons that are left.
            adopt_orphans()
        environment = self._environment(
            saved_env.over_launchers(self._spool) if remote else os.environ
        )
        environment.pop(raw(starts.EARLIER), None)  # That of a job that has started this one.
        if earlier := starts.before_rank(self._spool, self._spec, self._rank):
            environment[raw(starts.EARLIER)] = raw(earlier)
            from ..checkpoints.clients.stand_ins import changes

            found = changes(os.fsdecode(environment.get(b"PATH", b"")), self._spool.root)
            environment.update((os.fsencode(k), os.fsencode(v)) for k, v in found.items())
            if starts.is_stopped_before_the_copies(self._spool):
                self._spool.emit_exit(self._rank, signal.SIGTERM, signal.SIGTERM)
                sys.exit(128 + signal.SIGTERM)
        readable, writable = output.new_pipe(len(self._spec["ranks"]))
        is_new = not self._spool.started_as(self._rank)
        pump = output.Pump(self._spool, self._rank, readable, is_intact=is_new)
        signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
        if self._rank is not None and str(os.getppid()) in os.environ.get(LAUNCHERS, "").split():
            self._step_aside(pump, writable)
            self._become(environment, readable, writable)
        self._child = fork_apart(keeps_orphans=remote)
        if self._child == 0:
            self._become(environment, readable, writable)
        os.close(writable)
        self._register(pump, os.getpid(), is_parent=True)
        status = self._wait(pump)
        left = _children() if remote else []
        in_step = remote and self._spec["in_slurm"]
        stays = in_step and not self._spec["launcher"]  # mpirun's own node is in the agent's step.
        if stays:
            pump.move_the_rest()
        else:
            self._leave_output(pump)
        asked_by = self._spool.asked_by(self._child)
        if status and not asked_by and not self._spec["restarts"]:
            self._spool.mark(FAILED)
        self._spool.emit_exit(self._rank, status, asked_by, left, pump.last_dropped)
        if stays:  # Slurm ends a step with its tasks, and a shell script's Python may be saving.
            pump_until(self._has_nothing_left, self._spool, pump, patience=_LOOK_EVERY)
            pump.move_the_rest()
        # mpirun would end its step, and so the ranks that save on other nodes. ranktop stops them.
        _end_like(0 if in_step and self._spec["rank_variable"] != "SLURM_PROCID" else status)

    def _has_nothing_left(self) -> bool:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return True
        return self._spool.has(DONE)

    def _register(self, pump: output.Pump, keeper: int, is_parent: bool) -> None:
        pump.announce(keeper)
        restart = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
        self._spool.register(self._rank, self._child, keeper, restart=restart, is_parent=is_parent)

    def _step_aside(self, pump: output.Pump, writable: int) -> None:
        """The keeper goes on in a grandchild, because a rank may wait for all its children."""
        self._child = os.getpid()
        with suppress(OSError):  # Under torchrun it leads a group already.
            os.setpgid(0, 0)
        if between := os.fork():
            if os.waitpid(between, 0)[1]:
                sys.exit("ranktop: cannot start a process for the rank's output")
            return
        try:
            os.setsid()
            os.close(writable)
            if keeper := os.fork():
                self._register(pump, keeper, is_parent=False)
                os._exit(0)
            _leave_launcher()
            self._record_noted_end(pump)
            pump_to_the_end(self._spool, pump)
        finally:
            os._exit(1)

    def _record_noted_end(self, pump: output.Pump) -> None:
        """The launcher notes it, or else the agent."""
        spool, note = self._spool, status_note(self._child)
        pump_until(lambda: spool.has(note), spool, pump, patience=_LOOK_EVERY)
        status, at = spool.noted(note) or (None, None)
        pump.move_the_rest()
        spool.emit_exit(self._rank, status, spool.asked_by(self._child), [], pump.last_dropped, at)
        spool.remove(note)

    def _leave_output(self, pump: output.Pump) -> None:
        """What the rank has started may write on, but the launcher waits for this process."""
        pump.move_the_rest()
        if pump.is_finished():
            return
        if pid := os.fork():
            pump.announce(pid)
            return
        _leave_launcher()
        signal.set_wakeup_fd(-1)
        pump_to_the_end(self._spool, pump)

    def _environment(self, inherited: Any) -> dict[bytes, bytes]:
        spec, spool = self._spec, self._spool
        environment = {raw(name): raw(value) for name, value in spec["default_env"].items()}
        environment.update((os.fsencode(k), os.fsencode(v)) for k, v in inherited.items())
        hook = os.fsencode(spool.path("code", "ranktop_node", "hook"))
        environment.pop(raw(HOOK), None)
        if environment.pop(raw(LAUNCHERS), None) is not None:  # Both were for the launcher.
            folders = environment.pop(b"PYTHONPATH", hook).split(b":")
            if own := [folder for folder in folders if folder != hook]:
                environment[b"PYTHONPATH"] = b":".join(own)
        for name, value in {**spec["env"], **self._process["env"]}.items():
            if value is None:
                environment.pop(raw(name), None)
            else:
                environment[raw(name)] = raw(value)
        environment[raw(VARIABLE)] = os.fsencode(spool.root)
        environment[b"PWD"] = raw(spec["cwd"])
        is_launcher = self._rank is None and spec["started_by"] == "launcher"
        if is_launcher:
            environment[raw(LAUNCHERS)] = b""
        is_job = self._rank is not None or spec["started_by"] == "command"
        if is_launcher or (is_job and spec["hook"]):
            theirs = environment.get(b"PYTHONPATH")
            environment[b"PYTHONPATH"] = hook + b":" + theirs if theirs else hook
            environment[raw(HOOK)] = hook
            for name in (RANK, FIRST_PYTHON):  # Those of a job that has started this one.
                environment.pop(raw(name), None)
        return environment

    def _become(self, environment: dict[bytes, bytes], readable: int, writable: int) -> NoReturn:
        argv = list(self._process["argv"])
        if self._process["arguments_at"]:  # Such as --local-rank=N, where the script expects it.
            argv[self._process["arguments_at"] : self._process["arguments_at"]] = self._added
        try:
            for number in (*HANDLED, signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            # A shell can't trap a signal that it was started ignoring.
            is_shell = argv[0].endswith("sh") and self._spec["started_by"] == "command"
            if self._rank is None and self._spec["in_slurm"] and not is_shell:
                for number in WARNINGS:  # Slurm's warning is for the ranks, and would kill this.
                    signal.signal(number, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            if self._spec["hook"] and self._rank is not None:
                environment[raw(RANK)] = raw(f"{self._rank}:{os.getpid()}:keeper")
            environment[raw(output.VARIABLE)] = raw(output.hold_open(readable))
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(writable, 1)
            os.dup2(writable, 2)
            os.chdir(raw(self._spec["cwd"]))
            os.execvpe(raw(argv[0]), [raw(word) for word in argv], environment)
        except OSError as error:
            os.write(2, raw(f"ranktop: cannot start {argv[0]}: {error.strerror}\n"))
        finally:
            os._exit(127)

    def _wait(self, pump: output.Pump) -> int:
        wakeup = wake_on_child_exit()
        for number in HANDLED:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED)
        pump_until(self._has_ended, self._spool, pump, (wakeup,))
        signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
        return self._status or 0

    def _has_ended(self) -> bool:
        while self._status is None:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return False
            self._status = status if pid == self._child else None
        return True

    def _on_signal(self, number: int, _frame: object) -> None:
        spool = self._spool
        if number not in WARNINGS and is_ending(spool):
            return
        if self._spec["in_slurm"]:  # Only the agent can tell whether the rank has had it too.
            spool.note(signal_note(number), now())
            if number not in WARNINGS:
                may_ask(spool, self._rank, self._child, number)
        elif number in WARNINGS:
            self._send(number)
        elif self._spec["started_by"] == "remote":
            post_stop(spool, ["failure", None, None, True])  # mpirun has seen one on another node.
        elif may_ask(spool, self._rank, self._child, number):
            self._send(number)
            self._send(signal.SIGCONT)

    def _send(self, number: int) -> None:
        with suppress(OSError):
            os.killpg(self._child, number)


def is_ending(spool: Spool) -> bool:
    """From then on, the agent alone chooses each rank's signal and its time."""
    return spool.has(FAILED) or spool.has(STOP)


def slurm_will_kill(spool: Spool) -> bool:
    """After its SIGTERM the ranks have all the time that Slurm gives, which a node can't know."""
    at = spool.noted(TERMINATED)
    return at is not None and now() < at + _LONGEST_KILL_WAIT


def _leave_launcher() -> None:
    close_inherited()
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)


def may_ask(spool: Spool, rank: int | None, pid: int, number: int) -> bool:
    """Only once: a second signal would cut into the handler that is saving a checkpoint."""
    is_first = spool.note(asked_note(pid), int(number))
    if is_first:
        spool.emit("asked", rank=rank, pid=pid, signal=int(number))
    return is_first


def _await_spec(spool: Spool) -> Any:
    """Another node's launcher can be quicker than the plan's way to this one."""
    for _ in range(_SPEC_TIMEOUT * 20):
        if spec := spool.read(SPEC):
            return spec
        time.sleep(0.05)
    sys.exit("ranktop: the plan never reached this node")


def _children() -> list[int]:
    with suppress(OSError), open(f"/proc/self/task/{os.getpid()}/children") as file:
        return [int(pid) for pid in file.read().split()]
    return []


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


def start_keeper(spool: Spool, role: str, errors: int) -> int:
    """From the agent, before it has a thread. A fork saves each rank the start of a Python."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (*HANDLED, signal.SIGCHLD):
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        os.dup2(errors, 1)
        os.dup2(errors, 2)
        os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)  # The agent's lock too.
        os.environ.pop(saved_env.ROOM, None)
        os.environ[VARIABLE] = spool.root
        if not mark_as_of_the_job(spool.root):
            os.execv(sys.executable, [*spool.command("keeper"), AS, role])
        Keeper(Spool(spool.root), [AS, role]).run()
    except SystemExit as leaving:
        if isinstance(leaving.code, int):
            status = leaving.code
        else:
            print(leaving.code, file=sys.stderr)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        with suppress(OSError):
            sys.stderr.flush()
        os._exit(status)


def main() -> None:
    Keeper(Spool.around_this_code(), sys.argv[1:]).run()
