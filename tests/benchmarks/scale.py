"""One supervisor with many hosts, many ranks and much time. docs/performance.md has the method."""

import asyncio
import multiprocessing
import sys
import time

import psutil

from ranktop.launchers._client.removal import size_of
from ranktop.launchers._store import records
from tests.benchmarks.lab import cpu_seconds, user_with_hosts
from tests.benchmarks.replay import MadeUpNode, replaying
from tests.cluster.needs import peak_memory

DAY = 24 * 3600


def hosts():
    names = [f"n{number}" for number in range(1, 65)]
    with user_with_hosts(names) as user:
        user.write("job.py", "from holding import wait_for; print('up'); wait_for('finish', 1)")
        for count in (8, 16, 32, 64):
            began = time.monotonic()
            viewer = user.spawn(f"run -H n[1-{count}] job.py")
            lines = iter(viewer.stdout.readline, b"")
            for _ in range(count):
                next(line for line in lines if line.endswith(b"] up\n"))
            took, (supervisor,) = time.monotonic() - began, user.processes("_runs.supervisor")
            for_launch = cpu_seconds(supervisor)
            time.sleep(10)
            share, memory = (cpu_seconds(supervisor) - for_launch) / 10, peak_memory(supervisor)
            user.touch("finish")
            assert user.finish(viewer).status == 0
            (user.project / "finish").unlink()
            user.await_nothing_left()
            print(
                f"{count} hosts: all ranks up in {took:.1f} s; the supervisor takes "
                f"{for_launch:.1f} s of CPU, then {share:.1%} of a core and {memory >> 20} MB",
                flush=True,
            )


async def _ranks(nodes):
    with replaying(nodes, 8) as replay:
        await replay.advance()
        replay.second, replay.cpu_seconds = 3480, 0
        while replay.second < 3599:  # Its last 20 s are a stall.
            await replay.advance()
        assert replay.journal.state.findings()[0].kind == "rank-stalled"
        memory, share = peak_memory(psutil.Process()) >> 20, replay.cpu_seconds / 119
        print(f"{nodes * 8} ranks: {share:.1%} of a core, {memory} MB", flush=True)


def _alone(work, *arguments):
    asyncio.run(work(*arguments))


def ranks():
    for nodes in (16, 32, 64, 128, 256):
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
    for name in sys.argv[1:] or ("hosts", "ranks", "folder", "week"):
        {"hosts": hosts, "ranks": ranks, "folder": folder, "week": week}[name]()
