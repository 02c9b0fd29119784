"""A node's /tmp is filled or cleaned, and our processes there are killed or frozen."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ranktop.probes._node.common import trim, unpack
from ranktop.probes._node.common.spool import Spool
from tests.cluster.hosts import suspended
from tests.cluster.needs import oldest_python, until
from tests.scenarios.test_launchers import MPIS, mpi4py_options, options  # noqa: F401
from tests.scenarios.test_lifecycle import assert_counted_once
from tests.scenarios.test_outages import assert_all_is_well, without_other_disks
from tests.scenarios.test_slurm import WARNED
from tests.scenarios.test_slurm_signals import await_agents

pytestmark = pytest.mark.slow
TELLS_EXITS = tuple(map(int, re.findall(r"\d+", os.uname().release))) >= (6, 15)
SUCCEEDED_UNSEEN = "succeeded" if TELLS_EXITS else "unknown"
# Each `go-N` releases 3 MB, which is more than a pipe holds.
BURSTS = """
    from holding import wait_for
    print("ready")
    for burst in range(3):
        wait_for(f"go-{burst}")
        for number in range(30_000):
            print(f"{burst * 30_000 + number:099}")
        open(f"done-{burst}", "w")
    wait_for("finish")
"""


def burst(user, number):
    user.touch(f"go-{number}")
    until((user.project / f"done-{number}").exists, "the rank's output to be taken")


def numbers(user):
    lines = user("logs --rank 0").out.splitlines()[1:]
    assert {len(line) for line in lines} == {99}
    return list(map(int, lines))


def kill(user, *roles):
    doomed = [process for role in roles for process in user.processes(role)]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in doomed:
            with suppress(psutil.Error):
                act(process)


@pytest.fixture
def tmp(user, isolated):
    """A /tmp of this test's own on n1."""
    with isolated.small_disk("n1", "200m") as disk:
        user.write("ranktop.toml", f"[defaults.node.n1]\nsetup = 'export RANKTOP_SPOOL_DIR={disk}'")
        yield disk
        user.close()


@pytest.fixture
def without_holes(user, isolated):
    """The spool is on a file system that can neither punch holes nor say where they are."""
    disk = isolated.folder / "ramfs"
    disk.mkdir(exist_ok=True)
    isolated.sh(f"mount -t ramfs -o mode=700 none {disk}", "n1")
    user.write("ranktop.toml", f"[defaults.node.n1]\nsetup = 'export RANKTOP_SPOOL_DIR={disk}'")
    yield isolated.seen_from_outside(disk, "n1")
    user.close()
    isolated.sh(f"umount -l {disk}", "n1")


def test_without_holes_a_stored_log_is_freed_and_a_cut_one_has_its_gap(user, without_holes):
    user.write(
        "job.py",
        """
        from holding import wait_for
        for burst in range(2):
            for number in range(1000):
                print(f"{burst * 1000 + number:099999}")
            open(f"done-{burst}", "w")
            wait_for(f"go-{burst}")
    """,
    )
    user.start("-H n1 job.py")
    log = until(lambda: next(without_holes.glob("*/*/rank-0.log"), None))

    def is_freed(offset):
        with log.open("rb") as file:
            return log.stat().st_size > offset + 10 and b"0" not in os.pread(
                file.fileno(), 9, offset
            )

    stored = user.home / "runs/job-1/attempt-1/rank-0.log"
    until(lambda: is_freed(60_000_000) and stored.stat().st_size == 100_000_000)
    kill(user, "_runs.supervisor", "ranktop_node.link")
    user.touch("go-0")
    while not (user.project / "done-1").exists() or not is_freed(180_000_000):
        trim.enforce_cap(Spool(str(log.parent)), [log.name], cap=8 << 20)  # The real one is 2 GiB.
    log.unlink()  # A cleaner.
    until(log.exists)
    user.touch("go-1")
    result = user("attach --json")
    (gap,) = result.events("gap")
    whole = b"".join(b"%099999d\n" % number for number in range(2000))
    kept = whole[:100_000_000] + whole[100_000_000 + gap["bytes"] :]
    assert (result.status, stored.read_bytes() == kept) == (0, True)


