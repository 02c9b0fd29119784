"""What the user asked for. A fix makes a new job from the last."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ...probes._findings import Fix, Variables
from ...probes._masking import MASK, Secrets
from ...probes._text import name_some
from .._errors import UserError
from .arguments import split_command
from .hosts import LOCAL, Host
from .secrets import masked, secrets_in_line, secrets_in_variables, secrets_in_words

DEFAULT_KEEP = 300.0
OWN_SETTINGS = ("gpus", "python", "cwd", "setup", "exec_prefix")  # A host may have its own.
# The fields that `_setting_changes` leaves to others, or that no option sets.
_NOT_SETTINGS = (
    "command", "hosts", "launcher", "launcher_args", "nproc_per_node", "env", "host_env",
    "rank_env", "check", "hook", "slurm", "spares", "retry_args", "added_retry_args", "cwd_given",
    "taken_gpus",
)  # fmt: skip


class Script(Struct, frozen=True, omit_defaults=True):
    """The user's own sbatch script."""

    name: str
    text: str
    directives: tuple[str, ...] = ()  # Its #SBATCH lines, as they are written.
    options: tuple[str, ...] = ()  # The same, as sbatch's arguments.
    lacks_secrets: bool = False  # They were taken out when its run ended, so it can't be run.

    def without_secrets(self) -> Script:
        values = set() if self.lacks_secrets else set(secrets_in_line(self.text))

        def bare(text: str) -> str:
            for value in sorted(values, key=lambda value: (-len(value), value)):
                text = text.replace(value, MASK)
            return text

        lines, options = (tuple(map(bare, each)) for each in (self.directives, self.options))
        return Script(self.name, bare(self.text), lines, options, True) if values else self


class Batch(Struct, frozen=True, omit_defaults=True):
    """The run belongs to a batch job, in which its supervisor runs."""

    script: Script | None = None
    array_index: int | None = None


class Slurm(Struct, frozen=True, omit_defaults=True):
    job_id: str | None = None
    nodes_granted: str | None = None  # As Slurm writes them.
    borrowed: bool = False  # The user's own allocation, which ranktop never releases.
    hosts_given: bool = False
    nodes: int | None = None
    tasks: int | None = None  # In all, to be shared out among the nodes that are granted.
    own_settings: tuple[Host, ...] = ()  # For those that may be among them.
    args: tuple[str, ...] = ()
    keep: float = DEFAULT_KEEP
    batch: Batch | None = None

    def option(self, long: str, short: str | None = None) -> str | None:
        """Its last value among `args`, in any of the ways that it can be written."""
        value = None
        for word, following in zip(self.args, (*self.args[1:], None), strict=False):
            if word in (long, short):
                value = following
            elif word.startswith(f"{long}="):
                value = word.removeprefix(f"{long}=")
            elif short and word.startswith(short):
                value = word.removeprefix(short)
        return value


