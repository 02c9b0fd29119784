"""Checkpoints that only another program destroys: they are found, and copied in time."""

import errno
import os
import signal
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from ranktop.launchers._retry import earlier
from ranktop.probes._node.checkpoints import aside, held, holder, search, starts
from ranktop.probes._node.checkpoints.clients.during_setup import SetupGuard
from ranktop.probes._node.checkpoints.period import Period
from ranktop.probes._node.checkpoints.written import WrittenFolders
from ranktop.probes._node.common.spool import CLAIMS, OWNER, STOP, Spool, log_name
from tests.probes.node.test_checkpoint_guard import Retry

PERIOD = {"run": "run", "attempt": 2, "since": 0, "until": 1e11, "ran": []}


@pytest.fixture
def spool(tmp_path):
    (tmp_path / "spool" / CLAIMS).mkdir(parents=True)
    (tmp_path / "spool/events").touch()
    return Spool(str(tmp_path / "spool"))


def test_one_that_a_rank_was_seen_to_write_is_held_whatever_the_search_finds(
    tmp_path, spool, monkeypatch
):
    written, paths = WrittenFolders(spool), [tmp_path / f"out{n}x/best.pt" for n in range(40)]
    for path in paths:
        path.parent.mkdir()
        with open(draft := f"{path}.tmp", "w") as file:
            file.write("1")
            written.note([(f"/proc/self/fd/{file.fileno()}", draft)])
        os.rename(draft, path)
    os.link(spool.path("events"), tmp_path / "node-0.events")
    events = earlier._written(SimpleNamespace(path=tmp_path), "*")
    seen = [event.file for event in events if event.file]
    assert seen == starts._written(spool, "file")[::-1]
    monkeypatch.setattr(search, "_SECONDS", 0)
    monkeypatch.setattr(search, "_MOST_FILES", 3)
    found, _ = search.checkpoints(Period(PERIOD), [], [], seen)
    assert {each.path for each in found} == set(map(str, paths))