def test_another_version_reaches_a_spool_on_a_full_disk(isolated, tmp_path, monkeypatch):
    with isolated.small_disk("n1", "1m") as disk:
        disk = isolated.seen_from_outside(disk, "n1")
        monkeypatch.setenv("RANKTOP_SPOOL_DIR", str(disk))
        monkeypatch.setattr(unpack, "BASES", (str(tmp_path),))
        spool = Path(unpack.unpack("run", "old", {"a.py": b"old"})).parent
        with suppress(OSError):
            (disk / "big").write_bytes(bytes(2 << 20))
        code = Path(unpack.unpack("run", "new", {"a.py": b"new"}))
        assert (code.parent, (code / "a.py").read_text()) == (spool, "new")
        remove = (
            f"from ranktop.probes._node.system import removal as r; r.remove(r.Spool('{spool}'))"
        )
        subprocess.run([sys.executable, "-c", remove], check=True)
        assert not spool.exists() and not list(tmp_path.glob("ranktop-*/*"))


def test_a_command_may_make_a_process_group_as_it_could_in_a_shell(user):
    user.write("job.py", "import os; os.setpgrp(); print(os.getpgrp() == os.getpid())")
    assert user("run --json -H n1 job.py").lines(0) == ["True"]


def test_a_script_that_reopens_its_output_loses_no_line(user):
    script = "for n in $(seq 400); do echo $n >/dev/stderr; echo $n >/dev/stdout; done"
    result = user("run --json -H n1 -- sh -c", script)
    assert result.lines(0) == [str(n) for n in range(1, 401) for _ in range(2)]


@pytest.mark.parametrize("has_other_disks", [True, False])
def test_a_full_tmp_costs_lines_only_if_no_other_disk_has_room(
    user, isolated, tmp, has_other_disks
):
    """Those are whole lines, and they are reported."""
    user.write("job.py", BURSTS)
    disks = "" if has_other_disks else without_other_disks(user)
    user.start(f"-H n1 --python {oldest_python()} {disks} job.py")
    burst(user, 0)
    user.await_log(0, "029999\n")
    filler = f"while [ ! -e {user.project}/done-1 ]; do cat /dev/zero >>{tmp}/big 2>&-; done; :"
    isolated.sh(
        f"cat /dev/zero >{tmp}/big 2>&- || touch {user.project}/go-1; set +e; {filler}", "n1"
    )
    isolated.sh(f"rm {tmp}/big", "n1")
    burst(user, 2)
    user.touch("finish")
    result, kept = user("attach --json"), numbers(user)
    lost = sum(gap["bytes"] for gap in result.events("gap"))
    assert (result.status, len(kept) * 100 + lost, not lost) == (0, 9_000_000, has_other_disks)
    assert kept == sorted(set(kept)) and {*range(30_000), *range(60_000, 90_000)} <= set(kept)


def test_a_disk_that_fills_up_just_before_the_start_fails_the_launch(user, isolated, tmp):
    """mpirun is asked for its version after the spool has been made."""
    fill = f"cat /dev/zero >>{tmp}/big 2>&-"
    user.write("mpirun", f"#!/bin/sh\n{fill}\necho Open MPI\n").chmod(0o700)
    result = user(f"run -H n1 --launcher mpirun --launcher-program {user.project}/mpirun true")
    said = " ".join((result.out + result.err).split())
    assert result.status and "n1" in said and f"{tmp}/ranktop-0 has no room" in said, result
    user.await_nothing_left()


def test_a_short_time_of_full_tmp_costs_nothing_and_a_stop_gets_through_it(user, isolated, tmp):
    user.start("-H n1 count.py")
    user.await_log(0, "line 5")
    isolated.sh(f"cat /dev/zero >{tmp}/big 2>&- || sleep 1; rm {tmp}/big", "n1")
    user.await_log(0, "line 200")
    assert user("logs --rank 0").out.splitlines()[:200] == [f"line {n}" for n in range(200)]
    isolated.sh(f"cat /dev/zero >{tmp}/big 2>&- || :", "n1")
    assert user("stop").out == "count-1 stopped\n"
    user.await_nothing_left()


@pytest.mark.parametrize(
    "cleaner", ["rm -rf {}/*", "find {} -type f ! -name '*.log' -delete"], ids=["all", "old"]
)
@pytest.mark.parametrize("gone", [(), ("_runs.supervisor", "ranktop_node.link", "ranktop_agent")])
def test_a_cleaned_tmp_costs_nothing(user, isolated, tmp, cleaner, gone):
    user.start("-H n1 -n 2 count.py")
    user.await_log(1, "line 50")
    kill(user, *gone)
    for _ in range(2):
        isolated.sh(f"{cleaner.format(tmp)} 2>&- || :", "n1")
        spool = isolated.seen_from_outside(tmp, "n1")
        until(lambda: len([*spool.glob("*/*/rank-*.log"), *spool.glob("*/*/spec.json")]) == 3)  # noqa: B023
    assert_all_is_well(user, 2, ["n1"])


