"""A supervisor's real attempt, with a real SSH connection for each node of a made-up job.

At the far end of each, `cat` passes on the frames that this process writes into a named pipe.
"""

import asyncio
import gc
import os
import resource
import sys
import time
from contextlib import ExitStack
from functools import cache
from tempfile import TemporaryDirectory
from unittest.mock import patch

from ranktop.launchers._background import background
from ranktop.launchers._runs.attempt import Attempt
from ranktop.launchers._transports.channel import Channel
from ranktop.launchers._transports.connections import Access
from tests.benchmarks.lab import user_with_hosts
from tests.benchmarks.replay import STALL_AT, made_up_attempt, made_up_nodes
from tests.cluster.hosts import CHECKOUT

WARM_UP, MOVING, STALLED = 4, 15, 10
AS_INSTALLED = "MaxStartups 10:30:100", "ulimit -n 1024"


@cache
def batches_of(nodes):
    """For each second and node. Making them takes as long as the supervisor takes for them."""
    with TemporaryDirectory() as home, patch.dict(os.environ, RANKTOP_HOME=home):
        made_up = made_up_nodes(made_up_attempt(nodes, 8)[0])
    seconds = range(STALL_AT - WARM_UP - MOVING, STALL_AT + STALLED)
    return [[b"".join(node.frames(second)) for node in made_up] for second in seconds]


def measure(nodes, jumps=False):
    batches = batches_of(nodes)
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with user_with_hosts(("n1", "n2")) as user, ExitStack() as stack:
        cluster = user.cluster
        servers = (cluster.another_sshd(host, 2222, *AS_INSTALLED) for host in cluster.places)
        logs = list(map(stack.enter_context, servers))
        jump = "ProxyJump gate" * jumps
        cluster.ssh_config.write_text(
            f"StrictHostKeyChecking no\nPort 2222\nHost gate\nHostName n2\n"
            f"Host gpu*\nHostName n1\n{jump}\n"
        )
        paths = [user.project / f"pipe-{node}" for node in range(nodes)]
        for path in paths:
            os.mkfifo(path)
        pipes = [stack.enter_context(open(path, "r+b", 0)) for path in paths]
        user.env["PYTHONPATH"] = str(CHECKOUT)
        supervisor = user._spawn(sys.executable, "-m", __name__, str(nodes), stderr=None)
        print(supervisor.stdout.readline().decode(), end="", flush=True)
        began = time.monotonic()
        for second, of_all in enumerate(batches if supervisor.poll() is None else ()):
            time.sleep(max(0, began + second - time.monotonic()))
            for pipe, batch in zip(pipes, of_all, strict=True):
                pipe.write(batch)
        print(supervisor.communicate()[0].decode(), end="")
        print(f"sshd dropped {sum(log.read_text().count('drop conn') for log in logs)} logins")


async def _connect(access, job, node):
    transport = await access.transport(job, job.hosts[node])
    async with transport.turn():
        pipe = await transport.open(login=False)
        pipe.write(f"echo; exec cat {os.getcwd()}/pipe-{node}\n".encode())
        assert await pipe.read(1) == b"\n"
    channel = Channel(job.hosts[node].name, pipe)
    channel.started = True
    return channel


async def _share_of_a_core(seconds):
    began, used = time.monotonic(), time.process_time()
    await asyncio.sleep(seconds)
    return (time.process_time() - used) / (time.monotonic() - began)


async def _seconds_until_named(state):
    # The first reading of the stall finds it a second old, and may wait as long for its batch.
    began = time.monotonic() - 2
    while not state.findings():
        await asyncio.sleep(0.1)
    assert [(f.kind, f.ranks) for f in state.findings()] == [("rank-stalled", (0,))]
    return time.monotonic() - began


async def _supervise(nodes):
    plan, journal = made_up_attempt(nodes, 8)
    folder, used = journal.state.folder, time.process_time()
    access = Access(None, folder.path, None)
    channels = await asyncio.gather(*(_connect(access, folder.job, n) for n in range(nodes)))
    for channel in channels:
        channel._pinger = background(channel._ping())
    used = time.process_time() - used
    running = asyncio.create_task(Attempt(journal, plan, access).run(channels))
    await asyncio.sleep(0.5)
    print(f"{nodes * 8} ranks, {nodes} connections: {used:.1f} s of CPU to log in", flush=True)
    stall = asyncio.create_task(asyncio.sleep(WARM_UP + MOVING))
    await asyncio.sleep(WARM_UP)
    moving = await _share_of_a_core(MOVING)
    print(f"{moving:.1%} of a core while the job moves", flush=True)
    await stall
    named = asyncio.create_task(_seconds_until_named(journal.state))
    stalled = await _share_of_a_core(STALLED)
    assert not running.done() and not journal.state.unreachable_hosts()
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{stalled:.1%} in a stall; {memory} MB", flush=True)
    print(f"The stall is named after {await asyncio.wait_for(named, 10):.1f} s", flush=True)
    os._exit(0)  # Its nodes would never end.


if __name__ == "__main__":
    gc.set_threshold(20_000)  # As the supervisor is started.
    asyncio.run(_supervise(int(sys.argv[1])))
