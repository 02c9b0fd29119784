"""`ranktop pull`, from hosts that each have a folder of their own."""

import json
import os
import sys
import time
from contextlib import suppress

import psutil
import pytest

from ranktop.launchers._store.folder import RunFolder
from ranktop.launchers._sync.pull_source import places_of
from tests.cluster.needs import until

WRITES = """
    import os, shutil
    from pathlib import Path
    rank = os.environ["RANK"]
    Path("out/deep").mkdir(parents=True)
    Path("out/same.txt").write_text("alike")
    Path("out/deep/log.txt").write_text(f"rank {rank}")
    Path(f"out/only {rank}\\n\\x1b[2J").write_text(rank)
    Path(os.fsdecode(b"out/\\xff")).write_text("no UTF-8")
    shutil.copy2("old.bin", "out/copy.bin")
    if rank == "0":
        Path("clash").write_text("a file")
    else:
        Path("clash").mkdir()
        Path("clash/inner").write_text("in a folder")
    os.symlink("/etc/passwd", "out/link")
    os.mkfifo("out/pipe")
    Path(".envrc").write_text("true")
"""


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if not p.is_dir()}


@pytest.fixture
def folders(user, tmp_path):
    """Those of n1 and n2, which hold a file from before the run."""
    own = {host: tmp_path / host for host in ("n1", "n2")}
    for folder in own.values():
        folder.mkdir()
        (folder / "old.bin").write_text("old")
    tables = (f'[defaults.node.{host}]\ncwd = "{folder}"\n' for host, folder in own.items())
    user.write("ranktop.toml", "".join(tables))
    return own


def test_what_a_run_wrote_comes_back_and_replaces_nothing_unasked(user, folders, tmp_path):
    ran = user("run -H n1,n2", user.write("job.py", WRITES))
    # A node's clock is known only to within its answer's delay, and ticks in hundredths.
    places = places_of(RunFolder(user.home / "runs/job-1"))
    until(lambda: time.time() > max(place.times[0][1] for place in places) + 0.02)
    (folders["n1"] / "of-the-next-run").write_text("later")
    here = tmp_path / "here"
    (here / "out").mkdir(parents=True)
    (here / "out/same.txt").write_text("yours")
    first = user(f"pull --to {here}")
    expected = {
        "out/same.txt": "yours",
        "out/deep/log.txt": "rank 0",
        "from-n2/out/deep/log.txt": "rank 1",
        "out/only 0\n\x1b[2J": "0",
        "out/only 1\n\x1b[2J": "1",
        os.fsdecode(b"out/\xff"): "no UTF-8",
        "out/copy.bin": "old",
        "clash": "a file",
        "from-n2/clash/inner": "in a folder",
    }
    assert (first.status, files_in(here)) == (1, expected), first
    assert "\x1b" not in first.out
    for left_out in ("differ: out/same.txt", "followed: out/link", "run: of-the-next", ": .envrc"):
        assert left_out in first.out
    second = user(f"pull job --to {here} out --overwrite --json")
    copied = [event["to"] for event in second.events("file") if event["state"] == "copied"]
    assert (second.status, copied) == (0, ["out/same.txt"])
    assert files_in(here) == expected | {"out/same.txt": "alike"}
    assert f"{folders['n1']} on n1" in ran.out and "ranktop pull job-1" in ran.out


@pytest.mark.slow
def test_a_live_run_is_pulled_in_bounded_memory_without_its_half_checkpoint(user, folders):
    script = """
        import time
        with open("big.dat", "wb") as big:
            big.truncate(256 << 20)
        half, log = open("last.pt", "wb", 0), open("train.log", "wb", 0)
        half.write(b"half")
        print("ready")
        while log.write(b"line\\n"):
            time.sleep(0.01)
    """
    user.start("-H n1", user.write("job.py", script))
    user.await_log(0, "ready")
    pulling, most = user.spawn("pull --to here"), 0
    while pulling.poll() is None:
        with suppress(psutil.Error):
            process = psutil.Process(pulling.pid)
            most = max(most, *(p.memory_info().rss for p in (process, *process.children())))
        time.sleep(0.02)
    result, here = user.finish(pulling), user.project / "here"
    assert (result.status, sorted(os.listdir(here))) == (0, ["big.dat", "train.log"]), result
    assert "being written: last.pt" in result.out
    assert (here / "big.dat").stat().st_size == 256 << 20 and 0 < most < 160 << 20
    assert set((here / "train.log").read_text().splitlines()) == {"line"}
    (here / "big.dat").unlink()