def test_killed_keepers_are_replaced_so_that_the_agent_is_not_the_last(user, isolated, tmp):
    user.start("-H n1 count.py")
    user.await_log(0, "line 5")
    (first,) = user.processes("rank_keeper")
    kill(user, "_runs.supervisor", "ranktop_node.link", "rank_keeper")
    (events,) = isolated.seen_from_outside(tmp, "n1").glob("*/*/events")
    until(lambda: events.read_text().count('"pump"') > 1)
    assert set(user.processes("rank_keeper")) - {first}
    kill(user, "ranktop_agent")
    isolated.sh(f"rm -rf {tmp}/* || :", "n1")
    until(lambda: user.processes("ranktop_agent") and events.exists())
    user.touch("finish")
    assert_counted_once(user("attach --json"), 1)


def test_a_rank_that_ends_between_two_agents_has_its_exit_status(user, isolated, tmp):
    user.start("-H n1 count.py")
    user.await_log(0, "line 5")
    kill(user, "_runs.supervisor", "ranktop_node.link", "rank_keeper")
    (events,) = isolated.seen_from_outside(tmp, "n1").glob("*/*/events")
    until(lambda: events.read_text().count('"pump"') > 1)
    with suspended(user.processes("rank_keeper")):  # Or it would start the next agent.
        kill(user, "ranktop_agent")
        user.touch("finish")
        until(lambda: not user.processes("count.py"))
    until(lambda: not user.processes("rank_keeper"))
    assert user("attach --json").end["state"] == SUCCEEDED_UNSEEN


OURS = ("_runs.supervisor", "ranktop_node.link", "ranktop_agent", "rank_keeper")


def grows(log):
    until(log.exists)
    size = log.stat().st_size
    until(lambda: log.stat().st_size > size + 100)


def start_counting(user, isolated, tmp, more=""):
    """Returns rank 0's log on the node, once the hook has loaded what restores a spool."""
    user.start(f"-H n1 {more} count.py")
    user.await_log(0, "line 50")
    (log,) = isolated.seen_from_outside(tmp, "n1").glob("*/*/rank-0.log")
    beats = set()
    if "--no-hook" not in more:
        beat = until(lambda: next(log.parent.glob("heartbeats/*[0-9]"), None))
        until(lambda: beats.add(beat.stat().st_mtime_ns) or len(beats) > 4)
    return log


def test_unsent_lines_outlive_two_cleaners_and_all_our_processes_but_the_link(user, isolated, tmp):
    """The rank is paused, which its keeper's death must not harm either."""
    log = start_counting(user, isolated, tmp)
    (rank,) = user.processes("count.py")
    pipe = Path(f"/proc/{rank.pid}/fd/1")
    with suspended(user.processes("ranktop_node.link")), suspended([rank]):
        isolated.sh(f"rm -rf {tmp}/* || :", "n1")  # The hook can't follow the restored log now.
        until(log.exists)
        pipe.write_text("\nin between\n")
        until(lambda: "in between" in log.read_text())
        kill(user, "ranktop_agent", "rank_keeper")
        isolated.sh(f"rm -rf {tmp}/*", "n1")
    grows(log)
    user.touch("finish")
    result = user("attach --json")
    *lines, last = filter(None, result.lines(0))
    assert "in between" in lines and not result.events("gap")
    lines.remove("in between")
    assert (lines, last) == ([f"line {n}" for n in range(len(lines))], f"counted {len(lines)}")


def test_without_the_hook_the_lines_that_nobody_held_are_a_gap_of_their_size(user, isolated, tmp):
    log = start_counting(user, isolated, tmp, "--no-hook")
    with suspended(user.processes("ranktop_node.link")):
        grows(log)
        kill(user, "ranktop_agent", "rank_keeper")
        isolated.sh(f"rm -rf {tmp}/*", "n1")
    grows(log)
    user.touch("finish")
    result = user("attach --json")
    (gap,), counted = result.events("gap"), int(result.lines(0)[-1].split()[1])
    written = sum(len(f"line {n}\n") for n in range(counted)) + len(f"counted {counted}\n")
    stored = (user.home / "runs/count-1/attempt-1/rank-0.log").stat().st_size
    assert stored + gap["bytes"] == written


