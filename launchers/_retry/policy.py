"""What `--auto-fix` and `--max-restarts` do after an attempt. It does no I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ...probes._devices import VISIBLE, chooses_gpus
from ...probes._findings import Finding, Fix, Variables
from ...probes._kinds import kind_of
from ...probes._text import count, name_some
from .._errors import NodeError
from .._spec import script_lines
from .._spec.hosts import Host
from .._spec.job import Job, apply_fix, with_hosts
from .._spec.plan import Plan
from .._store.folder import Request
from .request import next_request

_TRANSIENT_EXCEPTION = re.compile(r"Connection|Timeout|BrokenPipe|HTTP|SSL|IncompleteRead")
_FILE_SERVER_ERRORS = (5, 107, 110, 116)  # Linux's EIO, ENOTCONN, ETIMEDOUT and ESTALE.
_TRANSIENT_IN_SLURM = ("NODE_FAIL", "PREEMPTED", "TIMEOUT")
_MUCH_LONGER = 60.0
_QUICK = 300.0  # Seconds. A large job takes minutes to reach the place where it fails.
_FIRST_WAIT, _LONGEST_WAIT = 5, 300


class Past(NamedTuple):
    """An attempt that has ended."""

    request: Request
    job: Job
    plan: Plan | None
    cause: Finding | None
    seconds: float
    collectives: int
    unconfirmed: tuple[str, ...] = ()


class Declined(NamedTuple):
    reason: str


def decide(history: Sequence[Past]) -> Request | Declined | None:
    """The last of `history` has failed. None if the user asked for no recovery."""
    job = history[-1].job
    started = max(n for n, past in enumerate(history) if past.request.by == "user")
    spent: list[str] = [past.request.by for past in history[started:]]
    reasons = []
    for by, allowed, attempt in (
        ("auto-fix", job.auto_fix, _with_a_fix),
        ("restart", job.max_restarts, _restart),
    ):
        outcome = attempt(history) if allowed else None
        if isinstance(outcome, Request) and spent.count(by) < allowed:
            return replace(
                outcome, reason=f"{by} {spent.count(by) + 1} of {allowed}: {outcome.reason}"
            )
        if outcome:
            option = "--auto-fix" if by == "auto-fix" else "--max-restarts"
            is_spent = isinstance(outcome, Request)
            reasons.append(f"{option} {allowed} is used up" if is_spent else str(outcome.reason))
    return Declined("; ".join(dict.fromkeys(reasons))) if reasons else None


def after_requeue(request: Request, job: Job) -> Request:
    """Slurm runs the job again in any case, so this needs no --max-restarts and uses none up."""
    following = next_request(request, job, [], None)
    return replace(
        following, by="requeue", reason="Slurm runs the job again, which uses up no restart"
    )


def changes_of_size(before: Plan, after: Plan) -> list[NodeError]:
    """Ranks are counted from the GPUs at each launch, and a fault may have taken one away."""
    if after.world_size == before.world_size:
        return []
    problem = (
        f"the world size would go from {before.world_size} to {after.world_size}, which is for "
        "you to decide. `ranktop retry` goes ahead"
    )
    had = {node.host: len(node.ranks) for node in before.nodes}
    fewer = [node for node in after.nodes if len(node.ranks) < had.get(node.host, 0)]
    return [
        NodeError(
            node.host, f"it is down to {count(len(node.gpus), 'GPU')}, so {problem}", "gpu-fault"
        )
        for node in fewer
    ] or [NodeError(after.nodes[0].host, problem)]


def stands_in_for(later: Past, earlier: Past) -> bool:
    """Whether no decision will look at the earlier one's plan."""
    is_alike = (later.job.hosts, later.request.fixes) == (earlier.job.hosts, earlier.request.fixes)
    return is_alike and bool(later.plan)


def got_further(before: Past, after: Past) -> bool:
    more_steps = after.collectives > 2 * before.collectives + 10
    return more_steps or after.seconds > 2 * before.seconds + _MUCH_LONGER


