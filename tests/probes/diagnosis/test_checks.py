"""What the checks make of the nodes' reports: above all, what may hold a job back."""

import asyncio

import pytest
from msgspec.structs import replace

from ranktop.launchers._runs import launch
from ranktop.launchers._runs.drain import lingering
from ranktop.launchers._spec.job import Job
from ranktop.launchers._spec.plan import NodePlan
from ranktop.probes._devices import Device, GpuProcess
from ranktop.probes._diagnosis.checks import judging, reachability
from ranktop.probes._diagnosis.checks.addresses import choose
from ranktop.probes._diagnosis.checks.report import Report
from ranktop.probes._diagnosis.checks.site import Site
from ranktop.probes._diagnosis.engine import Diagnosis
from ranktop.probes._inspection import (
    Address,
    Driver,
    Inspection,
    Limits,
    Logout,
    Network,
    Packages,
    Script,
    Space,
)
from ranktop.probes._observations import Exited, NodeFacts, NodeSetting, Raised, Started
from ranktop.tui._render.check_table import table

GIB = 1 << 30
ROOMY = Space(100 * GIB, 200 * GIB)
ETH, BRIDGE = "10.0.0.{}", "172.17.0.{}"


def script(*signs, backend=None):
    return Script("0" * 64, frozenset(signs), backend, 7)


GLOO = script("distributed", "gloo", backend="gloo")
NCCL = script("distributed", "nccl", "gpu", backend="nccl")


def site_of(job, nodes=2, gpus=0, ranks=1, first="eth0", **odd):
    """`odd` is how the last node differs. With first="ctr0", a bridge's address comes first."""
    settings, found = [], {}
    for number in range(1, nodes + 1):
        host = f"n{number}"
        addresses = [Address("lo", "127.0.0.1"), Address("eth0", ETH.format(number))]
        if first != "eth0":
            addresses.insert(1, Address(first, BRIDGE.format(number)))
        own = tuple(Device(n, f"GPU-{host}-{n}", memory_total=80 * GIB) for n in range(gpus))
        facts = NodeFacts("python", "/job", "/tmp/r/s", gpus=own, master_interface="eth0")
        own_ranks = tuple(range((number - 1) * ranks, number * ranks))
        settings.append(NodeSetting(host, own_ranks, facts, gpus=own))
        found[host] = Inspection(
            Packages("2.8.0", "12.8", nccl="2.27.3"),
            Driver("570.1", 12),
            script=job,
            leftovers=(),
            shm=ROOMY,
            folder=ROOMY,
            spool=ROOMY,
            limits=Limits(8 << 20, 1024),
            infiniband={},
            network=Network(tuple(addresses)),
            own_address=addresses[1].ip,
        )
    found[host] = replace(found[host], **odd)
    return Site(settings, found, ("train.py",))


def unrouted(call):
    return None if call.ip.startswith("10.") else "Network is unreachable"


def judged(site, problem=unrouted, at_launch=True):
    for wanted in reachability.ROUNDS:
        site.calls += [replace(call, problem=problem(call)) for call in wanted(site)]
    report = Report(list(site.found), at_launch)
    judging.judge(site, report)
    return report


def shown(report):
    return {f.id: f.severity for f in report.findings() if f.severity != "info"}


@pytest.mark.parametrize(
    ("job", "gpus", "expected"),
    [
        (GLOO, 0, {"check-gloo-address": "error"}),
        (GLOO, 1, {"check-gloo-address": "error"}),
        (NCCL, 1, {"check-nccl-address": "error"}),
        (script("distributed", "gpu"), 1, {"check-nccl-address": "warning"}),
        (None, 0, {"check-gloo-address": "warning"}),
        (replace(GLOO, signs=GLOO.signs | {"variables"}), 0, {"check-gloo-address": "warning"}),
        (replace(GLOO, signs=GLOO.signs | {"interface"}), 0, {}),
        (script(), 1, {}),
    ],
)
def test_an_unreachable_address_counts_as_far_as_the_script_is_known(job, gpus, expected):
    assert shown(judged(site_of(job, gpus=gpus, first="ctr0"))) == expected


