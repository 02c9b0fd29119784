"""What is retried unattended, decided from attempts that are only described."""

import pytest
from msgspec.structs import replace

from ranktop.launchers._backends.planner import make_plan
from ranktop.launchers._retry.policy import Declined, Past, decide
from ranktop.launchers._spec.hosts import Host
from ranktop.launchers._spec.job import Job, Slurm, describe_changes
from ranktop.launchers._spec.plan import Master
from ranktop.launchers._store.folder import Request
from ranktop.probes._devices import Device
from ranktop.probes._findings import Finding, Fix, manual_fix
from ranktop.probes._observations import NodeFacts

JOB = Job(("train.py",), "/p", (Host("a"), Host("b")), auto_fix=5)


def setting(name, class_="fix", **more):
    return Fix(name.lower(), name, class_, "none", True, **(more or {"env": {"*": {name: "1"}}}))


def fault(kind, *fixes, summary="", **more):
    return Finding(id=kind, kind=kind, summary=summary, fixes=fixes, **more)


def plan_of(job):
    gpus = [tuple(Device(i, f"GPU-{host.name}{i}") for i in range(2)) for host in job.hosts]
    facts = [NodeFacts("python", "/p", "/s", gpus=own) for own in gpus]
    return make_plan(job, facts, Master("10.0.0.1", "1"), "run", 1)


def play(job, *endings):
    """Each ending is a fault, or one with how its attempt went. Gives what followed each."""
    history, request, decisions = [], Request(job), []
    for ending in endings:
        cause, more = ending if isinstance(ending, tuple) else (ending, {})
        past = Past(request, request.job, plan_of(request.job), cause, 5, 0)
        history.append(past._replace(**more))
        request = decide(history)
        decisions.append(request)
    return decisions


def test_a_fix_that_did_not_help_is_undone_and_never_repeated():
    stubborn = fault("p2p-failure", setting("A"), setting("B", "workaround"), setting("C"))
    first, second, third, last = play(JOB, *[stubborn] * 4)
    assert [request.job.env for request in (first, second, third)] == [{n: "1"} for n in "ABC"]
    assert second.reason.startswith("auto-fix 2 of 5: undid a,")
    assert describe_changes(first.job, second.job) == ["a, b: A is no longer set", "a, b: B=1"]
    assert last == Declined("c didn't help, and no other fix is left to try")


def test_a_fix_that_helped_stays_for_the_next_fault():
    _, second = play(JOB, fault("wrong-interface", setting("A")), fault("nccl-error", setting("B")))
    assert second.job.env == {"A": "1", "B": "1"}


def test_so_does_one_that_got_the_job_much_further():
    hang = fault("collective-hang", setting("A"), setting("B"))
    _, second = play(JOB, hang, (hang, {"collectives": 5000}))
    assert second.job.env == {"A": "1", "B": "1"}


def test_a_fix_that_brought_on_another_fault_gives_way_to_the_next():
    shared = fault("duplicate-device", setting("A"), setting("B"))
    assert play(JOB, shared, fault("bad-device-index"))[1].job.env == {"B": "1"}
    assert play(JOB, shared, fault("user-exception"))[1] == Declined("no setting fixes this")


@pytest.mark.parametrize(
    ("fix", "words"),
    [
        (manual_fix("edit", "Edit", "by hand"), "no setting fixes"),
        (setting("DEBUG", "diagnostic"), "no setting fixes"),
        (setting("FEWER", nproc_per_node=1), "world size"),
        (setting("DROP", without_hosts=("b",)), "world size"),
    ],
)
def test_what_is_not_applied_unattended(fix, words):
    (decision,) = play(JOB, fault("duplicate-device", fix))
    assert isinstance(decision, Declined) and words in decision.reason


def test_fewer_visible_gpus_do_not_mean_fewer_ranks():
    avoid = setting("AVOID", env={"a": {"CUDA_VISIBLE_DEVICES": "1"}})
    (request,) = play(JOB, fault("gpu-occupied", avoid))
    assert plan_of(request.job).world_size == plan_of(JOB).world_size == 4


def test_each_budget_is_its_own_and_arguments_are_added_once():
    job = replace(JOB, auto_fix=1, max_restarts=1, retry_args=("--resume",))
    fixable = fault("nccl-error", setting("A"), setting("B"))
    fixed, restarted, last = play(job, fixable, fixable, fixable)
    assert (fixed.by, restarted.by) == ("auto-fix", "restart")
    assert (fixed.job.env, restarted.job.env, restarted.fixes) == ({"A": "1"}, {}, ())
    assert fixed.job.command == restarted.job.command == ("train.py", "--resume")
    assert last == Declined("--auto-fix 1 is used up; --max-restarts 1 is used up")
    assert play(replace(JOB, auto_fix=0), fixable) == [None]


@pytest.mark.parametrize(
    ("cause", "passes"),
    [
        (fault("killed"), True),
        (fault("rank-stalled"), True),
        (fault("user-exception", summary="x raised TimeoutError", exception="ValueError"), False),
        (fault("user-exception", exception="requests.exceptions.ReadTimeout"), True),
        (fault("user-exception", exception="OSError", errno=116), True),
        (fault("user-exception", exception="OSError", errno=22), False),
        (fault("gpu-out-of-memory"), False),
        (fault("collective-mismatch"), False),
    ],
)
def test_only_a_passing_fault_is_restarted(cause, passes):
    job = replace(JOB, auto_fix=0, max_restarts=3)
    (decision,) = play(job, cause)
    assert (decision.job == job) if passes else isinstance(decision, Declined)


@pytest.mark.parametrize(("state", "passes"), [("PREEMPTED", True), ("CANCELLED", False)])
def test_slurms_state_decides_and_not_the_words_about_it(state, passes):
    job = replace(JOB, auto_fix=0, max_restarts=1, slurm=Slurm())
    cause = Finding(id="killed-by-slurm", kind="killed", summary="NODE_FAIL", scheduler_state=state)
    assert isinstance(play(job, cause)[0], Request) == passes


def test_restarts_that_fail_quickly_wait_longer_until_one_lasts():
    job, quick = replace(JOB, auto_fix=0, max_restarts=20), fault("killed")
    decisions = play(job, *[quick] * 9, (quick, {"seconds": 3600}), quick)
    assert [request.wait for request in decisions] == [0, 5, 10, 20, 40, 80, 160, 300, 300, 0, 5]


def test_a_spare_takes_a_dead_hosts_ranks_and_variables():
    job = replace(
        JOB,
        max_restarts=3,
        spares=(Host("s"),),
        master_addr="a",
        host_env={"a": {"X": "1", "Y": "1"}, "s": {"Y": "2"}},
        rank_env={str(r): {"CUDA_VISIBLE_DEVICES": f"GPU-{g}"} for r, g in ((1, "a1"), (2, "b0"))},
    )
    dead = [(fault("node-lost", hosts=(h,)), {"unconfirmed": (h,)}) for h in "ab"]
    request, last = play(job, *dead)
    assert (request.job.hosts, request.force) == ((Host("s", 2), Host("b", 2)), True)
    assert (request.job.env_on("s"), request.job.master_addr) == ({"X": "1", "Y": "2"}, None)
    assert [env["CUDA_VISIBLE_DEVICES"] for env in request.job.rank_env.values()] == ["1", "GPU-b0"]
    assert "b is unreachable, and there is no --spare" in last.reason
