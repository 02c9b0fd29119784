"""Many nodes' shells through one srun. The tasks are real, and srun is a stand-in."""

import asyncio
import json
import os
import random
import signal
from asyncio.subprocess import PIPE

import psutil
import pytest

from ranktop.launchers._schedulers import broadcast, shared_step
from ranktop.launchers._schedulers.broadcast import Broadcast
from ranktop.launchers._schedulers.shared_step import SharedStep
from ranktop.launchers._schedulers.slurm import SlurmScheduler
from ranktop.launchers._schedulers.together import Together
from ranktop.launchers._transports.base import Pipe
from ranktop.probes._node import step_links
from ranktop.probes._node.common import wire

HOSTS = ("a", "b", "c")
ECHO = b"{ echo ready; exec cat; }\n"


class Srun:
    """Copies its input to all tasks, and labels their output, which it cuts anywhere."""

    def __init__(self, tasks):
        self.tasks, self.is_deaf, self.sent = tasks, False, 0
        self.output, self.errors = asyncio.StreamReader(), asyncio.StreamReader()
        self._copying = [
            asyncio.create_task(self._label(number, source, target))
            for number, task in enumerate(tasks)
            for source, target in ((task.stdout, self.output), (task.stderr, self.errors))
        ]
        self.pipe = Pipe(self.output.read, self.errors.read, self._write, self.close)

    async def _label(self, number, source, target):
        sizes = random.Random(number)
        while data := await source.read(
            sizes.choice((1, 7, 1024)) if target is self.output else 999
        ):
            for line in data.removesuffix(b"\n").split(b"\n"):
                target.feed_data(b"%2d: %s\n" % (number, line))

    def _write(self, data):
        self.sent += len(data)
        for task in () if self.is_deaf else self.tasks:
            task.stdin.write(data)

    async def close(self):
        for task in self.tasks:
            task.stdin.close()
        await asyncio.gather(*self._copying, *(task.wait() for task in self.tasks))


@pytest.fixture
async def started():
    tasks = [
        await asyncio.create_subprocess_exec(
            *("sh", "-c", 'echo from the prolog; exec "$@"', "sh", *shared_step.PROGRAM),
            env={**os.environ, **shared_step.variables(), "SLURM_PROCID": str(n), "NODE": host},
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
        )
        for n, host in enumerate(HOSTS)
    ]
    srun = Srun(tasks)
    step = SharedStep(srun.pipe, HOSTS)
    assert await step.has_started()
    yield step, srun
    await step.end()
    await srun.close()
    assert [task.returncode for task in tasks] == [0] * 3


async def read(source, size=1 << 40):
    data = b""
    while len(data) < size and (more := await asyncio.wait_for(source(1 << 20), 60)):
        data += more
    return data


async def echoing(step, host):
    pipe = step.open(host)
    pipe.write(ECHO)
    assert await read(pipe.read, 6) == b"ready\n"
    return pipe


async def echoes(pipe, data):
    pipe.write(data)
    return await read(pipe.read, len(data)) == data


async def test_each_shell_is_on_its_own_node_with_its_own_two_streams(started):
    step, _ = started
    pipes = [step.open(host) for host in (*HOSTS, "a")]
    for number, pipe in enumerate(pipes):
        pipe.write(b"echo $NODE ${RANK_LINKS-}${RANK_LINKS_PYTHON-}; echo %d >&2; exit\n" % number)
    assert [await read(pipe.read) for pipe in pipes] == [b"a\n", b"b\n", b"c\n", b"a\n"]
    assert [await read(pipe.read_errors) for pipe in pipes] == [b"0\n", b"1\n", b"2\n", b"3\n"]
    for pipe in pipes:
        assert not step.has_ended
        await pipe.close()
    assert step.has_ended


async def test_any_bytes_pass_and_none_can_speak_for_another_node(started):
    step, _ = started
    first, second = await echoing(step, "a"), await echoing(step, "b")
    forged = b"\n 1: " + step_links.FRAME.pack(step_links.OUTPUT, 2, 4) + b"lies\n"
    assert await echoes(first, bytes(range(256)) * 99 + b"\xfen\xfee\xfe\xfe\n\r\n" * 99 + forged)
    assert await echoes(second, b"own")


async def test_a_task_is_believed_only_of_its_own_connections(started):
    step, srun = started
    first, second = await echoing(step, "a"), await echoing(step, "b")
    srun.output.feed_data(b" 0: " + step_links.FRAME.pack(step_links.OUTPUT, 2, 4) + b"lies\n")
    srun.output.feed_data(b" 0: " + step_links.FRAME.pack(step_links.OUTPUT, 1, 1 << 30) + b"\n")
    assert b"more than it was asked for" in await read(first.read_errors)
    assert await echoes(second, b"own")


async def test_what_all_nodes_are_sent_crosses_once(started, monkeypatch):
    step, srun = started
    monkeypatch.setattr(broadcast, "_MOST_KEPT", 150_000)
    pipes = [await echoing(step, host) for host in HOSTS]
    for seed in (1, 2, 1):  # The first has been forgotten by then.
        code, before = random.Random(seed).randbytes(100_000), srun.sent
        for number, pipe in enumerate(pipes):
            own = b"node %d" % 10**number
            assert await echoes(pipe, own + code[:50_000] + own + code[50_000:])
        assert 100_000 < srun.sent - before < 105_000