def test_healthy_nodes_and_a_lone_one_have_no_finding():
    assert judged(site_of(NCCL, gpus=1), at_launch=False).findings() == []
    assert judged(site_of(GLOO, nodes=1, first="ctr0"), at_launch=False).findings() == []


@pytest.mark.parametrize("problem", ["timed out", "Connection refused", "No route to host"])
def test_a_firewall_holds_nothing_back(problem):
    (finding, *_) = judged(site_of(GLOO), lambda call: problem).findings()
    assert (finding.severity, finding.fixes[0].id) == ("warning", "open-ports")


def test_gloo_needs_no_way_to_the_greater_address():
    site = site_of(GLOO)
    network = site.found["n2"].network
    addresses = (*network.addresses, Address("ctr0", BRIDGE.format(2)))
    site.found["n2"] = replace(
        site.found["n2"], network=Network(addresses), own_address=BRIDGE.format(2)
    )
    assert shown(judged(site)) == {}


def test_a_side_network_is_not_waited_for_where_the_masters_interface_works():
    """As on Ubuntu, where a hostname resolves to 127.0.1.1."""
    site = site_of(GLOO, first="docker0", own_address="127.0.1.1")
    site.found["n1"] = replace(site.found["n1"], own_address="127.0.1.1")
    (finding,) = judged(site).findings()
    assert finding.fixes[0].env == {host: {"GLOO_SOCKET_IFNAME": "eth0"} for host in site.found}
    assert not [call for call in site.calls if call.ip.startswith("172.")]


def test_the_calls_grow_with_the_nodes():
    few, many = site_of(GLOO, 8, first="ctr0"), site_of(GLOO, 64, first="ctr0")
    judged(few), judged(many)
    assert len(many.calls) == 8 * len(few.calls) > 0


@pytest.mark.parametrize(
    ("version", "more", "expected"),
    [
        ("2.27.3", {}, "down0"),
        ("2.28.3", {}, "eth1"),
        ("2.28.3", {"conf": {"NCCL_SOCKET_IFNAME": "virbr"}}, "virbr0"),
    ],
)
def test_nccls_choice_depends_on_its_version(version, more, expected):
    addresses = (
        Address("down0", "10.1.0.1", is_running=False),
        Address("virbr0", "10.2.0.1"),
        Address("eth1", "10.3.0.1"),
    )
    found = Inspection(Packages(nccl=version), network=Network(addresses, **more))
    assert choose("nccl", found).addresses[0].interface == expected


@pytest.mark.parametrize(
    ("odd", "name"),
    [
        ({"packages": Packages("2.7.1", "12.8", nccl="2.27.3")}, "torch"),
        ({"packages": Packages("2.8.0", "12.8", nccl="2.26.2")}, "nccl"),
        ({"driver": Driver("535.2", 12)}, "driver"),
        ({"driver": Driver("570.1", 11)}, "driver"),
        ({"script": replace(NCCL, digest="1" * 64)}, "script"),
        ({"shm": Space(64 << 20, 64 << 20)}, "shm"),
        ({"folder": Space(1 << 20, GIB)}, "disk"),
        ({"spool": replace(ROOMY, has_inodes=False)}, "disk"),
        ({"limits": Limits(None, 256)}, "open-files"),
        ({"logout": Logout(True, "/etc/systemd/logind.conf")}, "logout"),
    ],
)
def test_the_odd_node_is_a_warning_and_is_marked(odd, name):
    report = judged(site_of(NCCL, nodes=3, gpus=1, **odd))
    assert shown(report) == {f"check-{name}": "warning"}
    assert [(cell.host, cell.name) for cell in report.cells() if cell.odd] == [("n3", name)]


