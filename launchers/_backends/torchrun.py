"""torchrun, once on each node, with a static rendezvous so that ranks follow the hosts' order."""

from __future__ import annotations

import re
from math import ceil

from .._errors import UserError
from .._job import Job
from .._plan import Process
from .base import Backend, Seat

_PLANNED = re.compile(
    r"--(nnodes|nproc.per.node|node.rank|master.addr|master.port|standalone|rdzv.backend"
    r"|rdzv.endpoint|no.python|module|run.path)\b"
)


class Torchrun(Backend):
    modules = ("torch",)

    def validate(self, job: Job) -> None:
        for argument in job.launcher_args:
            if _PLANNED.match(argument):
                raise UserError(
                    f"--launcher-arg {argument}: ranktop plans this itself. "
                    "Use -H, -n, --master-addr and --master-port"
                )

    def launcher(self, seat: Seat) -> Process:
        # The module, not the script: it is certain to belong to the job's Python. The spelling
        # with underscores is the one that every release takes.
        argv = (
            seat.facts.python,
            "-m",
            "torch.distributed.run",
            f"--nnodes={len(seat.job.hosts)}",
            f"--nproc_per_node={len(seat.ranks)}",
            f"--node_rank={seat.node_rank}",
            f"--master_addr={_bracketed(seat.master.address)}",
            f"--master_port={seat.master.port}",
            *seat.job.launcher_args,
            seat.facts.keeper,
        )
        return Process(None, argv, {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(ceil(seat.job.grace))})

    def restarts(self, job: Job) -> bool:
        given = re.search(r"--max.restarts[= ](\d+)", " ".join(job.launcher_args))
        return bool(given and int(given[1]))


def _bracketed(address: str) -> str:
    return f"[{address}]" if ":" in address else address
