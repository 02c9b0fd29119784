"""Real checkpoints, on two hosts that share a folder, through retries."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.needs import until
from tests.probes.node.test_client_guard import AWS

JOB = """
    import io, os, sys, warnings
    import safetensors, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file
    warnings.simplefilter("ignore")
    attempt, rank = int(os.environ["RANKTOP_ATTEMPT"]), int(os.environ["RANK"])
    if "--resume" in sys.argv and rank == 0:  # The other node hears of it only through the group.
        with safetensors.safe_open("out/model.safetensors", "pt") as file:
            assert isinstance(file, safetensors.safe_open)
            print("resumed from", file.get_tensor("w").item())
    elif attempt == 2:  # A look at the header is no resume.
        with safetensors.safe_open("out/model.safetensors", "pt") as file:
            file.keys()
        torch.load("out/best", map_location="meta")
    dist.init_process_group("gloo")
    dist.barrier()
    state = {"w": torch.tensor([float(attempt)])}
    os.makedirs("out", exist_ok=True)
    if rank == 1:
        torch.save(state, "out/best")
        with open("out/opened.bin", "wb") as file:
            torch.save(state, file, _use_new_zipfile_serialization=False)
        torch.save(state, "out/draft")
        os.replace("out/draft", "out/renamed.pth")
    dcp.save({**state, f"own{rank}": torch.ones(1)}, checkpoint_id="out/dcp")
    if rank == 1:
        save_file(state, "out/model.safetensors")
    dist.barrier()
    os._exit(attempt == 1)
"""


@pytest.mark.slow
def test_a_restart_from_scratch_keeps_them_and_one_that_resumes_is_left_alone(user):
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import load_file

    def attempts_in(folder):
        states = [torch.load(folder / name) for name in ("best", "opened.bin", "renamed.pth")]
        states += [load_file(folder / "model.safetensors"), {"w": torch.zeros(1)}]
        with pytest.warns(UserWarning, match="single process"):
            dcp.load(states[-1], checkpoint_id=folder / "dcp")
        return {state["w"].item() for state in states}

    user.write("job.py", JOB)
    result = user("run -H n1,n2 -n 1 --plain --max-restarts 1 job.py")
    assert result.status == 0, result
    (found,) = user("status --json").findings
    assert (found["kind"], found["hosts"] != []) == ("started-from-scratch", True)
    assert "--retry-args" in found["summary"] and found["summary"] in result.out
    kept = user.project / ".ranktop-kept/job-1"
    assert attempts_in(kept / "before-attempt-2/out") == {1}
    assert attempts_in(user.project / "out") == {2}

    result = user("retry --json -- --resume")
    assert (result.lines(0), result.findings) == (["resumed from 2.0"], []), result
    assert attempts_in(user.project / "out") == {3}
    assert [path.name for path in kept.iterdir()] == ["before-attempt-2"]


def test_the_latest_one_loaded_stands_for_the_older_but_what_setup_fetched_does_not(alone):
    script = """
        import os, pickle, sys, time
        pickle.load(open("fetched.pt", "rb"))
        if "--resume" in sys.argv:
            pickle.load(open("last.pt", "rb"))
        time.sleep(0.5)
        for name in ("best.pt", "last.pt"):
            with open(name, "w") as file:
                file.write(f"I{os.environ['RANKTOP_ATTEMPT']}\\n.")
    """
    alone.write("job.py", script)
    assert alone("run --json --setup 'printf N. > fetched.pt' job.py").findings == []
    assert [found["kind"] for found in alone("retry --json").findings] == ["started-from-scratch"]
    assert alone("retry --json -- --resume").findings == []
    kept = (alone.project / ".ranktop-kept").rglob("*.pt")
    assert {path.name: path.read_text() for path in kept} == {
        "best.pt": "I1\n.",
        "last.pt": "I1\n.",
    }


# It is too large to be copied just in case, and takes no space until it is copied.
LARGE = 80 << 20


def kept_files(folder):
    """Each one's first line. Nothing else may be left, such as a link that was only held."""
    files = (path for path in (folder / ".ranktop-kept").rglob("*") if path.is_file())
    return {
        str(path).partition("/.ranktop-kept/")[2].partition("/")[2]: first_line(path)
        for path in files
        if path.name != ".gitignore"
    }