def test_infiniband_ports_are_compared_and_need_locked_memory():
    site = site_of(NCCL, nodes=3, gpus=1)
    for host, state in (("n1", "ACTIVE"), ("n2", "ACTIVE"), ("n3", "DOWN")):
        ports = {"mlx5_0:1": state, "mlx5_0:2": "DOWN"}
        site.found[host] = replace(site.found[host], infiniband=ports)
    hosts = {finding.id: finding.hosts for finding in judged(site).findings()}
    assert hosts == {"check-infiniband": ("n3",), "check-memlock": ("n1", "n2")}


@pytest.mark.parametrize(
    ("job", "gpus", "expected"),
    [
        (NCCL, 1, "error"),
        (replace(NCCL, signs=NCCL.signs | {"devices"}), 1, "warning"),
        (replace(NCCL, signs=NCCL.signs | {"sharing"}), 1, None),
        (NCCL, 0, "warning"),
        (GLOO, 1, None),
        (replace(GLOO, signs=GLOO.signs | {"gpu"}), 1, None),
        (GLOO, 0, None),
    ],
)
def test_two_ranks_need_two_gpus_only_under_nccl(job, gpus, expected):
    assert shown(judged(site_of(job, nodes=1, gpus=gpus, ranks=2))).get("check-gpus") == expected


@pytest.mark.parametrize(("host_ids", "expected"), [("ab", None), ("aa", "error")])
def test_only_different_host_ids_let_ranks_share_a_gpu(host_ids, expected):
    site = site_of(NCCL, nodes=1, gpus=1, ranks=2)
    rank_env = {rank: {"NCCL_HOSTID": name} for rank, name in enumerate(host_ids)}
    site.nodes = [replace(site.nodes[0], rank_env=rank_env)]
    assert shown(judged(site)).get("check-gpus") == expected


def with_gpus(site, host, **values):
    def changed(node):
        gpus = tuple(replace(gpu, **values) for gpu in node.gpus)
        return replace(node, gpus=gpus, facts=replace(node.facts, gpus=gpus))

    site.nodes = [changed(node) if node.host == host else node for node in site.nodes]
    return site


ROCM = {"packages": Packages("2.8.0+rocm6.4", is_rocm=True), "driver": Driver("amdgpu 6.12.12")}


@pytest.mark.parametrize(("job", "expected"), [(NCCL, {"check-gpus": "error"}), (GLOO, {})])
def test_a_mix_of_vendors_is_one_fault_and_only_under_nccl(job, expected):
    assert shown(judged(with_gpus(site_of(job, gpus=1, **ROCM), "n2", vendor="amd"))) == expected


@pytest.mark.parametrize("vendor", ["amd", "nvidia"])
@pytest.mark.parametrize("is_rocm", [True, False])
def test_torch_has_to_be_built_for_the_nodes_gpus(vendor, is_rocm):
    site = with_gpus(
        site_of(NCCL, nodes=1, gpus=1, **(ROCM if is_rocm else {})), "n1", vendor=vendor
    )
    assert shown(judged(site)) == (
        {} if is_rocm == (vendor == "amd") else {"check-torch": "warning"}
    )


@pytest.mark.parametrize(("on_host", "is_busy"), [(10, False), (60, True)])
def test_a_gpu_that_shares_the_hosts_memory_is_busy_when_that_is(on_host, is_busy):
    site = site_of(NCCL, nodes=1, gpus=1)
    report = judged(with_gpus(site, "n1", memory_used=0, host_memory_used=on_host * GIB))
    assert [finding.kind for finding in report.findings()] == ["gpu-occupied"] * is_busy


def test_a_gpu_in_use_is_named_and_a_free_one_offered():
    site = site_of(NCCL, nodes=1, gpus=2)
    (node,) = site.nodes
    held = replace(node.gpus[0], processes=(GpuProcess(41, 70 * GIB, command="a.py", user="ann"),))
    site.nodes = [replace(node, gpus=(held, node.gpus[1]))]
    (finding,) = judged(site).findings()
    assert finding.summary == "GPU 0 on n1 is in use by pid 41 (a.py, of ann)"
    assert finding.fixes[0].env == {"n1": {"CUDA_VISIBLE_DEVICES": "GPU-n1-1"}}


