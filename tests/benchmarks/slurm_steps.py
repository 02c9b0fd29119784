"""Counts a launch's `srun`s and job steps on a real Slurm, and times it. It needs root.

python -m tests.benchmarks.slurm_steps [NODES] [RUNS] [RANKTOP ...]
"""

import os
import re
import sys
import time
from contextlib import suppress

import psutil

from tests.benchmarks.lab import spread, user_with_hosts
from tests.cluster import slurm as test_slurm
from tests.cluster.needs import until

MEGABYTES = 256
JOB = """
    touch up/$RANK
    while [ ! -e go ]; do sleep 0.5; done
    yes "$(printf %099d 7)" | head -c {size}
"""


def sruns(slurm):
    """Each has a child of the same name."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == "srun" and process.environ()["SLURM_CONF"] == str(slurm.config):
                found.append(process)
    return found


def launch(user, slurm, nodes, ranktop):
    up = user.project / "up"
    user.run_program("sh -c 'rm -rf up go; mkdir up'")
    job = slurm(f"salloc --no-shell -N {nodes} 2>&1 | grep -o '[0-9]*$' | head -1")
    user.env |= {"SLURM_JOB_ID": job, "SLURM_JOB_NODELIST": f"n[1-{nodes}]"}
    user.executable, began = ranktop, time.monotonic()
    user.start("-n 1 sh job.sh")
    until(lambda: len(os.listdir(up)) == nodes, "all ranks", 600)
    figures = {"seconds to all ranks up": time.monotonic() - began}
    running = sruns(slurm)
    figures["srun processes"] = len(running)
    figures["their MB"] = sum(process.memory_full_info().pss for process in running) / 1e6
    figures["steps running"] = len(slurm(f"squeue -h -s -j {job} -o %i").split())
    user.touch("go")
    began = time.monotonic()
    logs = max(user.home.glob("runs/*"), key=lambda run: run.stat().st_ctime) / "attempt-1"
    size = MEGABYTES * 10**6 // nodes * nodes
    until(lambda: sum(f.stat().st_size for f in logs.rglob("rank-*.log")) >= size, "the logs", 600)
    figures["MB of logs a second"] = MEGABYTES / (time.monotonic() - began)
    until(lambda: not user.processes("_runs.supervisor"), "the end", 120)
    figures["steps used"] = int(slurm(f"srun --jobid={job} -N1 printenv SLURM_STEP_ID"))
    slurm(f"scancel {job}")
    until(lambda: not slurm.jobs(), "the release", 120)
    user("rm --older-than 0")
    return figures


def main(nodes="32", runs="3", *commands):
    nodes = int(nodes)
    config = re.sub(r"(?m)^.*g\[1-2\].*\n", "", test_slurm.CONFIG)
    test_slurm.CONFIG = config.replace("n[1-2]", f"n[1-{nodes}]") + "MessageTimeout=60\n"
    with user_with_hosts([f"n{number + 1}" for number in range(nodes)]) as user:
        slurm = test_slurm.Slurm(user.cluster)
        user.env |= {"SLURM_CONF": str(slurm.config), "PATH": f"{slurm.bin}:{user.env['PATH']}"}
        user.write("job.sh", JOB.format(size=MEGABYTES * 10**6 // nodes))
        results = {command: [] for command in commands or [user.executable]}
        for _ in range(int(runs)):
            for command, figures in results.items():
                figures.append(launch(user, slurm, nodes, command))
        for command, figures in results.items():
            print(f"{command} on {nodes} nodes")
            for name in figures[0]:
                print(f"  {name}: {spread([each[name] for each in figures], 1)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