def first_line(path):
    with open(path) as file:
        return file.readline(100).strip()


@pytest.mark.slow
def test_any_program_may_destroy_one_and_it_is_kept(user):
    ways = {
        "shell": "echo 2 >$file",
        "dd": "echo 2 | dd of=$file conv=notrunc status=none",
        "find": "find . -name find.pt -delete",
        "rm": "rm $file",
        "mv": "echo 2 >new; mv new $file",
        "cp": "echo 2 >new; cp new $file",
        "python": """python3 -I -c "print(2, file=open('$file', 'w'))" """,
    }
    names = [f"{size}/{way}.pt" for way in ways for size in ("small", "large")]
    first = (
        f"mkdir small large; echo 1 | tee intact.pt {' '.join(names)}; truncate -s {LARGE} large/*"
    )
    second = "\n".join(f"file={name}; {ways[name[6:-3]]}" for name in names)
    user.write("first.sh", first)
    user.write("second.sh", second)
    user.write(
        "run.sh", "[ $RANK = 0 ] || exit 0; [ -e intact.pt ] && . ./second.sh || . ./first.sh"
    )
    assert user("run -H n1,n2 -n 1 --no-hook dash -e run.sh").status == 0
    assert not (user.project / ".ranktop-kept").exists()
    retry = user("retry --json")
    assert (retry.status, len(retry.findings) > 0) == (0, True), retry
    assert "can't tell whether this attempt has resumed" in retry.findings[-1]["summary"]
    assert kept_files(user.project) == {f"before-attempt-2/{name}": "1" for name in names}
    left = {path.name: first_line(path) for path in user.project.glob("large/*")}
    assert left == {f"{way}.pt": "2" for way in ways if way not in ("find", "rm")}
    user.await_nothing_left()


def test_one_that_takes_no_lease_is_copied_beforehand(alone):
    alone.write("run.sh", f"echo $RANKTOP_ATTEMPT >best.pt; truncate -s {LARGE} best.pt")
    assert alone("run dash run.sh").status == 0
    with open(alone.project / "best.pt", "r+"):  # Now it is like a file on NFS.
        assert alone("retry").status == 0
    assert kept_files(alone.project) == {"before-attempt-2/best.pt": "1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup", ["find . -name '*.pt' -delete", "git init -q; git clean -qfdx -e '*.sh'", ": >best.pt"]
)
def test_setup_on_any_node_may_destroy_one_and_what_was_kept(user, setup):
    user.write("run.sh", "[ $RANK = 1 ] || echo $RANKTOP_ATTEMPT >best.pt")
    only_n2 = f'[ "$(hostname)" = n1 ] || flock run.sh sh -c "{setup}"'
    assert user("run -H n1,n2 -n 1 --setup", only_n2, "dash", "run.sh").status == 0
    for attempt in (2, 3):
        retry = user("retry")
        assert (retry.status, f"before-attempt-{attempt}/best.pt" in retry.out) == (0, True), retry
    assert kept_files(user.project) == {f"before-attempt-{n + 1}/best.pt": str(n) for n in (1, 2)}


def test_those_outside_the_jobs_folder_are_found_by_a_log_or_by_the_command(user, tmp_path):
    script = """
        exec 3>>"$(dirname $PWD)/seen/log"
        echo $RANKTOP_ATTEMPT | tee "$(dirname $PWD)/seen/best.pt" >$1/best.pt
        echo saved; until [ -e go ]; do sleep 0.1; done
    """
    user.write("run.sh", script)
    for name in ("seen", "named"):
        (tmp_path / name).mkdir()
    user.start(f"-H n1 dash run.sh {tmp_path}/named")
    events = user.home / "runs/dash-1/attempt-1/node-0.events"
    until(lambda: events.exists() and "/seen" in events.read_text(), "the folder to be seen")
    user.touch("go")
    assert user("attach --plain").status == user("retry").status == 0
    kept = {f"before-attempt-2{tmp_path}/{name}/best.pt": "1" for name in ("seen", "named")}
    assert kept_files(user.project) == kept


