"""A real Slurm on the test hosts, with its controller in the lab.

Its partition `main` has n1 and n2. `gpu` has g1 and g2, with two stand-in GPUs each as GRES.
"""

import os
import shlex
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.cluster.accounting import start_accounting
from tests.cluster.hosts import CHECKOUT
from tests.cluster.needs import build_library, lacks, program, until

UNPACKED = CHECKOUT / ".venv/slurm"  # Slurm 24.11, from fetch-slurm.sh.
CLIENTS = ("sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
CONFIG = """\
ClusterName=test
SlurmctldHost=lab
SlurmctldPort={port}
SlurmdPort={port}1
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog={folder}/gpus.sh
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,bf_interval=2,batch_sched_delay=0,sched_min_interval=0
MpiDefault=none
KillWait=5
# Other tests take these hosts off the network, which must not leave a node down.
SlurmdTimeout=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
GresTypes=gpu
NodeName=n[1-2] CPUs=4
NodeName=g[1-2] CPUs=4 Gres=gpu:2
PartitionName=main Nodes=n[1-2] Default=YES State=UP
PartitionName=gpu Nodes=g[1-2] State=UP
"""
# Steps don't pass through sshd, which gives a login its host's stand-ins.
TASK_PROLOG = """\
#!/bin/sh
case $SLURMD_NODENAME in g*)
    echo "export LD_LIBRARY_PATH=${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{cluster.nvml}"
    echo "export STAND_IN_HOLDS={cluster.folder}/$SLURMD_NODENAME-holds"
    echo "export STAND_IN_NODE=$SLURMD_NODENAME"
    echo "export STAND_IN_GPUS=2"
esac
"""


class Slurm:
    def __init__(self, cluster, old=False, accounting=False):
        """`old` is the machine's own Slurm, which is 22.05 on Debian 12. All can run at once."""
        self._cluster = cluster
        self._port = (2205 if old else 2411) + accounting
        self.folder = folder = cluster.folder / f"slurm-{self._port}"
        self.config = folder / "slurm.conf"
        if old:
            self.bin = Path(program("srun", "slurm-client")).parent
            controller, daemon = (program(name, name) for name in ("slurmctld", "slurmd"))
        else:
            if not (UNPACKED / "ready").exists():
                lacks("needs Slurm 24.11: make .venv/slurm/ready")
            self.bin = UNPACKED / "bin"
            controller = self.bin / "slurmctld"
            daemon = f"{self.bin}/slurmd -d {self.bin}/slurmstepd"
        self._configure(old)
        if accounting:
            recorder = program("slurmdbd", "slurmdbd") if old else self.bin / "slurmdbd"
            start_accounting(
                self, self._port, recorder, f"PluginDir={UNPACKED}/plugins\n" * (not old)
            )
        preload = f"LD_PRELOAD={build_library('stepd.c', folder / 'stepd.so')}"
        for host in (None, *cluster.places):
            start = daemon if host else controller
            self(f"{preload} setsid {start} -D </dev/null >/dev/null 2>&1 &", host)
        self._await_idle()

    def _configure(self, old):
        folder = self.folder
        folder.mkdir()
        config = CONFIG.format(folder=folder, port=self._port)
        if not old:
            config += f"PluginDir={UNPACKED}/plugins\n"
            (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        self.config.write_text(config)
        (folder / "gpus.sh").write_text(TASK_PROLOG.format(cluster=self._cluster))
        (folder / "gpus.sh").chmod(0o755)
        devices = [folder / f"nvidia{index}" for index in range(2)]
        for device in devices:
            device.symlink_to(os.devnull)
        gres = (f"NodeName=g[1-2] Name=gpu File={device}\n" for device in devices)
        (folder / "gres.conf").write_text("".join(gres))

    @contextmanager
    def installed(self):
        """Makes it every host's Slurm, for commands that have lost PATH and SLURM_CONF."""
        places = {self.folder: "/etc/slurm"}
        places |= {self.bin / name: f"/usr/bin/{name}" for name in CLIENTS}
        mounts = "\n".join(f"mount --bind {ours} {usual}" for ours, usual in places.items())
        with ExitStack() as stack:
            for host in (None, *self._cluster.places):
                self._cluster.sh(mounts, host)
                stack.callback(self._cluster.sh, f"umount -l {' '.join(places.values())}", host)
            yield

    def __call__(self, script, host=None):
        path = shlex.quote(str(self.bin))
        script = f'export SLURM_CONF={self.config} PATH={path}:"$PATH"\n{script}'
        return self._cluster.sh(script, host).strip()

    def _await_idle(self):
        idle = f"idle {len(self._cluster.places)}"
        until(lambda: self("sinfo -h -o '%T %D' || :") == idle, "Slurm's nodes")

    def recover(self):
        """From an outage that an earlier test has made. A resume has Slurm ask a node at once."""
        for line in self("sinfo -h -N -o '%N %T'").splitlines():
            node, state = line.split()
            if state != "idle":
                self(f"scontrol update nodename={node} state=down reason=test")
                self(f"scontrol update nodename={node} state=resume")
        self._await_idle()

    def jobs(self):
        return self("squeue -h -o %i").split()

    def cancel_all(self):
        until(lambda: self("scancel --user=root; squeue -h") == "", "an empty queue")
        self._await_idle()
