"""The checks on real hosts: alone, and before a launch."""

import json
import shlex
import sys
from contextlib import contextmanager

import pytest

from tests.cluster.needs import program, until

# It stands in for a torch job where only what the script says matters.
NCCL_JOB = """
    from types import SimpleNamespace
    distributed = SimpleNamespace(init_process_group=print)
    distributed.init_process_group("nccl")
"""


def cells(result, name):
    return {e["host"]: e for e in result.events("check") if e["name"] == name}


def test_healthy_hosts_show_no_fault_and_keep_nothing(user, cluster):
    before = {host: cluster.spools(host) for host in ("n1", "n2")}
    result = user("check -H n1,n2 train.py")
    assert result.status == 0, result
    assert result.out.endswith("2 nodes checked: no fault found\n")
    assert max(map(len, result.out.splitlines())) <= 80
    assert {host: cluster.spools(host) for host in before} == before
    assert not user.home.exists()


def test_story_d_check_names_the_interface_that_works(user, story_d):
    result = user("check -H n1,n2 --json")
    cause = result.findings[0]
    assert (result.status, cause["kind"]) == (1, "wrong-interface"), result
    assert "172.17.0.2 (ctr0)" in cause["summary"]
    both = {"GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "=eth0"}
    assert cause["fixes"][0]["env"] == {"n1": both, "n2": both}
    fixed = user("check -H n1,n2 --json", *(f"-e{name}={value}" for name, value in both.items()))
    assert (fixed.status, fixed.findings) == (0, []), fixed


@pytest.mark.slow
def test_story_d_is_blocked_and_its_fix_trains(user, story_d):
    held = user("run -H n1,n2 train.py --steps 2")
    assert held.status == 1, held
    assert "Use the interface eth0" in held.out
    assert "--no-check" in held.out
    assert not user("status --json").events("rank")
    again = user("retry --json --auto-fix 1")
    assert [end.get("held_back") for end in again.events("end")] == [True, None], again
    assert (again.status, again.lines(1)[-1]) == (0, "training finished")


@pytest.mark.slow
def test_story_d_unchecked_fails_live_and_trains_with_no_help(user, story_d):
    result = user("run -H n1,n2 --json --no-check --auto-fix 2 train.py --steps 2")
    failed, fixed = result.events("end")
    assert (failed["cause"]["kind"], len(result.events("plan"))) == ("wrong-interface", 2), result
    assert (result.status, fixed["state"]) == (0, "succeeded")
    assert result.lines(1)[-1] == "training finished"


@pytest.mark.slow
def test_story_d_the_canary_proves_the_checks_fix(user, story_d):
    user.env["RANKTOP_CANARY_ROUNDS"] = "2"
    result = user("check -H n1,n2 --json --canary")
    fix = result.findings[0]["fixes"][0]
    assert (result.status, fix["proven"]) == (1, True), result
    assert fix["env"]["n2"]["GLOO_SOCKET_IFNAME"] == "eth0"


def test_story_d_with_no_reachable_interface_says_host_network(user, isolated):
    with isolated.bridged_containers() as way_in:
        for master in ("", "--master-addr 10.77.0.1 --master-port 29500"):
            result = user(f"check -H n1,n2 --json {master} --exec-prefix", way_in)
            assert result.status == 1, result
            for finding in result.findings:
                assert "--network=host" in finding["fixes"][0]["instructions"], finding
        assert result.findings[0]["kind"] == "wrong-interface"


@pytest.mark.slow
def test_a_hang_that_a_warning_explains_has_the_warnings_fix(user, story_d):
    """The script is run by another, so the check can't be sure of it. gloo's calls go nowhere."""
    user.write("job.py", "import runpy  # distributed\nrunpy.run_path('train.py')")
    for host in ("n1", "n2"):
        story_d.sh("ip route add 172.17.0.0/24 via 10.77.0.254", host)
    try:
        result = user("run -H n1,n2 --json --stall-after 3 --on-stall stop --grace 1 job.py")
    finally:
        for host in ("n1", "n2"):
            story_d.sh("ip route del 172.17.0.0/24", host)
    assert result.events("finding")[0]["severity"] == "warning"
    cause = result.end["cause"]
    assert (cause["kind"], cause["fixes"][0]["id"]) == ("wrong-interface", "set-interface"), cause


def test_an_interface_that_is_not_there_blocks_a_job_that_needs_it(user):
    result = user("run -H n1,n2 --json -e GLOO_SOCKET_IFNAME=eth7 train.py")
    assert (result.status, result.end.get("held_back"), result.events("rank")) == (1, True, [])
    assert result.end["cause"]["fixes"][0]["id"] == "set-interface"


def test_a_job_that_uses_no_network_is_neither_blocked_nor_warned(user, story_d):
    user.write("job.py", "print('done')")
    result = user("run -H n1,n2 --json job.py")
    assert (result.status, result.events("finding")) == (0, []), result


def test_a_warning_that_explains_the_failure_becomes_its_cause(user, story_d):
    user.write(
        "job.py",
        """
        import os  # Stands in for torch.distributed on NCCL.
        if os.environ.get("NCCL_SOCKET_IFNAME") != "=eth0":
            raise RuntimeError("NCCL error in: NCCLUtils.cpp:77, unhandled system error")
    """,
    )
    result = user("run -H n1,n2 --json job.py")
    assert result.events("plan")
    cause = result.end["cause"]
    assert (cause["kind"], cause["summary"][:7]) == ("wrong-interface", "NCCL on"), cause
    assert user("retry --fix", cause["fixes"][0]["id"]).status == 0


def test_too_few_gpus_hold_back_only_a_job_that_is_sure_to_use_nccl(user):
    user.write("job.py", NCCL_JOB)
    held = user("run -H g1 -n 3 --json job.py")
    assert (held.status, held.end["cause"]["kind"]) == (1, "duplicate-device"), held
    assert not held.events("rank")
    assert len(user("retry --json --fix fewer-ranks").states) == 2
    assert user("run -H g1 -n 3 --no-check job.py").status == 0


def test_each_bad_node_is_named_beside_the_good_ones(user, isolated):
    user.write("other/train.py", "print('older')")
    user.write(
        "ranktop.toml",
        """
        [clusters.lab]
        hosts = "n1,n2,g1,g2,n9"
        node.n2.cwd = "other"
        node.g1.python = "/no/python"
        """,
    )
    user("trust")
    result = user("check -c lab --json train.py")
    assert result.status == 1, result
    faulty = {(e["host"], e["name"]) for e in result.events("check") if e["odd"]}
    assert faulty >= {("n9", "login"), ("g1", "python"), ("n2", "script")}, result
    assert cells(result, "gloo-address")["g2"]["state"] == "ok"


@pytest.mark.slow
@pytest.mark.waits
def test_a_dead_node_is_named_and_the_others_are_shown(user, isolated):
    with isolated.cut("n2"):
        result = user("check -H n1,n2,g1 --json")
    assert (result.findings[0]["kind"], result.findings[0]["hosts"]) == ("ssh-failure", ["n2"])
    assert set(cells(result, "disk")) == {"n1", "g1"}


def test_limits_and_a_small_shm_are_warnings(user, isolated):
    small = "unshare -m sh -c 'mount -t tmpfs -o size=64m none /dev/shm; exec \"$@\"' -"
    result = user("check -H n1 --json --setup 'ulimit -n 256' --exec-prefix", small)
    assert result.status == 0, result
    assert {f["id"] for f in result.findings} == {"check-shm", "check-open-files"}


@pytest.mark.parametrize("named", ["", "--launcher-program mpirun.mpich"])
def test_mpirun_is_blocked_where_it_could_not_log_in(user, isolated, named):
    program("mpirun", "openmpi-bin")
    program("mpirun.mpich", "mpich")
    keyless = f"mount -t tmpfs none {isolated.home}/.ssh"
    with isolated.another_sshd("n1", 2201, f"AuthorizedKeysFile {user.project}/key", keyless):
        user.write("key", isolated.key.with_suffix(".pub").read_text())
        user.write(
            "config",
            f"Host n1\n Port 2201\n HostKeyAlias 10.77.0.1\n{isolated.ssh_config.read_text()}",
        )
        result = user(f"run -F config -H n1,n2 --launcher mpirun {named} --json true")
    assert (result.status, result.events("plan")) == (1, []), result
    assert result.end["cause"]["summary"].startswith("mpirun on n1 can't log in to n2")


@contextmanager
def orphan(cluster, variables, code="import time; time.sleep(300)"):
    """Yields whether it still runs."""
    line = f"{variables} setsid {sys.executable} -c {shlex.quote(code)} old.py"
    pid = int(cluster.sh(f"{line} </dev/null >/dev/null 2>&1 & echo $!", "n1"))
    until(lambda: "python" in cluster.sh(f"cat /proc/{pid}/comm", "n1"))
    try:
        yield lambda: bool(cluster.sh(f"cat /proc/{pid}/cmdline 2>/dev/null || :", "n1"))
    finally:
        cluster.sh(f"kill {pid} 2>/dev/null || :", "n1")


def test_leftover_ranks_are_cleared_after_asking_and_nothing_else_is(user, isolated):
    user.start("-H n1 count.py")
    user.await_log(0, "line")
    for process in (*user.processes("_agent"), *user.processes("_keeper")):
        process.kill()  # Its rank is now an orphan too, but of a run that lives.
    with orphan(isolated, "RANK=1 WORLD_SIZE=2") as rank_runs, orphan(isolated, "") as other_runs:
        (finding,) = user("check -H n1 --json").findings
        assert [item["text"].split()[-1] for item in finding["evidence"]] == ["old.py"]
        for answer in ("n", "y"):
            assert rank_runs()
            terminal = user.terminal("check -H n1", height=50)
            terminal.expect("[y/N]")
            terminal.type(answer)
            terminal.expect("exit status 0")
        assert "no fault found" in terminal.text()
        assert (rank_runs(), other_runs()) == (False, True)
    launcher = "import os; os.popen('RANK=1 cat', 'w').write(os.read(os.pipe()[0], 1))"
    with (
        orphan(isolated, "LOCAL_RANK=0 TORCHELASTIC_RUN_ID=none") as rank_runs,
        orphan(isolated, "RANK=0") as by_hand_runs,
        orphan(isolated, "PMI_RANK=0", launcher) as launcher_runs,
    ):
        (finding,) = user("check -H n1 --clear --json").findings
        assert finding["summary"].startswith("1 rank of yours")
        assert (rank_runs(), by_hand_runs(), launcher_runs()) == (False, True, True)
    assert user.processes("count.py")


def test_a_retry_waits_for_the_last_attempts_gpu_memory(user, cluster):
    assert user("run -H g1 --no-check false").status == 1
    hold = cluster.folder / "g1-holds" / "lingering"
    hold.write_text(f"0 1 {30 << 30} 0 0")  # No process has pid 0.
    try:
        retry = user.spawn("retry --json")
        events = map(json.loads, retry.stdout)
        waiting = next(event for event in events if event["type"] in ("drain", "plan"))
        assert (waiting["type"], waiting["host"], waiting["gpus"]) == ("drain", "g1", [1])
    finally:
        hold.unlink()
    after = [event.get("state") for event in events if event["type"] in ("drain", "plan")]
    assert (after, user.finish(retry).status) == (["released", None], 1)


def test_check_in_a_slurm_allocation(user, slurm):
    assert "inside `salloc`" in user("check -N 2").err
    slurm("salloc --no-shell -N 2 2>&1")
    user.env |= {"SLURM_JOB_ID": slurm.jobs()[0], "SLURM_JOB_NODELIST": "n[1-2]"}
    result = user("check --json")
    assert (result.status, set(cells(result, "gloo-address"))) == (0, {"n1", "n2"}), result