@pytest.fixture
def holding(tmp_path, spool, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PWD", str(tmp_path))
    request = {"spool": spool.root, "owner": "me", "hook": True, "words": [], "variables": {}}
    holding = holder.Holder(
        {**request, "earlier": {**PERIOD, "folders": [], "has_neighbours": False}}
    )
    before = signal.signal(signal.SIGIO, signal.SIG_IGN)
    yield holding
    for file in holding._files:
        file.drop(for_all_nodes=False)
    signal.signal(signal.SIGIO, before)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_without_a_lease_it_is_copied_before_the_job_starts(tmp_path, holding, monkeypatch):
    (tmp_path / "best.pt").write_text("1")
    monkeypatch.setattr(held.Held, "lease", lambda _: False)
    for limit in ("_ALWAYS_COPIED", "_COPIED_AT_ONCE"):
        monkeypatch.setattr(holder, limit, 0)
    copies = []
    monkeypatch.setattr(holding._is_ready, "set", lambda: copies.extend(tmp_path.rglob("*.copy")))
    holding._secure()
    assert len(copies) == 1


@pytest.mark.parametrize("full", [errno.ENOSPC, errno.EDQUOT])
def test_without_room_beside_it_the_copy_goes_to_the_nodes_disk(
    tmp_path, holding, monkeypatch, full
):
    def copy(path, info, target, *more, real=aside.copy):
        if not target.startswith(f"{disk}/") and list(tmp_path.glob(".ranktop-kept/*/*/*.copy")):
            raise OSError(full, "no room")
        real(path, info, target, *more)

    disk = tmp_path / "disk"
    (tmp_path / "a.pt").write_text("1"), (tmp_path / "b.pt").write_text("2")
    monkeypatch.setattr(aside, "copy", copy)
    monkeypatch.setattr(aside, "on_nodes_disk", lambda *inner: [str(disk.joinpath(*inner))])
    disk.mkdir()
    monkeypatch.setattr(aside, "_make_folder", lambda path: os.makedirs(path, exist_ok=True))
    monkeypatch.setattr(held.Held, "lease", lambda _: False)
    for limit in ("_ALWAYS_COPIED", "_COPIED_AT_ONCE"):
        monkeypatch.setattr(holder, limit, 0)
    holding._secure()
    assert sorted(path.read_text() for path in tmp_path.rglob("*.copy")) == ["1", "2"]
    # The end of a quota can't be foreseen, so the job gets back all that the copies took of it.
    assert len(list(disk.rglob("*.copy"))) == (2 if full == errno.EDQUOT else 1)


@pytest.mark.parametrize("end", [f"{CLAIMS}/copied-0", STOP])
def test_a_rank_waits_for_a_long_copy_unless_the_job_is_stopped(spool, end):
    for note in ("held-0", "copying-0"):
        spool.note(f"{CLAIMS}/{note}", [0, 1])
    spec = {"restarts": 0, "earlier": PERIOD}
    rank = threading.Thread(target=starts.before_rank, args=(spool, spec, 0), daemon=True)
    rank.start()
    rank.join(0.3)
    assert rank.is_alive()
    spool.note(end, True)
    rank.join(100)
    assert not rank.is_alive()
    assert starts.is_stopped_before_the_copies(spool) == (end == STOP)


@pytest.mark.parametrize(
    "line",
    [
        "echo new >out/best.pt",
        "cd out; echo new 2>/dev/null > best.pt",
        "echo new | dd of=out/best.pt status=none",
        "echo new | tee out/best.pt >/dev/null",
        "truncate -s 0 out/best.pt",
    ],
)
def test_one_that_a_ranks_command_names_needs_no_holder(tmp_path, line):
    retry = Retry(tmp_path)
    retry.earlier("out/best.pt", "other.pt")
    retry.do(f"os.system({line!r}); os.system('dd if=other.pt status=none | cat >log <other.pt')")
    assert retry.kept() == ["out/best.pt"] != [(retry.cwd / "out/best.pt").read_text()]


def test_a_rank_waits_as_long_as_the_copies_advance_and_says_so(spool, monkeypatch):
    clock = iter(range(0, 10**6, 50))

    def advance(_):
        spool.renew_note(f"{CLAIMS}/copying-0", [min(len(naps), 20) << 30, 40 << 30])
        naps.append(None)

    naps = []
    monkeypatch.setattr(starts, "now", lambda: next(clock))
    monkeypatch.setattr(starts, "time", SimpleNamespace(sleep=advance))
    spool.note(f"{CLAIMS}/held-0", True), advance(0)
    starts.before_rank(spool, {"restarts": 0, "earlier": PERIOD}, 0)
    assert "20.0 of 40.0 GiB" in Path(spool.path(log_name(0))).read_text()


def test_a_writer_is_held_back_for_longer_than_a_lease_lasts(tmp_path, holding, monkeypatch):
    (best := tmp_path / "best.pt").write_text("old")
    monkeypatch.setattr(holder, "_ALWAYS_COPIED", 0)
    monkeypatch.setattr(holder, "_lease_time", lambda: 0.1)
    holding._secure()
    (file,) = holding._files
    if not file.is_leased:
        pytest.skip("this file system has no leases")
    writer = subprocess.Popen(["sh", "-c", "echo new >best.pt"], env={OWNER: "me"})
    make_copy, renewed = file.make_copy, threading.Event()

    def slow_copy():
        until(lambda: file.is_leased and not file.has_writer_waiting())  # A new lease has begun.
        renewed.set()
        make_copy()

    monkeypatch.setattr(file, "make_copy", slow_copy)
    until(lambda: any(held.waiting_writers(file)))
    holding._copy_for_writer(file)
    assert writer.wait(100) == 0 and renewed.is_set()
    assert (Path(file.copy).read_text(), best.read_text()) == ("old", "new\n")


def test_a_search_that_was_cut_short_goes_on_beside_the_job(tmp_path, holding, monkeypatch):
    (tmp_path / "a/b").mkdir(parents=True)
    (best := tmp_path / "a/b/best.pt").write_text("old")
    monkeypatch.setattr(search, "_MOST_ENTRIES", 1)
    at_start = []
    monkeypatch.setattr(holding._is_ready, "set", lambda: at_start.extend(holding._files))
    holding._secure()
    best.unlink()
    holding._finish()
    assert not at_start
    assert (tmp_path / ".ranktop-kept/run/before-attempt-2/a/b/best.pt").read_text() == "old"


def test_setup_waits_until_the_copies_are_made(tmp_path, monkeypatch):
    (tmp_path / "best.pt").write_text("1")
    slowly = (
        "; from {0} import aside, held, holder"
        "; held.Held.lease = lambda _: False; copy = aside.copy"
        "; holder._LONGEST_WAIT = 1e6; late = lambda: setattr(holder, '_LONGEST_WAIT', 0)"
        "; aside.copy = lambda *a: [late(), open('gate').read(), copy(*a)]"
        "; main()"
    )
    os.mkfifo(tmp_path / "gate")
    (tmp_path / "node").symlink_to(Path(starts.__file__).parents[1])
    main = starts._MAIN.replace("; main()", slowly).replace("sys.argv[1]", repr(str(tmp_path)))
    monkeypatch.setattr(starts, "_MAIN", main.format("node.checkpoints"))
    monkeypatch.setattr(starts, "_SAY_EVERY", 0.01)
    request = {"owner": "me", "cwd": str(tmp_path), "words": [], "variables": {}}
    request["earlier"] = {**PERIOD, "folders": []}
    process = SetupGuard(Spool(str(tmp_path / "spool")), request, time.time()).holder
    assert process.is_copying()
    (tmp_path / "gate").write_text("")
    until(lambda: not process.is_copying())
    assert list(tmp_path.rglob("*.copy"))
    assert process.finish() == []
