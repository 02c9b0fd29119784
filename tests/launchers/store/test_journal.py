"""A long journal stays small, and followers, replays and views still get what they need."""

import gzip
import json
from contextlib import closing

import pytest

from ranktop.launchers._client.events import Feed, log_texts
from ranktop.launchers._spec.job import Job
from ranktop.launchers._store import journal as journal_module
from ranktop.launchers._store import records
from ranktop.launchers._store.folder import RunFolder
from ranktop.launchers._store.journal import Journal
from ranktop.launchers._store.state import AttemptState
from ranktop.launchers._store.streams import LogStream
from ranktop.tui._logs.merging import Merger
from tests.benchmarks.replay import replaying

RANKS = 3


class Clock:
    now = 1_800_000_000.0

    def time(self):
        return self.now

    monotonic = time


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    monkeypatch.setattr(journal_module, "_PART_BYTES", 1000)
    monkeypatch.setattr(journal_module, "time", Clock())
    return RunFolder.create(Job(("train.py",), "/p"), root=tmp_path).latest()


def gpu(utilization):
    return records.Gpu("a", 0, "G", "H100", utilization, 1, 2, (0,), 1.0, 1, (), 0, {})


def train(attempt, steps, after_each=lambda: None):
    """As one supervisor. A step takes a second, and every 50th changes a node's state."""
    with closing(Journal(attempt, 1)) as journal:
        logs = [LogStream(attempt.log(r, 0), "a", r, journal, len) for r in range(RANKS)]
        for log in logs:
            log.replay()
        for step in steps:
            journal_module.time.now += 1
            for log in logs:
                log.receive(log.offset, b"step %d\nloss %d\n" % (step, step))
            journal.add(gpu(step))
            if step % 50 == 0:
                journal.add(records.Node("a", "unreachable", reason=str(step)))
            after_each()


def printed(steps):
    return [f"{word} {step}" for step in steps for word in ("step", "loss")]


class Reader:
    def __init__(self, attempt):
        self._feed = Feed(attempt)
        self.lines = {rank: [] for rank in range(RANKS)}
        self.numbers, self.readings, self.changes, self.gaps = [], [], [], []

    def read(self):
        for record in self._feed.read_new():
            texts = log_texts(self._feed.lines(record)) if type(record) is records.Output else [""]
            self.numbers += range(record.seq, record.seq + len(texts))
            match record:
                case records.Output():
                    self.lines[record.rank] += texts
                case records.Gpu():
                    self.readings.append(record.utilization)
                case records.Node():
                    self.changes.append(int(record.reason))
                case records.Gap():
                    self.gaps.append(record.rank)
        return self

    def assert_has_all(self, steps):
        assert self.lines == dict.fromkeys(range(RANKS), printed(range(steps)))
        assert self.changes == list(range(0, steps, 50))
        assert self.numbers == sorted(set(self.numbers))


def test_a_follower_gets_every_reading_and_line_once(attempt):
    follower = Reader(attempt)
    for steps in (range(200), range(200, 400)):
        train(attempt, steps, follower.read)
    follower.assert_has_all(400)
    assert follower.readings == list(range(400))
    assert follower.numbers == list(range(1, len(follower.numbers) + 1))


def test_a_later_replay_has_every_line_and_change_and_a_reading_a_minute(attempt):
    train(attempt, range(600))
    replay = Reader(attempt).read()
    replay.assert_has_all(600)
    assert [step for step in replay.readings if 100 < step < 400] == [119, 179, 239, 299, 359]
    assert len(list(attempt.path.glob("journal/*.jsonl"))) == 2


@pytest.mark.parametrize("paused_at", [10, 60, 61, 75, 101, 119])
def test_a_follower_that_was_paused_while_its_part_was_thinned_goes_on(attempt, paused_at):
    follower = Reader(attempt)
    steps = iter(range(1, 401))
    train(attempt, range(400), lambda: next(steps) == paused_at and follower.read())
    follower.read().assert_has_all(400)


def test_a_reader_may_stop_after_any_record(attempt):
    train(attempt, range(300))
    state = AttemptState(attempt)
    one_by_one = list(iter(lambda: next(state.read_new(), None), None))
    assert one_by_one == list(AttemptState(attempt).read_new())


@pytest.mark.parametrize("has_snapshot", [True, False])
def test_the_state_and_the_plots_are_of_the_present(attempt, has_snapshot):
    train(attempt, range(410))
    if has_snapshot:  # Then the old parts are not read.
        attempt.journal.write_bytes(b"")
    else:
        attempt.snapshot.unlink()
    state = AttemptState.load(attempt)
    assert state.history("utilization", "a", 0)[-100:] == list(range(310, 410))
    assert state.get(records.Node, "a").reason == "400"
    assert state.log_end("rank-1.log") == attempt.log(1, 0).stat().st_size