@pytest.mark.parametrize("rank_0", ["runs", "ends", "is paused"])
def test_a_spool_that_only_a_hook_holds_is_restored(user, isolated, tmp, rank_0):
    """With the log of a rank that has ended unwatched."""
    early = "import os, holding\nif os.environ['RANK'] == '1':\n"
    early += "    holding.wait_for('go'); print('line 0\\ncounted 1'); raise SystemExit\n"
    user.write("count.py", early + (user.project / "count.py").read_text())
    log = start_counting(user, isolated, tmp, "-n 2")
    kill(user, *OURS[:2])
    user.touch("go")
    until(lambda: '"exited"' in log.with_name("events").read_text())
    kill(user, *OURS[2:])
    with suspended(user.processes("count.py") if rank_0 == "is paused" else []):
        isolated.sh(f"rm -rf {tmp}/* || :", "n1")
        if rank_0 == "ends":
            user.touch("finish")
            until(lambda: not user.processes("count.py"))
        else:
            if rank_0 == "runs":
                grows(log)  # With no connection.
            user.await_status(lambda _: user.processes("rank_keeper"))
    user.touch("finish")
    result = user("attach --json")
    assert_counted_once(result, 2)
    assert not result.events("gap") and result.states[1] == "succeeded"


def test_the_log_of_an_ended_rank_that_nobody_held_is_a_gap(user, isolated, tmp):
    user.write("job.py", "import holding; print('ready'); holding.wait_for('go'); print('x' * 99)")
    user.start("-H n1 job.py")
    user.await_log(0, "ready")
    kill(user, *OURS[:2])
    user.touch("go")
    done = until(lambda: next(isolated.seen_from_outside(tmp, "n1").glob("*/*/done"), None))
    kill(user, *OURS[2:])
    done.with_name("rank-0.log").unlink()
    assert [gap["bytes"] for gap in user("attach --json").events("gap")] == [100]


def test_a_job_that_ended_unwatched_is_collected_although_tmp_was_cleaned(user, isolated, tmp):
    user.start("-H n1 count.py")
    user.await_log(0, "line 50")
    kill(user, "_runs.supervisor")
    user.touch("finish")
    spool = isolated.seen_from_outside(tmp, "n1")
    until(lambda: list(spool.glob("*/*/done")))
    with suspended(user.processes("ranktop_agent")):  # So that the new link comes first.
        isolated.sh(f"rm -rf {tmp}/*", "n1")
        assert_all_is_well(user, 1, ["n1"])


@pytest.mark.waits
def test_ranks_run_on_and_can_be_stopped_with_neither_a_spool_nor_a_process_of_ours(
    user, isolated, tmp
):
    user.start("-H n1 --no-hook count.py")
    user.await_log(0, "line 5")
    kill(user, *OURS)
    isolated.sh(f"rm -rf {tmp}/*", "n1")
    until(lambda: "the ranks run on" in user("status").out)
    assert user.processes("count.py")
    assert user("stop").status == 0
    user.await_nothing_left()


def test_a_job_is_ended_if_another_user_takes_its_spools_name(user, isolated, tmp):
    user.start("-H n1 count.py")
    user.await_log(0, "line 5")
    isolated.sh(f"cd {tmp}; install -d -o nobody new; mv ranktop-0 old; mv new ranktop-0", "n1")
    until(lambda: not user.processes("count.py"))


@pytest.mark.parametrize("python", ["python3", "oldest"])
def test_no_rank_blocks_and_no_line_is_lost_whichever_of_our_processes_fail(user, python):
    """With no connection: the node mends itself."""
    user.write("job.py", BURSTS)
    user.start(f"-H n1 --python {oldest_python() if python == 'oldest' else python} job.py")
    user.await_log(0, "ready")
    kill(user, "_runs.supervisor", "ranktop_node.link")
    with suspended(user.processes("rank_keeper")):
        kill(user, "ranktop_agent")
        burst(user, 0)  # By the hook.
    until(lambda: user.processes("ranktop_agent"), "the keeper to start an agent")
    with suspended(user.processes("rank_keeper")):
        burst(user, 1)
    kill(user, "rank_keeper")
    burst(user, 2)
    user.touch("finish")
    until(lambda: not user.processes("job.py"))
    result = user("attach --json")
    assert numbers(user) == list(range(90_000))
    if python == "python3" and TELLS_EXITS:
        assert result.end["state"] == "succeeded"  # Although no process of ours was its parent.


