"""The process that holds a node's earlier checkpoints while `--setup` or the ranks run.

It drops each one that the job has resumed from, and keeps each one that the job has destroyed
unread. It is a process of its own because it has thousands of files open, on disks that may hang.
"""

from __future__ import annotations

import errno
import json
import os
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any, Callable

from ..common.bounded import Call
from ..common.spool import CLAIMS, OWNER, SPEC, Spool, now
from . import aside, search
from .held import ANYWHERE, BESIDE_IT, ON_THE_NODE, Folders, Held, waiting_writers
from .period import Period
from .resuming import Loads, index_name
from .starts import COPIED, COPYING, FINISH, READY

_LONGEST_WAIT = 12.0  # Of the job, for all but the copies.
_ALWAYS_COPIED = 64 << 20  # A copy outlasts this process, and makes no writer wait.
_COPIED_AT_ONCE = 2 << 30
_LEFT_ON_THE_NODE = 50 << 30
_CLAIM_LASTS = 120.0  # Without progress. NFS may show a file's old size for a minute.
_FILES_A_SECOND = 100  # That each node asks a file server about.
_LONGEST_ROUND = 30.0
_MOST_REPORTS = 50


class Holder:
    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._period = period = Period(request["earlier"])
        # There is none yet during `--setup`.
        self._spool = Spool(request["spool"]) if request["spool"] else None
        self._loads = Loads(self._spool, period) if self._spool else None
        name = period.name if self._spool else f"setup-{period.name}"
        self._folders = Folders(period, name, request["owner"])
        self._files: list[Held] = []
        self._changed: set[Held] = set()
        self._lost_from: set[str] = set()  # The folders of the checkpoints that were destroyed.
        self._rescues: dict[Held, threading.Thread] = {}
        self._reports: list[dict[str, Any]] = []
        self._is_search_whole, self._has_new_files = True, False
        self._progress: list[int] = []
        self._is_linked, self._is_ready = threading.Event(), threading.Event()

    def run(self, wakeup: int) -> None:
        _in_background(self._secure)
        began, has_said_ready, review_at = now(), False, 0.0
        is_awaited = not self._spool
        while True:
            if not has_said_ready and (self._is_ready.wait(0.02) or now() > began + _LONGEST_WAIT):
                has_said_ready = True
                self._note_progress()
                _say(READY)
            elif has_said_ready:
                self._note_progress()
            if has_said_ready and is_awaited and self._is_ready.is_set():
                is_awaited = False
                _say(COPIED)
            ready = select.select([0, wakeup], [], [], 0.5 * has_said_ready)[0]
            signals = os.read(wakeup, 4096) if wakeup in ready else b""
            if 0 in ready or (signal.SIGTERM in signals and not self._spool):
                break
            self._drop_resumed()
            self._serve_writers()
            if now() >= review_at and self._is_linked.is_set():
                self._review()
                review_at = now() + min(_LONGEST_ROUND, 1 + len(self._files) / _FILES_A_SECOND)
        # If the agent was killed, the next one carries on with the same links.
        if not self._spool or os.read(0, 64) == FINISH or not self._spool.has(SPEC):
            self._finish()

    def _note_progress(self) -> None:
        """The ranks wait for as long as it changes."""
        if self._files and not self._is_ready.is_set():
            wanted = [held for held in self._files if held.needs_copy]
            done, total = sum(h.copied for h in wanted), sum(h.info.st_size for h in wanted)
            if self._progress != (progress := [done, total, len(self._files)]):
                self._progress = progress
                if self._spool:
                    self._spool.renew_note(f"{CLAIMS}/copying-{self._period.restart}", progress)
                elif self._request["earlier"]["attempt"] > 1:  # Or nobody reads it.
                    _say(COPYING)

    def _secure(self) -> None:
        try:
            try:
                self._link_all()
            finally:
                self._is_linked.set()
            self._protect(list(self._files))
        finally:
            if self._spool:
                self._spool.note(f"{CLAIMS}/copied-{self._period.restart}", True)
            self._is_ready.set()
        if not self._is_search_whole:
            known = {held.name for held in self._files}
            more = {h.name: h for h in self._search(is_thorough=True) if h.name not in known}
            for held in more.values():
                self._hold(held)
            self._has_new_files = True
            self._protect(list(more.values()))

    def _protect(self, files: list[Held]) -> None:
        """Against a write in place. Where no lease can make a writer wait, only a copy helps."""
        exposed = [h for h in files if h.is_checkpoint and not h.is_kept and not h.is_dropped]
        unleased = [held for held in exposed if not held.lease()]
        for held in unleased:
            held.needs_copy = True
        total = sum(held.info.st_size for held in exposed)
        first = _fitting(exposed, _ALWAYS_COPIED) + _fitting(unleased, _COPIED_AT_ONCE)
        self._copy(first, min(total, _COPIED_AT_ONCE), ANYWHERE)
        self._copy(unleased, total, BESIDE_IT)
        for held in unleased:
            with suppress(OSError):
                if not held.is_dropped and not held.has_copy():
                    held.make_copy(min(total, _LEFT_ON_THE_NODE), ON_THE_NODE)

    def _link_all(self) -> None:
        spool, index = self._spool, index_name(self._period)
        stored = spool.read(index) if spool else None
        if stored is None:
            files = self._search()
        else:
            files = [Held.from_json(each, self._folders) for each in stored]
        for held in {held.name: held for held in files}.values():
            self._hold(held)
        if spool:
            with suppress(OSError):
                spool.write(index, [held.to_json() for held in self._files])
        if not self._period.restart:
            self._folders.clear_older({held.name for held in self._files})

    def _search(self, is_thorough: bool = False) -> list[Held]:
        request = self._request
        named = search.named_places(request["words"], {**os.environ, **request["variables"]})
        likely = [*request["earlier"]["folders"], os.environ["PWD"]]
        seen = request["earlier"].get("files", ())
        found, self._is_search_whole = search.checkpoints(
            self._period, likely, named, seen, is_thorough
        )
        return [Held(each, self._folders) for each in found]

    def _hold(self, held: Held) -> None:
        held.make_link()
        if not held.is_kept or not self._spool:  # The user may delete the folder to free space.
            held.open()
        self._files.append(held)

    def _copy(self, files: list[Held], spare: int, where: str) -> None:
        """Nodes that share the files divide them. `spare` leaves the job room for its own."""
        made, of_others = [], []
        for held in (held for held in files if not held.is_dropped and not held.has_copy()):
            if not held.claim():
                of_others.append(held)
                continue
            try:
                held.make_copy(spare, where)
                held.end_lease()
                made.append(held)
            except OSError as error:
                if error.errno == errno.EDQUOT and where == BESIDE_IT:  # The job needs that room.
                    for other in (other for other in made if other.is_intact()):
                        other.remove_copy()
                        other.lease()
                    return
            finally:
                held.give_up_claim()
        for held in of_others:
            deadline = now() + _CLAIM_LASTS
            while now() < deadline and not held.is_dropped and (copied := held.claimed()) >= 0:
                if copied != held.copied:
                    held.copied, deadline = copied, now() + _CLAIM_LASTS
                time.sleep(0.05)
            if not held.has_copy():  # That node has died, or has used a disk of its own.
                held.give_up_claim()
                with suppress(OSError):
                    held.make_copy(spare, where)
            if held.has_copy():
                held.copied = held.info.st_size
                held.end_lease()

    def _live(self) -> list[Held]:
        return [held for held in self._files if not held.is_dropped]

    def _drop_resumed(self) -> None:
        """At once, so that a rotation of old checkpoints frees their space."""
        if not self._loads or not self._is_linked.is_set():
            return
        if not self._loads.has_news() and not self._has_new_files:
            return
        self._has_new_files = False
        kept = self._loads.kept_by_hook()
        # Some of the files are then another run's, which this job would never load.
        is_enough = self._request["earlier"]["has_neighbours"] and self._loads.has_loaded_progress()
        for held in self._live():
            file, is_jobs = (held.path, held.info.st_mtime), held.is_checkpoint and not held.is_kept
            if file in kept:
                self._replace(held, kept[file])
            elif is_jobs and (is_enough or self._loads.supersede(*file)):
                held.drop()
        needed = {os.path.dirname(held.path) for held in self._live() if held.is_checkpoint}
        for held in self._live():
            if os.path.dirname(held.path) not in needed | self._lost_from:
                held.drop()

    def _serve_writers(self) -> None:
        waiting = [held for held in self._live() if held.has_writer_waiting()]
        for held in waiting:
            if held not in self._rescues or not self._rescues[held].is_alive():
                self._rescues[held] = _in_background(self._copy_for_writer, held)

    def _copy_for_writer(self, held: Held) -> None:
        """A lease runs out, but a paused writer leaves its `open`, and a new lease can begin."""
        copy, wakers = Call(held.make_copy), []
        try:
            while not copy.wait(_lease_time() / 3):
                if writers := self._writers(held):
                    wakers.append(_waker(writers))
                    _turn_away(held, writers, signal.SIGSTOP)
            copy.result()
        except OSError as error:
            if writers := self._writers(held):
                self._report(held, None, error.strerror, was_refused=True)
                # The kernel has no way to fail another process's `open`.
                _turn_away(held, writers, signal.SIGKILL)
            elif not wakers:  # Those that were paused come again.
                held.end_lease()
        else:
            held.end_lease()
        finally:
            for waker in wakers:
                waker.communicate()

    def _writers(self, held: Held) -> list[int]:
        return list(filter(self._is_of_the_job, waiting_writers(held)))

    def _is_of_the_job(self, pid: int) -> bool:
        with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            return os.fsencode(f"{OWNER}={self._request['owner']}") in file.read().split(b"\0")
        return False

    def _review(self, is_last: bool = False) -> None:
        """A change counts in the next round, by when another node has told of a resume."""
        changed = [held for held in self._live() if not held.is_kept and not held.is_intact()]
        dropped = self._folders.show_presence()
        for held in self._live():
            if held.name in dropped:
                held.drop(for_all_nodes=False)
        changed = [held for held in changed if not held.is_dropped]
        # Its other name may be the job's new one for it, or only the link of another run's holder.
        if is_last and any(held.has_another_name() for held in changed):
            renamed = {held.name for held in self._search()}
            changed = [held for held in changed if held.name not in renamed]
        for held in changed:
            if is_last or (held in self._changed and not held.has_another_name()):
                is_part = os.path.dirname(held.path) in self._lost_from and held.source()
                if held.is_checkpoint or is_part:
                    self._keep(held)
        self._changed = set(changed)

    def _keep(self, held: Held) -> None:
        source, kept, problem = held.source(), None, "it was overwritten before it could be copied"
        try:
            if source:
                folder = self._period.kept_in
                kept = aside.keep(held.path, held.info, aside.link, folder, source=source)
        except OSError as error:
            problem = error.strerror or problem
            if source and aside.is_kept(source):  # It stays where it is.
                with suppress(OSError):
                    os.rename(source, source + ".kept")
                    kept = source + ".kept"
        if kept or held.name not in self._folders.show_presence():  # Or another node kept it.
            self._report(held, kept, None if kept else problem)
        self._replace(held, kept)

    def _replace(self, held: Held, kept: str | None) -> None:
        """A job's `find -name '*.pt' -delete` would also take what was kept."""
        self._lost_from.add(os.path.dirname(held.path))
        held.drop()
        if kept:
            with suppress(OSError):
                self._hold(Held(search.Found(kept, os.stat(kept), True), self._folders))

    def _report(self, held: Held, kept: str | None, problem: str | None, **more: bool) -> None:
        if len(self._reports) < _MOST_REPORTS or (problem and held.is_checkpoint):
            report: dict[str, Any] = {"path": held.path, "kept": kept, "problem": problem, **more}
            report["was_unwatched"] = not self._request["hook"]
            self._reports.append({**report, "at": now()})
            if self._spool:
                self._spool.emit("setaside", **report)

    def _finish(self) -> None:
        self._is_linked.wait(_LONGEST_WAIT)
        self._drop_resumed()
        self._review(is_last=True)
        for held in self._live():
            if held.is_kept and not os.path.lexists(held.path) and not held.has_another_name():
                with suppress(OSError):
                    aside.restore(held.source() or "", held.info, held.path)
            held.drop(for_all_nodes=False)
        self._folders.leave({held.name for held in self._files})
        _say(json.dumps(self._reports[: 2 * _MOST_REPORTS]).encode() + b"\n")