def test_a_data_set_does_not_hide_one(tmp_path, monkeypatch):
    from ranktop.probes._node.checkpoints import search
    from ranktop.probes._node.checkpoints.period import Period

    for folder in range(30):
        (tmp_path / f"data/{folder}").mkdir(parents=True)
        for name in range(50):
            (tmp_path / f"data/{folder}/{name}.jpg").touch()
    (best := tmp_path / "runs/a/b/c/best.pt").parent.mkdir(parents=True)
    best.write_text("1")
    monkeypatch.setattr(search, "_MOST_ENTRIES", 200)
    period = Period({"run": "run", "attempt": 2, "since": 0, "until": 1e11, "ran": []})
    assert [found.path for found in search.checkpoints(period, [str(tmp_path)], [])[0]] == [
        str(best)
    ]


RESTARTED = """
    import os, pickle, sys
    start = len(os.listdir("starts"))
    open(f"starts/{start}", "w").close()
    if start == 2:
        pickle.load(open("best.pt", "rb"))
    os.system(f"printf 'I{start}\\n.' >best.pt")
    sys.exit(start < 2)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ["--launcher torchrun --launcher-arg=--max-restarts=2 job.py", "bash run.sh"]
)
def test_torchruns_own_restarts_keep_one_unless_they_resume(user, line):
    user.write("job.py", RESTARTED)
    user.write("run.sh", f"{sys.executable} -m torch.distributed.run --max-restarts 2 job.py")
    (user.project / "starts").mkdir()
    result = user(f"run -H n1 -n 1 --plain {line}")
    assert (result.status, first_line(user.project / "best.pt")) == (0, "I2"), result
    assert kept_files(user.project) == {"before-attempt-1-restart-1/best.pt": "I0"}


@pytest.mark.parametrize("ahead", [600, -600])
def test_a_file_servers_clock_may_differ_from_the_nodes(user, ahead):
    clock = """
        #include <sys/syscall.h>
        #include <time.h>
        #include <unistd.h>
        int clock_gettime(clockid_t id, struct timespec *now) {
            int status = syscall(SYS_clock_gettime, id, now);
            if (id == CLOCK_REALTIME) now->tv_sec -= AHEAD;
            return status;
        }
    """
    library = user.project / "clock.so"
    source = user.write("clock.c", clock)
    subprocess.run(["cc", "-shared", f"-DAHEAD={ahead}", "-o", library, source], check=True)
    script = """
        import os
        os.system("echo $RANKTOP_ATTEMPT >native.pt")
        for text in ("own", os.environ["RANKTOP_ATTEMPT"]):
            print(text, file=open("python.pt", "w"), flush=True)
    """
    user.write("job.py", script)
    setup = f"export LD_PRELOAD={library}"
    assert user("run -H n1 --setup", setup, "job.py").status == user("retry").status == 0
    kept = {f"before-attempt-2/{name}.pt": "1" for name in ("native", "python")}
    assert kept_files(user.project) == kept


def test_a_job_that_resumes_from_a_copy_frees_the_space_of_those_that_it_deletes(user, isolated):
    script = """
        import os, pickle, shutil, sys, time
        os.chdir(sys.argv[1])
        if os.environ["RANKTOP_ATTEMPT"] == "1":
            for step in (1, 2):
                pickle.dump(os.urandom(1 << 20), open(f"step-{step}.pt", "wb"))
            sys.exit()
        pickle.load(open(shutil.copy("step-2.pt", os.environ["PWD"] + "/local"), "rb"))
        os.system("find . -name 'step-*' -delete")
        while shutil.disk_usage(".").used > 1 << 19:
            time.sleep(0.05)
    """
    user.write("job.py", script)
    with isolated.small_disk("n1", "16m") as disk:
        assert user(f"run -H n1 job.py {disk}").status == 0
        retry = user("retry --json")
        assert (retry.status, retry.findings) == (0, []), retry
        assert os.listdir(isolated.seen_from_outside(disk, "n1")) == []


FULL = """
    import os, subprocess, sys
    best = sys.argv[1] + "/best.pt"
    if os.environ["RANKTOP_ATTEMPT"] == "1":
        with open(best, "w") as file:
            file.write("1\\n"), file.truncate({size})
    else:
        {write}