def test_a_rank_that_outlives_every_process_of_ours_stores_its_last_words(user):
    user.write(
        "job.py", "import holding; print('ready'); holding.wait_for('go'); raise KeyError(7)"
    )
    user.start("-H n1 job.py")
    user.await_log(0, "ready")
    kill(user, "ranktop", "rank_keeper")
    user.touch("go")
    until(lambda: not user.processes("job.py"))
    assert user("attach --json").lines(0)[-1] == "KeyError: 7"


# No torch, so that only the launcher costs time. Rank 1 crashes if it is told to.
FLOOD = """
    import ctypes, os
    from holding import wait_for
    print("ready")
    wait_for("go")
    for number in range(30_000):
        print(f"{number:099}")
    open(f"done-{os.environ['RANK']}", "w")
    wait_for("finish")
    if os.environ["RANK"] == "1" and os.path.exists("crash"):
        ctypes.string_at(0)
    if os.path.exists("crash"):
        wait_for("never")
"""


def flood(user, line, *doomed):
    """Kills those while the job runs on two nodes, and lets it end with no connection."""
    user.write("job.py", FLOOD)
    user.start(f"{line} job.py")
    for rank in range(2):
        user.await_log(rank, "ready")
    kill(user, *doomed)
    user.touch("go")
    until(lambda: len(list(user.project.glob("done-*"))) == 2, "the ranks' output to be taken")
    user.touch("finish")
    until(lambda: len(user.processes("job.py")) <= (user.project / "crash").exists())
    return user("attach --json")


@pytest.mark.parametrize("launcher", ["direct", "torchrun", "deepspeed", *MPIS, "srun"])
def test_pkill_of_ranktop_costs_no_line_and_no_exit_status(user, options):  # noqa: F811
    result = flood(user, f"{options} -n 1 --no-hook", "ranktop")
    assert (result.status, result.states) == (0, {0: "succeeded", 1: "succeeded"}), result
    assert numbers(user) == list(range(30_000))
    user.await_nothing_left()


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed", "accelerate"])
def test_a_python_launchers_job_survives_its_keepers(user, options):  # noqa: F811
    result = flood(user, f"{options} -n 1", "rank_keeper")
    assert (result.status, result.findings) == (0, []), result
    assert numbers(user) == list(range(30_000))
    user.await_nothing_left()


def keepers(user):
    """With the task of the agent's step, which has no variable of ours."""
    token, found = json.loads(next(user.home.glob("runs/*/run.json")).read_text())["token"], []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            files = map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir())
            if process.name() == "rank_keeper" and any(token in file for file in files):
                found.append(process)
    return found


def kill_traced_keepers(user, count):
    def traced():
        statuses = (Path(f"/proc/{keeper.pid}/status").read_text() for keeper in keepers(user))
        return sum("TracerPid:\t0" not in status for status in statuses)

    until(lambda: traced() == count, "the agents to trace the keepers")
    for keeper in (doomed := keepers(user)):
        keeper.kill()
    return set(doomed)


@pytest.mark.parametrize("launcher", [*MPIS, "srun"])
def test_a_job_survives_keepers_that_are_its_launchers_children(user, options, launcher):  # noqa: F811
    """Rank 1 ends first, which must not let the launcher end rank 0 either."""
    uses_mpi = launcher in MPIS
    user.write(
        "job.py",
        f"""
        import os
        from holding import wait_for
        if {uses_mpi}:
            from mpi4py import MPI
        print("ready")
        wait_for("go")
        if {uses_mpi}:
            assert MPI.COMM_WORLD.allreduce(1) == 2
            MPI.Finalize()
        wait_for("finish" if os.environ["RANK"] == "0" else "go")
        print("trained")
    """,
    )
    user.start(f"{options} -n 1 {mpi4py_options(user, launcher) if uses_mpi else ''} job.py")
    for rank in range(2):
        user.await_log(rank, "ready")
    kill_traced_keepers(user, 2 if uses_mpi else 4)
    await_agents(user, "keeperlost")
    user.touch("go")
    user.await_status(lambda status: status.states[1] != "running")
    user.touch("finish")
    result = user("attach --json")
    assert [result.lines(rank)[-1] for rank in range(2)] == ["trained"] * 2, result
    assert (result.end["state"], result.findings) == (SUCCEEDED_UNSEEN, []), result
    user.await_nothing_left()


