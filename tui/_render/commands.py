"""The commands that ranktop ran for an attempt, in their order, with secrets masked."""

from __future__ import annotations

from collections.abc import Iterator

from ...launchers._schedulers.slurm_commands import sbatch_arguments, step_command
from ...launchers._spec.hosts import Host, parse_address
from ...launchers._spec.job import Job
from ...launchers._store.state import AttemptState
from ...launchers._transports.base import shell_script
from ...launchers._transports.ssh_settings import ssh_arguments
from ...probes._text import name_some
from .plain_output import plan_lines
from .secrets import masker_for
from .words import command_line

_ANY_HOST = "HOST"


def commands(state: AttemptState) -> list[str]:
    folder, plan = state.folder, state.plan
    job, lines = folder.job, []
    if job.asks_for_nodes:
        lines.append(f"here: {command_line(['sbatch', *sbatch_arguments(job, folder.run.id)])}")
    lines += [f"here, on a stall or the end: {job.notify}"] if job.notify else []
    alike: dict[tuple[str, ...], list[str]] = {}
    for host in job.hosts:
        alike.setdefault(tuple(_steps(job.on(host.name), host)), []).append(host.name)
    for steps, hosts in alike.items():
        lines += [name_some(hosts), *(f"  {step}" for step in steps), ""]
    is_launched = plan and plan.master_addr is not None
    lines += plan_lines(plan) if plan and is_launched else ["No rank has been started."]
    return masker_for(folder.run)("\n".join(lines)).split("\n")


def _steps(job: Job, host: Host) -> Iterator[str]:
    """What comes before a host's ranks."""
    if job.slurm:
        step = step_command(job.slurm.job_id or "JOB", [_ANY_HOST], "ranktop-link", "GRANTED")
        yield f"step: {command_line([*step, '--unbuffered', '/bin/sh'])}"
    elif job.uses_ssh(host):
        address = parse_address(host.address or host.name)
        # Hosts that differ only in their names share a line.
        is_plain = not host.address and len(job.hosts) > 1
        address = address._replace(name=_ANY_HOST) if is_plain else address
        login = command_line(["ssh", *ssh_arguments(address, job.ssh_config, job.jump)])
        yield f"login, like: {login}"
    is_login = bool(job.setup) and job.uses_ssh(host)
    yield f"shell: sh -c '{shell_script(is_login)}'"
    if job.exec_prefix:
        yield f"prefix: {job.exec_prefix}"
    if job.setup:
        yield f"setup: {job.setup}"
    yield "then: the job's Python, which reads ranktop's link and agent from its input"
