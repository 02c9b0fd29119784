"""The command lines and variables that ranktop gives Slurm. Nothing here runs a command."""

from __future__ import annotations

from collections.abc import Mapping

from .._spec.hosts import parse_hosts
from .._spec.job import Job

# srun takes these as options, and they describe the user's job, not our steps.
_SIZES = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NNODES", "SLURM_DISTRIBUTION", "SLURM_HOSTFILE")


def salloc_arguments(job: Job, run: str) -> list[str]:
    """The user's arguments come last, and so win."""
    slurm = job.slurm
    assert slurm
    arguments = ["--no-shell", f"--job-name={run}"]
    if slurm.hosts_given:
        arguments.append(f"--nodelist={','.join(host.name for host in job.hosts)}")
    if nodes := len(job.hosts) if slurm.hosts_given else slurm.nodes:
        arguments.append(f"--nodes={nodes}")
    if job.nproc_per_node and not any(word.startswith(("--ntasks", "-n")) for word in slurm.args):
        arguments.append(f"--ntasks-per-node={job.nproc_per_node}")
    elif slurm.tasks and nodes and slurm.tasks % nodes == 0:  # Or Slurm might grant 15 and 1.
        arguments.append(f"--ntasks-per-node={slurm.tasks // nodes}")
    elif slurm.tasks:
        arguments.append(f"--ntasks={slurm.tasks}")
    return [*arguments, *slurm.args]


def step_command(job_id: str, host: str, name: str) -> list[str]:
    return [
        *("srun", f"--jobid={job_id}", "--overlap", "--whole", "--quiet", "--chdir=/"),
        *("--nodes=1", "--ntasks=1", f"--nodelist={host}", f"--job-name={name}"),
        *("--mpi=none", "--cpu-bind=none", "--export=ALL"),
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