def test_a_job_under_slurm_survives_its_steps_task_and_still_gets_slurms_signals(user, slurm):
    user.write("job.py", WARNED)
    user.start("-N 1 job.py")
    user.await_log(0, "ready")
    killed = kill_traced_keepers(user, 1)
    until(lambda: set(keepers(user)) - killed, "another step")
    slurm(f"scancel --signal=USR1 {slurm.jobs()[0]}")
    user.await_log(0, "warned")
    user.touch("finish")
    result = user("attach --json")
    assert (result.status, result.findings) == (0, []), result
    until(lambda: not slurm.jobs(), "the release")


@pytest.mark.parametrize("launcher", ["torchrun"])
def test_a_crash_is_named_although_the_keepers_are_dead(user, options):  # noqa: F811
    user.touch("crash")
    result = flood(user, f"{options} -n 1", "rank_keeper")
    cause = result.end["cause"]
    assert (cause["ranks"], cause["confidence"]) == ([1], "certain"), result
    assert "crashed with SIGSEGV" in cause["summary"]
    assert numbers(user) == list(range(30_000))
    user.await_nothing_left()


def test_a_frozen_agent_is_woken_for_a_stop(user):
    user.start("-H n1,n2 count.py")
    user.await_log(1, "line 5")
    with suspended(user.processes("ranktop_agent")):
        assert user("stop").out == "count-1 stopped\n"
    user.await_nothing_left()


@pytest.mark.parametrize("what", ["runs/count-1", "."])
def test_a_deleted_run_folder_comes_back_while_its_job_runs(user, what):
    user.start("-H n1,n2 count.py")
    user.await_log(1, "line 5")
    started = user("ls --json").events()[0]["started"]
    shutil.rmtree(user.home / what, ignore_errors=True)
    until(lambda: "running" in user("ls").out)
    assert user("ls --json").events()[0]["started"] == started
    user.touch("finish")
    result = user("attach --json")
    assert_counted_once(result, 2)
    assert result.status == 0
    user.await_nothing_left()


@pytest.mark.parametrize("has_torch", [False, True])
def test_ranks_whose_run_folder_and_supervisor_are_both_gone_are_found_and_ended(user, has_torch):
    user.write("count.py", "import torch\n" * has_torch + (user.project / "count.py").read_text())
    user.start("-H n1 --name kept count.py")
    user.start("-H n1,n2 count.py")
    user.await_log(1, "line 5")
    ranks = user.processes("count.py", run="count-2")
    agents = user.processes("ranktop_agent", run="count-2")
    kill(user, "_runs.supervisor")
    shutil.rmtree(user.home / "runs/count-2")
    watched = user("watch --once --json -H n1,n2").events("job")
    assert [(job["script"], job["world_size"]) for job in watched] == [("count.py", 2)] * has_torch
    cells = [json.loads(line) for line in user("check --json -H n1,n2").out.splitlines()]
    assert [c["value"] for c in cells if c.get("name") == "leftovers"] == ["1 rank"] * 2
    user("check --clear -H n1,n2")
    until(lambda: not any(process.is_running() for process in (*ranks, *agents)))
    user.touch("finish")
    assert user("attach kept").status == 0


def test_a_cleaner_that_comes_during_a_restore_or_a_stop_costs_nothing(user, isolated, tmp):
    user.write(
        "job.py",
        """
        import signal, sys
        from holding import wait_for
        signal.signal(signal.SIGTERM, lambda *_: (print("asked"), wait_for("go"), sys.exit()))
        print("ready")
        wait_for("never")
    """,
    )
    user.start("-H n1 job.py")
    user.await_log(0, "ready")
    isolated.sh(
        f"for n in $(seq 40); do rm -rf {tmp}/* 2>&- || :; sleep 0.0$((n % 10)); done", "n1"
    )
    spool = isolated.seen_from_outside(tmp, "n1")
    until(lambda: list(spool.glob("*/*/spec.json")))
    isolated.sh(f"chmod g+rx {tmp}/ranktop-0", "n1")
    stop = user.spawn("stop")
    user.await_log(0, "asked")
    isolated.sh(f"rm -rf {tmp}/* 2>&- || :", "n1")
    user.touch("go")
    assert (user.finish(stop).status, user("attach --json").end["state"]) == (0, "stopped")


def test_a_new_run_does_not_take_the_id_of_one_that_was_deleted_while_live(alone):
    alone.start("count.py")
    with suspended(alone.processes("_runs.supervisor")):
        shutil.rmtree(alone.home / "runs")
        alone.start("count.py")
    until(lambda: [run["run"] for run in alone("ls --json").events()] == ["count-1", "count-2"])
