"""`slow-network`: whom it spares, which fix it offers, and what saved logs must show."""

import threading

import pytest

from ranktop.probes._node.rdma import adapters
from ranktop.probes._observations import Adapters, Frame, Port
from tests.probes.diagnosis.job import Job
from tests.probes.logs.lines import explain, nccl

IB, EFA = (Port("mlx5_0:1", "ACTIVE", "InfiniBand"),), (Port("rdmap16s27:1", "ACTIVE", "EFA"),)
OFF = {"NCCL_IB_DISABLE": "1"}


def found(env=None, ranks=range(4), ports=IB, is_open=False, **seen):
    job = Job(env)
    job.tell(*(Adapters(0, r, ports, is_open, **{"settings": env or {}, **seen}) for r in ranks))
    return job.findings()


@pytest.mark.parametrize(
    "case",
    [
        {"is_open": True},
        {"env": OFF, "ranks": (0, 1)},  # The other node has no adapter.
        {"env": OFF, "is_open": True, "plugin": "libnccl-net.so"},
        {"env": OFF, "is_open": True, "ports": EFA},
        {"env": OFF, "has_nvlink_between_nodes": True},
        {"ports": (Port("irdma0:1", "DOWN", "RoCE"),)},
    ],
    ids=str,
)
def test_a_job_that_can_do_no_better_is_spared(case):
    assert not found(**case)


def test_one_fix_undoes_all_the_variables_even_if_mpi_holds_the_adapter():
    env = {**OFF, "NCCL_NET": "Socket", "NCCL_IB_HCA": "mlx4"}
    ((fix,),) = (finding.fixes for finding in found(env, is_open=True))
    assert fix.env == {"*": {"NCCL_NET": None, "NCCL_IB_DISABLE": "0", "NCCL_IB_HCA": ""}}


@pytest.mark.parametrize(
    ("case", "advice"),
    [
        ({"env": OFF, "has_devices": False, "may_open": False}, "--device=/dev/infiniband"),
        ({"env": OFF, "has_verbs": False, "can_find_verbs": False}, "ibverbs-providers"),
        ({"env": OFF, "set_at": {"NCCL_IB_DISABLE": Frame("/p/a.py", 4, "")}}, "a.py:4 sets it"),
        ({"settings": OFF}, "A script of the job sets it"),
        ({"ports": EFA, "plugin": "libnccl-net.so"}, "aws-ofi-nccl"),
    ],
    ids=str,
)
def test_variables_are_not_offered_where_they_cannot_help(case, advice):
    (finding,) = found(**case)
    assert advice in finding.fixes[0].instructions
    assert not any(fix.applicable for fix in finding.fixes)


class Spool(list):
    def emit(self, kind, **fields):
        self.append(fields["rank"])


@pytest.mark.parametrize(
    ("group", "reports"),
    [
        ({}, [1]),
        ({"ranks": []}, [1]),  # Too many to list.
        ({"ranks": [0, 1]}, []),
        ({"backend": "gloo"}, []),
        ({"is_first": True}, []),
    ],
    ids=str,
)
def test_a_rank_is_reported_once_if_nccl_has_reached_another_node(monkeypatch, group, reports):
    monkeypatch.setattr(adapters, "read", lambda _: {"ports": IB})
    monkeypatch.setattr(threading.Thread, "start", threading.Thread.run)
    spool, wide = Spool(), {"backend": "nccl", "count": 5, "ranks": [0, 1, 2], "is_first": False}
    watch = adapters.AdapterWatch(spool)
    for _ in range(4):
        beat = {"pid": 7, "at": adapters.now(), "groups": [wide | group]}
        watch.note(1, beat, ["/dev/null"], (0, 1))
    assert spool == reports


def logged(*lines, hosts=("n1", "n2"), interface="ib0", network="Socket"):
    ending = (f"NET/Socket : Using [0]{interface}:10.0.0.1<0>", f"Using network {network}")
    text = "".join(nccl(t, host, level="INFO") for host in hosts for t in (*lines, *ending))
    return [finding for finding in explain(text) if finding.kind == "slow-network"]


NONE = "NET/IB : No device found."


@pytest.mark.parametrize(
    ("lines", "reason", "fix"),
    [
        (["NCCL_IB_DISABLE set by environment to 1."], "NCCL_IB_DISABLE=1", "use-fast-network"),
        (["NCCL_IB_HCA set to mlx4", NONE], "NCCL_IB_HCA=mlx4", "use-fast-network"),
        ([], "NCCL_NET=Socket", "use-fast-network"),
        (["Failed to open libibverbs.so[.1]"], "load libibverbs", "install-verbs"),
        (["NET/IB : Unable to open device mlx5_0", NONE], "open the adapters", "pass-rdma-devices"),
        (["NET/OFI Selected provider is efa", NONE], "plugin for EFA", "install-efa-plugin"),
        ([NONE], "no adapter", "install-verbs"),
    ],
)
def test_a_saved_log_gives_the_reason(lines, reason, fix):
    (finding,) = logged(*lines)
    assert reason in finding.summary and finding.fixes[0].id == fix
    assert (finding.severity, finding.hosts) == ("warning", ("n1", "n2"))


@pytest.mark.parametrize(
    "peers", ["nRanks 4 nNodes 2 localRanks 2", "1 -> 0 [receive] via NET/Socket/0"]
)
def test_one_nodes_log_can_show_that_there_are_others(peers):
    assert logged(f"comm {peers}", NONE, hosts=["n1"])


@pytest.mark.parametrize("case", [{"hosts": ["n1"]}, {"interface": "eth0"}, {"network": "IB"}])
def test_a_saved_log_must_show_two_nodes_the_hardware_and_sockets(case):
    assert not logged("NCCL_IB_DISABLE set by environment to 1.", **case)
