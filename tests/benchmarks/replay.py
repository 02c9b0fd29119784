"""Feeds a supervisor's real parts with the frames of a made-up job, on a clock that runs fast."""

import json
import os
import random
import tempfile
import time
import uuid
from collections import defaultdict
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
from ranktop.probes._node.pace import Pace
from ranktop.probes._observations import NodeFacts

_TORCH = "/env/lib/python3.11/site-packages/torch"
STALL_AT = 3580  # In each hour, until its end.


def _frame(file, line, function):
    own, source = file.startswith("/p/"), f"result = self.{function}(batch, *arguments)"
    return {"file": file, "line": line, "function": function, "own": own, "source": source}


@cache
def _stack(line, waits):
    outer = [_frame("/p/train.py", 300 - depth, f"level_{depth}") for depth in range(4)]
    modules = [_frame(f"{_TORCH}/nn/modules/module.py", 1750, "_call_impl")] * 7
    call = _frame(f"{_TORCH}/distributed/distributed_c10d.py", 2900, "all_reduce")
    return [*outer, *modules, _frame("/p/train.py", line, "main"), *([call] if waits else [])]


def _progress(ranks, step, paused_for, is_culprit):
    waits, is_paused = bool(paused_for) and not is_culprit, paused_for >= 2
    world = {"name": "0", "ranks": [], "count": step + waits, "pending": waits}
    if waits and paused_for >= 4:  # The recorder's entries have been read.
        world["unfinished"] = {"name": "all_reduce", "number": step + 1, "elements": 1 << 20}
    groups = (world, {"name": f"{ranks[0] + 1}", "ranks": ranks, "count": 4 * step})
    durations = ("stack_still_for", "counters_still_for", "nothing_new_for", "line_still_for")
    rates = [{"backward": n, "collectives": 5 * n, "values": [3e-4], "joins": 1} for n in (1, 2, 3)]
    return {
        **dict.fromkeys(durations, float(paused_for)),
        "stack": _stack(188 if waits else 41 + step % 50, waits) if is_paused else [],
        "groups": [{**group, "backend": "nccl", "is_first": False} for group in groups],
        "pending": waits, "backend": "nccl", "polls": False, "is_first": False, "has_torch": True,
        "has_mpi": False, "threads": [], "groups_made": 2, "has_entries": paused_for >= 4,
        "unrecorded": None, "handles": None, "awaited": [], "first_reached_for": None,
        "counts": {"backward": step, "steps": step, "left_out": None, "rates": rates},
        "timing": {"compute": step + 0.5, "passes": step, "steps": step, "step_seconds": 1.0},
        "wait_share": [[20, 9 + (step // 2 + age) % 3, 2.0, 10] for age in range(15)],
        **({"arguments": {"group": "0"}} if waits else {}),
    }  # fmt: skip


def _rank(rank, gpu, progress):
    paused_for = progress["counters_still_for"]
    line = {"file": "/p/train.py", "line": 20, "source": "torch.cuda.set_device(local_rank)"}
    devices = {
        "pid": 100 + rank, "revision": 1, "started_with": None, "visible": None, "variable": None,
        "overridden_at": None, "chosen": gpu, "chosen_at": line, "has_torch": True,
        "cuda_started": True, "confined": False, "may_share": False, "host_id": None,
    }  # fmt: skip
    return {
        **dict.fromkeys(("idle_for", "quiet_for", "asleep_for"), paused_for),
        "rank": rank, "pid": 100 + rank, "memory": (1 << 30) + 4096 * random.randrange(100),
        "cpu": 0.0 if paused_for else round(random.uniform(95, 105), 1), "awaits_storage": False,
        "lock": None, "open_files": [f"/data/shard-{rank}.tar"], "writes": [], "stuck_forks": [],
        "at_forks": [], "suspended": False, "gpus": [gpu], "devices": devices, "lost_hook": False,
        "progress": progress,
    }  # fmt: skip


@cache
def _uuid(rank):
    return f"GPU-{uuid.UUID(int=random.Random(rank).getrandbits(128))}"


def _gpu(rank, index, second):
    process = {"pid": 100 + rank, "memory": 60 << 30, "instance": None, "uses_mps": False}
    return {
        "index": index, "uuid": _uuid(rank), "name": "H100", "utilization": 80 + second % 20,
        "memory_used": 60 << 30, "memory_total": 80 << 30, "ranks": [rank], "vendor": "nvidia",
        "power": round(random.uniform(500, 700), 1), "temperature": 70, "throttled": [],
        "ecc_errors": 0, "instances": [], "lost": None, "unknown": {}, "has_mps": False,
        "processes": [{**process, "rank": rank, "is_ours": True}],
    }  # fmt: skip


class MadeUpNode:
    """Each rank prints a line a second. For 20 s of each hour one rank holds the others up.

    Its readings have the fields of an agent's on NCCL, and with `most_logs` it keeps a large
    job's pace by the link's own code.
    """

    LINES_A_SECOND = 1

    def __init__(self, ranks, world_size, most_logs=None):
        self._ranks, self._world_size = list(ranks), world_size
        self._pace = most_logs and Pace(0, most_logs)
        self._sent, self._unsent, self._step = {}, defaultdict(str), 0

    def _data(self, name, text):
        offset = self._sent.get(name, 0)
        self._sent[name] = offset + len(text)
        return wire.encode({"type": "data", "name": name, "offset": offset}, text.encode())

    def frames(self, second):
        ranks, paused_for = self._ranks, max(0, second % 3600 - STALL_AT + 1)
        culprit = second // 3600 % self._world_size
        if not self._sent:
            started = ({"type": "started", "at": 0, "rank": r, "pid": 100 + r} for r in ranks)
            yield self._data("events", "".join(json.dumps(event) + "\n" for event in started))
        self._step += not paused_for
        line = f"step {self._step} loss {1 / (self._step + 1):.6f} {'.' * 51}\n"
        if second % 600 == 599:
            line += f"gpu0:100:101 [0] NCCL WARN NET/IB : Got async event {second}\n"
        for rank in () if paused_for else ranks:
            # Logs that are all alike would make the journal compress too well.
            own = (f"{random.random()} {line}" for _ in range(self.LINES_A_SECOND))
            self._unsent[f"rank-{rank}.log"] += "".join(own)
        logs = list(self._unsent)
        if self._pace:
            self._pace.begins_a_second(second + 1)
            logs = self._pace.in_turn(logs)
        for name in logs:
            yield self._data(name, self._unsent.pop(name))
        progress = [_progress(ranks, self._step, paused_for, rank == culprit) for rank in ranks]
        readings = {
            "ranks": [_rank(rank, index, progress[index]) for index, rank in enumerate(ranks)],
            "gpus": [_gpu(rank, index, second) for index, rank in enumerate(ranks)],
        }
        if self._pace:
            self._pace.hold(readings, second)
            yield from self._pace.take_held()
        else:
            yield wire.encode({"type": "readings", **readings})


def made_up_nodes(plan):
    size, is_large = plan.world_size, plan.is_large
    return [MadeUpNode(n.ranks, size, is_large and plan.logs_in_a_batch(n)) for n in plan.nodes]


def made_up_attempt(nodes, per_node):
    """Its plan and its journal, in a new run folder."""
    hosts = tuple(Host(f"gpu{node}") for node in range(nodes))
    job = Job(("train.py",), "/p", hosts, nproc_per_node=per_node)
    folder = RunFolder.create(job).latest()
    gpus = [
        tuple(Device(i, _uuid(n * per_node + i)) for i in range(per_node)) for n in range(nodes)
    ]
    facts = [NodeFacts("python", "/p", "/spool", gpus=own) for own in gpus]
    plan = make_plan(job, facts, Master("10.0.0.1", "29500"), folder.run.id, 1)
    folder.store_plan(job, plan)
    return plan, Journal(folder, 1)


class Replay:
    def __init__(self, nodes, per_node):
        plan, self.journal = made_up_attempt(nodes, per_node)
        self.folder = self.journal.state.folder
        self._attempt = Attempt(self.journal, plan, Access(None, self.folder.path, None))
        self.viewer = AttemptState(self.folder)
        self._nodes = made_up_nodes(plan)
        self._pending = b""
        self.second, self.cpu_seconds = 0, 0.0
        self._channel = Channel("any", Pipe(self._read, self._no_errors, len, None))

    async def _read(self, _size):
        return self._pending

    async def _no_errors(self, _size):
        return b""

    async def advance(self, looks=None):
        """One second, in which the supervisor takes so many looks at the job."""
        looks = looks or round(1 / self._attempt.tick)
        frames = [list(node.frames(self.second)) for node in self._nodes]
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
