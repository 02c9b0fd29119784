"""Starts an attempt's processes on this node, watches them and ends them.

It outlives the connection. All that it knows is in the spool's events, so a new agent can take
over from one that was killed.
"""

from __future__ import annotations

import os
import select
import time

from ..checkpoints.starts import HolderHost
from ..common import requests, trim
from ..common.light import Any, signal, suppress
from ..common.quick_json import loads
from ..common.restore import GuardedSpool
from ..common.spool import (
    DONE,
    FAILED,
    KEEPER,
    LAUNCHER,
    SPEC,
    STOP,
    VARIABLE,
    guessed_status_note,
    holder_note,
    log_name,
    now,
    rank_note,
    status_note,
)
from ..sync.edits import Edits
from ..system.background import keep_running
from ..system.processes import ExitStatuses, Process, ProcessTable, RankProcess
from .agent_host import wake_on_child_exit
from .forking import adopt_orphans
from .keeper import TAKEN, is_ending, start_keeper
from .nccl.log_file import NcclLogs
from .standby import Standby

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .held_keepers import HeldKeepers
    from .signalling import Signaller, SlurmSignals

_TICK = 0.1
# Time for a launcher to report, and for a rank's helpers to end by themselves.
_SETTLE = 1.0
_HEAD_START = 0.5  # The ranks have the cores to themselves, before the sampler and NVML load.
_CHECK_EVERY = 0.5
_AWAIT_LAUNCHERS_NOTE = 10  # In checks.
_LAST_PUMPING = 60.0
_LAST_NCCL_LOGS = 5.0
_LAST_LOOK_AT_CODE = 5.0
_MOST_LISTED = 20
_AWAIT_COLLECTION = 7 * 24 * 3600


