"""Refuses a launch that would ignore this shell's CUDA_VISIBLE_DEVICES, and take other GPUs."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ...probes._devices import VISIBLE
from ...probes._text import name_some
from .._errors import UserError
from .._spec.hosts import Host
from .._spec.job import Job


def refuse_ignored_gpus(job: Job, first_shell: Mapping[str, str] | None = None) -> None:
    """`first_shell` is given for a retry, whose ranks on this machine inherit that one."""
    value = os.environ.get(VISIBLE)
    if value is None or job.slurm or "SLURM_JOB_ID" in os.environ:  # Slurm sets it.
        return
    is_inherited = first_shell is None or first_shell.get(VISIBLE) == value
    ignoring = [
        host.name
        for host in (*job.hosts, *job.spares)
        if not _has_own_choice(job, host) and not (is_inherited and _is_this_machine(job, host))
    ]
    if ignoring:
        by_option = f"--gpus {value or 'LIST'}, or " if first_shell is None else ""
        raise UserError(
            f"{VISIBLE}={value} is set in this shell, but would not reach the ranks on "
            f"{name_some(ignoring)}. To use those GPUs, add {by_option}-e {VISIBLE}. "
            f"To use all of them, unset {VISIBLE}"
        )


def _is_this_machine(job: Job, host: Host) -> bool:
    return not job.uses_ssh(host) and not (host.exec_prefix or job.exec_prefix)


def _has_own_choice(job: Job, host: Host) -> bool:
    commands = f"{host.setup or job.setup} {host.exec_prefix or job.exec_prefix}"
    variables = (job.env_on(host.name), *job.rank_env.values())
    return (
        bool(host.gpus or job.gpus) or VISIBLE in commands or any(VISIBLE in v for v in variables)
    )
