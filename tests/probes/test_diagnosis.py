"""Observations in, findings out: two nodes of two ranks, with no process and no clock."""

import pytest

from ranktop.probes._diagnosis.diagnosis import Diagnosis
from ranktop.probes._diagnosis.network import GLOO, NCCL, is_usable
from ranktop.probes._diagnosis.rules import RULES, Role
from ranktop.probes._diagnosis.scan import scan
from ranktop.probes._diagnosis.stacks import show
from ranktop.probes._observations import (
    Device,
    Exited,
    Frame,
    GpuReading,
    Group,
    NodeFacts,
    NodeSetting,
    Progress,
    Raised,
    RankReading,
    Readings,
    Started,
    Stopping,
)

HOSTS = ("a", "a", "b", "b")
EXAMPLE = {rule.name: rule.example for rule in RULES}
TORCH = "/env/site-packages/torch"
OWN = Frame("/p/train.py", 9, "main", True)
IN_ALL_REDUCE = (OWN, Frame(f"{TORCH}/distributed/distributed_c10d.py", 1, "all_reduce"))
IN_RECV = (OWN, Frame(f"{TORCH}/distributed/distributed_c10d.py", 1, "recv"))
IN_LOADER = (Frame("/p/data.py", 41, "load", True),)


class Job:
    def __init__(self, env=None, **options):
        self.now = 0
        nodes = []
        for host, interface, ranks in (("a", "eth0", (0, 1)), ("b", "ens3", (2, 3))):
            interfaces = {"lo": ("127.0.0.1",), interface: ("10.0.0.1",)}
            facts = NodeFacts("", "", "", interfaces=interfaces, master_interface=interface)
            gpus = tuple(Device(index, f"GPU-{host}{index}") for index in range(2))
            nodes.append(NodeSetting(host, ranks, facts, env or {}, gpus))
        self.diagnosis = Diagnosis(nodes, **options)
        for rank in range(4):
            self.tell(Started(0, rank, 100 + rank))

    def tell(self, *events):
        for event in events:
            self.diagnosis.observe(HOSTS[event.rank], event)

    def prints(self, rank, text):
        self.diagnosis.observe_output(HOSTS[rank], rank, text.encode() + b"\n")

    def read(self, *ranks, uuid=lambda host, index: f"GPU-{host}{index}"):
        self.now += 1
        for host in "ab":
            gpus = tuple(GpuReading(index, uuid(host, index)) for index in range(2))
            own = tuple(reading for reading in ranks if HOSTS[reading.rank] == host)
            self.diagnosis.observe_readings(host, Readings(own, gpus), self.now)
        return self.findings()

    def findings(self):
        return [f for f in self.diagnosis.conclude(self.now) if f.status == "open"]

    def end(self):
        self.diagnosis.observe_end()
        return self.findings()


def still(rank, seconds, stack, counts, *, pending=None, idle=True):
    groups = tuple(Group(name, count) for name, count in counts.items())
    progress = Progress(seconds, seconds, stack=stack, groups=groups, pending=pending)
    return RankReading(rank, idle_for=seconds if idle else 0, progress=progress)


def rank_2_sleeps(seconds, *, idle=True):
    waiting = (still(rank, seconds, IN_ALL_REDUCE, {"0": 8}) for rank in (0, 1, 3))
    return (*waiting, still(2, seconds, IN_LOADER, {"0": 7}, idle=idle))


def lost_peer(at, rank, rule="gloo-peer-closed"):
    return Raised(at, rank, "RuntimeError", EXAMPLE[rule]), Exited(at, rank, 1)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_each_rule_is_the_one_that_its_example_meets(rule):
    found = [clue.rule for clue in scan(f"step 1\n 4%|\r\x1b[31m{rule.example}\nstep 2\n".encode())]
    assert found == ([] if rule.role is Role.NOISE else [rule])
    assert rule.regex.search(rule.example)


def test_victims_are_folded_even_if_they_are_heard_of_first():
    job = Job()
    job.tell(*lost_peer(1, 0), *lost_peer(1, 1, "nccl-remote-error"))
    assert job.findings() == []
    job.tell(Exited(2, 3, signal="SIGKILL"), Exited(3, 2, signal="SIGTERM", asked_by="SIGTERM"))
    (cause,) = job.end()
    assert (cause.kind, cause.ranks, cause.affected_ranks) == ("killed", (3,), (0, 1, 2))


def test_the_earliest_exception_leads_and_its_like_join_it():
    job = Job()
    job.tell(Raised(5, 0, "OSError", "disk", IN_LOADER), Raised(4, 1, "KeyError", "'x'", (OWN,)))
    job.tell(Raised(3, 3, "KeyError", "'y'", (OWN,)))
    first, second = job.findings()
    assert first.summary == "Rank 3 on b (then rank 1) raised KeyError at train.py:9: 'y'"
    assert (first.ranks, second.ranks) == ((1, 3), (0,))


