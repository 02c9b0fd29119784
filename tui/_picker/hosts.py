"""The hosts that the picker lists, in groups by where they were found."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from ...launchers._config.placing import asks_slurm, named_hosts
from ...launchers._config.settings import FILE_NAME, Options, Settings
from ...launchers._errors import UserError
from ...launchers._preflight.inventory import hostfiles, ssh_aliases
from ...launchers._schedulers.slurm_nodes import SlurmNode
from ...launchers._spec.hostfile import read_hostfile
from ...launchers._spec.hosts import LOCAL, Host, parse_address, parse_hosts

Kind = Literal["cluster", "allocation", "hostfile", "typed", "ssh", "slurm", "local"]


class Entry(NamedTuple):
    group: str
    name: str
    slots: int | None = None
    cluster: str | None = None
    gpus: tuple[int, ...] | None = None  # Those that ranktop.toml gives it.
    slurm: SlurmNode | None = None  # Unless it is allocated already.

    @property
    def key(self) -> tuple[str, str]:
        return self.group, self.name

    @property
    def connection(self) -> tuple[str | None, str]:
        """Entries that are reached alike share their readings."""
        return self.cluster, self.name


class Group(NamedTuple):
    title: str
    kind: Kind
    entries: tuple[Entry, ...] = ()
    problem: str | None = None
    file: str | None = None


class Found(NamedTuple):
    """What the files say. It is read once."""

    groups: list[Group]
    partitions: dict[str, str | None]  # Of the clusters that leave their hosts to Slurm.
    jobs: list[str]
    scripts: list[str]


def find() -> Found:
    groups: list[Group] = []
    try:
        settings = Settings()
    except UserError as error:
        groups.append(Group(FILE_NAME, "cluster", problem=str(error)))
        defaults, clusters, jobs = {}, {}, []
    else:
        defaults = {key: value for layer in settings.defaults for key, value in layer.items()}
        clusters, jobs = settings.clusters, list(settings.jobs)
    partitions = {}
    if defaults.keys() & {"hosts", "hostfile"}:
        groups.append(_configured(FILE_NAME, None, defaults))
    for name, options in clusters.items():
        groups.append(_configured(f"cluster {name}", name, options))
        if not groups[-1].entries and asks_slurm(options):
            partitions[name] = options.get("partition")
    if os.environ.get("SLURM_JOB_ID") and (granted := os.environ.get("SLURM_JOB_NODELIST")):
        groups.insert(0, _group("this allocation", "allocation", partial(parse_hosts, granted)))
    for path in hostfiles(Path()):
        group = _group(f"./{path}", "hostfile", partial(read_hostfile, str(path)))
        groups.append(group._replace(file=str(path)))
    listed = {LOCAL, *(entry.name for group in groups for entry in group.entries)}
    config = Path(defaults.get("ssh_config") or Path.home() / ".ssh" / "config")
    if aliases := [Host(name) for name in ssh_aliases(config) if name not in listed]:
        groups.append(_group("SSH config", "ssh", lambda: aliases))
    return Found(groups, partitions, jobs, sorted(map(str, Path().glob("*.py"))))


def _group(title: str, kind: Kind, hosts: Callable[[], Iterable[Host]]) -> Group:
    try:
        return Group(title, kind, tuple(Entry(title, host.name, host.slots) for host in hosts()))
    except UserError as error:
        return Group(title, kind, problem=str(error))


def _configured(title: str, cluster: str | None, options: Options) -> Group:
    group, nodes = _group(title, "cluster", lambda: named_hosts(options)), options.get("node", {})
    entries = (
        e._replace(cluster=cluster, gpus=nodes.get(e.name, {}).get("gpus", options.get("gpus")))
        for e in group.entries
    )
    return group._replace(entries=tuple(entries))


def arrange(found: Found, typed: Sequence[str], nodes: Sequence[SlurmNode]) -> list[Group]:
    """A Slurm node is launched through Slurm, wherever else it is named."""
    groups = [_filled(group, found, nodes) for group in found.groups]
    if typed:
        groups.insert(0, _group("typed in", "typed", partial(parse_hosts, ",".join(typed))))
    by_name = {node.name: node for node in reversed(nodes) if node.name != LOCAL}
    groups = [_with_slurm(group, by_name) for group in groups]
    for partition in dict.fromkeys(node.partition for node in nodes):
        title = f"Slurm partition {partition}"
        own = (Entry(title, n.name, slurm=n) for n in nodes if n.partition == partition)
        groups.append(Group(title, "slurm", tuple(own)))
    groups.append(_group("this machine", "local", lambda: [Host(LOCAL)]))
    return [group for group in groups if group.entries or group.problem]


def _filled(group: Group, found: Found, nodes: Sequence[SlurmNode]) -> Group:
    for cluster, partition in found.partitions.items():
        if group.title == f"cluster {cluster}":
            own = {n.name: n for n in nodes if partition in (None, n.partition)}
            entries = (Entry(group.title, name, None, cluster, None, n) for name, n in own.items())
            return group._replace(entries=tuple(entries))
    return group


def _with_slurm(group: Group, nodes: dict[str, SlurmNode]) -> Group:
    if group.kind == "allocation" or not nodes:
        return group
    entries = [e._replace(slurm=e.slurm or _node_of(e.name, nodes)) for e in group.entries]
    return group._replace(entries=tuple(e for e in entries if not e.slurm or group.kind != "ssh"))


def _node_of(name: str, nodes: dict[str, SlurmNode]) -> SlurmNode | None:
    with suppress(UserError):
        place = parse_address(name).name
        return nodes.get(place) or nodes.get(place.partition(".")[0])
    return None