class Job(Struct, frozen=True, omit_defaults=True, dict=True):
    command: tuple[str, ...]
    cwd: str
    hosts: tuple[Host, ...] = (Host(LOCAL),)
    launcher: str = "direct"
    launcher_args: tuple[str, ...] = ()
    launcher_program: str | None = None
    nproc_per_node: int | None = None
    gpus: tuple[int, ...] | None = None
    free_gpus: int | None = None
    taken_gpus: Mapping[str, tuple[int, ...]] = {}  # By host: what `free_gpus` last came to.
    wait_for_gpus: bool = False
    env: Variables = {}
    host_env: Mapping[str, Variables] = {}
    rank_env: Mapping[str, Variables] = {}
    python: str | None = None
    shell_python: str | None = None  # The launching shell's, for the nodes that have it.
    setup: str | None = None
    master_addr: str | None = None
    master_port: int | None = None
    ssh_config: str | None = None
    hook: bool = True
    grace: float | None = None
    stall_after: float | None = None
    on_stall: Literal["wait", "stop"] = "wait"
    breakpoint_timeout: float = 1800.0
    name: str | None = None
    source: str | None = None  # The folder on this machine from which it was launched.
    cwd_given: bool = False
    sync: bool = False
    sync_include: tuple[str, ...] = ()
    sync_exclude: tuple[str, ...] = ()
    sync_overwrite: bool = False
    transport: Literal["auto", "asyncssh", "ssh"] = "auto"
    jump: str | None = None
    exec_prefix: str | None = None
    slurm: Slurm | None = None
    check: bool = True
    auto_fix: int = 0
    max_restarts: int = 0
    spares: tuple[Host, ...] = ()
    retry_args: tuple[str, ...] = ()  # Yet to be added to the command.
    added_retry_args: tuple[str, ...] = ()  # Added again if the arguments are replaced.
    notify: str | None = None
    metric: str | None = None  # Shown in place of the loss.
    max_log_size: str | None = None
    table: tuple[str, ...] = ()  # The one in ranktop.toml that it was named by.

    def __repr__(self) -> str:
        """Without its secrets, because a notebook saves what it shows."""
        return Secrets(self.secret_values()).mask(Struct.__repr__(self))

    @property
    def is_script(self) -> bool:
        return self.command[0].endswith(".py") or self.command[0] == "-m"

    @property
    def names_python(self) -> bool:
        """A bare `python` means the job's Python, unless only the job's PATH says which it is."""
        has_path = any("PATH" in variables for variables in (self.env, *self.host_env.values()))
        return self.command[0] in ("python", "python3") and bool(self.python or not has_path)

    @property
    def asks_for_nodes(self) -> bool:
        """Whether ranktop gets the nodes from a scheduler, and gives them back."""
        return bool(self.slurm and not self.slurm.borrowed)

    @property
    def batch(self) -> Batch | None:
        return self.slurm.batch if self.slurm else None

    @property
    def script(self) -> Script | None:
        return self.batch.script if self.batch else None

    @property
    def allocation_id(self) -> str | None:
        return self.slurm.job_id if self.slurm else None

    def argv(self, python: str) -> tuple[str, ...]:
        if self.names_python:
            return (python, *self.command[1:])
        return (python, *self.command) if self.is_script else self.command

    @cached_property
    def _by_name(self) -> dict[str, Host]:
        return {host.name: host for host in self.hosts}

    def on(self, name: str) -> Job:
        """The job with one node's own settings in place."""
        host = self._by_name[name]
        own = {field: getattr(host, field) for field in OWN_SETTINGS}
        own["gpus"] = self._taken_on(host) or host.gpus
        return replace(self, **{field: value for field, value in own.items() if value is not None})

    def ranks_on(self, host: Host) -> int | None:
        """None if the node's GPUs decide."""
        chosen = host.slots or len(host.gpus or self.gpus or ())
        return self.nproc_per_node or len(self._taken_on(host)) or chosen or None

    def _taken_on(self, host: Host) -> tuple[int, ...]:
        return self.taken_gpus.get(host.name, ()) if self.free_gpus else ()

    def uses_ssh(self, host: Host) -> bool:
        """A prefix that names the host reaches it by itself."""
        by_prefix = "{host}" in (host.exec_prefix or self.exec_prefix or "")
        return (host.address or host.name) != LOCAL and not by_prefix and not self.slurm

    def env_on(self, host: str) -> Variables:
        return {**self.env, **self.host_env.get(host, {})}

    def has_own_secret(self, host: Host) -> bool:
        """Whether this node may be sent one that the others are not."""
        own = secrets_in_variables(self.host_env.get(host.name, {}))
        lines = filter(None, (host.setup, host.exec_prefix))
        return any(chain(own, *map(secrets_in_line, lines)))

    def secret_values(self) -> Iterator[str]:
        """Those of its variables, and those that its commands spell out."""
        for variables in (self.env, *self.host_env.values(), *self.rank_env.values()):
            yield from secrets_in_variables(variables)
        slurm = self.slurm or Slurm()
        places: tuple[Job | Host, ...] = (self, *self.hosts, *self.spares, *slurm.own_settings)
        shell = {self.notify, *(text for own in places for text in (own.setup, own.exec_prefix))}
        shell.add(self.script.text if self.script else None)
        for text in filter(None, shell):
            yield from secrets_in_line(text)
        yield from secrets_in_words(
            (*self.command, *self.retry_args, *self.launcher_args, *slurm.args)
        )