def test_a_rank_that_is_stopped_after_it_raised_is_still_the_cause():
    job = Job()
    job.tell(Raised(1, 2, "KeyError", "'x'"), Exited(2, 2, signal="SIGTERM", asked_by="SIGTERM"))
    assert (job.end()[0].ranks, job.diagnosis.rank_state(2)) == ((2,), "failed")


def test_an_exception_that_the_stop_provoked_is_no_finding():
    job = Job()
    job.diagnosis.observe_stop_request()
    job.diagnosis.observe("a", Stopping(1))
    job.tell(Raised(2, 0, "RuntimeError", "worker is killed"), Exited(3, 0, 1, asked_by="SIGTERM"))
    assert (job.end(), job.diagnosis.rank_state(0)) == ([], "stopped")


def test_losing_a_peer_that_was_stopped_first_is_no_finding():
    job = Job()
    job.diagnosis.observe_stop_request()
    job.tell(Exited(1, 0, signal="SIGTERM", asked_by="SIGTERM"), *lost_peer(2, 2))
    assert (job.end(), job.diagnosis.rank_state(2)) == ([], "stopped")


TRACEBACK = """\
[rank1]: Traceback (most recent call last):
[rank1]:   File "/p/t.py", line 4, in f
[rank1]:     g()
[rank1]: pkg.Oops: no
"""


@pytest.mark.parametrize(
    ("exited", "kind", "words"),
    [
        (Exited(1, 1, 1, tail=TRACEBACK), "user-exception", "raised Oops at t.py:4: no"),
        (Exited(1, 1, 3, tail=TRACEBACK + "step\n" * 99), "unknown", "exited with status 3: step"),
        (Exited(1, 1, signal="SIGKILL", tail=TRACEBACK), "killed", "was killed by SIGKILL"),
        (Exited(1, 1, 137), "killed", "was killed by SIGKILL"),
        (Exited(1, 1, signal="SIGTERM", asked_by="SIGTERM"), "killed", "SIGTERM from outside"),
        (
            Exited(1, 1, signal="SIGABRT", tail=EXAMPLE["nccl-timeout"]),
            "collective-timeout",
            "timed out",
        ),
        (
            Exited(1, 1, signal="SIGABRT", tail=EXAMPLE["nccl-result"]),
            "nccl-error",
            "ncclInternalError",
        ),
    ],
)
def test_how_a_rank_ended(exited, kind, words):
    job = Job()
    job.tell(exited)
    (cause,) = job.end()
    assert (cause.kind, words in cause.summary) == (kind, True), cause


def test_a_rank_that_finished_early_is_blamed_for_the_others_lost_peer():
    job = Job()
    job.tell(Exited(1, 2, 0), *lost_peer(2, 0))
    assert job.end()[0].ranks == (2,)


def test_a_stall_warns_then_is_an_error_then_is_resolved_and_becomes_a_habit():
    job = Job()
    assert job.read(*rank_2_sleeps(3)) == []
    (stall,) = job.read(*rank_2_sleeps(5))
    assert stall.summary == (
        "Rank 2 on b does nothing at data.py:41; ranks 0, 1, 3 wait in all_reduce at train.py:9"
    )
    assert (stall.severity, job.read(*rank_2_sleeps(61))[0].severity) == ("warning", "error")
    assert job.read(*rank_2_sleeps(0)) == []
    assert job.read(*rank_2_sleeps(70)) == []
    assert job.read(*rank_2_sleeps(130))[0].id == stall.id


def test_a_stack_shows_the_users_frames_and_the_last_of_the_libraries():
    library = [Frame(f"{TORCH}/m.py", line, "f") for line in range(9)]
    shown = show((*library, OWN, *library)).split("\n")
    assert shown == ["/p/train.py:9 in main", *(f"{TORCH}/m.py:{line} in f" for line in (6, 7, 8))]


def test_a_stall_is_the_cause_when_those_who_waited_time_out():
    job = Job()
    job.read(*rank_2_sleeps(9))
    job.tell(*lost_peer(20, 0, "gloo-timeout"))
    (cause,) = job.end()
    assert (cause.kind, cause.severity, cause.ranks) == ("rank-stalled", "error", (2,))


def test_a_stall_gives_way_to_the_exception_that_ends_it():
    job = Job()
    job.read(*rank_2_sleeps(90))
    job.tell(Raised(91, 2, "TimeoutError", "no data"), *lost_peer(92, 0))
    assert [finding.kind for finding in job.end()] == ["user-exception"]


def test_the_chain_of_waits_is_followed_across_groups():
    (stall,) = Job().read(
        still(0, 9, IN_ALL_REDUCE, {"left": 5}),
        still(1, 9, IN_ALL_REDUCE, {"left": 4, "right": 3}),
        still(2, 9, IN_LOADER, {"right": 2}, pending=True),
        still(3, 9, IN_LOADER, {}),
    )
    assert stall.ranks == (2,)


def test_a_wait_in_recv_is_seen_from_stacks_alone():
    waiting = (still(rank, 9, IN_RECV, {"0": None}) for rank in (1, 2, 3))
    assert Job().read(still(0, 9, IN_LOADER, {"0": None}), *waiting)[0].ranks == (0,)


