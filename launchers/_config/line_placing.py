"""Where a pasted launcher line puts its ranks, once the job's hosts are known."""

from __future__ import annotations

from math import ceil

from msgspec.structs import replace

from ...probes._text import count, name_some
from .._errors import UserError
from .._spec.hosts import LOCAL, Host, parse_address
from .pasted import Pasted
from .settings import Options

Hosts = tuple[Host, ...]


def included(line: Pasted, pool: Hosts, options: Options) -> Hosts:
    """DeepSpeed's --include chooses among a hostfile's hosts, which keep their order and slots."""
    if not line.included or list(line.included) == [LOCAL]:
        return pool
    pool = pool or tuple(map(Host, line.included))
    if absent := line.included.keys() - {host.name for host in pool}:
        raise UserError(
            f"--include names {name_some(sorted(absent))}, which is not among the job's hosts"
        )
    if options.get("has_own_hosts") and len(pool) > len(line.included) and "hosts" in options:
        others = name_some(host.name for host in pool if host.name not in line.included)
        raise UserError(f"-H names {others}, which --include leaves out. Make the two agree")
    return tuple(
        replace(host, slots=None) if line.included[host.name] else host
        for host in pool
        if host.name in line.included
    )


def counted(line: Pasted, hosts: Hosts, options: Options, in_slurm: bool) -> Hosts:
    """Settles the counts in `options`. There are no hosts if Slurm is yet to name them."""
    total, most = options.get("total_ranks"), options.get("most_per_node")
    nodes = len(hosts) or options.get("nodes")
    if total and line.alternates and nodes and total <= nodes:
        most = 1
    if total and most:
        hosts = _capped(line, hosts, options, total, most)
    elif not (total or options.get("nproc_per_node") or options.get("gpus") or line.for_each_gpu):
        hosts = _without_a_count(line, hosts, options, in_slurm)
    each = options.get("nproc_per_node")
    has_several = (each or 0) > 1 or (total or 0) > (nodes or 1)
    has_several |= not each and not total and any((host.slots or 0) > 1 for host in hosts)
    if line.alternates and has_several and nodes != 1:
        raise UserError(
            f"{line.alternates!r} gives the ranks to the hosts in turn, but ranktop numbers "
            "them host by host. Leave it out"
        )
    return hosts


def _capped(line: Pasted, hosts: Hosts, options: Options, total: int, most: int) -> Hosts:
    """With a total, the count for each node is only a limit."""
    needed, nodes = ceil(total / most), len(hosts) or options.get("nodes")
    if nodes and needed > nodes:
        raise UserError(
            f"{line.launcher}'s {total} ranks, at {most} for each node, need {needed} nodes, and "
            f"the job has {count(nodes, 'host')}. Name more with -H"
        )
    if line.launcher != "srun" and hosts:  # mpirun fills one host after the other.
        return tuple(replace(host, slots=most) for host in hosts)
    if not line.hosts and not line.nodes and not options.get("nodes"):
        options["nodes"], hosts = needed, hosts[:needed]
    return tuple(replace(host, slots=None) for host in hosts)


def _without_a_count(line: Pasted, hosts: Hosts, options: Options, in_slurm: bool) -> Hosts:
    """DeepSpeed and accelerate count the GPUs, as ranktop does. The others start one rank."""
    lacking = {host.name for host in hosts if not host.slots and not host.gpus}
    if line.launcher in ("deepspeed", "accelerate") or (hosts and not lacking):
        return hosts
    if line.launcher == "mpirun" and not line.hosts and not in_slurm:
        raise UserError("without -np, mpirun may start a rank for each CPU core. Give -np")
    by_task = ("--gpus-per-task", "--ntasks-per-")
    implying = next((word for word in line.slurm_args if word.startswith(by_task)), None)
    if line.launcher == "srun" and implying:
        raise UserError(f"with {implying}, Slurm works out the number of ranks. Give --ntasks")
    if len(lacking) == len(hosts):
        options["nproc_per_node"] = 1
        return hosts
    return tuple(replace(host, slots=1) if host.name in lacking else host for host in hosts)


def master_address(line: Pasted, hosts: Hosts) -> str | None:
    """Rank 0 is on the first host, and is the one that listens."""
    address = line.master_addr
    if address in (None, LOCAL, "127.0.0.1", "0.0.0.0"):
        return None
    named = (h for h in hosts if address in (h.name, parse_address(h.address or h.name).name))
    host = next(named, None)
    if host and host is hosts[0]:
        return address
    if line.rendezvous == "c10d":  # Its endpoint may be on any host, and says nothing of rank 0.
        return None
    if host:
        raise UserError(
            f"the line makes {address} the master, but rank 0 is on {hosts[0].name}. "
            f"Name {host.name} first"
        )
    return address