"""


@pytest.mark.parametrize(
    "write", ["open(best, 'r+').write('2')", "os.system(f'echo 2 | dd of={best} conv=notrunc')"]
)
@pytest.mark.parametrize("has_room_elsewhere", [True, False])
def test_on_a_full_disk_it_goes_to_another_or_the_write_is_refused(
    user, isolated, write, has_room_elsewhere
):
    """The file has a hole, so it can be larger than any disk."""
    user.write("job.py", FULL.format(size=LARGE if has_room_elsewhere else 1 << 50, write=write))
    with isolated.small_disk("n1", "1m") as disk:
        assert user(f"run -H n1 job.py {disk}").status == 0
        retry = user("retry")
        now = first_line(isolated.seen_from_outside(disk, "n1") / "best.pt")
    if has_room_elsewhere:
        assert (now, kept_files(user.project)) == ("2", {f"before-attempt-2{disk}/best.pt": "1"})
    else:
        assert (now, "the job was stopped from destroying it" in retry.out) == ("1", True), retry


def test_a_killed_agent_or_holder_loses_nothing(user):
    script = "rm -f old.pt; echo waits; until [ -e go ]; do sleep 0.1; done; echo 2 >best.pt"
    user.write("run.sh", f"[ -e old.pt ] || {{ echo 1 | tee old.pt >best.pt; exit; }}; {script}")
    assert user("run -H n1 dash run.sh").status == user("retry --detach").status == 0
    user.await_log(0, "waits")
    for process in (*user.processes("checkpoints.holder"), *user.processes("ranktop_agent.py")):
        process.kill()
    until(lambda: user.processes("checkpoints.holder"), "a new holder")
    user.touch("go")
    assert user("attach --plain").status == 0
    assert kept_files(user.project) == {f"before-attempt-2/{n}.pt": "1" for n in ("old", "best")}


def test_one_that_is_only_renamed_is_not_kept(alone):
    alone.write("run.sh", "[ ! -e resume.pt ] || mv resume.pt old.pt; echo 1 >last.pt")
    setup = "[ ! -e last.pt ] || mv last.pt resume.pt"
    assert alone("run --setup", setup, "dash", "run.sh").status == 0
    assert alone("retry --json").findings == []
    assert (first_line(alone.project / "old.pt"), kept_files(alone.project)) == ("1", {})


@pytest.mark.slow
@pytest.mark.parametrize("where", ["-H n1,n2 --launcher mpirun", "-N 2 --launcher srun"])
def test_ranks_that_another_node_starts_wait_until_they_are_held(user, slurm, where):
    user.write("run.sh", "echo $RANKTOP_ATTEMPT >rank-$RANK.pt")
    assert user(f"run {where} -n 1 dash run.sh").status == user("retry").status == 0
    assert kept_files(user.project) == {f"before-attempt-2/rank-{n}.pt": "1" for n in (0, 1)}


def test_what_setup_would_delete_in_a_bucket_is_kept(alone):
    client = alone.write("bin/aws", f"#!{os.path.realpath(sys.executable)} -IS\n{AWS}")
    client.chmod(0o755)
    alone.env["PATH"] = f"{client.parent}:{alone.env['PATH']}"
    alone.write(
        "run.sh", "mkdir -p ~/store/b; echo $RANKTOP_ATTEMPT >~/store/b/last.pt; echo $PATH"
    )
    setup = "aws --profile p s3 rm s3://b/last.pt; rm -f ~/store/b/last.pt"
    assert alone("run --setup", setup, "dash", "run.sh").status == 0
    retry = alone("retry --json")
    kept = Path(alone.env["HOME"], "store/b/.ranktop-kept/dash-1/before-attempt-2/last.pt")
    assert kept.read_text() == "1\n" and "/setup/" not in retry.lines(0)[0]
    assert "s3://b/.ranktop-kept" in str(retry.findings)