def apply_fix(job: Job, fix: Fix) -> Job:
    by_host = dict(fix.env or {})
    everywhere = by_host.pop("*", {})
    on_each = [by_host.get(host.name) for host in job.hosts]
    if job.batch and on_each and on_each[0] and all(own == on_each[0] for own in on_each):
        everywhere, by_host = {**everywhere, **on_each[0]}, {}  # The next job may get other nodes.
    host_env = {
        host: {name: value for name, value in variables.items() if name not in everywhere}
        for host, variables in job.host_env.items()
    }
    if fix.launcher not in (None, job.launcher):  # Its options would mean nothing to another.
        job = replace(job, launcher_args=(), launcher_program=None)
    if fix.without_hosts:
        job = with_hosts(job, tuple(h for h in job.hosts if h.name not in fix.without_hosts))
    return replace(
        job,
        env={**job.env, **everywhere},
        host_env=_merged(host_env, by_host),
        # Rank numbers mean other things once their count changes.
        rank_env=_merged({} if fix.nproc_per_node else job.rank_env, fix.rank_env or {}),
        launcher=fix.launcher or job.launcher,
        nproc_per_node=fix.nproc_per_node or job.nproc_per_node,
    )


def with_hosts(job: Job, hosts: tuple[Host, ...]) -> Job:
    """Settings that were tied to the first host, or to rank numbers, are dropped."""
    if not hosts:
        raise UserError("that would leave the job with no host")
    if hosts == job.hosts:
        return job
    is_same_master = bool(job.hosts) and hosts[0].name == job.hosts[0].name
    return replace(
        job,
        hosts=hosts,
        rank_env={},
        master_addr=job.master_addr if is_same_master else None,
        slurm=job.slurm and replace(job.slurm, hosts_given=True),
    )


def with_script(job: Job, script: Script) -> Job:
    assert job.slurm and job.slurm.batch
    return replace(job, slurm=replace(job.slurm, batch=replace(job.slurm.batch, script=script)))


def with_arguments(job: Job, arguments: tuple[str, ...]) -> Job:
    """Unless they end the command already. Further up, a later argument may override them."""
    if not arguments or job.command[1:][-len(arguments) :] == arguments:
        return job
    return replace(job, command=(*job.command, *arguments))


def with_retry_args(job: Job) -> Job:
    added = job.retry_args or job.added_retry_args
    return replace(with_arguments(job, job.retry_args), retry_args=(), added_retry_args=added)


def _merged(old: Mapping[str, Variables], new: Mapping[str, Variables]) -> dict[str, Variables]:
    return {key: {**old.get(key, {}), **new.get(key, {})} for key in {**old, **new}}


def describe_changes(before: Job, after: Job) -> list[str]:
    """One line for each difference, with the hosts that change alike on one line."""
    lines = []
    if after.launcher != before.launcher:
        lines.append(f"launcher: {before.launcher} → {after.launcher}")
    if before.launcher_args and not after.launcher_args:
        lines.append(f"dropped: {shlex.join(before.launcher_args)}")
    lines += _size_changes(before, after)
    lines += _command_changes(before, after)
    old, now = before.script, after.script
    if old and now and old.text != (now.without_secrets() if old.lacks_secrets else now).text:
        lines.append(f"script: {after.command[0]} has been edited")
    if before.check != after.check:
        lines.append(f"checks: {'on' if after.check else 'off'}")
    names, earlier = ([host.name for host in job.hosts] for job in (after, before))
    if earlier and names and names != earlier:
        gone, new = [n for n in earlier if n not in names], [n for n in names if n not in earlier]
        parts = [
            f"{how} {name_some(some)}" for how, some in (("without", gone), ("with", new)) if some
        ]
        lines.append(f"nodes: {'; '.join(parts) or 'in another order'}")
    lines += _setting_changes(before, after)
    hosts_by_change: dict[str, list[str]] = {}
    for name in names or ["all nodes"]:  # Slurm may not have named them yet.
        for change in _env_changes(before.env_on(name), after.env_on(name)):
            hosts_by_change.setdefault(change, []).append(name)
    lines += (f"{', '.join(hosts)}: {change}" for change, hosts in hosts_by_change.items())
    for rank in {**before.rank_env, **after.rank_env}:
        changes = _env_changes(before.rank_env.get(rank, {}), after.rank_env.get(rank, {}))
        lines += (f"rank {rank}: {change}" for change in changes)
    secrets = Secrets((*before.secret_values(), *after.secret_values()) if lines else ())
    return list(map(secrets.mask, lines))