def test_a_fault_in_a_check_holds_nothing_back(monkeypatch):
    async def broken(*_):
        raise KeyError("eth0")

    monkeypatch.setattr(launch.Survey, "run_checks", broken)
    report = asyncio.run(launch._run_checks(launch.Survey(None, Job(("t.py",), "/job")), None))
    assert [finding.severity for finding in report.findings()] == ["warning"]


def test_what_could_not_be_read_is_unknown_with_its_reason():
    report = judged(site_of(GLOO, folder=None, unknown={"folder": "no answer in 3 s"}))
    assert report.findings() == []
    assert "? disk on n2: no answer in 3 s" in table(report.hosts, report.cells(), 80)


def test_the_table_of_64_nodes_fits_a_terminal():
    report = judged(site_of(NCCL, 64, gpus=1, driver=Driver("535.2", 12)), at_launch=False)
    lines = table(report.hosts, report.cells(), 80)
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert lines[0].split() == ["n1", "+62", "n64"]
    assert "driver ✓ 570.1 ▲ 535.2 ◂" in [" ".join(line.split()) for line in lines]


@pytest.mark.parametrize(
    ("name", "message", "cause"),
    [
        ("RuntimeError", "NCCL error in: a.cpp:7, unhandled system error", "check-nccl-address"),
        ("KeyError", "'label'", "user-exception"),
    ],
)
def test_a_warning_becomes_the_cause_only_of_what_it_explains(name, message, cause):
    site = site_of(script("distributed", "gpu"), gpus=1, first="ctr0")
    diagnosis = Diagnosis(site.nodes, warnings=judged(site).findings())
    diagnosis.observe("n1", Started(0, 0, 41))
    assert [finding.severity for finding in diagnosis.conclude(1)] == ["warning"]
    diagnosis.observe("n1", Raised(2, 0, name, message))
    diagnosis.observe("n1", Exited(2, 0, 1))
    root = diagnosis.conclude(3)[0]
    assert root.severity == "error"
    assert cause in (root.id, root.kind)


@pytest.mark.parametrize(
    ("processes", "used", "expected"),
    [
        ((GpuProcess(7, GIB),), 2 * GIB, []),
        ((GpuProcess(7, GIB), GpuProcess(9, 9 * GIB)), 11 * GIB, [0]),
        ((GpuProcess(7, GIB), GpuProcess(9, 9 * GIB, command="other.py")), 11 * GIB, []),
        ((GpuProcess(7, GIB),), 30 * GIB, [0]),
    ],
)
def test_only_memory_that_nobody_answers_for_is_waited_for(processes, used, expected):
    before = Device(0, "GPU-0", processes=(GpuProcess(7, GIB),), memory_used=2 * GIB)
    last = NodePlan("n1", NodeFacts("", "", "", gpus=(before,)), (before,), {}, {}, ())
    assert lingering([replace(before, processes=processes, memory_used=used)], last) == expected


@pytest.mark.parametrize(
    ("in_container", "address", "first_fix"),
    [
        (False, Address("ib0", "172.17.4.9"), "open-ports"),
        (True, Address("ib0", "172.17.4.9"), "open-ports"),  # It is on its host's network.
        (True, Address("eth0", "172.18.0.2"), "host-network"),
        (True, Address("eth0", "10.88.0.2"), "host-network"),
    ],
)
def test_a_container_is_known_by_what_the_node_reports(in_container, address, first_fix):
    network = Network((address,), in_container=in_container)
    site = site_of(GLOO, network=network, own_address=address.ip)
    assert judged(site, lambda call: "timed out").findings()[0].fixes[0].id == first_fix
