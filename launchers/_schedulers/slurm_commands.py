"""The command lines and variables that ranktop gives Slurm. Nothing here runs a command."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from math import ceil

from .._errors import UserError
from .._spec.hosts import parse_hosts
from .._spec.job import Job, Slurm

# srun takes these as options, and they describe the user's job, not our steps.
_SIZES = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NNODES", "SLURM_DISTRIBUTION", "SLURM_HOSTFILE")


def request_arguments(job: Job, run: str) -> list[str]:
    """For sbatch or salloc. The user's arguments come last, and so win."""
    slurm = job.slurm
    assert slurm
    arguments = [f"--job-name={run}"]
    if slurm.hosts_given:
        arguments.append(f"--nodelist={','.join(host.name for host in job.hosts)}")
    if nodes := len(job.hosts) if slurm.hosts_given else slurm.nodes:
        arguments.append(f"--nodes={nodes}")
    if not any(word.startswith(("--ntasks", "--tasks-per-node", "-n")) for word in slurm.args):
        arguments += _room_for_ranks(job, slurm, nodes)
    return [*arguments, *slurm.args]


def sbatch_arguments(job: Job, run: str) -> list[str]:
    """A user's script says in its own lines all that it needs."""
    assert job.slurm
    if job.script:
        return list(job.slurm.args)
    return [*["--output=/dev/null"] * bool(job.batch), *request_arguments(job, run)]


def _room_for_ranks(job: Job, slurm: Slurm, nodes: int | None) -> list[str]:
    """Slurm gives a node one CPU, unless it is told of more tasks."""
    if job.nproc_per_node:
        # Slurm can't work out the number of GPUs without that of the nodes.
        is_open = not nodes and slurm.option("--gpus-per-task") and not slurm.option("--gpus", "-G")
        return [*["--nodes=1"] * bool(is_open), f"--ntasks-per-node={job.nproc_per_node}"]
    if slurm.tasks and nodes and slurm.tasks % nodes == 0:  # Or Slurm might grant 15 and 1.
        return [f"--ntasks-per-node={slurm.tasks // nodes}"]
    if slurm.tasks:
        return [f"--ntasks={slurm.tasks}"]
    if slurm.option("--cpus-per-gpu"):
        return []
    # Each GPU gets a rank. More tasks would multiply what the user asks for each task.
    gres = ",".join(re.findall(r"\bgpu\b[^,]*", slurm.option("--gres") or ""))
    on_each = _count(slurm.option("--gpus-per-node") or slurm.option("--gpus-per-task") or gres)
    in_all = _count(slurm.option("--gpus", "-G") or "")
    counts = [job.ranks_on(host) or 0 for host in job.hosts if slurm.hosts_given]
    ranks = max(counts, default=0) or len(job.gpus or ()) or on_each or ceil(in_all / (nodes or 1))
    if ranks < 2:
        return []
    if in_all == ranks and not nodes:  # They may be on any number of nodes.
        return [] if slurm.option("--cpus-per-task", "-c") else ["--ntasks-per-gpu=1"]
    return [f"--mincpus={ranks}"]


def _count(gpus: str) -> int:
    """Of 2, a100:2, or gpu:a100:2,gpu:v100."""
    counts = (item.rpartition(":")[2] for item in gpus.split(",") if item)
    return sum(int(count) if count.isdecimal() else 1 for count in counts)


def cluster_of(job: Job, environment: Mapping[str, str]) -> str | None:
    """The one that the job asks for nodes."""
    given = job.slurm and (job.slurm.option("--clusters", "-M") or job.slurm.option("--cluster"))
    default = environment.get("SBATCH_CLUSTERS" if job.batch else "SALLOC_CLUSTERS")
    name = given or default or environment.get("SLURM_CLUSTERS")
    if name and ("," in name or name == "all"):
        raise UserError(f"--clusters={name} leaves open where the job will be. Name one cluster")
    return name


def step_command(job_id: str, hosts: Sequence[str], name: str, gres: str = "") -> list[str]:
    """A task on each host, numbered in their order. The end of one doesn't end the others.

    Without `gres`, the step would get what the job has asked for one task, or for all nodes.
    """
    placing = "--distribution=arbitrary" if len(hosts) > 1 else "--nodes=1"
    return [
        *("srun", f"--jobid={job_id}", "--overlap", "--whole", "--chdir=/"),
        *(placing, f"--ntasks={len(hosts)}", f"--nodelist={','.join(hosts)}", f"--job-name={name}"),
        *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
        *("--mpi=none", "--cpu-bind=none", "--export=ALL"),
        *([f"--gres={gres}"] if gres else ()),
    ]


def job_variables(job: Job, run: str) -> dict[str, str]:
    """Those that the ranks would have if Slurm had started them."""
    variables: dict[str, str] = {}
    if job.slurm and (nodes := job.slurm.nodes_granted):
        # Inside the steps that carry our agents, Slurm has each of these describe one node.
        variables |= {"SLURM_JOB_NODELIST": nodes, "SLURM_NODELIST": nodes}
        variables["SLURM_JOB_NUM_NODES"] = str(len(parse_hosts(nodes)))
    if job.slurm and job.asks_for_nodes:  # As salloc would set them for a command of its own.
        name = job.slurm.option("--job-name", "-J") or run
        variables |= {"SLURM_JOB_NAME": name, "SLURM_SUBMIT_DIR": job.source or job.cwd}
    return variables


def for_ranks(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not name.startswith(_SIZES)}