def test_the_merged_log_pages_through_all_parts_in_both_directions(attempt):
    train(attempt, range(400))
    merger = Merger(attempt, RANKS)
    back, forth = [merger.latest(None)], [merger.after(0)]
    while back[0].start:
        back.insert(0, merger.before(back[0].start))
    while forth[-1].end > forth[-1].start:
        forth.append(merger.after(forth[-1].end))
    for pages in (back, forth):
        rows = [row for page in pages for row in merger.rows(page)]
        assert [row.text.decode() for row in rows] == printed(range(400))
        assert all(row.ranks == [0, 1, 2] for row in rows)


def test_the_merged_log_goes_on_from_where_it_was_paused_while_its_part_was_thinned(attempt):
    train(attempt, range(100))
    merger = Merger(attempt, RANKS)
    pages = [merger.after(merger.size())]
    train(attempt, range(100, 400))
    while (page := merger.after(pages[-1].end)).end > page.start:
        pages.append(page)
    rows = [row for page in pages for row in merger.rows(page)]
    assert [row.text.decode() for row in rows] == printed(range(100, 400))


def test_a_paused_page_keeps_its_place_however_many_parts_follow(attempt):
    train(attempt, range(100))
    merger = Merger(attempt, RANKS)
    pages = [merger.after(merger.size())]
    for first in range(100, 1300, 150):
        train(attempt, range(first, first + 150))
        merger.size()
    while (page := merger.after(pages[-1].end)).end > page.start:
        pages.append(page)
    rows = [row for page in pages for row in merger.rows(page)]
    assert [row.text.decode() for row in rows] == printed(range(100, 1300))


def test_later_lines_are_not_taken_for_thinned_ones_that_were_removed(attempt):
    train(attempt, range(300))
    attempt.log(0, 0).write_bytes(b"")
    train(attempt, range(300, 700))
    replay = Reader(attempt).read()
    assert (replay.gaps, replay.lines[0]) == ([0], printed(range(300, 700)))


def test_a_part_that_could_not_be_thinned_is_thinned_later(attempt, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr("ranktop.launchers._store.journal_parts.write_whole", full_disk)
        train(attempt, range(300))
    train(attempt, range(300, 400))
    assert len(list(attempt.path.glob("journal/*.jsonl"))) == 2
    Reader(attempt).read().assert_has_all(400)


def test_readers_skip_unknown_types_and_pass_text_that_is_not_utf8(attempt):
    attempt.journal.write_bytes(b'{"type":"later","time":1,"seq":1}\n[1]\n\xff\n')
    with closing(Journal(attempt, 1)) as journal:
        journal.add(records.Node("a", "unreachable", "caf\udce9"))
    assert [record.reason for record in AttemptState(attempt).read_new()] == ["caf\udce9"]
    attempt.journal.write_bytes(attempt.journal.read_bytes().replace(b"caf", b"tea"))
    assert AttemptState.load(attempt).get(records.Node, "a").reason == "caf\udce9"  # The snapshot.


def test_format_1_readings_that_were_set_aside_are_read(attempt):
    line = records.encode(gpu(7))
    (attempt.path / "readings-2.jsonl").write_bytes(line)
    pointers = (
        {"type": "readings", "time": 1, "file": f"readings-{n}.jsonl", "number": n}
        | {"start": 0, "end": len(line)}
        for n in (0, 2)
    )
    attempt.journal.write_text("".join(json.dumps(pointer) + "\n" for pointer in pointers))
    assert AttemptState.load(attempt).history("utilization", "a", 0) == [7]


def test_an_old_snapshot_form_is_rebuilt_from_the_journal(attempt):
    train(attempt, range(2))
    stored = json.loads(attempt.snapshot.read_text())
    del stored["series"]
    attempt.snapshot.write_text(json.dumps(stored | {"history": {"utilization a 0": [None, 3]}}))
    assert AttemptState.load(attempt).history("utilization", "a", 0) == [0, 1]


async def test_less_than_3_bytes_are_kept_for_each_rank_and_second(monkeypatch):
    """That is 2 GB for a week of 1,024 ranks, whose parts are as short as they can be."""
    monkeypatch.setattr(journal_module, "_PART_BYTES", 1)
    with replaying(2, 8) as replay:
        while replay.second < 250:
            await replay.advance(looks=1)
        thinned = [path.read_bytes() for path in replay.folder.path.glob("journal/*.gz")]
    assert len(thinned) == 2 and all(b'"gpu"' in gzip.decompress(part) for part in thinned)
    assert sum(map(len, thinned)) / (16 * 120) < 3
