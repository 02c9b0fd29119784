"""`slow-network`, against the choice that the real NCCL makes among stand-in adapters."""

import json
import os
import re
import shlex
import subprocess
import sys

import msgspec
import pytest

from ranktop.probes._node.rdma import adapters
from ranktop.probes._observations import Adapters
from tests.cluster import rdma
from tests.cluster.needs import until
from tests.probes.diagnosis.job import Job

UP, DOWN = ("4: ACTIVE", "InfiniBand"), ("1: DOWN", "InfiniBand")
TWO = {"mlx5_0": UP, "mlx5_1": DOWN}
HCAS = ("mlx5", "=mlx5", "mlx5_1", "^mlx5_0", "^=mlx5", "mlx5_0:2", "=ib0,mlx5_0:1", "^", "")
CASES = [
    ({}, {"ports": TWO}, None),
    ({}, {"ports": {"mlx5_0": ("4: ACTIVE", "Ethernet")}}, None),
    ({"NCCL_IB_DISABLE": "true"}, {"ports": TWO}, None),
    ({"NCCL_IB_DISABLE": "1"}, {"ports": TWO}, "NCCL_IB_DISABLE=1 is set"),
    ({"NCCL_NET": "socket"}, {"ports": TWO}, "NCCL_NET=socket is set"),
    ({}, {"ports": {"mlx5_0": DOWN}}, "no port is active"),
    ({}, {"ports": TWO, "has_devices": False}, "the job has no /dev/infiniband"),
    ({}, {"ports": TWO, "verbs": "broken"}, "NCCL can't load libibverbs"),
    ({}, {"ports": {"efa_0": ("4: ACTIVE", "Unknown")}}, "NCCL has loaded no plugin for EFA"),
    *(
        ({"NCCL_IB_HCA": hca}, {"ports": TWO}, f"NCCL_IB_HCA={hca} matches no active port" * is_bad)
        for hca, is_bad in zip(HCAS, (0, 1, 1, 1, 0, 1, 0, 1, 0), strict=True)
    ),
]
TRAINS = """
    import os, time, torch, torch.distributed as dist
    from chooser import choose
    choose()
    dist.init_process_group("nccl")
    while True:
        dist.all_reduce(torch.ones(1).cuda())
        time.sleep(0.1)
"""


def choice_of_nccl(enter, env):
    """NCCL's own word, and the findings from what an agent would see."""
    job = f"{rdma.chooser()}\nchoose(); print('chosen', flush=True); input()"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    variables = {"PATH": os.environ["PATH"], "NCCL_DEBUG": "INFO", **env}
    with subprocess.Popen([*enter, sys.executable, "-uSc", job], env=variables, **options) as rank:
        log = "".join(iter(lambda: rank.stdout.readline() or "chosen\n", "chosen\n"))
        folder = f"/proc/{rank.pid}"
        files = [os.readlink(f"{folder}/fd/{name}") for name in os.listdir(f"{folder}/fd")]
        seen = {**adapters.read(folder), "is_open": adapters.has_one_open(files), "settings": env}
        rank.kill()
    diagnosed = Job(env)
    diagnosed.tell(*(msgspec.convert({"at": 0, "rank": r, **seen}, Adapters) for r in range(4)))
    return re.search(r"Assigned NET plugin (\w+)", log)[1], diagnosed.findings()


@pytest.mark.nccl
@pytest.mark.parametrize(("env", "node", "reason"), CASES, ids=json.dumps)
def test_it_is_found_just_when_nccl_chooses_sockets(isolated, tmp_path, env, node, reason):
    enter = rdma.node(tmp_path, **node)
    network, found = choice_of_nccl(enter, env)
    assert network == ("Socket" if reason else "IB")
    assert [finding.summary.partition(": ")[2] for finding in found] == [reason] * bool(reason)
    if reason and env:
        fixed = {n: v for n, v in (env | found[0].fixes[0].env["*"]).items() if v is not None}
        assert choice_of_nccl(enter, fixed) == ("IB", [])


@pytest.mark.nccl
def test_a_job_under_default_settings_is_told_and_one_retry_repairs_it(user, isolated, nccl):
    user.write("chooser.py", rdma.chooser())
    user.write("job.py", TRAINS)
    enter = shlex.join(rdma.node(user.project / "node", TWO))
    user.write("run.sh", f"exec {enter} {nccl.python} job.py")
    user.start(f"-H g1,g2 -n 1 --no-check {nccl.options} -e NCCL_IB_DISABLE=1 sh run.sh")

    def slow(status):
        return [finding for finding in status.findings if finding["kind"] == "slow-network"]

    (found,) = slow(user.await_status(slow))
    assert found["summary"].endswith("have InfiniBand: NCCL_IB_DISABLE=1 is set"), found
    assert (found["severity"], found["hosts"]) == ("warning", ["g1", "g2"])
    user("stop")
    assert user("retry --detach --fix use-fast-network").status == 0

    def reports():
        events = (path.read_text() for path in user.home.glob("runs/*/attempt-2/node-*.events"))
        return [
            json.loads(line)
            for text in events
            for line in text.split("\n")[:-1]
            if '"adapters"' in line
        ]

    until(lambda: len(reports()) == 2, timeout=120)
    assert all(report["is_open"] for report in reports())
    user("stop")
    assert not slow(user("status --json"))
