"""A trimmed log keeps its start and its end, and every reader shows the gap."""

import asyncio
import errno
import json
import random
from contextlib import closing

import pytest

from ranktop.launchers import UserError
from ranktop.launchers._client.events import Feed
from ranktop.launchers._config.settings import read_options
from ranktop.launchers._progress.attempts import Training
from ranktop.launchers._spec.job import Job
from ranktop.launchers._spec.sizes import in_bytes
from ranktop.launchers._store import records
from ranktop.launchers._store.folder import Request, RunFolder
from ranktop.launchers._store.journal import Journal
from ranktop.launchers._store.logs import trimming
from ranktop.launchers._store.logs.cuts import LEAST, cut_of
from ranktop.launchers._store.state import AttemptState
from ranktop.launchers._store.streams import LogStream
from ranktop.tui._logs.logfile import LogFile
from ranktop.tui._logs.merging import Merger
from ranktop.tui._widgets.log_view import LogPosition, Place
from tests.cluster.needs import until

WIDTH = 100
NODE = b"".join((b"step %d loss 2.5 " % n).ljust(WIDTH - 1, b".") + b"\n" for n in range(20_000))


@pytest.fixture
def attempt(tmp_path):
    return RunFolder.create(Job(("train.py",), "/p"), root=tmp_path).latest()


