"""Tells a later attempt's ranks when the earlier ones ran, so that their checkpoints are known."""

from __future__ import annotations

from msgspec.structs import replace

from ...probes._node.entry import EARLIER
from .._plan import NodePlan, Plan
from .folder import AttemptFolder
from .state import AttemptState

_MOST_ATTEMPTS = 20


def with_earlier_attempts(plan: Plan, folder: AttemptFolder) -> Plan:
    """By each node's own clock, which stamps its files."""
    if folder.number == 1 or not plan.hook:
        return plan
    states = map(AttemptState.load, folder.run.attempts()[: folder.number - 1][-_MOST_ATTEMPTS:])
    spans = [(state.get("plan"), state.end) for state in states]
    times = [record["time"] for began, end in spans if began and end for record in (began, end)]

    def told(node: NodePlan) -> NodePlan:
        since, *ran = (t + node.facts.clock_ahead for t in (folder.run.info.created, *times))
        value = ":".join(f"{t:.3f}" for t in (since, node.facts.time, *ran))
        return replace(node, env={**node.env, EARLIER: value})

    return replace(plan, nodes=tuple(map(told, plan.nodes)))