def _with_a_fix(history: Sequence[Past]) -> Request | Declined:
    last = history[-1]
    if last.unconfirmed:
        return Declined(f"{name_some(last.unconfirmed)} is unreachable")
    tried = {_change(applied.fix) for past in history for applied in past.request.fixes}
    bases, undone = [last], ""
    before = _before_its_fix(history)
    if before and not got_further(before, last):
        undone = _undid(last)
        if _is_same_fault(before, last):
            bases = [before._replace(cause=last.cause), before]
        elif last.cause and last.cause.kind != "user-exception":
            bases = [last, before]  # The fix may have brought the new fault on.
    for base in bases:
        for fix in base.cause.fixes if base.cause else ():
            if _may_apply(fix, base.job) and _change(fix) not in tried and base.cause:
                job = _pinned(base) if _moves_gpus(fix) else base.job
                request = next_request(base.request, job, [fix], base.cause.kind)
                reason = f"{undone if base is not last else ''}{fix.title} [{fix.class_}]"
                return replace(request, by="auto-fix", reason=reason)
    return Declined(_why_no_fix(last, tried))


def _undid(last: Past) -> str:
    return f"undid {last.request.fix}, which didn't help. "


def _before_its_fix(history: Sequence[Past]) -> Past | None:
    """The attempt whose job the last one's automatic fix was applied to."""
    request = history[-1].request
    if request.by != "auto-fix":
        return None
    return next((p for p in reversed(history[:-1]) if p.request.fixes == request.fixes[:-1]), None)


def _is_same_fault(one: Past, other: Past) -> bool:
    return bool(one.cause and other.cause and one.cause.kind == other.cause.kind)


def _change(fix: Fix) -> str:
    """Its id would not do: one id may come with other values for another fault."""
    return repr((fix.env, fix.rank_env, fix.launcher, fix.nproc_per_node, fix.without_hosts))


def _resizes(fix: Fix, job: Job) -> bool:
    return bool(fix.without_hosts) or fix.nproc_per_node not in (None, job.nproc_per_node)


def _may_apply(fix: Fix, job: Job) -> bool:
    is_a_fix = fix.applicable and fix.class_ in ("fix", "workaround")
    changes_job = is_a_fix and not _resizes(fix, job) and apply_fix(job, fix) != job
    return changes_job and not _undone_by(fix, job)


def _undone_by(fix: Fix, job: Job) -> script_lines.Line | None:
    """The line of an sbatch script that overrides it. Its attempt would queue for nothing."""
    only_fix = apply_fix(replace(job, env={}, host_env={}, rank_env={}), fix) if job.script else job
    return next(iter(script_lines.overridden(only_fix).values()), None)


def _moves_gpus(fix: Fix) -> bool:
    return any(map(chooses_gpus, (fix.env or {}).values()))


def _why_no_fix(last: Past, tried: set[str]) -> str:
    fixes = [fix for fix in (last.cause.fixes if last.cause else ()) if fix.applicable]
    if resizing := next((fix for fix in fixes if _resizes(fix, last.job)), None):
        return f"{resizing.id} would change the world size, which is for you to decide"
    for fix in fixes:
        if line := _undone_by(fix, last.job):
            return f"{line} would override {fix.id}. Edit that line, and retry"
    if last.request.by == "auto-fix" and any(
        a.against == (last.cause and last.cause.kind) for a in last.request.fixes
    ):
        return f"{last.request.fix} didn't help, and no other fix is left to try"
    if any(_change(fix) in tried for fix in fixes):
        return "its fixes have been tried"
    return "no setting fixes this"


def _pinned(past: Past) -> Job:
    """Each node keeps its number of ranks, however many GPUs it then shows."""
    if not past.plan or past.job.launcher == "none":
        return past.job
    nodes = zip(past.job.hosts, past.plan.nodes, strict=True)
    return replace(past.job, hosts=tuple(replace(h, slots=len(n.ranks)) for h, n in nodes))


