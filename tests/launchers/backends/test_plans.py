import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktop.launchers._backends import BACKENDS
from ranktop.launchers._backends.planner import make_plan
from ranktop.launchers._errors import UserError
from ranktop.launchers._launcher_names import LAUNCHERS
from ranktop.launchers._spec.hosts import parse_hosts
from ranktop.launchers._spec.job import Job, apply_fix, describe_changes
from ranktop.launchers._spec.plan import Master
from ranktop.probes._devices import Device
from ranktop.probes._findings import Fix
from ranktop.probes._observations import NodeFacts


def test_the_help_names_every_launcher():
    assert tuple(BACKENDS) == LAUNCHERS


def names(text):
    return [host.name for host in parse_hosts(text)]


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("gpu[08-10],me@box", ["gpu08", "gpu09", "gpu10", "me@box"]),
        ("r[1-2]n[1,3].lab", ["r1n1.lab", "r1n3.lab", "r2n1.lab", "r2n3.lab"]),
        (" a, b,, c ", ["a", "b", "c"]),
        ("10.0.0.[9-10],fd00::1", ["10.0.0.9", "10.0.0.10", "fd00::1"]),
    ],
)
def test_host_lists(text, expanded):
    assert names(text) == expanded


@pytest.mark.parametrize(
    "text", ["", "a,a", "-x", "a[", "a]", "a[]", "a[1-999999999]", "a;b", "a[1-300][1-300]"]
)
def test_bad_host_lists(text):
    with pytest.raises(UserError):
        parse_hosts(text)


@given(st.text("ab@-,[]019 "))
def test_any_host_list_gives_hosts_or_a_message(text):
    try:
        found = names(text)
    except UserError:
        return
    assert names(",".join(found)) == found


def plan(gpus=(2, 0), env=None, **job):
    devices = [tuple(Device(i, f"GPU-{i}abc") for i in range(count)) for count in gpus]
    facts = [NodeFacts("/py", "/p", "/spool", env or {}, gpus=own) for own in devices]
    return make_plan(
        Job(("t.py", "-x"), "/p", parse_hosts("a,b"), **job), facts, Master("m", "29"), "t-1", 1
    )


def test_ranks_follow_the_hosts_with_one_for_each_gpu():
    first, second = plan().nodes
    assert (first.ranks, second.ranks, second.launcher) == ((0, 1), (2,), None)
    (process,) = second.processes
    assert process.argv == ("/py", "t.py", "-x")
    assert [process.env[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == ["2", "0", "3"]


@pytest.mark.parametrize(
    ("visible", "indices"), [("3,1", [3, 1]), ("GPU-2a", [2]), ("0,9,1", [0]), ("", [])]
)
def test_visible_devices_are_counted_as_cuda_counts_them(visible, indices):
    node = plan((4, 4), {"CUDA_VISIBLE_DEVICES": visible}).nodes[0]
    assert ([gpu.index for gpu in node.gpus], len(node.ranks)) == (indices, len(indices) or 1)


def test_torchrun_is_told_its_place_and_its_restarts_are_noticed():
    planned = plan(launcher="torchrun", launcher_args=("--max-restarts", "2"))
    assert planned.restarts
    assert " ".join(planned.nodes[1].launcher.argv) == (
        "/py -m torch.distributed.run --nnodes=2 --nproc_per_node=1 --node_rank=1 "
        "--master_addr=m --master_port=29 --max-restarts 2 /spool/code/ranktop_keeper.py"
    )


def test_a_fix_makes_a_new_job_and_its_difference_is_shown():
    job = Job(("t.py",), "/p", parse_hosts("a,b"), env={"IF": "x", "OLD": "1", "API_KEY": "s3"})
    env = {"a": {"IF": "e 0"}, "b": {"IF": "e1"}, "*": {"OLD": None, "API_KEY": "s4"}}
    fixed = apply_fix(job, Fix("f", "", "fix", "", True, env=env, nproc_per_node=2))
    assert describe_changes(job, fixed) == [
        "ranks per node: default → 2",
        "a: IF='e 0' (was x)",
        "a, b: unset OLD (was 1)",
        "a, b: API_KEY='***' (was '***')",
        "b: IF=e1 (was x)",
    ]
    assert job.env["IF"] == "x"
