"""Feeds a supervisor's real parts with the frames of a made-up job, on a clock that runs fast."""

import json
import os
import random
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

from ranktop.launchers._backends.planner import make_plan
from ranktop.launchers._runs.attempt import Attempt
from ranktop.launchers._spec.hosts import Host
from ranktop.launchers._spec.job import Job
from ranktop.launchers._spec.plan import Master
from ranktop.launchers._store.folder import RunFolder
from ranktop.launchers._store.journal import Journal
from ranktop.launchers._store.state import AttemptState
from ranktop.launchers._transports.base import Pipe
from ranktop.launchers._transports.channel import Channel
from ranktop.launchers._transports.connections import Access
from ranktop.probes._devices import Device
from ranktop.probes._node.common import wire
from ranktop.probes._observations import NodeFacts

_C10D = "/site-packages/torch/distributed/distributed_c10d.py"


def _frame(file, line, function):
    return {"file": file, "line": line, "function": function, "own": file == "/p/train.py"}


def _rank(rank, gpu, step, paused_for, is_culprit):
    inner = [] if is_culprit else [_frame(_C10D, 2900, "all_reduce")]
    stack = [_frame("/p/train.py", 41 + step % 50 if is_culprit else 188, "main"), *inner]
    waits = bool(paused_for) and not is_culprit
    progress = {
        **dict.fromkeys(("stack_still_for", "counters_still_for", "nothing_new_for"), paused_for),
        "stack": stack if paused_for else [],
        "groups": [{"name": "0", "count": step + waits, "pending": waits}],
        "pending": waits,
        "backend": "gloo",
        "wait_share": [[50, 10, 5.0, 5]] * 6,
    }
    rest = dict.fromkeys(("idle_for", "quiet_for", "asleep_for"), paused_for)
    load = {"cpu": 0.0 if paused_for else 99.0, "memory": 1 << 30, "pid": 100 + rank}
    return {"rank": rank, **load, **rest, "gpus": [gpu], "progress": progress}


@cache
def _uuid(rank):
    return f"GPU-{uuid.UUID(int=random.Random(rank).getrandbits(128))}"


def _gpu(rank, index, second):
    return {
        "index": index, "uuid": _uuid(rank), "name": "H100", "utilization": 80 + second % 20,
        "memory_used": 60 << 30, "memory_total": 80 << 30, "ranks": [rank],
        "power": round(random.uniform(500, 700), 1), "temperature": 70, "throttled": [],
        "ecc_errors": 0,
        "processes": [{"pid": 100 + rank, "memory": 60 << 30, "rank": rank, "is_ours": True}],
    }  # fmt: skip


class Replay:
    """Each rank prints a line a second. For 20 s of each hour one rank holds the others up."""

    def __init__(self, nodes, per_node):
        hosts = tuple(Host(f"gpu{node}") for node in range(nodes))
        job = Job(("train.py",), "/p", hosts, nproc_per_node=per_node)
        self.folder = RunFolder.create(job).latest()
        gpus = [
            tuple(Device(i, _uuid(n * per_node + i)) for i in range(per_node)) for n in range(nodes)
        ]
        facts = [NodeFacts("python", "/p", "/spool", gpus=own) for own in gpus]
        self._plan = make_plan(job, facts, Master("10.0.0.1", "29500"), self.folder.run.id, 1)
        self.folder.store_plan(job, self._plan)
        self.journal = Journal(self.folder, 1)
        self._attempt = Attempt(self.journal, self._plan, Access(None, self.folder.path, None))
        self.viewer = AttemptState(self.folder)
        self._sent, self._pending, self._step = {}, b"", 0
        self.second, self.cpu_seconds = 0, 0.0
        self._channel = Channel("any", Pipe(self._read, self._no_errors, len, None))

    async def _read(self, _size):
        return self._pending

    async def _no_errors(self, _size):
        return b""

    def _data(self, name, text):
        offset = self._sent.get(name, 0)
        self._sent[name] = offset + len(text)
        return wire.encode({"type": "data", "name": name, "offset": offset}, text.encode())

    def _frames(self, ranks):
        paused_for = max(0, self.second % 3600 - 3579)
        culprit = self.second // 3600 % self._plan.world_size
        if not self.second:
            started = ({"type": "started", "at": 0, "rank": r, "pid": 100 + r} for r in ranks)
            yield self._data("events", "".join(json.dumps(event) + "\n" for event in started))
        line = f"step {self._step} loss {1 / (self._step + 1):.6f} {'.' * 51}\n"
        if self.second % 600 == 599:
            line += f"gpu0:100:101 [0] NCCL WARN NET/IB : Got async event {self.second}\n"
        for rank in () if paused_for else ranks:
            # Logs that are all alike would make the journal compress too well.
            yield self._data(f"rank-{rank}.log", f"{random.random()} {line}")
        readings = [_rank(r, i, self._step, paused_for, r == culprit) for i, r in enumerate(ranks)]
        gpus = [_gpu(rank, index, self.second) for index, rank in enumerate(ranks)]
        yield wire.encode({"type": "readings", "ranks": readings, "gpus": gpus})

    async def advance(self, looks=5):
        """One second, in which the supervisor takes so many looks at the job."""
        frames = [list(self._frames(node.ranks)) for node in self._plan.nodes]
        began = time.process_time()
        for session, own in zip(self._attempt._sessions, frames, strict=True):
            self._pending = b"".join(own)
            for _ in own:
                await session._receive(self._channel)
        for _ in range(looks):
            _Clock.ahead += 1 / looks
            self._attempt._decide()
        self.cpu_seconds += time.process_time() - began
        self.second += 1
        self._step += self.second % 3600 < 3580


class _Clock:
    ahead = 0.0


class _Time:
    """For the supervisor's modules alone: asyncio's timers stay true."""

    _START = time.time()

    def time(self):
        return self._START + _Clock.ahead

    def monotonic(self):
        return 1000 + _Clock.ahead


@contextmanager
def replaying(nodes, per_node):
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
        stack.enter_context(patch.dict(os.environ, RANKTOP_HOME=home))
        for module in (
            "_runs.attempt",
            "_runs.node_record",
            "_runs.node_session",
            "_runs.liveness",
            "_store.journal",
            "_store.streams",
            "_store.recorder",
        ):
            stack.enter_context(patch(f"ranktop.launchers.{module}.time", _Time()))
        yield Replay(nodes, per_node)