def _size_changes(before: Job, after: Job) -> Iterator[str]:
    if after.nproc_per_node and after.nproc_per_node != before.nproc_per_node:
        yield f"ranks per node: {before.nproc_per_node or 'default'} → {after.nproc_per_node}"
    else:
        had = {host.name: before.ranks_on(host) for host in before.hosts}
        hosts_by_change: dict[str, list[str]] = {}
        for host in after.hosts:
            if (old := had.get(host.name, now := after.ranks_on(host))) != now:
                change = f"{old or 'default'} → {now or 'default'}"
                hosts_by_change.setdefault(change, []).append(host.name)
        for change, hosts in hosts_by_change.items():
            yield f"ranks on {name_some(hosts)}: {change}"
    old, new = _world_size(before), _world_size(after)
    if old and new and old != new:
        yield f"world size: {old} → {new}"


def _world_size(job: Job) -> int | None:
    counts = [job.ranks_on(host) for host in job.hosts]
    return sum(filter(None, counts)) if all(counts) else None


def _command_changes(before: Job, after: Job) -> Iterator[str]:
    if after.command == before.command:
        return
    secrets = Secrets((*before.secret_values(), *after.secret_values()))
    (program, old), (new_program, new) = map(split_command, (before.command, after.command))

    def shown(words: tuple[str, ...]) -> str:
        return shlex.join(map(secrets.mask, words)) or "none"  # Quoted, it would not be found.

    if after.command[: len(before.command)] == before.command:
        yield f"arguments: {shown(after.command[len(before.command) :])}"
    elif program == new_program:
        yield f"arguments: {shown(old)} → {shown(new)}"
    else:
        yield f"command: {shown(before.command)} → {shown(after.command)}"


def _settings(job: Job) -> dict[str, object]:
    """By the name of the option. A new field of the job is among them by itself."""
    slurm = job.slurm or Slurm()
    return {
        **{name: getattr(job, name) for name in job.__struct_fields__ if name not in _NOT_SETTINGS},
        "no_hook": not job.hook,
        "launcher_arg": job.launcher_args,
        "spare": ",".join(host.name for host in job.spares),
        "retry_args": job.retry_args or job.added_retry_args,
        "slurm": bool(job.slurm),
        "nodes": slurm.nodes,
        "slurm_arg": slurm.args,
        "keep_allocation": slurm.keep,
    }


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return (" " if value and isinstance(value[0], str) else ",").join(map(str, value)) or "none"
    return f"{value:g}" if isinstance(value, float) else str(value or "none")


def _setting_changes(before: Job, after: Job) -> Iterator[str]:
    old, new = _settings(before), _settings(after)
    if not after.launcher_args:  # They are said to be dropped.
        del new["launcher_arg"]
    had = {host.name: host for host in before.hosts}
    staying = [(had[host.name], host) for host in after.hosts if host.name in had]
    for name in new:
        hosts_by_change: dict[tuple[object, object], list[str]] = {}
        for was, host in staying if name in OWN_SETTINGS else ():
            change = (getattr(was, name) or old[name], getattr(host, name) or new[name])
            hosts_by_change.setdefault(change, []).append(host.name)
        for (earlier, now), hosts in (hosts_by_change or {(old[name], new[name]): []}).items():
            where = f" on {name_some(hosts)}" * (len(hosts_by_change) > 1)
            if earlier != now:
                yield f"--{name.replace('_', '-')}{where}: {_shown(earlier)} → {_shown(now)}"


def _env_changes(before: Variables, after: Variables) -> Iterable[str]:
    for name in {**before, **after}:
        old, new = before.get(name), after.get(name)
        if name not in after:
            yield f"{name} is no longer {'unset' if old is None else 'set'}"
        elif old != new or name not in before:
            change = f"unset {name}" if new is None else f"{name}={shlex.quote(masked(name, new))}"
            yield change + ("" if old is None else f" (was {shlex.quote(masked(name, old))})")
