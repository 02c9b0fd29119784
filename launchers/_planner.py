"""Makes a plan from a job and the nodes' facts. Pure: it touches no node."""

from __future__ import annotations

from collections.abc import Sequence

from ..probes._findings import Variables
from ..probes._observations import Device, NodeFacts
from ..probes._text import count
from ._backends import backend_for
from ._backends.base import Seat
from ._errors import NodeError, UserError
from ._hosts import Host
from ._job import Job
from ._plan import Master, NodePlan, Plan, Process

MAX_RANKS_PER_NODE = 1024
_SET_FOR_EACH_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def validate(job: Job) -> None:
    """Refuses what is wrong whatever the nodes are like."""
    backend_for(job.launcher).validate(job)
    for name in _SET_FOR_EACH_RANK:
        if name in job.env:
            raise UserError(f"-e {name}: ranktop sets it for each rank, from -H and -n")


def needs_facts(job: Job) -> bool:
    """Whether the number of ranks depends on the nodes' GPUs."""
    return not (job.nproc_per_node or job.gpus or all(host.slots for host in job.hosts))


def make_plan(job: Job, facts: Sequence[NodeFacts], master: Master, run: str, attempt: int) -> Plan:
    backend = backend_for(job.launcher)
    nodes = list(zip(job.hosts, facts, strict=True))
    gpus = [_visible_gpus(job, host, known) for host, known in nodes]
    sizes = [
        job.nproc_per_node or host.slots or len(job.gpus or own) or 1
        for host, own in zip(job.hosts, gpus, strict=True)
    ]
    world_size, first_rank, planned = sum(sizes), 0, []
    for index, (host, known) in enumerate(nodes):
        ranks = range(first_rank, first_rank + sizes[index])
        first_rank = ranks.stop
        seat = Seat(job, known, master, index, ranks, world_size)
        argv = (known.python, *job.command) if job.is_script else job.command
        defaults = {"PYTHONUNBUFFERED": "1", "NCCL_DEBUG": "WARN"}
        if len(ranks) > 1:  # As torchrun does: or each rank would start a thread for every core.
            defaults["OMP_NUM_THREADS"] = "1"
        marks = {"RANKTOP_RUN": run, "RANKTOP_ATTEMPT": str(attempt)}
        processes = tuple(
            Process(rank, argv, {**backend.rank_env(seat, rank), **job.rank_env.get(str(rank), {})})
            for rank in ranks
        )
        env = {**_gpu_choice(job), **job.env_on(host.name), **marks}
        launcher = backend.launcher(seat)
        planned.append(NodePlan(host.name, known, gpus[index], env, defaults, processes, launcher))
    return Plan(job.launcher, master, tuple(planned), job.hook, job.grace, backend.restarts(job))


def _gpu_choice(job: Job) -> Variables:
    if job.gpus is None:
        return {}
    # --gpus counts as nvidia-smi does, and CUDA does so only in this order.
    chosen = ",".join(map(str, job.gpus))
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": chosen}


def _visible_gpus(job: Job, host: Host, facts: NodeFacts) -> tuple[Device, ...]:
    asked = facts.gpus or facts.no_gpu  # Neither in a preview that did not log in.
    for index in job.gpus or ():
        if asked and index >= len(facts.gpus):
            has = facts.no_gpu or f"it has {count(len(facts.gpus), 'GPU')}, counted from 0"
            raise NodeError(host.name, f"there is no GPU {index} ({has}). Change --gpus")
    value = {**facts.env, **_gpu_choice(job), **job.env_on(host.name)}.get("CUDA_VISIBLE_DEVICES")
    if value is None:
        return facts.gpus
    visible = []
    for entry in (entry.strip() for entry in value.split(",")):
        matches = [
            gpu
            for gpu in facts.gpus
            if entry == str(gpu.index)
            or (entry.startswith("GPU-") and (gpu.uuid or "").startswith(entry))
        ]
        if len(matches) != 1:  # For CUDA too, a bad entry ends the list.
            break
        visible.append(matches[0])
    return tuple(visible)
