"""Copies NCCL's warnings and its banner from the user's NCCL_DEBUG_FILE into each rank's log.

It has a thread to itself, because the file may lie on a file system that hangs.
"""

from __future__ import annotations

import os
import stat
import threading
import time

from ...common.light import Any, suppress
from ...common.restore import GrowingFile
from ...common.spool import CLAIMS, READINGS, Spool, log_name, raw

_VARIABLE = b"NCCL_DEBUG_FILE="
_PERIOD = 1.0
_BLOCK = 4 << 20
_MOST_LINES = 1000  # From one process. Its own file has the rest.
_CLOCKS_APART = 2.0
_OWN_STREAMS = (b"/dev/std", b"/dev/fd/", b"/proc/self/")  # The rank's log has these already.


class NcclLogs:
    def __init__(self, spool: Spool, spec: Any) -> None:
        self._spool = spool
        self._spec = spec
        self._began = time.time()
        self._writers: dict[int, _Writer] = {}
        self._is_over = threading.Event()

    def add(self, rank: int | None, pid: int) -> None:
        if rank is not None and pid not in self._writers:
            self._writers[pid] = _Writer(self._spool, rank, pid, self._spec, self._began)

    def run(self) -> None:
        """Returns after `finish`, when the last warnings are copied."""
        is_last_round = False
        while not is_last_round:
            is_last_round = self._is_over.wait(_PERIOD)
            # Under a shell script, the rank's Python is not the process that was started.
            for reading in (self._spool.read(READINGS) or {}).get("ranks", ()):
                self.add(reading["rank"], reading["pid"])
            for writer in list(self._writers.values()):
                with suppress(OSError):
                    writer.copy()

    def finish(self) -> None:
        self._is_over.set()


class _Writer:
    """A process that may be writing NCCL's log to a file."""

    def __init__(self, spool: Spool, rank: int, pid: int, spec: Any, began: float) -> None:
        self._spool, self._rank, self._pid = spool, rank, pid
        self._pattern = raw(spec.get("nccl_debug_file") or "")  # It may be from nccl.conf.
        self._host = os.fsencode(os.uname().nodename.partition(".")[0])
        self._folder = raw(spec["cwd"])
        self._began = began
        self._version: tuple[int, int] | None = None
        self._offset = 0
        self._found: dict[bytes, None] = {}
        self._note = f"{CLAIMS}/nccl-log-{pid}"  # For an agent that takes over.

    def copy(self) -> None:
        self._read_variable()
        if not self._pattern or self._pattern.startswith(_OWN_STREAMS):
            return
        copied = self._spool.noted(self._note) or 0
        self._read(os.path.join(self._folder, _filled_in(self._pattern, self._host, self._pid)))
        if (lines := list(self._found)[copied:]) and self._append(b"".join(lines)):
            self._spool.renew_note(self._note, copied + len(lines))

    def _read_variable(self) -> None:
        """A script that starts Python may have set it."""
        with suppress(OSError), open(f"/proc/{self._pid}/environ", "rb") as file:
            for entry in () if self._found else file.read().split(b"\0"):
                if entry.startswith(_VARIABLE):
                    self._pattern = entry[len(_VARIABLE) :]
            if self._pattern and not self._found:
                self._folder = os.readlink(b"/proc/%d/cwd" % self._pid)

    def _read(self, path: bytes) -> None:
        info = os.stat(path)
        last, self._version = self._version, (info.st_mtime_ns, info.st_size)
        # A container gives out the same pids again, so an earlier job's file may have this name.
        is_old = last is None and info.st_mtime < self._began - _CLOCKS_APART
        if is_old or last == self._version or not stat.S_ISREG(info.st_mode):
            return
        if b"%p" not in self._pattern:  # The processes overwrite each other, anywhere in the file.
            self._offset = max(0, info.st_size - _BLOCK)
        elif info.st_size < self._offset:
            self._offset = 0
        with open(path, "rb") as file:
            while self._offset < info.st_size and len(self._found) < _MOST_LINES:
                block = os.pread(file.fileno(), _BLOCK, self._offset)
                whole = block.rfind(b"\n") + 1 or len(block) * (len(block) == _BLOCK)
                if not whole:
                    return
                self._offset += whole
                self._keep_own(block[:whole])

    def _keep_own(self, lines: bytes) -> None:
        own = b"%s:%d:" % (self._host, self._pid)
        has_any = b" NCCL WARN " in lines or b"CCL version " in lines
        for line in lines.replace(b"\0", b"").splitlines(keepends=True) if has_any else ():
            is_own = line.startswith(own) or b" " + own in line
            is_wanted = is_own and (b" NCCL WARN " in line or b"CCL version " in line)
            # Below the level INFO, the banner names no process.
            if is_wanted or line.startswith((b"NCCL version ", b"RCCL version ")):
                self._found[line] = None
            if len(self._found) == _MOST_LINES:
                return

    def _append(self, lines: bytes) -> bool:
        log = GrowingFile(self._spool, log_name(self._rank))
        try:
            for tries_left in reversed(range(50)):
                if log.lock():  # The pump holds it for a moment at a time.
                    end = os.fstat(log.descriptor).st_size
                    is_cut = end and os.pread(log.descriptor, 1, end - 1) != b"\n"
                    # One print is several writes. Only a progress bar leaves its line open.
                    if not is_cut or not tries_left:
                        os.pwrite(log.descriptor, b"\n" * bool(is_cut) + lines, end)
                        return True
                    log.unlock()
                time.sleep(0.01)
            return False
        finally:
            os.close(log.descriptor)


def _filled_in(pattern: bytes, host: bytes, pid: int) -> bytes:
    parts = (part.replace(b"%h", host).replace(b"%p", b"%d" % pid) for part in pattern.split(b"%%"))
    return b"%".join(parts)
