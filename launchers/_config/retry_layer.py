"""A retry by hand: one more layer of `run`'s options, on top of the last attempt's job."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ...probes._findings import Fix
from ...probes._text import name_some
from .._backends.planner import validate
from .._errors import UserError
from .._retry.request import next_request
from .._spec.hosts import parse_hosts
from .._spec.job import Job, with_arguments, with_hosts
from .._store.folder import Request
from .._store.state import AttemptState
from .loading import with_unattended_options
from .settings import Options
from .variables import parse_variables


def retry_request(last: AttemptState, fixes: Sequence[Fix], options: Options) -> Request:
    """The options win over the fixes. Beyond `run`'s, they may have hosts to go `without`."""
    job = _on_hosts(last.folder.job, options)
    env = parse_variables(options.get("env", ()))
    without = [h.name for text in options.get("without", ()) for h in parse_hosts(text)]
    if unknown := sorted({*without, *env} - {"*", *(host.name for host in job.hosts)}):
        raise UserError(f"{name_some(unknown)}: not among this job's hosts")
    if without:
        job = with_hosts(job, tuple(host for host in job.hosts if host.name not in without))
    # Stored as a fix, so that it can be exported, saved and remembered like any other.
    launcher, ranks = options.get("launcher"), options.get("nproc_per_node")
    changed = [name for variables in env.values() for name in variables]
    changed += ["the launcher"] * bool(launcher) + ["the ranks"] * bool(ranks)
    if changed:
        title, cost = f"Change {name_some(changed)}", "unknown: you chose it"
        fixes = [
            *fixes,
            Fix("by-hand", title, "fix", cost, True, env or None, None, launcher, ranks),
        ]
    request = next_request(last.folder.request, job, fixes, last.root_kind)
    job = with_arguments(request.job, (*options.get("retry_args", ()), *options.get("command", ())))
    job = with_unattended_options(job, options)
    validate(job)
    return replace(request, job=job)


def _on_hosts(job: Job, options: Options) -> Job:
    """A host that stays keeps its own settings."""
    if "hosts" not in options:
        return job
    given = parse_hosts(",".join(options["hosts"]))
    if job.nproc_per_node and any(host.slots for host in given):
        # The earlier -n would outrank the counts that come with the hosts. The others keep it.
        given = tuple(replace(host, slots=host.slots or job.nproc_per_node) for host in given)
        job = replace(job, nproc_per_node=None, rank_env={})
    known = {host.name: host for host in (*given, *job.hosts)}
    hosts = (replace(known[h.name], slots=h.slots or known[h.name].slots) for h in given)
    return with_hosts(job, tuple(hosts))
