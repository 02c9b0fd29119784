"""One supervisor with many hosts, many ranks and much time. docs/performance.md has the method."""

import asyncio
import gc
import json
import multiprocessing
import sys
import time
from collections import Counter

import psutil

from ranktop.launchers._client.removal import size_of
from ranktop.launchers._store import records
from tests.benchmarks import connected
from tests.benchmarks.lab import cpu_seconds, user_with_hosts
from tests.benchmarks.replay import STALL_AT, MadeUpNode, replaying
from tests.cluster.needs import peak_memory

DAY = 24 * 3600
_JOB = """
import os, time
lines = 0
while not os.path.exists("finish"):
    print("line", lines := lines + 1)
    time.sleep(1)
"""


def hosts(counts=(8, 200)):
    with user_with_hosts([f"n{number + 1}" for number in range(max(counts))]) as user:
        user.write("job.py", _JOB)
        for count in counts:
            began, out = time.monotonic(), user.project / "out"
            with open(out, "wb") as file:
                viewer = user.spawn(f"run --json -H n[1-{count}] job.py", stdout=file)
            while out.read_bytes().count(b'"line 1"') < count:
                assert viewer.poll() is None, viewer.stderr.read()
                time.sleep(0.5)
            took, (supervisor,) = time.monotonic() - began, user.processes("_runs.supervisor")
            for_launch = cpu_seconds(supervisor)
            time.sleep(15)
            before, since = cpu_seconds(supervisor), time.time()
            time.sleep(20)
            share, memory = (cpu_seconds(supervisor) - before) / 20, peak_memory(supervisor)
            user.touch("finish")
            assert viewer.wait() == 0
            (user.project / "finish").unlink()
            user.await_nothing_left()
            events, lines = list(map(json.loads, out.read_bytes().splitlines())), Counter()
            for event in (event for event in events if event["type"] == "log"):
                lines[event["rank"]] += 1
                assert event["text"] == f"line {lines[event['rank']]}"
            loads = sum(e["type"] == "load" and since <= e["time"] < since + 20 for e in events)
            print(
                f"{count} hosts: all ranks up in {took:.1f} s; the supervisor takes "
                f"{for_launch:.1f} s of CPU, then {share:.1%} of a core and {memory >> 20} MB; "
                f"a follower gets {loads / count / 20:.2f} readings a node and second",
                flush=True,
            )


def connections():
    for nodes, jumps in ((128, False), (1024, False), (1024, True)):
        connected.measure(nodes, jumps)


async def _ranks(nodes):
    with replaying(nodes, 8) as replay:
        replay.second = STALL_AT - 310
        for seconds in (10, 300):  # Long enough for the journal to be thinned.
            replay.cpu_seconds = 0
            for _ in range(seconds):
                await replay.advance()
        moving, replay.cpu_seconds = replay.cpu_seconds / 300, 0
        for _ in range(20):
            await replay.advance()
        assert replay.journal.state.findings()[0].kind == "rank-stalled"
        memory, stalled = peak_memory(psutil.Process()) >> 20, replay.cpu_seconds / 20
        print(f"{nodes * 8} ranks: {moving:.1%} of a core, {stalled:.1%} in a stall, {memory} MB")


def _alone(work, *arguments):
    gc.set_threshold(20_000)  # As the supervisor is started.
    asyncio.run(work(*arguments))


def ranks():
    for nodes in (16, 128, 1024):
        child = multiprocessing.get_context("spawn").Process(target=_alone, args=(_ranks, nodes))
        child.start()
        child.join()
        assert child.exitcode == 0


async def _folder(seconds):
    """The thinned parts are extrapolated. The rest is taken at its largest."""
    MadeUpNode.LINES_A_SECOND, largest, first_seen = 10, 0, {}
    with replaying(128, 8) as replay:
        while replay.second < seconds:
            await replay.advance(looks=1)
            if replay.second % 10 == 0 or replay.journal.state.part not in first_seen:
                first_seen.setdefault(replay.journal.state.part, replay.second)
                files = [path for path in replay.folder.run.path.rglob("*") if path.is_file()]
                others = (path for path in files if path.suffix not in (".log", ".gz"))
                largest = max(largest, sum(path.stat().st_size for path in others))
        thinned = [path.stat().st_blocks * 512 for path in replay.folder.path.glob("journal/*.gz")]
    covered = first_seen[len(thinned) + 1] - first_seen[1]
    rate = sum(thinned) / covered
    print(
        f"1024 ranks, {len(thinned)} thinned parts of {covered} s: {rate / 1024:.2f} bytes a rank "
        f"and second, and {largest / 1e6:.0f} MB that don't grow; "
        f"a week takes {(rate * 7 * 86400 + largest) / 1e9:.2f} GB"
    )


async def _week():
    with replaying(1, 4) as replay:
        stalls = 0
        while replay.second < 7 * DAY:
            await replay.advance(looks=1)
            if replay.second % 60 == 0:
                news = (r for r in replay.viewer.read_new() if isinstance(r, records.FindingRecord))
                stalls += sum((r.kind, r.status) == ("rank-stalled", "resolved") for r in news)
            if replay.second % DAY == 0 or replay.second == 3600:
                memory, disk = psutil.Process().memory_info().rss, size_of(replay.folder.run)
                print(
                    f"hour {replay.second // 3600}: {memory / 2**20:.1f} MB of memory, "
                    f"{disk >> 20} MB on disk, {stalls} stalls resolved",
                    flush=True,
                )


def folder():
    asyncio.run(_folder(330))


def week():
    asyncio.run(_week())


if __name__ == "__main__":
    parts = {part.__name__: part for part in (hosts, connections, ranks, folder, week)}
    for name in sys.argv[1:] or parts:
        parts[name]()
