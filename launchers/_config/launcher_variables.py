"""The variables that the command's own launcher would set, or needs in order to obey -n."""

from __future__ import annotations

import os
from collections.abc import Iterator

from msgspec.structs import replace

from .._errors import UserError
from .._spec.hostfile import read_text
from .._spec.job import Job
from .pasted import Starter


def with_launchers_variables(job: Job, starter: Starter | None) -> Job:
    """The job's own variables win."""
    nodes = len(job.hosts) or (job.slurm and (job.slurm.nodes or job.slurm.tasks)) or 1
    added: dict[str, str] = {}
    if job.launcher == "deepspeed" and nodes > 1:  # With --no_ssh, it does not read them itself.
        added = dict(_deepspeed_env(job.source or "."))
    counts = {job.ranks_on(host) for host in job.hosts} or {job.nproc_per_node}
    if starter and starter.kind == "follows" and len(counts) == 1 and None not in counts:
        added = {"NPROC_PER_NODE": str(counts.pop())}
    if starter and starter.kind != "follows" and nodes > 1 and not _reads_node_rank(job):
        raise UserError(
            f"{starter.name} starts its own ranks, so each of the {nodes} nodes would train alone. "
            "Give one host, or tell it each node's place through sh -c '…' with $NNODES, "
            "$NODE_RANK, $MASTER_ADDR and $MASTER_PORT"
        )
    return replace(job, env={**added, **job.env})


def _reads_node_rank(job: Job) -> bool:
    return any(form in word for word in job.command for form in ("$NODE_RANK", "${NODE_RANK"))


def _deepspeed_env(folder: str) -> Iterator[tuple[str, str]]:
    name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    for path in (os.path.join(place, name) for place in (os.path.expanduser("~"), folder)):
        lines = read_text(path).split("\n") if os.path.isfile(path) else ()
        for number, line in enumerate(map(str.strip, lines), 1):
            if line and not line.startswith("#"):
                variable, equals, value = map(str.strip, line.partition("="))
                if not equals or not variable.isidentifier() or "$" in value:
                    raise UserError(f"{path}, line {number}: write NAME=VALUE, with no $ in it")
                yield variable, _unquoted(value)


def _unquoted(value: str) -> str:
    """DeepSpeed hands the value to a shell."""
    is_quoted = len(value) > 1 and value[0] == value[-1] == '"'
    return value[1:-1] if is_quoted else value
