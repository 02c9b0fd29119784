"""Times the full screen on a large run that still grows. docs/performance.md has the method."""

import fcntl
import multiprocessing
import os
import pty
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

import psutil

from tests.tui.runs import Recording

NODES, PER_NODE, LINES, LINES_A_SECOND = 128, 8, 10_000_000, 50_000
RANKS = NODES * PER_NODE
SECONDS_A_KEY = 0.15


def lines(first, count):
    return "".join(f"step {n:8} loss 2.4121 {'.' * 73}\n" for n in range(first, first + count))


def write(ready):
    run, each = Recording(NODES, PER_NODE), LINES // RANKS + 1
    with run.run.lock.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for first in range(0, each, 500):
            text = lines(first, min(500, each - first))
            for rank in range(RANKS):
                rare = f"Rare word of rank {rank}\n" * (not first and rank in (RANKS // 2, 1))
                run.prints(rank, rare + text)
        for second in range(120):
            run.reads(second)
        ready.set()
        began, burst = time.monotonic(), 10
        for turn in range(1 << 30):
            text = lines(each + turn * burst, burst)
            for rank in range(RANKS):
                run.prints(rank, text)
            if turn % 5 == 0:
                run.reads(turn)
            time.sleep(
                max(0, began + (turn + 1) * burst * RANKS / LINES_A_SECOND - time.monotonic())
            )


class Viewer:
    def __init__(self):
        self._terminal, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
        env = {**os.environ, "TERM": "xterm-256color", "LANG": "C.UTF-8"}
        command = [sys.executable, "-m", "ranktop.tui", "attach"]
        self.process = subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, env=env
        )
        os.close(theirs)

    def rest(self, seconds):
        until = time.monotonic() + seconds
        while select.select([self._terminal], [], [], max(0, until - time.monotonic()))[0]:
            os.read(self._terminal, 1 << 20)

    def time(self, keys, awaited):
        began, seen = time.perf_counter(), b""
        os.write(self._terminal, keys.encode())
        while awaited.encode() not in seen:
            assert time.perf_counter() < began + 60, f"{awaited!r} never showed"
            if select.select([self._terminal], [], [], 1)[0]:
                seen = seen[-200:] + os.read(self._terminal, 1 << 20)
        return time.perf_counter() - began


def spread(name, seconds):
    middle, worst = (
        statistics.median(seconds),
        statistics.quantiles(seconds, n=100, method="inclusive")[98],
    )
    print(f"{name}: median {middle * 1000:.0f} ms, 99th percentile {worst * 1000:.0f} ms")


def evict(home):
    """From the page cache, as a log of yesterday would be."""
    os.sync()
    for path in home.rglob("*.log"):
        with open(path) as log:
            os.posix_fadvise(log.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def drive(viewer):
    print(f"first paint: {viewer.time('', 'loss 2.4121'):.2f} s")
    viewer.rest(2)
    pauses = []
    for turn in range(600):
        pauses.append(viewer.time(" ", "paused" if turn % 2 == 0 else "▁"))
        viewer.rest(0.03 + turn % 7 / 50)
    spread("a pause, with all panes shown", pauses[::2])
    viewer.time("z", "rank 0 ")
    viewer.rest(1)
    turns = []
    for rank in range(1, 601):
        turns.append(viewer.time("\t", f"rank {rank} "))
        viewer.rest(0.03 + rank % 7 / 50)
    spread("the next rank's pane", turns)
    viewer.time("\x1b[Z" * 600, "rank 0 ")
    for name, text, awaited in (
        ("a match in the next few ranks", "loss", "▶"),
        ("the only match, half way round", f"rank {RANKS // 2}", "▶Rare"),
        ("no match in any log", "Absent", "was not found"),
        ("the same again", "Absent", "was not found"),
    ):
        if name != "the same again":
            evict(Path(os.environ["RANKTOP_HOME"]))
        viewer.time("/", "Search all ranks")
        for letter in text:
            viewer.time(letter, "")
            viewer.rest(SECONDS_A_KEY)
        print(f"search, {name}: {viewer.time(chr(13), awaited):.2f} s")
        viewer.rest(0.5)
    for name, key, awaited in (("merged log", "m", "0-1023"), ("heat map", "h", "utilisation")):
        print(f"{name}: {viewer.time(key, awaited):.2f} s")
        viewer.rest(3)
        viewer.time(key, "search")
    with open(f"/proc/{viewer.process.pid}/status") as status:
        peak = next(line for line in status if line.startswith("VmHWM")).split()[1]
    share = psutil.Process(viewer.process.pid)
    share.cpu_percent()
    viewer.rest(3)
    print(f"the viewer: {int(peak) >> 10} MB at most, {share.cpu_percent():.0f}% of a core")


def main():
    with tempfile.TemporaryDirectory() as home:
        os.environ["RANKTOP_HOME"] = home
        ready = multiprocessing.get_context("fork").Event()
        writer = multiprocessing.get_context("fork").Process(target=write, args=(ready,))
        writer.start()
        try:
            assert ready.wait(300)
            time.sleep(15)  # So that there is a journal to catch up with beyond the snapshot.
            viewer = Viewer()
            try:
                drive(viewer)
            finally:
                viewer.process.kill()
        finally:
            writer.kill()
            writer.join()


if __name__ == "__main__":
    main()
