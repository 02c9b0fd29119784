"""A spool and its logs go to another disk when theirs has no room."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from ranktop.probes._node.agent import standby
from ranktop.probes._node.common import output, restore, trim, unpack
from ranktop.probes._node.common.spool import Spool
from ranktop.probes._node.mirror import Mirror
from ranktop.probes._node.system import removal

MIB = 1 << 20


class Disks:
    """Three folders that say how large they are, and how much of them is free."""

    def __init__(self, folder, monkeypatch):
        self.tmp, self.var, self.shm = bases = [folder / name for name in ("tmp", "var", "shm")]
        self.free = dict.fromkeys(bases, 1024 * MIB)
        for base in bases:
            base.mkdir()
        monkeypatch.delenv(unpack.CHOSEN_BASE, raising=False)
        monkeypatch.setattr(unpack, "BASES", tuple(map(str, bases)))
        monkeypatch.setattr(os, "statvfs", self._statvfs)

    def _statvfs(self, path):
        (free,) = (n for base, n in self.free.items() if Path(path).is_relative_to(base))
        return os.statvfs_result((1, 1, 1024 * MIB, free, free, 0, 0, 0, 0, 255))

    def files(self, base):
        return [path for path in base.rglob("*") if path.is_file() and not path.is_symlink()]


@pytest.fixture
def disks(tmp_path, monkeypatch):
    return Disks(tmp_path, monkeypatch)


class Rank:
    def __init__(self):
        self.spool = Spool(os.path.dirname(unpack.unpack("run", "v", {"a.py": b""})))
        self.spool.mark("events")
        readable, self._pipe = output.new_pipe(1)
        self.pump = output.Pump(self.spool, 0, readable)
        self.log = Path(self.spool.path("rank-0.log"))

    def print(self, text):
        os.write(self._pipe, text)
        return self.pump.move()

    def keep_cap(self):
        trim.enforce_cap(self.spool, [self.log.name])

    def unsent(self):
        return list(iter(Mirror(self.spool, self.log.name, 0).read, None))


def test_a_spool_needs_room_for_more_than_the_code(disks):
    files = {"a.py": bytes(MIB)}
    disks.free[disks.tmp] = MIB // 2
    assert Path(unpack.unpack("run", "v", files)).is_relative_to(disks.var)
    assert not list(disks.tmp.glob("*/*"))
    disks.free = dict.fromkeys(disks.free, MIB // 2)
    assert Path(unpack.unpack("run", "v", files)).is_relative_to(disks.var)
    with pytest.raises(SystemExit, match=r"tmp/ranktop-\d+: No space left.*RANKTOP_SPOOL_DIR"):
        unpack.unpack("other", "v", files)


def test_unsent_output_moves_from_disk_to_disk_and_back(disks):
    rank, text = Rank(), b"x" * 50_000
    for full, place in ((disks.tmp, disks.var), (disks.var, disks.shm), (None, disks.tmp)):
        for _ in range(10):
            rank.print(text)
        disks.free |= {full: 0} if full else {disks.tmp: 1024 * MIB}
        rank.keep_cap()
        logs = [path for path in disks.files(disks.tmp.parent) if path.suffix == ".log"]
        assert logs == [rank.log.resolve()] and logs[0].is_relative_to(place)
        assert not logs[0].stat().st_mode & 0o077
    assert rank.unsent()[0].offset == 0 and rank.log.read_bytes() == text * 30


def test_logs_take_little_of_the_shared_memory_and_none_that_is_scarce(disks):
    rank = Rank()
    rank.print(b"first\n")
    disks.free = {disks.tmp: 0, disks.var: 0, disks.shm: 400 * MIB}
    rank.keep_cap()
    assert not disks.files(disks.shm)
    disks.free[disks.shm] = 1024 * MIB
    rank.keep_cap()
    assert rank.print(b"second\n") and disks.files(disks.shm)
    disks.free[disks.shm] = 400 * MIB
    assert not rank.print(b"third\n")
    disks.free[disks.shm] = 1024 * MIB
    with rank.log.open("ab") as log:
        log.write(b"x" * 100 * MIB)
    rank.keep_cap()
    assert rank.log.stat().st_blocks * 512 <= 65 * MIB
    removal.remove(rank.spool)
    assert not disks.files(disks.tmp.parent)


@pytest.mark.parametrize("cleaned", ["tmp", "var"])
def test_a_moved_log_survives_a_cleaner_of_either_disk(disks, cleaned):
    rank = Rank()
    rank.print(b"first\n")
    disks.free[disks.tmp] = 0
    rank.keep_cap()
    rank.print(b"second\n")
    if cleaned == "tmp":
        rank.log.unlink()
    else:
        shutil.rmtree(rank.log.resolve().parent)
    assert rank.pump.log.is_deleted()
    rank.pump.log.restore()
    rank.print(b"third\n")
    assert rank.unsent() == [(0, b"first\nsecond\nthird\n")]


def test_a_holder_of_the_log_before_its_move_restores_the_moved_one(disks):
    rank = Rank()
    rank.print(b"first\n")
    held = output.Log(rank.spool, rank.log.name)
    disks.free[disks.tmp] = 0
    rank.keep_cap()
    rank.print(b"second\n")
    rank.log.unlink()
    held.restore()
    assert rank.unsent() == [(0, b"first\nsecond\n")]


@pytest.mark.parametrize(
    ("later", "sent"),
    [
        (b"one\ntwo\nthree\n", [(8, b"three\n")]),
        (b"one\ntwo\n", []),
        (b"all new output\n", [(0, b""), (0, b"all new output\n")]),
        (b"new\n", [(0, b""), (0, b"new\n")]),
    ],
)
def test_a_log_that_was_short_is_sent_again_only_if_it_is_another(tmp_path, later, sent):
    log, mirror = tmp_path / "log", Mirror(Spool(str(tmp_path)), "log", 0)
    log.write_bytes(b"one\ntwo\n")
    assert mirror.read() == (0, b"one\ntwo\n")
    log.write_bytes(b"one\n")
    assert mirror.read() is None
    log.write_bytes(later)
    chunks = iter(lambda: mirror.read(is_final=True), None)
    assert [chunk for chunk in chunks if chunk != (8, b"")] == sent


def test_two_pumps_write_to_one_file_after_a_move_and_a_cleaner(disks):
    rank = Rank()
    rank.print(b"first\n")
    one, other = rank.pump, output.Pump(rank.spool, 0, rank.pump.pipe)
    disks.free[disks.tmp] = 0
    rank.keep_cap()
    rank.print(b"second\n")
    rank.log.unlink()
    for rank.pump, line in ((other, b"third\n"), (one, b"fourth\n")):
        rank.print(line)
    one.log.restore()
    assert rank.unsent() == [(0, b"first\nsecond\nthird\nfourth\n")]


def test_code_that_a_cleaner_has_thinned_out_is_filled_up(disks):
    files = {"a.py": b"a", "package/b.py": b"b"}
    code = Path(unpack.unpack("run", "v", files))
    shutil.rmtree(code / "package")
    assert unpack.unpack("run", "v", files) == str(code)
    assert (code / "package/b.py").read_bytes() == b"b"


def test_the_events_are_known_while_a_cleaner_has_taken_them(disks):
    spool = Spool(os.path.dirname(unpack.unpack("run", "v", {"a.py": b""})))
    restore.begin(spool, "code-v", b"{}")
    spool.emit("launched")
    held = restore.GuardedSpool(spool.root)
    shutil.rmtree(spool.root)
    assert b'"launched"' in held.events_from(0)


def test_two_pumps_lose_no_line_when_a_restored_log_is_deleted_at_once(disks):
    rank = Rank()
    rank.print(b"first\n")
    one, other = rank.pump, output.Pump(rank.spool, 0, rank.pump.pipe)
    rank.log.unlink()
    one.log.restore()
    rank.log.unlink()
    for pump, line in ((other, b"second\n"), (one, b"third\n")):
        os.write(rank._pipe, line)
        pump.move_and_rest()
    one.log.restore()
    other.move_and_rest()
    assert rank.unsent() == [(0, b"first\nsecond\nthird\n")]


def test_a_new_agent_starts_no_pump_beside_the_one_that_lives(disks, monkeypatch):
    rank, started = Rank(), []
    restore.begin(rank.spool, "code-v", b"{}")
    watching, pipe = standby.Standby(restore.GuardedSpool(rank.spool.root), 1), rank.pump.pipe
    own = watching._table.source.process(os.getpid())
    monkeypatch.setattr(watching._table, "marked_or_below", lambda *_: [own])
    monkeypatch.setattr(standby, "start_pump", lambda *arguments: started.append(arguments))
    event = {"rank": 0, "descriptor": pipe, "inode": os.fstat(pipe).st_ino}
    watching.add_pump({**event, "pid": 0}, None)  # It was killed long ago.
    watching.add_pump({**event, "pid": own.pid}, own)
    for _ in range(3):
        watching._check_pumps()
    assert (started, watching._unattended) == ([], [])


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_later_pump_goes_on_with_a_deleted_log_that_another_holds(disks, has_moved):
    rank = Rank()
    rank.print(b"first\n")
    disks.free[disks.tmp] *= not has_moved
    rank.keep_cap()
    rank.print(b"second\n")
    rank.log.unlink()
    first, rank.pump = rank.pump, output.Pump(rank.spool, 0, rank.pump.pipe)
    rank.print(b"third\n")
    first.log.restore()
    assert rank.unsent() == [(0, b"first\nsecond\nthird\n")]


def guarded_spool():
    spool = Spool(os.path.dirname(unpack.unpack("run", "v", {"a.py": b""})))
    restore.begin(spool, "code-v", b"{}")
    return spool, restore.GuardedSpool(spool.root), restore.GuardedSpool(spool.root)


def test_a_holder_that_missed_one_restore_puts_back_the_newest_events(disks):
    spool, quick, slow = guarded_spool()
    spool.emit("launched")
    shutil.rmtree(spool.root)
    quick.restore()
    spool.emit("stopping")
    shutil.rmtree(spool.root)
    slow.restore()
    assert b'"stopping"' in quick.events_from(0) == Path(spool.path("events")).read_bytes()


def restore_behind_a_hook(rank):
    """Returns a descriptor of the deleted copy, as a hook has until it follows."""
    held = os.open(rank.log, os.O_PATH)
    rank.log.unlink()
    rank.pump.log.restore()
    return held


def kill_the_pump_and_clean(rank):
    os.close(rank.pump.log.descriptor)
    rank.log.unlink()
    rank.pump = output.Pump(rank.spool, 0, rank.pump.pipe)
    rank.pump.log.restore()


def test_the_copy_that_a_hook_still_holds_gets_the_later_lines(disks):
    rank = Rank()
    rank.print(b"first\n")
    held = restore_behind_a_hook(rank)
    rank.print(b"second\n")
    kill_the_pump_and_clean(rank)
    rank.print(b"third\n")
    os.close(held)
    assert rank.unsent() == [(0, b"first\nsecond\nthird\n")]


def test_the_copy_of_a_stuck_hook_stops_growing_and_the_rest_is_skipped(disks, monkeypatch):
    monkeypatch.setattr(restore, "_MOST_FOR_OLDER_COPIES", 250)
    rank, line = Rank(), b"x" * 99 + b"\n"
    held = restore_behind_a_hook(rank)
    for _ in range(10):
        rank.print(line)
    assert os.fstat(held).st_size == 200
    kill_the_pump_and_clean(rank)
    rank.print(b"last\n")
    os.close(held)
    assert rank.unsent() == [(1000, b""), (1000, b"last\n")]


def test_a_file_of_the_job_under_a_held_copys_number_is_left_alone(disks, tmp_path):
    rank = Rank()
    held = restore_behind_a_hook(rank)
    rank.print(b"first\n")
    with open(tmp_path / "checkpoint", "wb") as checkpoint:
        os.dup2(checkpoint.fileno(), held)
        rank.print(b"second\n")
        os.close(held)
    assert (tmp_path / "checkpoint").read_bytes() == b""


@pytest.mark.parametrize("size", [7, 100, 50_000])
def test_a_log_that_nobody_held_goes_on_behind_what_is_lost(disks, size):
    rank = Rank()
    rank.print(b"x" * size)
    kill_the_pump_and_clean(rank)
    rank.pump.move()
    (skip,) = rank.unsent()
    rank.print(b"later\n")
    assert size <= skip.offset <= max(size, 64) and rank.unsent()[1:] == [(skip.offset, b"later\n")]


def test_a_deleted_log_leaves_a_full_disk_too(disks, monkeypatch):
    rank, text = Rank(), b"x" * 300_000
    rank.print(b"first\n")
    full, splice = os.fstat(rank.pump.log.descriptor), output._splice

    def splice_unless_full(pipe, file, *place):
        if os.path.samestat(os.fstat(file), full):
            raise OSError(errno.ENOSPC, "No space left on device")
        return splice(pipe, file, *place)

    monkeypatch.setattr(output, "_splice", splice_unless_full)
    disks.free[disks.tmp] = 0
    rank.log.unlink()
    rank.print(text)
    rank.pump.move()
    rank.pump.log.restore()
    assert rank.log.resolve().is_relative_to(disks.var)
    assert rank.unsent() == [(0, b"first\n" + text)]
