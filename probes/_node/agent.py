"""Starts an attempt's processes on this node, watches them and ends them.

It outlives the connection. All that it knows is in the spool's events, so a new agent can take
over from one that was killed.
"""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from . import trim
from .processes import Process, ProcessTable
from .spool import DONE, EVENTS, LAUNCHER, SPEC, STOP, VARIABLE, Spool, log_name, now

_TICK = 0.1
# Time for ranks that fail for the same reason to say so, and for helpers to end by themselves.
_SETTLE = 1.0
_PR_SET_CHILD_SUBREAPER = 36


class Kept:
    """A rank, or the launcher, with its keeper."""

    def __init__(self, pid: int, process: Process | None, keeper: Process | None) -> None:
        self.pid = pid
        self.process = process
        self.keeper = keeper
        self.asked = False
        self.missed = 0


class Agent:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._spec = spool.read(SPEC)
        self._table = ProcessTable()
        self._ranks: list[int] = [process["rank"] for process in self._spec["ranks"]]
        self._ours: list[int | None] = [None] if self._spec["launcher"] else list(self._ranks)
        self._keepers: dict[int, int | None] = {}
        self._children: list[subprocess.Popen[bytes]] = []
        self._live: dict[int | None, Kept] = {}
        self._exited: set[int | None] = set()
        self._events_read = 0
        self._launched = False
        self._failed_at: float | None = None
        self._stopping_at: float | None = None
        self._last_exit = now()

    def run(self) -> None:
        wakeup = _wake_on_child_exit()
        self._read_events()
        if not self._launched:
            self._launch()
        # Apart, because a sick GPU can block NVML for minutes, and a stop must still work.
        threading.Thread(target=self._sample, daemon=True).start()
        logs = [log_name(rank) for rank in (None, *self._ranks)]
        while not self._is_over():
            if select.select([wakeup], [], [], _TICK)[0]:
                os.read(wakeup, 4096)
            self._reap()
            self._notice_the_vanished()
            self._stop_if_due()
            trim.enforce_cap(self._spool, logs)
        self._sweep()
        os.close(self._spool.open_for_append(DONE))

    def _launch(self) -> None:
        self._spool.emit("launched")
        if self._spool.has(STOP):
            return
        errors = self._spool.open_for_append(log_name(None))
        for rank in self._ours:
            keeper = subprocess.Popen(
                [*self._spool.command("keeper"), LAUNCHER if rank is None else str(rank)],
                stdout=errors,
                stderr=errors,
                env={**os.environ, VARIABLE: self._spool.root},
                start_new_session=True,
            )
            self._children.append(keeper)  # Or subprocess would reap it behind our back.
            self._keepers[keeper.pid] = rank
        os.close(errors)

    def _sample(self) -> None:
        from .readings import sample_forever

        def running() -> dict[int, int]:
            return {rank: kept.pid for rank, kept in self._live.copy().items() if rank is not None}

        sample_forever(self._spool, running)

    def _read_events(self) -> None:
        with suppress(FileNotFoundError), open(self._spool.path(EVENTS), "rb") as file:
            file.seek(self._events_read)
            lines = file.read().rpartition(b"\n")[0]
            self._events_read += len(lines)
            for line in lines.split(b"\n"):
                with suppress(ValueError):
                    self._apply(json.loads(line))

    def _apply(self, event: dict[str, Any]) -> None:
        kind, rank = event["type"], event.get("rank")
        if kind == "launched":
            self._launched = True
        elif kind == "stopping":
            self._stopping_at = event["at"]
        elif kind == "started":
            self._exited.discard(rank)
            self._live[rank] = Kept(event["pid"], *self._identify(event))
        elif kind == "exited":
            self._live.pop(rank, None)
            self._exited.add(rank)
            self._last_exit = event["at"]
            # An end that nobody saw may have been a success, so it stops no other rank.
            failed = event["exit_code"] or event["signal"] or event["asked_by"]
            if failed and self._failed_at is None and (rank is None or not self._spec["restarts"]):
                self._failed_at = event["at"]

    def _identify(self, started: dict[str, Any]) -> tuple[Process | None, Process | None]:
        """The rank and its keeper, unless their pids have passed to strangers since."""
        source = self._table.source
        keeper, process = source.process(started["keeper"]), source.process(started["pid"])
        if keeper and not source.has_variable(keeper.pid, VARIABLE, self._spool.root):
            keeper = None
        if process and not keeper:
            marked = source.has_variable(process.pid, VARIABLE, self._spool.root)
            process = process if marked else None
        return process, keeper

    def _reap(self) -> None:
        """Collects our children, and records the ends that no keeper was left to record."""
        statuses = {}
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                statuses[pid] = status
        self._read_events()
        for rank, kept in self._live.items():
            if kept.pid in statuses:
                self._record_exit(rank, statuses[kept.pid], kept)
        for pid in statuses.keys() & self._keepers.keys():
            rank = self._keepers.pop(pid)
            if rank not in self._live and rank not in self._exited:
                self._spool.emit_exit(rank, statuses[pid], None)
        self._read_events()

    def _notice_the_vanished(self) -> None:
        for rank, kept in self._live.items():
            if self._table.is_alive(kept.keeper):
                continue
            if not self._table.is_alive(kept.process):
                kept.missed += 1
                if kept.missed == 3:  # By now its keeper's record, if any, would have been read.
                    self._record_exit(rank, None, kept)
            elif rank is not None and self._spec["launcher"]:
                # The launcher's SIGKILL was meant for the rank, and it counts the rank as dead.
                self._table.send(kept.process, signal.SIGKILL)

    def _record_exit(self, rank: int | None, status: int | None, kept: Kept) -> None:
        self._spool.emit_exit(rank, status, signal.SIGTERM if kept.asked else None)

    def _stop_if_due(self) -> None:
        if self._stopping_at is None:
            failed = self._failed_at is not None and now() >= self._failed_at + _SETTLE
            if not failed and not self._spool.has(STOP):
                return
            self._stopping_at = now()
            self._spool.emit("stopping")
        for rank, kept in self._live.items():
            if not kept.asked and (rank is not None or self._may_stop_launcher()):
                kept.asked = True
                has_keeper = self._table.is_alive(kept.keeper)
                self._table.send(kept.keeper if has_keeper else kept.process, signal.SIGTERM)
            elif now() >= self._stopping_at + self._spec["grace"]:
                kept.asked = True
                self._table.send(kept.keeper, signal.SIGTERM)
                self._table.send(kept.process, signal.SIGKILL)

    def _may_stop_launcher(self) -> bool:
        """A launcher is left to report its ranks' end, unless it would start them again."""
        quiet = len(self._live) == 1 and now() >= self._last_exit + _SETTLE
        return bool(quiet or self._spec["restarts"])

    def _is_over(self) -> bool:
        if self._live or self._keepers:
            if self._spec["launcher"] and None in self._exited and self._failed_at is None:
                self._failed_at = now()  # Ranks that outlive their launcher are stopped.
            return False
        return self._exited.issuperset(self._ours) or self._stopping_at is not None

    def _sweep(self) -> None:
        """Ends what the ranks left behind, and returns only when nothing of the attempt lives."""
        ask_at = now() + (_SETTLE if self._stopping_at is None else 0)
        kill_at = max((self._stopping_at or ask_at) + self._spec["grace"], ask_at + _TICK)
        asked = set()
        while True:
            self._reap()
            left = self._table.marked_or_below(VARIABLE, self._spool.root, os.getpid())
            if not left:
                return
            for process in left:
                if now() >= kill_at:
                    self._table.send(process, signal.SIGKILL)
                elif now() >= ask_at and process.pid not in asked:
                    asked.add(process.pid)
                    self._table.send(process, signal.SIGTERM)
            select.select([], [], [], _TICK / 2)


def _wake_on_child_exit() -> int:
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return readable


def _adopt_orphans() -> None:
    """A daemon that a rank forks then stays below us, even if it clears its environment."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def main() -> None:
    _adopt_orphans()
    Agent(Spool.around_this_code()).run()
    os._exit(0)  # The sampler may be inside NVML.