class Agent:
    def __init__(self, spool: GuardedSpool) -> None:
        self._spool = spool
        self._spec = spec = spool.read(SPEC)
        self._table = ProcessTable()
        self._ranks: list[int] = [process["rank"] for process in spec["ranks"]]
        self._started_by: str = spec["started_by"]
        # The job's wrapper runs an sbatch script. Only the supervisor can tell when that is over.
        self._in_script = self._started_by == "script"
        self._is_under_srun = spec["rank_variable"] == "SLURM_PROCID"
        # Those whose end is this node's end.
        self._awaited: list[int | None] = [None] if spec["launcher"] else list(self._ranks)
        self._keepers: dict[int, int | None] = {}
        self._live: dict[int | None, RankProcess] = {}
        self._exited: set[int | None] = set()
        self._launchers_children: set[int] = set()  # The pids of ranks with no keeper above them.
        self._detached: set[Process] = set()  # Of the job, but perhaps neither marked nor below us.
        self._asked_groups: dict[int, int | None] = {}  # With the rank of each.
        self._pumps: set[Process] = set()
        self._statuses = ExitStatuses()
        self._standby = Standby(spool, len(self._ranks))
        self._nccl_logs = NcclLogs(spool, spec)
        self._events_read = 0
        self._launched = self._has_ended = False
        self._stop_at: float | None = None
        self._stopping_at: float | None = None
        self._stop: Signaller | None = None
        self._slurm: SlurmSignals | None = None
        self._held: HeldKeepers | None = None
        self._next_check = 0.0
        self._last_exit = now()

    def run(self) -> None:
        if self._spec["in_slurm"]:
            from .signalling import SlurmSignals

            self._slurm = SlurmSignals(self._spool, self._table, self._spec, self._live)
        wakeup, starter = wake_on_child_exit(), os.getppid()
        self._read_events()
        self._launch()
        if self._spec["in_slurm"] or self._started_by == "remote":
            from .held_keepers import HeldKeepers

            self._held = HeldKeepers(self._spool, self._table, self._spec)
        # Apart, because a faulty GPU can block NVML for minutes, and a stop must still work.
        spool = self._spool
        keep_running(spool, "taking readings", self._sample)
        keep_running(spool, "limiting the logs' size", lambda: trim.keep_cap(spool, self._logs))
        holder = HolderHost(spool, self._spec)
        holding = keep_running(spool, "guarding the earlier checkpoints", holder.run)
        standby = keep_running(spool, "guarding the logs", self._standby.run)
        nccl_logs = keep_running(spool, "following NCCL's log", self._nccl_logs.run)
        edits = Edits(spool, self._spec["cwd"])
        looking = keep_running(spool, "looking for edits of the code", edits.run)
        while not self._is_over():
            self._tick(wakeup)
        edits.has_ended.set()
        looking.join(_LAST_LOOK_AT_CODE)
        self._await_leftovers(wakeup)
        self._has_ended = True
        holder.has_ended.set()
        holding.join(_LAST_PUMPING)
        self._nccl_logs.finish()
        nccl_logs.join(_LAST_NCCL_LOGS)
        self._standby.finish()
        standby.join(_LAST_PUMPING)
        self._spool.mark(DONE)
        if self._held:
            self._held.release(with_step=True)
        with suppress(OSError):
            os.kill(starter, signal.SIGCHLD)  # Wakes the link.

    def await_collection(self) -> None:
        """A cleaner may come before a sleeping laptop does. Removing the spool ends this wait."""
        until = now() + _AWAIT_COLLECTION * (not self._spec["in_slurm"])
        while now() < until and not self._spool.is_taken():
            time.sleep(_CHECK_EVERY)
            self._standby.guard_spool()
            self._spool.mark(DONE)

    def _tick(self, wakeup: int, seconds: float = _TICK) -> None:
        if select.select([wakeup], [], [], seconds)[0]:
            os.read(wakeup, 4096)
        self._reap()
        if self._slurm:
            self._slurm.review(self._stop)
        if self._held:
            self._review_held(self._held)
        if self._in_script:  # The next step may be waiting for a rank's number.
            self._notice_unrecorded_exits()
        self._stop_if_due()
        if now() >= self._next_check:
            self._next_check = now() + _CHECK_EVERY
            self._check_periodically()

    def _review_held(self, held: HeldKeepers) -> None:
        if not held.review(self._live):
            self._stop_unless_told_sooner()
        if held.holds_a_rank and self._may_mpirun_end_the_job():
            held.release()

    def _may_mpirun_end_the_job(self) -> bool:
        """In Slurm it would end the other nodes' step too, where a rank may still be saving."""
        if self._is_under_srun:
            return False
        if self._spec["in_slurm"] and self._stop:
            return self._stop.rules.is_overdue
        return self._has_finished() if self._spec["in_slurm"] else is_ending(self._spool)

    def _check_periodically(self) -> None:
        if self._spool.is_taken():  # Each Python of the job would load that other user's hook.
            for process in self._table.marked_or_below(VARIABLE, self._spool.root, os.getpid()):
                self._table.send(process, signal.SIGTERM)
            os._exit(1)
        with suppress(OSError):
            os.utime(self._spool.path(SPEC))
        if self._stop:
            self._stop.review(self._job_processes(), has_lost_rank=bool(self._exited))
        self._notice_unrecorded_exits()
        requests.serve(self._spool, requests.AGENT, {"signal": self._send_signal, "ras": self._ras})
        if self._started_by == "remote":
            self._table.refresh()
            keepers = [started.keeper.pid for started in self._live.values() if started.keeper]
            self._detached = set(self._table.family([*keepers, *self._detached_pids()]))

    def _detached_pids(self) -> list[int]:
        ranks = [each.process for each in self._live.values() if self._in_script and each.process]
        return [p.pid for p in (*self._detached, *ranks) if self._table.is_alive(p)]

    def _launch(self) -> None:
        """Also those that a killed agent did not get to."""
        if not self._launched:
            self._spool.emit("launched")
        self._standby.reserve_space()
        if self._spool.has(STOP) or not (self._spec["launcher"] or self._started_by == "agent"):
            return
        for rank in (r for r in self._awaited if r not in self._live and r not in self._exited):
            errors = self._spool.open_for_append(log_name(None))
            keeper = start_keeper(self._spool, LAUNCHER if rank is None else str(rank), errors)
            self._keepers[keeper] = rank
            os.close(errors)

    def _logs(self) -> list[str]:
        return [log_name(rank) for rank in {None, *self._live.copy(), *self._ranks}]

    def _sample(self) -> None:
        while True:
            time.sleep(_HEAD_START)
            if self._has_ended:
                return
            with suppress(ImportError, OSError):  # A cleaner has just taken the code.
                from .sampler import sample_forever

                break

        def running() -> dict[int, int]:
            if self._has_ended:
                raise SystemExit  # Of this thread.
            return {
                rank: started.pid for rank, started in self._live.copy().items() if rank is not None
            }

        sample_forever(self._spool, running)

    def _read_events(self) -> None:
        lines = self._spool.events_from(self._events_read).rpartition(b"\n")[0]
        self._events_read += len(lines)
        for line in filter(None, lines.split(b"\n")):
            with suppress(ValueError):
                self._apply(loads(line))

    def _apply(self, event: dict[str, Any]) -> None:
        kind, rank = event["type"], event.get("rank")
        if kind == "launched":
            self._launched = True
        elif kind == "stopping":
            self._stopping_at = event["at"]
        elif kind == "started":
            self._exited.discard(rank)
            self._nccl_logs.add(rank, event["pid"])
            process, keeper = (self._known(event[role], event) for role in ("pid", "keeper"))
            self._live[rank] = RankProcess(event["pid"], process, keeper)
            if process and (event["keeper"] or self._in_script):
                self._statuses.watch(process.pid)
            if not event.get("is_parent", True):
                self._launchers_children.add(event["pid"])
        elif kind == "asked" and rank in self._live:
            self._live[rank].asked = True
            self._asked_groups[self._live[rank].pid] = rank
        elif kind == "pump":
            process = self._known(event["pid"], event)
            self._pumps = {p for p in (*self._pumps, process) if p and self._table.is_alive(p)}
            self._standby.add_pump(event, process)
        elif kind == "exited":
            self._note_exit(event)
        elif kind == "unattended":
            self._stop_unless_told_sooner()

    def _note_exit(self, event: dict[str, Any]) -> None:
        rank = event["rank"]
        gone = self._live.pop(rank, None)
        if gone:
            self._statuses.take(gone.pid)
        holder = self._spool.noted(holder_note(rank)) if self._in_script else None
        if gone and holder and holder[0] == gone.pid:
            self._spool.remove(holder_note(rank))
        self._exited.add(rank)
        self._last_exit = event["at"]
        self._detached.update(filter(None, (self._known(pid, event) for pid in event["left"])))
        # A command that starts the other ranks may be a rank itself.
        for other, started in list(self._live.items()):
            if rank is None and gone and started.pid == gone.pid:
                del self._live[other]
                self._spool.append({**event, "rank": other, **self._spool.end_of_log(other)})
        # An end that nobody saw may have been a success, so it stops no other rank.
        failed = event["exit_code"] or event["signal"] or event["asked_by"]
        has_parent = self._started_by == "command" and None not in self._exited  # That decides.
        has_parent |= self._in_script
        if failed and (rank is None or not (self._spec["restarts"] or has_parent)):
            self._stop_unless_told_sooner()

    def _stop_unless_told_sooner(self) -> None:
        """The supervisor sees all nodes, and so knows when the culprit has said why it failed."""
        self._stop_at = self._stop_at or now() + self._spec["culprit_wait"] + 2 * _SETTLE

    def _known(self, pid: int | None, event: dict[str, Any]) -> Process | None:
        """The process that an event speaks of, unless its pid has passed to another since."""
        source, since = self._table.source, now() - event["at"]
        process = source.process(pid) if pid else None
        if process and source.age(process) < since:
            return process if source.has_variable(process.pid, VARIABLE, self._spool.root) else None
        return process

    def _reap(self) -> None:
        """Collects our children, and records the ends that no keeper was left to record."""
        statuses, options = {}, self._held.wait_options if self._held else 0
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG | options)
                if not pid:
                    break
                statuses[pid] = status
        self._read_events()
        for rank, started in list(self._live.items()):
            if started.pid in statuses and self._table.is_alive(started.keeper):
                self._spool.note(status_note(started.pid), [statuses[started.pid], now()])
            elif started.pid in statuses:
                self._record_exit(rank, statuses[started.pid])
        for pid in statuses.keys() & self._keepers.keys():
            rank = self._keepers.pop(pid)
            if rank not in self._live and rank not in self._exited and statuses[pid] != TAKEN << 8:
                self._record_exit(rank, statuses[pid])

    def _notice_unrecorded_exits(self) -> None:
        for rank, started in list(self._live.items()):
            has_keeper, note = self._table.is_alive(started.keeper), status_note(started.pid)
            is_launchers_child = started.pid in self._launchers_children
            if has_keeper and not is_launchers_child:
                continue
            if rank is not None and not self._spool.has(rank_note(started.pid)):
                self._spool.note(rank_note(started.pid), rank)  # Its parent goes by this note.
            if not self._table.is_alive(started.process):
                started.missed += 1
                if has_keeper and started.missed >= _AWAIT_LAUNCHERS_NOTE:
                    self._spool.note(note, [self._statuses.take(started.pid), now()])
                # By the third time, its parent's record, if any, would have been read.
                elif not has_keeper and started.missed >= 3:
                    status = self._statuses.take(started.pid)
                    guess = self._spool.noted(guessed_status_note(started.pid))
                    status = guess if status is None else status
                    self._record_exit(rank, *self._spool.noted(note) or (status,))
                    self._spool.remove(note)
            elif rank is not None and not is_launchers_child:
                self._on_keeper_lost(started)

    def _on_keeper_lost(self, started: RankProcess) -> None:
        """A launcher that started the keeper has killed it, or counts the rank as dead."""
        if self._held and self._held.covers(started):
            return
        if self._spec["restarts"] and not self._stop:
            self._table.send(started.process, signal.SIGKILL)
        elif self._started_by in ("launcher", "remote"):
            self._stop_unless_told_sooner()

    def _record_exit(self, rank: int | None, status: int | None, at: float | None = None) -> None:
        started = self._live.get(rank)
        asked_by = (
            started and started.asked and (self._spool.asked_by(started.pid) or signal.SIGTERM)
        )
        self._spool.emit_exit(rank, status, asked_by or None, at=at)
        self._read_events()
        self._live.pop(rank, None)  # Even if a full disk dropped the record.
        self._exited.add(rank)

    def _send_signal(self, name: str, chosen: int | None, from_slurm: bool = False) -> None:
        from ..system.heartbeats import main_process

        if from_slurm and self._slurm:
            self._slurm.take_from_batch_shell(name)
            return
        for rank, started in self._live.items():
            if rank is not None and chosen in (None, rank):
                target = main_process(self._spool, self._table, started.pid)
                self._table.send(target, getattr(signal, name))

    def _ras(self, step: str, *arguments: Any) -> object:
        from .nccl.ras_query import Ras

        ranks = {rank: started.pid for rank, started in self._live.items()}
        ras = Ras(self._spool, ranks, lambda: self._stop.rules if self._stop else None)
        return lambda: getattr(ras, step)(*arguments)

    def _is_told_to_stop(self) -> bool:
        return self._spool.has(STOP) and not self._has_finished()

    def _has_finished(self) -> bool:
        """Whether the whole job has, as the supervisor says, and so have the ranks here."""
        reason, *_ = requests.stop_options(self._spool) or ("failure",)
        has_all_ends = self._exited.issuperset(self._awaited)
        has_all_ends |= self._started_by == "remote" and self._exited.issuperset(self._ranks)
        return reason == "finished" and has_all_ends and not self._in_script

    def _begin_stop(self, at: float) -> Signaller:
        from .signalling import Signaller

        self._stop = Signaller(
            self._spool, self._table, self._spec, at, self._live, self._asked_groups
        )
        return self._stop

    def _stop_if_due(self) -> None:
        if self._stopping_at is None:
            if not self._is_told_to_stop() and (self._stop_at is None or now() < self._stop_at):
                return
            self._read_events()
            if not self._is_told_to_stop() and self._stop_at is None:
                return
            self._stopping_at = now()
            self._spool.emit("stopping")
        self._spool.mark(FAILED)  # The keepers leave the signals to us.
        stop = self._stop or self._begin_stop(self._stopping_at)
        stop.rules.read_request()
        stop.signal_the_spared()
        self._table.refresh()
        for rank, started in self._live.items():
            if not started.asked and (stop.rules.is_overdue or self._may_ask(rank)):
                stop.ask(rank, started)
            elif stop.rules.is_overdue:
                stop.kill(rank, [started.process] if started.process else [])

    def _may_ask(self, rank: int | None) -> bool:
        """A launcher is left to report its ranks' end, unless it would start them again."""
        if self._started_by == "command":  # Its ranks get the signal through it.
            return rank is None or None not in self._live
        if rank is None and self._started_by == "remote" and self._spec["in_slurm"]:
            return not self._exited and len(self._live) == 1  # It would end the other nodes' step.
        quiet = len(self._live) == 1 and now() >= self._last_exit + _SETTLE
        return bool(rank is not None or quiet or self._spec["restarts"])

    def _job_processes(self) -> list[Process]:
        """Without our own."""
        ours, detached = {(p.pid, p.born) for p in self._pumps}, self._detached_pids()
        found = self._table.marked_or_below(VARIABLE, self._spool.root, os.getpid(), detached)
        return [p for p in found if (p.pid, p.born) not in ours and not self._is_helper(p)]

    def _is_helper(self, process: Process) -> bool:
        """Such as py-spy, or a pump that is yet to announce itself."""
        words = self._table.source.arguments(process.pid)
        is_pump = words[:1] == [KEEPER] or self._spool.script("pumping") in words[-2:]
        return is_pump or process.group == os.getpid()

    def _is_over(self) -> bool:
        if self._held and self._held.holds_a_rank and not self._is_under_srun:
            return False
        if self._live or self._keepers:
            has_lost_launcher = None in self._exited and self._started_by != "command"
            running = (self._table.is_alive(started.process) for started in self._live.values())
            if has_lost_launcher and any(running):
                self._stop_unless_told_sooner()  # Its ranks have outlived the launcher.
            return False
        has_all_ends = self._exited.issuperset(self._awaited) and not self._in_script
        return has_all_ends or self._stopping_at is not None

    def _await_leftovers(self, wakeup: int) -> None:
        """Returns once nothing of the attempt lives. After a success that is up to the job."""
        settled_at = now() + _SETTLE
        while left := self._job_processes():
            if not self._stop and now() >= settled_at:
                # Slurm ends them with the step anyway.
                if self._spec["in_slurm"] or (self._stop_at and not self._has_finished()):
                    self._begin_stop(now())
                else:
                    self._stop_at = None
                    self._list(left)
                    while not self._stop and any(map(self._table.is_alive, left)):
                        self._tick(wakeup, _CHECK_EVERY)
            if self._stop:
                self._stop.end_leftovers(left)
            self._tick(wakeup, _TICK / 2)
        until = now() + _SETTLE  # A process that we can't see may hold a pipe.
        while now() < until and any(map(self._table.is_alive, self._pumps)):
            time.sleep(0.002)
        self._reap()

    def _list(self, left: list[Process]) -> None:
        from ..system.gpu_processes import describe_process

        pids = {process.pid for process in left}
        tops = [process for process in left if process.parent not in pids][:_MOST_LISTED]
        commands = ((p.pid, describe_process(p.pid).get("command")) for p in tops)
        listed = [{"pid": pid, "command": command or "?"} for pid, command in commands]
        self._spool.emit("leftrunning", processes=listed)


def main() -> None:
    adopt_orphans()
    agent = Agent(GuardedSpool.around_this_code())
    agent.run()
    agent.await_collection()
    os._exit(0)  # The sampler may be inside NVML.
