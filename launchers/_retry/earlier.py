"""Tells a later attempt's ranks when the earlier ones ran, so that their checkpoints are known."""

from __future__ import annotations

import re

from msgspec.structs import replace

from ...probes._node.entry import EARLIER
from .._spec.plan import NodePlan, Plan
from .._store.folder import AttemptFolder
from .._store.state import AttemptState

_MOST_ATTEMPTS = 20
_CLOCKS_APART = 3600  # Before a login, the node's clock is unknown.


def with_earlier_attempts(plan: Plan, folder: AttemptFolder) -> Plan:
    """By each node's own clock, which stamps its files."""
    if folder.number == 1 or not plan.hook:
        return plan
    states = map(AttemptState.load, folder.run.attempts()[: folder.number - 1][-_MOST_ATTEMPTS:])
    spans = [(state.plan, state.end) for state in states]
    times = [record.time for began, end in spans if began and end for record in (began, end)]

    def with_times(node: NodePlan) -> NodePlan:
        since, *ran = (t + node.facts.clock_ahead for t in (folder.run.info.created, *times))
        value = ":".join(f"{t:.3f}" for t in (since, node.facts.time, *ran))
        return replace(node, env={**node.env, EARLIER: value})

    return replace(plan, nodes=tuple(map(with_times, plan.nodes)))


def guard_for_shell(folder: AttemptFolder) -> str:
    """A canary's trials run `--setup` too. Their own run lies in the attempt that they test."""
    run, number = folder.run.path, folder.number
    if tested := re.fullmatch(r"attempt-(\d+)", run.parent.name):
        run, number = run.parent.parent, int(tested[1]) + 1
    since = folder.run.info.created
    if number == 1:  # Its --setup may still meet the checkpoints of a run that is live beside it.
        job = folder.request.job
        if not any(job.on(host.name).setup for host in job.hosts):
            return ""
        from .._sync.live_runs import of_this_user

        ages = [other.age for other in of_this_user(job, folder.run.info.token)]
        if not ages:
            return ""
        since -= max(ages)
    from ...probes._node.checkpoints import shell_guard

    return shell_guard.script(run.name, number, since - _CLOCKS_APART)