def test_a_node_adds_few_bytes_to_the_input_of_all():
    hosts = [f"node-{random.Random(number).random()}" for number in range(1024)]
    stream, code = Broadcast(), random.Random(0).randbytes(1 << 20)
    for number, host in enumerate(hosts):
        stream.write(number, code)
        stream.write(number, wire.encode({"type": "start", "host": host, "all": hosts}))
        stream.write(number, wire.encode({"type": "ping", "sent": 1.8e9 + number / 7}))
    assert len(stream.take()) < len(code) + len(json.dumps(hosts)) + 100 * len(hosts)


async def test_a_flood_that_nobody_reads_waits_on_its_node_and_holds_up_no_other(started):
    step, _ = started
    step._most_unread = 100_000
    flood, calm = step.open("a"), await echoing(step, "a")
    flood.write(b"exec head -c 600000 /dev/zero\n")
    size = len(await flood.read(1))
    for _ in range(20):
        assert await echoes(calm, b"still here")
    waiting = await flood.read(1 << 20)
    assert len(waiting) < 200_000
    assert size + len(waiting) + len(await read(flood.read)) == 600_000


async def test_a_shell_that_dies_or_hangs_is_replaced_alone(started):
    step, _ = started
    other, dying, hanging = await echoing(step, "a"), step.open("b"), step.open("c")
    dying.write(b"kill -9 0\n")
    assert await read(dying.read) == b""
    hanging.write(b"{ echo $$; kill -STOP $$; }\n")
    frozen = psutil.Process(int(await hanging.read(99)))
    await hanging.close()
    await asyncio.to_thread(frozen.wait, 60)
    for pipe in (other, await echoing(step, "b"), await echoing(step, "c")):
        assert await echoes(pipe, b"fine")


async def test_a_task_that_is_killed_costs_only_its_node_and_its_input_is_still_taken(started):
    step, srun = started
    first, second = await echoing(step, "a"), await echoing(step, "b")
    (python,) = psutil.Process(srun.tasks[0].pid).children()
    assert "ranktop" not in " ".join(python.cmdline()[1:])
    python.send_signal(signal.SIGUSR1)
    assert await echoes(first, b"warned")
    python.kill()
    assert b"has died" in await read(first.read_errors)
    assert [step.reaches(host) for host in HOSTS] == [False, True, True]
    assert await echoes(second, random.randbytes(300_000))
    await asyncio.wait_for(srun.tasks[0].stdin.drain(), 60)


async def test_a_step_that_no_input_reaches_is_given_up(started, monkeypatch):
    step, srun = started
    pipe = await echoing(step, "a")
    monkeypatch.setattr(shared_step, "TICK_EVERY", 0.01)
    srun.is_deaf = True
    assert b"stopped passing input" in await read(pipe.read_errors)


async def test_a_node_that_is_slow_to_start_gets_a_step_of_its_own(tmp_path, monkeypatch):
    async def slurm(*argv, **options):
        return 0, ""

    (srun := tmp_path / "srun").write_text(
        '#!/bin/sh\ncase "$*" in *--label*) printf "0: \\376links\\n"; cat >/dev/null;; '
        '*) echo "$*";; esac'
    )
    srun.chmod(0o700)
    monkeypatch.setattr(shared_step, "_AWAIT_LATE", 0.01)
    scheduler = SlurmScheduler({"PATH": f"{tmp_path}:/bin"}, tmp_path, slurm)
    pipes = await asyncio.gather(*(scheduler.transport("7", host).open(False) for host in "ab"))
    for host, pipe in zip("ab", pipes, strict=True):
        assert f"--nodelist={host} ".encode() in await read(pipe.read)
        await pipe.close()


async def test_one_call_serves_all_who_asked_before_it_began():
    calls, may_end = [], asyncio.Event()

    async def serve(wishes):
        calls.append(wishes)
        await may_end.wait()
        return len(calls)

    together = Together(serve)
    early = asyncio.gather(together.ask(1), together.ask(2))
    while not calls:
        await asyncio.sleep(0)
    leaving, late = (asyncio.create_task(together.ask(wish)) for wish in (3, 4))
    await asyncio.sleep(0)
    leaving.cancel()
    may_end.set()
    assert (await early, await late, calls) == ([1, 1], 2, [[1, 2], [3, 4]])


async def test_a_connection_that_is_closed_in_a_flood_costs_its_node_no_other(started):
    step, _ = started
    step._most_unread = 10_000
    flood, calm = step.open("a"), await echoing(step, "a")
    flood.write(b"exec head -c 600000 /dev/zero\n")
    await flood.read(1)
    await flood.close()
    assert await echoes(calm, b"still here")


@pytest.fixture
def locale(request, monkeypatch):
    for name in ("LANG", "LC_ALL", "LC_CTYPE"):
        monkeypatch.delenv(name, raising=False)
    if request.param != "unset":
        monkeypatch.setenv("LC_CTYPE", request.param)
    return request.param


@pytest.mark.parametrize("locale", ["unset", "C"], indirect=True)
async def test_the_tasks_python_leaves_the_locale_of_setup_alone(locale, started):
    pipe = started[0].open("a")
    pipe.write(b'{ echo "${LC_CTYPE-unset}"; exit; }\n')
    assert (await read(pipe.read)).decode() == f"{locale}\n"
