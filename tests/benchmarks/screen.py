"""Times the full screen on a large run that still grows. docs/performance.md has the method."""

import fcntl
import multiprocessing
import os
import pty
import re
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.tui.runs import Recording

SIZES, PER_NODE, LINES, LINES_A_SECOND = (128, 1024), 8, 10_000_000, 50_000
SECONDS_A_KEY = 0.15


def lines(first, count):
    return "".join(f"step {n:8} loss 2.4121 {'.' * 73}\n" for n in range(first, first + count))


def filled(nodes):
    run, ranks = Recording(nodes, PER_NODE), nodes * PER_NODE
    each = LINES // ranks + 1
    for first in range(0, each, 500):
        text = lines(first, min(500, each - first))
        for rank in range(ranks):
            rare = f"Rare word of rank {rank}\n" * (not first and rank in (ranks // 2, 1))
            run.prints(rank, rare + text)
    for second in range(120):
        run.reads(second)
    return run


def keep_writing(run):
    """Each rank prints at least once a second, and each GPU is read once a second."""
    ranks = len(run.hosts)
    bursts = max(1, round(LINES_A_SECOND / ranks / 10))
    burst = round(LINES_A_SECOND / ranks / bursts)
    began = time.monotonic()
    for turn in range(1 << 30):
        text = lines(LINES // ranks + 1 + turn * burst, burst)
        for rank in range(ranks):
            run.prints(rank, text)
        if turn % bursts == 0:
            run.reads(120 + turn // bursts)
        time.sleep(max(0, began + (turn + 1) / bursts - time.monotonic()))


@contextmanager
def viewer_of(run, after):
    """Without the lock, the viewer would start a supervisor for the made-up hosts."""
    writer = multiprocessing.get_context("fork").Process(target=keep_writing, args=(run,))
    with run.run.lock.open("w") as lock, ExitStack() as started:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        writer.start()
        started.callback(writer.join)
        started.callback(writer.kill)
        time.sleep(after)  # So that there is a journal to catch up with beyond the snapshot.
        viewer = Viewer()
        started.callback(viewer.process.wait)
        started.callback(viewer.process.kill)
        yield viewer
        assert writer.is_alive()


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

    def time(self, keys, awaited, to_frames_end=False):
        began, seen = time.perf_counter(), b""
        os.write(self._terminal, keys.encode())
        while awaited.encode() not in seen:
            assert time.perf_counter() < began + 60, f"{awaited!r} never showed"
            if select.select([self._terminal], [], [], 1)[0]:
                seen = seen[-200:] + os.read(self._terminal, 1 << 20)
        self.seen, ended = seen, time.perf_counter()
        while to_frames_end and select.select([self._terminal], [], [], 0.002)[0]:
            os.read(self._terminal, 1 << 20)
            ended = time.perf_counter()
        return ended - began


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


def time_panes(viewer, keys=600):
    pauses = []
    for turn in range(keys):
        pauses.append(viewer.time(" ", "paused" if turn % 2 == 0 else "▁"))
        viewer.rest(0.03 + turn % 7 / 50)
    spread("a pause, with all panes shown", pauses[::2])
    viewer.time("z", "rank 0 ")
    viewer.rest(1)
    turns = []
    for rank in range(1, keys + 1):
        turns.append(viewer.time("\t", f"rank {rank} "))
        viewer.rest(0.03 + rank % 7 / 50)
    spread("the next rank's pane", turns)
    viewer.time("\x1b[Z" * keys, "rank 0 ")


def time_heat_map(viewer, depth, keys=600):
    """The ranks' cells are drawn in the same frame as the text above them."""
    print(f"heat map: {viewer.time('h', 'utilisation'):.2f} s")
    viewer.rest(1)
    legends = ("succeeded", "idle …", "empty …", "keeps up")
    moves, measures = [], []
    viewer.time("j", " on gpu")
    rank = step = int(re.findall(rb"rank (\d+) on gpu", viewer.seen)[-1])
    for turn in range(keys):  # Down, until the larger map scrolls, and up again.
        rank += -step if (is_up := turn // depth % 2) else step
        moves.append(viewer.time("jk"[is_up], f"rank {rank} on", to_frames_end=True))
        viewer.rest(0.03 + turn % 7 / 50)
    spread("a move in the heat map", moves)
    for turn in range(1, keys // 3 + 1):
        measures.append(viewer.time("\t", legends[turn % 4], to_frames_end=True))
        viewer.rest(0.03 + turn % 7 / 50)
    spread("its next measure", measures)
    viewer.time("h", "search")


def drive(viewer, ranks):
    print(f"first paint: {viewer.time('', 'loss 2.4121'):.2f} s")
    viewer.rest(2)
    time_panes(viewer)
    time_heat_map(viewer, depth=ranks // 110)
    for name, text, awaited in (
        ("a match in the next few ranks", "loss", "▶"),
        ("the only match, half way round", f"rank {ranks // 2}", "▶Rare"),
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
    print(f"merged log: {viewer.time('m', f'0-{ranks - 1}'):.2f} s")
    viewer.rest(3)
    viewer.time("m", "search")
    with open(f"/proc/{viewer.process.pid}/status") as status:
        peak = next(line for line in status if line.startswith("VmHWM")).split()[1]
    share = psutil.Process(viewer.process.pid)
    share.cpu_percent()
    viewer.rest(3)
    print(f"the viewer: {int(peak) >> 10} MB at most, {share.cpu_percent():.0f}% of a core")


def measure(nodes):
    print(f"{nodes * PER_NODE} ranks on {nodes} nodes")
    with tempfile.TemporaryDirectory() as home:
        os.environ["RANKTOP_HOME"] = home
        with viewer_of(filled(nodes), after=15) as viewer:
            drive(viewer, nodes * PER_NODE)


if __name__ == "__main__":
    for size in sys.argv[1:] or SIZES:
        measure(int(size))
