"""Writes run folders as a supervisor would, with no process behind them."""

import math
import time

from textual._context import visible_screen_stack

from ranktop.launchers._backends.planner import make_plan
from ranktop.launchers._spec.hosts import Host
from ranktop.launchers._spec.job import Job
from ranktop.launchers._spec.plan import Master
from ranktop.launchers._store import records
from ranktop.launchers._store.folder import RunFolder
from ranktop.launchers._store.journal import Journal
from ranktop.probes._findings import Evidence, Finding, manual_fix
from ranktop.probes._observations import NodeFacts


class Recording:
    def __init__(self, nodes, per_node, **settings):
        hosts = tuple(Host(f"gpu{node:0{len(str(nodes))}}") for node in range(nodes))
        job = Job(("train.py", "--lr", "3e-4"), "/p", hosts, nproc_per_node=per_node, **settings)
        self.run = RunFolder.create(job)
        self.folder, self._began = self.run.latest(), int(time.time())
        self.journal = Journal(self.folder, 1)
        self.hosts = [host.name for host in hosts for _ in range(per_node)]
        self._per_node, self._sizes = per_node, [0] * len(self.hosts)
        facts = [NodeFacts("python", "/p", "/spool")] * nodes
        plan = make_plan(job, facts, Master("10.0.0.1", "29500"), self.run.id, 1)
        self.folder.store_plan(job, plan)
        names = tuple(host.name for host in hosts)
        self.journal.add(
            records.Run(None, job.command, names, None, None, ()), records.Plan.of(plan)
        )
        for rank in range(len(self.hosts)):
            self.set_state(rank, "running")

    def set_state(self, rank, state):
        self.journal.add(records.Rank(rank, self.hosts[rank], state, 100 + rank, None, None))

    def prints(self, rank, text):
        data, path = text.encode(), self.folder.log(rank, 0)
        with open(path, "ab") as log:
            log.write(data)
        start, self._sizes[rank] = self._sizes[rank], self._sizes[rank] + len(data)
        place = (path.name, start, self._sizes[rank], data.count(b"\n"))
        self.journal.add(records.Output(rank, self.hosts[rank], *place))

    def reads(self, second=0, idle=None, shared=None):
        """`idle` is a rank that has fallen behind; `shared` sits on its neighbour's GPU."""
        for first in range(0, len(self.hosts), self._per_node):
            host, ranks = self.hosts[first], range(first, first + self._per_node)
            on = {rank: rank - first - (rank == shared) for rank in ranks}
            gpus = []
            for index, rank in enumerate(ranks):
                busy = 0 if rank == idle else round(88 + 12 * math.sin(second / 3 + rank))
                gpu = records.Gpu(
                    host=host, index=index, uuid=f"G{rank}", name="H100", utilization=busy,
                    memory_used=(60 + rank % 7) << 30, memory_total=80 << 30, power=70 + 6 * busy,
                    temperature=None, ranks=tuple(r for r in ranks if on[r] == index),
                    unknown={"temperature": "not supported"}, throttled=None, ecc_errors=None,
                    time=self._began + second,
                )  # fmt: skip
                gpus.append(gpu)
            loads = [
                records.RankLoad(
                    rank, 100, 1 << 30, (on[rank],), 500 - (rank == idle), 0 if idle is None else 9
                )
                for rank in ranks
            ]
            self.journal.add(*gpus, records.Load(host, None, tuple(loads)))

    def blames(self, rank, kind, summary, quoted):
        finding = Finding(
            id=kind,
            kind=kind,
            ranks=(rank,),
            summary=summary,
            evidence=(Evidence("log", rank, self.hosts[rank], quoted),),
            fixes=(manual_fix("mend", "Mend it", "Correct the code."),),
        )
        self.journal.add(records.FindingRecord.of(finding, 0))


def failing(recording):
    run = recording(8, 8, host_env={"gpu3": {"NCCL_IB_HCA": "mlx5_1", "HF_TOKEN": "abcdefgh"}})
    for rank in range(64):
        run.prints(rank, "".join(f"step {n} loss {9 / n:.3f} 2.5it/s\n" for n in range(1, 31)))
    for step in range(1, 31):
        run.reads(step, idle=42 if step > 25 else None, shared=9)
    run.prints(42, "KeyError: '[/label]'\x1bc\n" + "tidying up\n" * 80)
    run.set_state(42, "stalled")
    run.blames(42, "user-exception", "Rank 42 raised KeyError", "KeyError: '[/label]'")
    return run


def text_of(app):
    visible_screen_stack.set(app._background_screens)  # Or a dialog may keep a blank background.
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())