def test_ranks_that_spin_as_on_nccl_are_waiting():
    waiting = (still(rank, 9, (OWN,), {"0": 8}, pending=True, idle=False) for rank in (0, 1, 3))
    assert Job().read(*waiting, still(2, 9, IN_LOADER, {"0": 7}, pending=False))[0].ranks == (2,)


def test_no_stall_where_all_rest_or_one_works_or_is_out_of_reach():
    assert Job().read(*(still(rank, 99, IN_LOADER, {"0": 7}) for rank in range(4))) == []
    assert [f.kind for f in Job().read(*rank_2_sleeps(99, idle=False))] == ["rank-busy"]
    job = Job()
    job.read(*rank_2_sleeps(3))
    job.diagnosis.observe_unreachable("b")
    assert job.read(*rank_2_sleeps(99)[:2]) == []


@pytest.mark.parametrize(
    ("variable", "value", "usable"),
    [
        (GLOO, "eth10", True), (GLOO, "eth1", False), (GLOO, "eth10,ib0", False), (GLOO, "", True),
        (NCCL, "eth1", True), (NCCL, "=eth1", False), (NCCL, "ib,eth", True), (NCCL, "^lo", True),
        (NCCL, "^lo,eth", False), (NCCL, "^=lo,eth", True), (NCCL, "bond0", False),
    ],
)  # fmt: skip
def test_interface_names_are_read_as_each_library_reads_them(variable, value, usable):
    assert is_usable(variable, value, ["lo", "eth10"]) == usable


def test_a_missing_interface_is_an_error_only_once_the_library_says_so():
    job = Job({NCCL: "eth0"})
    assert [(f.severity, f.hosts) for f in job.findings()] == [("warning", ("b",))]
    job.prints(2, EXAMPLE["nccl-no-interface"])
    job.prints(2, EXAMPLE["nccl-result"])
    job.tell(Raised(1, 2, "DistBackendError", EXAMPLE["nccl-exception"]), Exited(1, 2, 1))
    cause, follower = job.end()
    assert (cause.kind, follower.caused_by) == ("wrong-interface", cause.id)
    assert cause.fixes[0].env == {"a": {NCCL: "=eth0"}, "b": {NCCL: "=ens3"}}


def test_an_interface_that_the_script_sets_cannot_be_fixed_by_a_retry():
    job = Job()
    job.prints(0, EXAMPLE["gloo-no-interface"])
    (cause,) = job.findings()
    assert ("ib9" in cause.summary, cause.fixes[0].applicable) == (True, False)


def on_gpus(*held, **progress):
    return [RankReading(r, gpus=g, progress=Progress(**progress)) for r, g in enumerate(held)]


def lasting(job, readings, **options):
    return [job.read(*readings, **options) for _ in range(3)][-1]


def test_a_stray_context_and_a_passing_visit_are_no_duplicate():
    assert lasting(Job(), on_gpus((0,), (1, 0), (0,), (1, 0))) == []
    assert Job().read(*on_gpus((0,), (0,))) == []


def test_sharing_that_nothing_refuses_does_not_outrank_an_exception():
    job = Job()
    lasting(job, on_gpus((0,), (0,)))
    job.tell(Raised(9, 1, "KeyError", "'x'"), Exited(9, 1, 1))
    assert [finding.kind for finding in job.end()] == ["user-exception", "duplicate-device"]


def test_one_gpu_seen_from_two_hosts_is_a_duplicate():
    (found,) = lasting(Job(), on_gpus((0,), (), (0,), ()), uuid=lambda _, index: f"GPU-{index}")
    assert (found.kind, found.ranks, found.hosts) == ("duplicate-device", (0, 2), ("a", "b"))


def test_a_duplicate_stays_the_cause_after_its_ranks_have_gone():
    job = Job()
    job.read(*on_gpus((0,), (0,), backend="nccl"))
    job.prints(1, EXAMPLE["nccl-duplicate"])
    job.tell(Raised(1, 1, "DistBackendError", EXAMPLE["nccl-exception"]), Exited(1, 1, 1))
    job.read()
    cause = job.end()[0]
    assert (cause.kind, cause.ranks, cause.fixes[0].id) == (
        "duplicate-device",
        (0, 1),
        "one-gpu-per-rank",
    )


def test_no_setting_is_offered_against_a_script_that_overwrites_the_visible_devices():
    (found,) = lasting(Job(), on_gpus((0,), (0,), visible_devices_changed=True))
    assert [fix.applicable for fix in found.fixes] == [False]


def test_an_nccl_warning_alone_is_no_error():
    job = Job()
    job.prints(0, EXAMPLE["nccl-warning"])
    assert [finding.severity for finding in job.end()] == ["warning"]


@pytest.mark.parametrize(("hook", "kinds"), [(True, ["hook-missing"]), (False, [])])
def test_a_hook_that_never_reports_is_missed(hook, kinds):
    job = Job(hook=hook)
    assert [f.kind for f in [job.read(RankReading(0)) for _ in range(9)][-1]] == kinds