@pytest.fixture(params=["with room", "on a full disk"])
def disk(request, monkeypatch):
    def full(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    if request.param == "on a full disk":
        monkeypatch.setattr(trimming, "opener_0600", full)


class Writer:
    def __init__(self, attempt):
        self.journal, self.diagnosed = Journal(attempt, 1), []
        self.log = LogStream(attempt.log(0, 0), "a", 0, self.journal, self.diagnosed.append)
        self.log.replay()

    def send(self, size, node=NODE):
        self.log.receive(self.log.offset, node[self.log.offset : self.log.offset + size])

    def close(self):
        self.journal.close()


def trim(attempt, total=LEAST):
    asyncio.run(trimming.trim(trimming.sizes(attempt.run.attempts()), total))


class Follower:
    """It checks that each byte comes once and in its place, or lies in a gap."""

    def __init__(self, attempt):
        self._feed, self.offset, self.gaps, self._seq = Feed(attempt), 0, [], 0

    def read(self):
        for record in self._feed.read_new():
            assert record.seq > self._seq
            self._seq = record.seq
            if isinstance(record, records.Gap):
                self.gaps.append(record.bytes)
                self.offset += record.bytes
            else:
                lines = self._feed.lines(record) + b"\n"
                assert lines == NODE[self.offset : self.offset + len(lines)]
                self.offset += len(lines)
                self._seq += record.lines - 1
        return self


@pytest.mark.parametrize("chunk", [7_777, len(NODE)])
def test_the_start_and_the_end_stay(attempt, disk, chunk):
    path = attempt.log(0, 0)
    with closing(Writer(attempt)) as writer:
        while writer.log.offset < len(NODE):
            writer.send(chunk)
    trim(attempt, 200_000)
    _, start, end = path.read_bytes().replace(b"\n\n", b"\n").split(b"ranktop: ")
    start, end = start.partition(b"\n")[2], end.partition(b"\n")[2]
    assert 199_000 < path.stat().st_size <= 200_000
    assert (start, end) == (NODE[:50_000], NODE[-len(end) :]) and len(end) % WIDTH == 0
    missing = len(NODE) - len(start + end)
    replay = Follower(attempt).read()
    assert (replay.offset, replay.gaps) == (len(NODE), [missing])
    assert AttemptState.load(attempt).missing_bytes(0) == missing
    merger = Merger(attempt, 1000)
    rows = [row.text for row in merger.rows(merger.after(0))]
    assert b"gap" in rows.pop(500) and rows == (start + end).splitlines()


@pytest.mark.parametrize("seed", range(8))
def test_trims_among_writes_and_new_supervisors_lose_nothing_unsaid(attempt, disk, seed):
    chance, writer = random.Random(seed), Writer(attempt)
    prompt, late = Follower(attempt), Follower(attempt)
    while writer.log.offset < len(NODE):
        writer.send(chance.choice((1, 150, 9_000, 120_000)))
        prompt.read()
        if chance.random() < 0.3:
            trim(attempt, chance.choice((LEAST, 100_000, 400_000)))
        if chance.random() < 0.1:
            late.read()
        if chance.random() < 0.2:
            offset = writer.log.offset
            writer.close()
            writer = Writer(attempt)
            assert writer.log.offset == offset
            assert b"ranktop" not in b"".join(writer.diagnosed)
    writer.close()
    assert (prompt.offset, prompt.gaps) == (len(NODE), [])
    assert late.read().offset == Follower(attempt).read().offset == len(NODE)


async def test_lines_that_come_during_a_trim_are_kept(attempt):
    with closing(Writer(attempt)) as writer:
        writer.send(1_000_000)
        task = asyncio.create_task(trimming.trim(trimming.sizes([attempt]), LEAST))
        await asyncio.sleep(0)
        writer.send(1_000)
        await task
        writer.send(1_000)
    replay = Follower(attempt).read()
    assert (replay.offset, len(replay.gaps)) == (1_002_000, 1)


def test_a_supervisor_that_died_before_it_noted_the_lines_that_were_trimmed(attempt):
    attempt.log(0, 0).write_bytes(NODE[:1_000_000])
    trim(attempt)
    with closing(Writer(attempt)) as writer:
        writer.send(len(NODE))
    replay = Follower(attempt).read()
    assert (replay.offset, len(replay.gaps)) == (len(NODE), 1)


def test_a_trimmed_log_may_still_be_emptied(attempt):
    with closing(Writer(attempt)) as writer:
        writer.send(1_000_000)
        trim(attempt)
        attempt.log(0, 0).write_bytes(b"")
        writer.send(1_000)
    replay = Follower(attempt).read()
    assert (replay.offset, replay.gaps) == (1_001_000, [1_000_000])


def test_half_a_secret_is_overwritten_in_a_trimmed_log(tmp_path):
    job = Job(("train.py",), "/p", env={"HF_TOKEN": "opensesame12345"})
    attempt, node = RunFolder.create(job, root=tmp_path).latest(), NODE + b"is opensesame12345\n"
    with closing(Writer(attempt)) as writer:
        writer.send(len(NODE) + 10, node)
        trim(attempt)
        writer.send(99, node)
    stored = attempt.log(0, 0).read_bytes()
    assert b"opens" not in stored and stored[:-16].endswith(NODE[-999:] + b"is ")


@pytest.mark.parametrize("first", [5, 99_999])
def test_a_job_that_prints_a_trimmed_log_has_not_had_its_own_trimmed(attempt, first):
    attempt.log(0, 0).write_bytes(NODE)
    trim(attempt)
    printed = attempt.log(0, 0).read_bytes()
    attempt.log(0, 0).unlink()
    with closing(Writer(attempt)) as writer:
        writer.send(first, printed)
        writer.send(len(printed), printed)
    assert not cut_of(attempt.log(0, 0)).size
    assert attempt.log(0, 0).stat().st_size == len(printed)


def test_a_pane_and_the_loss_curve_keep_their_places(attempt):
    view = LogPosition(LogFile(attempt.log(0, 0)), top=Place(9_900 * WIDTH, 0))
    with closing(Writer(attempt)) as writer:
        writer.journal.add(records.Rank(0, "a", "running", 1, None, None))
        training = Training(writer.journal.state)
        writer.send(1_000_000)
        view.catch_up()
        training.catch_up(is_last=True)
        trim(attempt)
        writer.send(1_000)
    view.catch_up()
    training.catch_up(is_last=True)
    assert next(view.file.after(view.top.line)).text.startswith("step 9900 ")
    steps = [point.step for point in Training.curve([training])]
    assert steps == sorted(set(steps)) and steps[-1] == 10_009


@pytest.mark.parametrize("cap", [None, "1M"])
async def test_the_cap_is_shared_by_all_attempts_and_spares_short_logs(attempt, cap):
    second = attempt.run.add_attempt(2, Request(Job(("train.py",), "/p", max_log_size=cap)))
    logs = [attempt.log(0, 0), second.log(0, 0), second.log(None, 0), second.log(1, 0)]
    for log, size in zip(logs, (len(NODE), len(NODE), len(NODE), 100_000), strict=True):
        log.write_bytes(NODE[:size])
    await trimming.Trimmer(attempt.run).keep_cap()
    assert [bool(cut_of(log).size) for log in logs] == [bool(cap)] * 3 + [False]
    assert not cap or 500_000 < sum(log.stat().st_size for log in logs) < 1 << 20


def test_sizes():
    for text, size in {"10G": 10 << 30, "1.5 gb": 3 << 29, "500MiB": 500 << 20}.items():
        assert in_bytes(read_options({"max-log-size": text}, "[defaults]")["max_log_size"]) == size
    for text in (500, "1,5G", "-1G", "10K", "", "lots"):
        with pytest.raises(UserError, match="Write it as"):
            read_options({"max_log_size": text}, "[defaults]")


FLOODS = """
    from holding import wait_for
    for word in ("early", "late"):
        print("".join(f"{word} {n} {'.' * 90}\\n" for n in range(30_000)), end="")
        wait_for(word)
"""


def test_every_view_of_a_live_run_goes_on_after_a_trim(alone):
    alone.write("job.py", FLOODS)
    alone.start("-n 1 --max-log-size 4M job.py")
    log = alone.home / "runs/job-1/attempt-1/rank-0.log"
    until(lambda: log.exists() and b"early 29999 " in log.read_bytes())
    terminal = alone.terminal("attach", width=120)
    terminal.expect("early 29999 ")
    (trimmed,) = alone("trim job-1 --to 1M --json").events("trimmed")
    assert trimmed["before"] > 3_000_000 and trimmed["bytes"] == log.stat().st_size <= 1 << 20
    terminal.expect("gap of 2M")
    (running,) = alone.processes("_runs.supervisor")
    running.kill()
    alone.touch("early")
    terminal.expect("late 29999 ")
    until(lambda: log.stat().st_size < 7 << 19)  # By the cap.
    terminal.press("/")
    terminal.expect("Search all ranks")
    terminal.type("early 3 ")
    terminal.expect("▶early 3 ")
    alone.touch("late")
    assert alone("wait").status == 0
    assert "Trimmed the logs of job-1 from " in alone("trim job-1 --to 1M").out
    replay = alone("attach --json")
    lines, (gap,) = replay.lines(0), replay.events("gap")
    printed = [f"{word} {n} {'.' * 90}" for word in ("early", "late") for n in range(30_000)]
    early = sum(line.startswith("early") for line in lines)
    assert lines == printed[:early] + printed[early - len(lines) :] and early > 2_000
    assert gap["bytes"] == len("".join(printed)) + len(printed) - len("".join(lines)) - len(lines)
    own = alone("logs --rank 0").out.splitlines()
    mark = f"ranktop: a gap: {gap['bytes']} bytes were trimmed here"
    assert own == [*lines[:early], "", mark, *lines[early:]]
    assert "was removed from the run folder" in alone("logs").out.splitlines()[early]
    assert alone("logs --tail 2").out.count("late 2999") == 2
    assert "Its log has a gap of 5M" in alone("report").out
    assert json.loads(alone("status --json").out.splitlines()[0])["state"] == "succeeded"