def _restart(history: Sequence[Past]) -> Request | Declined:
    last = history[-1]
    cause = last.cause
    if cause and not _is_transient(cause, last):
        return Declined(f"a restart would hit this {cause.kind} again")
    blamed = cause.hosts if cause and kind_of(cause.kind).blames_host else ()
    bad = list(dict.fromkeys([*last.unconfirmed, *blamed]))
    base, undone = last, ""
    before = _before_its_fix(history)
    if before and _is_same_fault(before, last) and not got_further(before, last):
        base, undone = before, _undid(last)  # A workaround has its cost even if it is no use.
    job, reason = base.job, "the fault may be transient"
    if cause and cause.scheduler_state:
        reason = "the job is queued again"
    if bad and len(bad) <= len(job.spares):
        launched = next((p for p in reversed(history) if p.plan and p.job.hosts == job.hosts), last)
        reason = f"{name_some(s.name for s in job.spares[: len(bad)])} in place of {name_some(bad)}"
        job = _with_spares(base._replace(plan=launched.plan), bad)
    elif bad and job.batch and not (job.slurm and job.slurm.hosts_given):
        reason = f"the job is queued again, without {name_some(bad)} if Slurm has other nodes"
    elif last.unconfirmed:
        return Declined(f"{name_some(last.unconfirmed)} is unreachable, and there is no --spare")
    request = next_request(base.request, job, [], None)
    wait = _back_off(history) if job.hosts == base.job.hosts else 0
    if wait:
        reason += f". The last restart failed quickly, so this one waits {wait} s"
    # A node that has been replaced can't confirm that its ranks are gone.
    force = bool(last.unconfirmed)
    return replace(request, by="restart", reason=undone + reason, force=force, wait=wait)


def _back_off(history: Sequence[Past]) -> int:
    """Or a short outage would use up all the restarts. The first comes at once."""
    wait = 0
    for past in history:
        if past.request.by == "user" or past.seconds >= _QUICK:
            wait = 0
        elif past.request.by == "restart":
            wait = min(2 * wait or _FIRST_WAIT, _LONGEST_WAIT)
    return wait


def _is_transient(cause: Finding, last: Past) -> bool:
    if cause.id == "killed-by-slurm":  # A new allocation can be asked for, unless it was cancelled.
        return last.job.asks_for_nodes and cause.scheduler_state in _TRANSIENT_IN_SLURM
    if cause.id == "not-started":  # At first it is the user's mistake, and the run is removed.
        has_spare = cause.kind == "gpu-fault" and 0 < len(cause.hosts) <= len(last.job.spares)
        return last.request.by != "user" and (cause.kind == "ssh-failure" or has_spare)
    if cause.kind == "user-exception":
        name = (cause.exception or "").rpartition(".")[2]
        is_file_server = name == "OSError" and cause.errno in _FILE_SERVER_ERRORS
        return is_file_server or bool(_TRANSIENT_EXCEPTION.search(name))
    return kind_of(cause.kind).transient


def _with_spares(past: Past, bad: list[str]) -> Job:
    """A spare takes the ranks and the variables of the node that it replaces."""
    job = _pinned(past)
    spare_for: dict[str, Host] = dict(zip(bad, job.spares, strict=False))
    hosts = tuple(
        replace(spare_for[host.name], slots=host.slots) if host.name in spare_for else host
        for host in job.hosts
    )
    own = job.host_env
    inherited = {
        s.name: {**own[h], **own.get(s.name, {})} for h, s in spare_for.items() if h in own
    }
    return replace(
        with_hosts(job, hosts),
        spares=job.spares[len(bad) :],
        host_env={**own, **inherited},
        rank_env={rank: _by_index(env, past.plan, bad) for rank, env in job.rank_env.items()},
    )


def _by_index(variables: Variables, plan: Plan | None, bad: list[str]) -> Variables:
    """A dead node's GPUs have other UUIDs than its spare's."""
    nodes = [node for node in (plan.nodes if plan else ()) if node.host in bad]
    indices = {gpu.uuid: str(gpu.index) for node in nodes for gpu in node.facts.gpus}
    if not (value := variables.get(VISIBLE)):
        return variables
    return {**variables, VISIBLE: ",".join(indices.get(one, one) for one in value.split(","))}
