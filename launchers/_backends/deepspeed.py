"""DeepSpeed 0.14.5 or newer, once on each node, so that it needs neither pdsh nor its own SSH."""

from __future__ import annotations

from .._spec.job import Job
from .._spec.plan import Process
from .base import Backend, Layout, NodeSlot


class DeepSpeed(Backend):
    tool = "deepspeed"
    planned_options = (
        "--hostfile", "-H", "--include", "-i", "--exclude", "-e", "--num-nodes", "--num-gpus",
        "--node-rank", "--master-addr", "--master-port", "--no-python", "--module", "--launcher",
    )  # fmt: skip

    def files(self, layout: Layout) -> dict[str, str]:
        # Without SSH only the lines' order counts, and a name such as me@box would not parse.
        lines = (f"node{slot.node_rank} slots={len(slot.ranks)}\n" for slot in layout.slots)
        return {"hostfile": "".join(lines)}

    def launcher(self, layout: Layout, slot: NodeSlot) -> Process:
        argv = (
            self.tool_path(slot),
            f"--hostfile={slot.facts.spool}/hostfile",
            "--no_ssh",
            f"--node_rank={slot.node_rank}",
            f"--master_addr={layout.master.address}",
            f"--master_port={layout.master.port}",
            *layout.job.launcher_args,
            slot.keeper,
        )
        return Process(None, argv, {})

    def added_arguments(self, job: Job, local_rank: int) -> tuple[str, ...]:
        return () if "--no_local_rank" in job.launcher_args else (f"--local_rank={local_rank}",)

    def rank_env(self, layout: Layout, slot: NodeSlot, rank: int) -> dict[str, str | None]:
        # DeepSpeed overwrites it. The job's own variables are set again by the keeper anyway.
        name = "CUDA_VISIBLE_DEVICES"
        chosen = layout.job.on(slot.host).gpus or name in layout.job.env_on(slot.host)
        return {name: slot.facts.env[name]} if name in slot.facts.env and not chosen else {}
