"""DeepSpeed 0.14.5 or newer, once on each node, so that it needs neither pdsh nor its own SSH."""

from __future__ import annotations

from .._spec.plan import Process
from .base import Backend, Layout, Seat


class DeepSpeed(Backend):
    tool = "deepspeed"
    planned_options = (
        "--hostfile", "-H", "--include", "-i", "--exclude", "-e", "--num-nodes", "--num-gpus",
        "--node-rank", "--master-addr", "--master-port", "--no-python", "--module", "--launcher",
    )  # fmt: skip

    def files(self, layout: Layout) -> dict[str, str]:
        # Without SSH only the lines' order counts, and a name such as me@box would not parse.
        lines = (f"node{seat.node_rank} slots={len(seat.ranks)}\n" for seat in layout.seats)
        return {"hostfile": "".join(lines)}

    def launcher(self, layout: Layout, seat: Seat) -> Process:
        argv = (
            self.tool_path(seat),
            f"--hostfile={seat.facts.spool}/hostfile",
            "--no_ssh",
            f"--node_rank={seat.node_rank}",
            f"--master_addr={layout.master.address}",
            f"--master_port={layout.master.port}",
            *layout.job.launcher_args,
            seat.keeper,
        )
        return Process(None, argv, {})

    def rank_env(self, layout: Layout, seat: Seat, rank: int) -> dict[str, str | None]:
        # DeepSpeed overwrites it. The job's own variables are set again by the keeper anyway.
        name = "CUDA_VISIBLE_DEVICES"
        chosen = layout.job.on(seat.host).gpus or name in layout.job.env_on(seat.host)
        return {name: seat.facts.env[name]} if name in seat.facts.env and not chosen else {}
