"""The node's end of one connection. It mirrors the spool and passes requests on.

Only the link touches the network, so a slow or dead connection holds up nothing else.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import select
import signal
import sys
import time
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

from . import credentials
from .agent.agent_host import (
    AgentHost,
    StepWatch,
    find_agents,
    ignore_ending_signals,
    wake_on_child_exit,
)
from .agent.relay import Relay
from .agent_ahead import AgentAhead
from .checks import facts, kept
from .checks.reservations import Reservations
from .common import requests, saved_env, wire
from .common.restore import GuardedSpool, begin
from .common.spool import DONE, EVENTS, OWNER, SAVING, SPEC, STOP, Spool, now, raw
from .mirror import Mirror
from .pace import Pace
from .system import network, pyspy
from .system.gpu_processes import devices
from .system.gpus import GpuSource, open_gpus
from .system.processes import ProcessTable
from .system.removal import job_processes, remove

# The supervisor pings. Without that the connection is dead, even if sshd has not noticed.
_PING_TIMEOUT = 120
_CODE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_VERSION = os.path.basename(_CODE_FOLDER)
_SURVIVOR_SEARCH_EVERY = 5
_AGENT_MARGIN = 10  # Beyond a stop's grace.
_AWAIT_RESTORE = 10
_AWAIT_SUCCESSOR = 600
_BUSY_POLL = 0.01
_IDLE_POLL = 0.1
_LONGEST_ROUND = 1.0
_FLOOD = 256 << 10


class _OtherVersion:
    """The spool of an attempt that another version of ranktop started.

    Only these are the same in all versions: the spool's path, the logs and their `.floor` files,
    the `started` and `exited` events, `stop`, `done`, RANKTOP_OWNER, and that `spec.json` exists.
    So its agent can't be replaced, and the link ends the attempt itself if that agent has died.
    """

    def __init__(self, spool: Spool, grace: float) -> None:
        self._spool = spool
        self._grace = grace
        self._stopped_at: float | None = None
        self._search_at = now() + _SURVIVOR_SEARCH_EVERY

    def has_lost_its_agent(self) -> bool:
        """True if nothing of the attempt runs, or if a stop is overdue. Removal ends the rest."""
        if now() < self._search_at:
            return False
        self._search_at = now() + _SURVIVOR_SEARCH_EVERY
        if not self._spool.has(SPEC):
            sys.exit("its spool was deleted")
        if self._spool.has(STOP):
            self._stopped_at = self._stopped_at or now()
            options = requests.stop_options(self._spool)
            asked = options and options[2]  # `stop --grace` may allow more than the launch did.
            if now() > self._stopped_at + max(self._grace, asked or 0) + _AGENT_MARGIN:
                return True
        owned = ProcessTable().marked_or_below(OWNER, os.path.basename(self._spool.root), root=0)
        return all(process.pid == os.getpid() for process in owned)


class Link:
    def __init__(self, spool: Spool, cwd: str) -> None:
        self._spool = spool
        self._cwd = cwd
        self._listener: network.Listener | None = None
        self._mirrors: dict[str, Mirror] = {}
        self._agent_host: AgentHost | None = None
        self._ahead: AgentAhead | None = None
        self._step: StepWatch | None = None
        self._other_version: _OtherVersion | None = None
        self._receiver: Any = None
        self._scanner: Any = None
        self._profiles: Any = None
        self._next_check = 0.0
        self._drained = self._is_done = False
        self._stop: list[Any] | None = None
        self.has_run_setup = False
        self._relay = Relay(spool)
        self._pace: Pace | None = None  # Only in a large job.
        self._is_behind = False
        self._reservations = Reservations(spool)
        self._asked_for_spy = False
        self._silent_peers: list[list[str]] = []  # Answers that a thread has ready.

    @cached_property
    def _gpus(self) -> GpuSource:
        return open_gpus()

    def serve(self) -> None:
        has_login = saved_env.is_saved(self._spool)
        self._send("hello", started=self._spool.has(SPEC), has_login=has_login, now=now())
        decoder = wire.Decoder()
        signal.alarm(_PING_TIMEOUT)
        wait, wakeup = _BUSY_POLL, wake_on_child_exit()
        while True:
            ready = select.select([0, wakeup], [], [], wait)[0]
            if wakeup in ready:  # The agent may have finished.
                os.read(wakeup, 4096)
            if 0 in ready:
                received = os.read(0, 1 << 16)
                if not received:
                    return
                signal.alarm(_PING_TIMEOUT)
                for message, data in decoder.feed(received):
                    getattr(self, f"_on_{message['type']}")({**message, "data": data})
            busy = bool(self._mirrors) and self._forward()
            wait = 0 if busy else min(_IDLE_POLL, wait * 1.2 + _BUSY_POLL / 2)

    def _send(self, kind: str, data: bytes = b"", **fields: object) -> None:
        self._write(wire.encode({"type": kind, **fields}, data))

    def _write(self, frames: bytes) -> None:
        rest = memoryview(frames)
        while rest:
            rest = rest[os.write(1, rest) :]

    def _on_ping(self, message: dict[str, Any]) -> None:
        unsent = {mirror: mirror.unsent() for mirror in self._mirrors.values()}
        waited = max((mirror.waited(size) for mirror, size in unsent.items()), default=0)
        self._send(
            "pong", sent=message["sent"], now=now(), unsent=sum(unsent.values()), waited=waited
        )
        credentials.renew(self._spool, only_missing=True)  # Only a live connection is pinged.

    def dismiss_ahead(self) -> None:
        if self._ahead:
            self._ahead.dismiss()

    def _on_facts(self, message: dict[str, Any]) -> None:
        if message.get("is_launch") and "_gpus" not in vars(self):
            self._ahead = AgentAhead.if_possible(self._spool)
        try:
            saved_env.save(self._spool, credentials.for_the_job(self._spool))
        except OSError as error:
            sys.exit(self._why_no_spool(error))
        self.has_run_setup = saved_env.has_run_setup()
        # A Python that a module loaded needs them to start, and a reconnect runs no --setup.
        libraries = os.environ.get("LD_LIBRARY_PATH")
        found = facts.gather(self._cwd, self._spool.root, self._gpus, message)
        self._send("facts", **found, spool=self._spool.root, library_path=libraries)

    def _on_gpus(self, _message: dict[str, Any]) -> None:
        self._send("gpus", gpus=devices(self._gpus))

    def _on_usage(self, message: dict[str, Any]) -> None:
        found = self._reservations.usage(self._gpus, message["token"], message["is_patient"])
        self._send("usage", **found)

    def _on_reserve(self, message: dict[str, Any]) -> None:
        asked = (message[name] for name in ("run", "token", "gpus", "expected_free", "is_guess"))
        self._send("reserve", yes=self._reservations.reserve(*asked))

    def _on_has_script(self, message: dict[str, Any]) -> None:
        cwd = os.path.expanduser(message["cwd"] or self._cwd)
        self._send("has_script", yes=facts.is_file(cwd, message["name"]))

    def _on_own_gpus(self, message: dict[str, Any]) -> None:
        from .checks import own_gpus

        cwd = message["cwd"] or self._cwd
        self._send("own_gpus", yes=own_gpus.may_name_gpus(cwd, message["command"]))

    def _on_inspect(self, message: dict[str, Any]) -> None:
        from .checks.inspection import inspect

        self._send("inspect", **inspect(self._cwd, self._spool.root, self._gpus, message))

    def _on_runs(self, message: dict[str, Any]) -> None:
        from .system.abandoned import learn_runs

        learn_runs(self._spool, message["home"], message["tokens"])

    def _on_clear(self, message: dict[str, Any]) -> None:
        from .checks.leftovers import end

        self._send("clear", alive=end(message["leftovers"]))

    def _on_logins(self, message: dict[str, Any]) -> None:
        from .checks.ssh_logins import attempt

        self._send("logins", problems=attempt(message["names"]))

    def _on_listen(self, message: dict[str, Any]) -> None:
        self._on_unlisten(message)
        try:
            self._listener = network.Listener(
                message["port"], message["token"], message["loopback"]
            )
        except OSError as error:
            self._send("listen", problem=os.strerror(error.errno) if error.errno else str(error))
        else:
            self._send("listen", port=self._listener.port)

    def _on_reach(self, message: dict[str, Any]) -> None:
        self._send("reach", problems=network.reach(message["calls"], message["timeout"]))

    def _on_unlisten(self, _message: dict[str, Any]) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None

    def _on_route(self, message: dict[str, Any]) -> None:
        self._on_unlisten(message)
        self._send("route", **network.route_to(message["address"]))

    def _on_names(self, message: dict[str, Any]) -> None:
        self._send("names", names=[network.name_for(**peer) for peer in message["peers"]])

    def _on_sync(self, message: dict[str, Any]) -> None:
        from .sync.receiver import Receiver

        self._receiver = self._receiver or Receiver(self._cwd)
        self._send("sync", **self._receiver.handle(message, message["data"]))

    def _on_pull(self, message: dict[str, Any]) -> None:
        from .sync.sender import frames

        for fields, data in frames(message):
            self._send("pull", data, **fields)
            signal.alarm(_PING_TIMEOUT)  # The pings wait behind a transfer that moves.

    def _on_hold(self, message: dict[str, Any]) -> None:
        from .checkpoints.clients.during_setup import SetupGuard

        self._guard = SetupGuard(self._spool, message["request"], message["now"])
        self._send("hold", clients=self._guard.clients)

    def _on_copying(self, _message: dict[str, Any]) -> None:
        self._send("copying", is_copying=self._guard.holder.is_copying())

    def _on_release(self, _message: dict[str, Any]) -> None:
        self._send("release", kept=self._guard.finish())

    def _on_scan(self, message: dict[str, Any]) -> None:
        from .watch.scanner import ProcessScanner

        if not self._scanner:
            self._scanner = ProcessScanner(self._spool)
            kept.offered.clear()
            # Nobody would come back for this spool, so any end has to remove it.
            for number in (signal.SIGALRM, signal.SIGHUP, signal.SIGTERM):
                signal.signal(number, lambda *_: sys.exit(1))
        snapshot, logs = self._scanner.scan(message["with_stacks"])
        self._ask_for_spy()
        self._send("scan", logs, **snapshot)

    def _on_profile(self, message: dict[str, Any]) -> None:
        from .watch.profiles import Profiles

        self._profiles = self._profiles or Profiles(self._spool)
        answers = self._profiles.ask(message["pids"], message["order"])
        self._ask_for_spy()
        self._send("profile", **answers)

    def _on_trace(self, message: dict[str, Any]) -> None:
        from .inrank.profiling.trace_file import part

        pid, offset = message["pid"], message["offset"]
        self._send("trace", part(self._spool.root, pid, offset), pid=pid, offset=offset)

    def _ask_for_spy(self) -> None:
        if not self._asked_for_spy and self._spool.has(pyspy.WANTED):
            self._asked_for_spy = True
            self._send("spy", platform=pyspy.platform())

    def _why_no_spool(self, error: OSError) -> str:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise error
        return (
            f"{os.path.dirname(self._spool.root)} has no room for the logs ({error.strerror}). "
            "Free some space there, or export RANKTOP_SPOOL_DIR in --setup to name another folder"
        )

    def _begin(self, spec: dict[str, Any]) -> None:
        if not saved_env.is_saved(self._spool):  # The spool went with an earlier connection.
            saved_env.save(self._spool, credentials.for_the_job(self._spool))
        for name, text in spec.pop("files").items():
            with open(self._spool.path(name), "wb") as file:
                file.write(raw(text))
        begin(self._spool, _VERSION, json.dumps({**spec, "version": _VERSION}).encode())

    def _on_start(self, message: dict[str, Any]) -> None:
        spec = message["spec"]
        self._pace = Pace(*message["pace"]) if message.get("pace") else None
        credentials.renew(self._spool)
        if not self._spool.has(SPEC):
            if "files" not in spec:  # It had begun when we said hello, and must not begin again.
                sys.exit("its spool was deleted")
            try:
                self._begin(spec)
            except OSError as error:  # The plan names this spool, so it is too late for another.
                self._send("no_spool", reason=self._why_no_spool(error))
                return
        if spec["in_slurm"]:
            ignore_ending_signals()
        if (self._spool.read(SPEC) or {}).get("version") != _VERSION:
            self._other_version = _OtherVersion(self._spool, spec["longest_grace"] or spec["grace"])
        else:
            self._spool = spool = GuardedSpool(self._spool.root)
            self._agent_host = None if spec["in_slurm"] else AgentHost(spool, self._ahead)
            self._step = StepWatch(spool) if spec["in_slurm"] else None
        self._watch_step()  # Before the supervisor starts another.
        has_step = bool(self._step and self._step.is_running)
        self._send("start", is_other_version=bool(self._other_version), has_step=has_step)
        if self._agent_host:
            self._agent_host.keep_agent()
        self.dismiss_ahead()
        kept.store(self._spool)

    def _watch_step(self) -> None:
        if self._step and self._step.is_to_be_reported():
            self._send("no_step", was_killed=self._step.has_run)

    def _on_recover(self, _message: dict[str, Any]) -> None:
        """The spool is gone. It is restored from the files that the job or the agent holds."""
        table, deadline = ProcessTable(), now() + _AWAIT_RESTORE
        while True:
            job, agents = job_processes(table, self._spool), find_agents(self._spool)
            if self._spool.has(SPEC) or not (job or agents) or now() >= deadline:
                break
            with suppress(OSError), closing(GuardedSpool(self._spool.root)) as held:
                held.restore()
            for agent in agents:
                table.send(agent, signal.SIGCONT)
            time.sleep(0.2)
        self._send("recover", started=self._spool.has(SPEC), is_running=bool(job))

    def _on_follow(self, message: dict[str, Any]) -> None:
        ends = {EVENTS: message["data"]}
        asked = {
            n: Mirror(self._spool, n, at, ends.get(n, b"")) for n, at in message["offsets"].items()
        }
        mirrors = {**asked, **self._mirrors}
        # Events go last, so that a rank's last output arrive before its exit.
        self._mirrors = dict(sorted(mirrors.items(), key=lambda item: item[0] == EVENTS))
        self._drained = False

    def _on_request(self, message: dict[str, Any]) -> None:
        request = [message[name] for name in ("request", "id", "arguments")]
        for target in message["targets"]:
            requests.post(self._spool, target, *request)

    def _on_probe(self, message: dict[str, Any]) -> None:
        from threading import Thread

        from .checks.peer_probe import silent_ones

        def probe() -> None:
            self._silent_peers.append(silent_ones(message["addresses"]))

        Thread(target=probe, daemon=True).start()

    def _on_spy(self, message: dict[str, Any]) -> None:
        pyspy.receive(self._spool, message["data"], message["problem"])

    def _on_stored(self, message: dict[str, Any]) -> None:
        # Another version's ranks may not follow a log that is replaced.
        self._mirrors[message["name"]].release(message["offset"], not self._other_version)

    def _on_stop(self, message: dict[str, Any]) -> None:
        self._stop = message["options"]
        requests.post_stop(self._spool, message["options"])
        if message.get("others_are_saving"):
            self._spool.renew_note(SAVING, now())
        self._send("stop")

    def _on_remove(self, message: dict[str, Any]) -> None:
        if self._agent_host:
            self._agent_host.end_agent()
        self.dismiss_ahead()
        remove(self._spool, message["grace"])
        os._exit(0)

    def _due(self, pace: Pace) -> list[str] | None:
        """The files to send in a large job. None while everything waits for the next second."""
        urgent = (self._mirrors.get(name) for name in (EVENTS, requests.REPLIES))
        if self._is_done or self._is_behind or any(m and m.has_news() for m in urgent):
            return list(self._mirrors)
        if not pace.begins_a_second(now()):
            return None
        logs = (m for m in self._mirrors.values() if m.name not in (EVENTS, requests.REPLIES))
        return pace.in_turn([log.name for log in logs if log.has_news()])

    def _send_batch(self, readings: dict[str, Any] | None) -> bool:
        """In one write, because each packet wakes the supervisor. True if a file had news."""
        pace = self._pace
        if pace and readings:
            pace.hold(readings, now())
        names = self._due(pace) if pace else list(self._mirrors)
        if names is None:
            return False
        frames, sent, self._is_behind = pace.take_held() if pace else [], False, False
        until = now() + _LONGEST_ROUND
        for name in names:
            if self._is_behind and now() >= until and self._is_flood(name):
                continue  # On a slow link, exits, readings and the other logs go first.
            chunk = self._mirrors[name].read(is_final=self._is_done)
            if chunk:
                head = {"type": "data", "name": name, "offset": chunk.offset}
                frames.append(wire.encode(head, chunk.data))
                sent = True
                if len(chunk.data) >= _FLOOD:
                    self._write(b"".join(frames))
                    frames, self._is_behind = [], True
                    self._move_to_the_back(name)
        if readings and not pace:
            frames.append(wire.encode({"type": "readings", **readings}))
        self._write(b"".join(frames))
        return sent

    def _is_flood(self, name: str) -> bool:
        return name.endswith(".log") and self._mirrors[name].unsent() >= _FLOOD

    def _move_to_the_back(self, log: str) -> None:
        for name in (log, EVENTS):
            if name in self._mirrors:
                self._mirrors[name] = self._mirrors.pop(name)

    def _forward(self) -> bool:
        """Sends what is new. True if there may be more at once."""
        self._is_done = self._is_done or self._spool.has(DONE)
        sent = self._send_batch(None if self._other_version else self._relay.news())
        if self._other_version:
            if not self._is_done and self._other_version.has_lost_its_agent():
                self._is_done = sent = True  # The logs are read once more.
        else:
            self._ask_for_spy()
        while self._silent_peers:
            self._send("probe", silent=self._silent_peers.pop(0))
        if now() >= self._next_check:
            self._next_check = now() + 1
            self._spool.follow()
            if not self._spool.has(SPEC):
                self._spool.restore()
            if self._stop and not self._spool.has(STOP):
                requests.post_stop(self._spool, self._stop)
            self._watch_step()
            if self._agent_host and not self._is_done:
                with suppress(OSError):
                    self._agent_host.keep_agent()
        if self._is_done and not sent and not self._drained and self._spool.has(EVENTS):
            self._drained = True
            self._send("drained", files=len(self._mirrors))
        return sent


def main(cwd: str) -> None:
    os.environ.pop(saved_env.ROOM, None)
    spool = Spool.around_this_code()
    in_use = os.open(_CODE_FOLDER, os.O_RDONLY)
    with suppress(OSError):
        fcntl.flock(in_use, fcntl.LOCK_SH | fcntl.LOCK_NB)
    link = Link(spool, cwd)
    try:
        with suppress(BrokenPipeError, ConnectionResetError):
            link.serve()
    finally:
        link.dismiss_ahead()
        if link.has_run_setup and not spool.has(SPEC):
            _await_successor(spool, in_use)
        is_idle = not spool.has(SPEC) and not job_processes(ProcessTable(), spool)
        if is_idle and not _has_successor(in_use):
            remove(spool)


def _await_successor(spool: Spool, in_use: int) -> None:
    """The plan may be stored and on its way, and --setup is not run again for it."""
    if os.fork():
        os._exit(0)
    os.setsid()
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    deadline = now() + _AWAIT_SUCCESSOR
    while now() < deadline and os.fstat(in_use).st_nlink and not spool.has(SPEC):
        time.sleep(0.2)


def _has_successor(in_use: int) -> bool:
    """A supervisor that replaced a killed one may have come back before this link noticed."""
    try:
        fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