def _lease_time() -> float:
    with suppress(OSError, ValueError), open("/proc/sys/fs/lease-break-time") as file:
        return int(file.read()) or 45
    return 45


def _waker(pids: list[int]) -> subprocess.Popen[bytes]:
    """Lets them go on when its input closes, and so also if this process is killed."""
    line = f"trap '' TERM INT HUP USR1 USR2; read _; kill -CONT {' '.join(map(str, pids))}"
    quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(["/bin/sh", "-c", line], stdin=subprocess.PIPE, **quiet)


def _turn_away(held: Held, writers: list[int], how: int) -> None:
    for pid in writers:
        with suppress(OSError):
            os.kill(pid, how)
    deadline = now() + 2
    while now() < deadline and any(pid in writers for pid in waiting_writers(held)):
        time.sleep(0.01)
    if not any(waiting_writers(held)):  # Or the next round sees to those.
        held.end_lease()
        while now() < deadline and not held.lease():
            time.sleep(0.001)


def _fitting(files: list[Held], room: int) -> list[Held]:
    chosen = []
    for held in files:
        if held.info.st_size <= room:
            room -= held.info.st_size
            chosen.append(held)
    return chosen


def _in_background(work: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _say(line: bytes) -> None:
    with suppress(OSError):
        os.write(1, line)


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    wakeup, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    # SIGIO tells of a waiting writer. Slurm sends the others to every process of a job.
    for name in ("SIGIO", "SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), lambda *_: None)
    with suppress(OSError, ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.environ["PWD"] = os.path.join(os.path.expanduser("~"), os.path.expanduser(request["cwd"]))
    with suppress(OSError):  # The launch says that it is missing.
        os.chdir(os.environ["PWD"])
    Holder(request).run(wakeup)
    os._exit(0)  # A copy may be under way.