def listing(*paths):
    entries = [{"path": path, "kind": "file", "size": 4} for path in paths]
    return [{"is_last": True, "entries": entries}]


WHOLE = [{"size": 4}, {"text": "data"}, {"is_last": True}]


def test_a_broken_node_writes_nothing_outside_the_target_and_no_half_file(alone, tmp_path):
    prefix = f"{sys.executable} {alone.project}/broken_sender.py"
    assert alone("run --exec-prefix", prefix, "true").status == 0
    here, outside = tmp_path / "here", tmp_path / "outside"
    for folder in (here, outside):
        folder.mkdir()
    (outside / "mine").write_text("mine")
    (here / "folder").symlink_to(outside)
    (here / "file").symlink_to(outside / "mine")
    before = files_in(here)

    def pull(**frames):
        alone.write("frames.json", json.dumps(frames))
        return alone.spawn(f"pull --overwrite --to {here}")

    for frames, said in [
        ({"list": listing("a/../../outside/new"), "send": WHOLE}, "which was not asked for"),
        ({"list": listing(f"{outside}/new"), "send": WHOLE}, "which was not asked for"),
        ({"list": listing("a/.Git/hooks/pre-commit"), "send": WHOLE}, "which was not asked for"),
        ({"list": listing("folder/new", "file"), "send": WHOLE * 2}, "a symlink here"),
        ({"list": listing("new"), "send": [{"size": 2}, *WHOLE[1:]]}, "more of a file"),
        ({"list": listing("new"), "send": [{"size": 9}, *WHOLE[1:]]}, "less of a file"),
    ]:
        result = alone.finish(pull(**frames))
        assert result.status == 1 and said in result.err, result
        assert (files_in(here), files_in(outside)) == (before, {"mine": "mine"})
    silent = pull(list=listing("new"), send=[{"size": 9}, {"text": "data"}, None])
    until(lambda: list(here.glob(".ranktop-pull-*")))
    assert not (here / "new").exists()
    silent.terminate()
    assert (alone.finish(silent).status, files_in(here)) == (3, before)


@pytest.mark.slow
def test_the_files_of_other_slurm_jobs_in_the_folder_are_left_out(user, slurm, tmp_path):
    script = """\
        #!/bin/sh
        until [ -e ../go ]; do touch ../up$SLURM_JOB_ID; sleep 0.1; done
        mkdir -p $2 by-id/$SLURM_JOB_ID
        echo done | tee $2/last.pt by-id/$SLURM_JOB_ID/last.pt
        rm ../up$SLURM_JOB_ID
        while ls ../up* >/dev/null 2>&1; do sleep 0.1; done
    """
    user.write("job.sbatch", script)
    for name in "ab":
        assert user(f"submit --detach --name {name} job.sbatch --out-dir out/{name}").status == 0
    user.run_program("sbatch -o plain.txt job.sbatch --out-dir out/a")
    until(lambda: len(list(user.project.parent.glob("up*"))) == 3, "the three jobs")
    (user.project.parent / "go").touch()
    until(lambda: not slurm.jobs(), "the jobs' ends")
    (own,) = (job["job_id"] for job in user("jobs --all --json").events() if job["run"] == "a-1")
    result = user(f"pull a --to {tmp_path}/got")
    assert set(files_in(tmp_path / "got")) == {
        f"slurm-{own}.out", "out/a/last.pt", f"by-id/{own}/last.pt"
    }  # fmt: skip
    assert "other Slurm jobs wrote them" in result.out and result.status == 0
    assert user(f"pull a out/b/last.pt --to {tmp_path}/named").status == 0
    assert set(files_in(tmp_path / "named")) == {"out/b/last.pt"}
