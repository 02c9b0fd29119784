"""The next attempt's request: the last job, with fixes and with what the user changed by hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ...probes._findings import Fix, Variables
from ...probes._text import name_some
from .._errors import UserError
from .._spec.hosts import Host
from .._spec.job import Job, apply_fix, with_arguments, with_hosts
from .._store.folder import Applied, Request

BY_HAND = "by-hand"


class Edits(Struct, frozen=True):
    env: Mapping[str, Variables] = {}  # By host, or "*".
    launcher: str | None = None
    nproc_per_node: int | None = None
    hosts: tuple[Host, ...] | None = None
    without: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()


def next_request(
    last: Request, job: Job, fixes: Sequence[Fix], against: str | None, edits: Edits | None = None
) -> Request:
    """`job` is the last one as it was launched. Later fixes win, and edits win over all."""
    edits = edits or Edits()
    if edits.hosts is not None:
        if job.nproc_per_node and any(host.slots for host in edits.hosts):
            # The earlier -n would outrank the counts that come with the hosts. The others keep it.
            hosts = tuple(replace(h, slots=h.slots or job.nproc_per_node) for h in edits.hosts)
            job, edits = replace(job, nproc_per_node=None, rank_env={}), replace(edits, hosts=hosts)
        known = {host.name: host for host in job.hosts}
        job = with_hosts(
            job, tuple(_keeping(host, known.get(host.name)) for host in edits.hosts or ())
        )
    names = {host.name for host in job.hosts}
    if strangers := sorted({*edits.without, *edits.env} - {*names, "*"}):
        raise UserError(f"{name_some(strangers)}: not among this job's hosts")
    if edits.without:
        job = with_hosts(job, tuple(h for h in job.hosts if h.name not in edits.without))
    fixes = [*fixes, *_as_fix(edits)]
    for fix in fixes:
        job = apply_fix(job, fix)
    for arguments in filter(None, (job.retry_args, edits.arguments)):
        job = with_arguments(job, arguments)
    kept = (applied for applied in last.fixes if applied.fix not in fixes)
    return Request(
        replace(job, retry_args=()),
        fixes[0].id if fixes else None,
        fixes=(*kept, *(Applied(fix, against) for fix in fixes)),
    )


def _keeping(given: Host, known: Host | None) -> Host:
    """A host that stays keeps its own settings."""
    return replace(known, slots=given.slots or known.slots) if known else given


def _as_fix(edits: Edits) -> list[Fix]:
    if not (edits.env or edits.launcher or edits.nproc_per_node):
        return []
    names = [name for variables in edits.env.values() for name in variables]
    names += ["the launcher"] * bool(edits.launcher) + ["the ranks"] * bool(edits.nproc_per_node)
    return [
        Fix(
            BY_HAND,
            f"Change {name_some(names)}",
            "fix",
            "unknown: you chose it",
            True,
            env=edits.env or None,
            launcher=edits.launcher,
            nproc_per_node=edits.nproc_per_node,
        )
    ]
