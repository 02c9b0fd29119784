"""A log that the user empties, cuts or deletes gives a gap, and then the later lines."""

import json
import os
import time
from contextlib import closing, contextmanager

import psutil
import pytest

from ranktop.launchers._client.events import Feed
from ranktop.launchers._spec.job import Job
from ranktop.launchers._store import records
from ranktop.launchers._store.folder import RunFolder
from ranktop.launchers._store.journal import Journal
from ranktop.launchers._store.streams import EventStream, LogStream
from ranktop.probes._node.common.spool import Spool
from ranktop.probes._node.mirror import Mirror
from ranktop.tui._logs.merging import Merger
from tests.cluster.needs import until

NODE = b"".join(b"line %02d\n" % n for n in range(20))
LINES = NODE.splitlines()
WAYS = {
    "emptied": (lambda path: path.write_bytes(b""), 0),
    "deleted": (lambda path: path.unlink(), 0),
    "head kept": (lambda path: os.truncate(path, 16), 2),
    "tail kept": (lambda path: path.write_bytes(NODE[64:80]), 0),
}


@pytest.fixture
def attempt(tmp_path):
    return RunFolder.create(Job(("train.py",), "/p"), root=tmp_path).latest()


@contextmanager
def supervisor(attempt):
    """Yields a function that sends it the node's log, as far as an offset."""
    with closing(Journal(attempt, 1)) as journal:
        log = LogStream(attempt.log(0, 0), "a", 0, journal, lambda _: None)
        log.replay()
        sent = log.offset

        def send(end, floor=0):
            nonlocal sent
            sent = max(sent, floor)
            while sent < end:
                data = NODE[sent : min(end, sent + 8 - sent % 8)]
                log.receive(sent, data)
                sent += len(data)

        yield send


def told(feed):
    found, numbers = [], []
    for record in feed.read_new():
        found.append(feed.lines(record) if isinstance(record, records.Output) else record.bytes)
        numbers.append(record.seq)
    assert numbers == sorted(set(numbers))
    return found


@pytest.mark.parametrize("has_supervisor", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_a_gap_and_then_the_later_lines(attempt, way, has_supervisor):
    (remove, kept), path, follower = WAYS[way], attempt.log(0, 0), Feed(attempt)
    with supervisor(attempt) as send:
        send(83)  # In the middle of a line.
        assert told(follower) == LINES[:10]
        remove(path)
        left = path.read_bytes() if path.exists() else b""
        assert told(Feed(attempt)) == [*LINES[:kept], 80 - len(left)]
        send(120 if has_supervisor else 0)
    with supervisor(attempt) as send:
        send(160)
    assert told(follower) == [80 - len(left), *LINES[10:]]
    assert told(Feed(attempt)) == [*LINES[:kept], 80 - len(left), *LINES[10:]]
    assert path.read_bytes() == left + NODE[80:]
    merger = Merger(attempt, 1)
    rows = [row.text for row in merger.rows(merger.latest(None))]
    assert b"removed" in rows.pop(kept) and rows == [*LINES[:kept], *LINES[10:]]


def test_a_log_that_is_emptied_twice_loses_no_line_after_that(attempt):
    with supervisor(attempt) as send:
        for end in (40, 80):
            send(end)
            attempt.log(0, 0).write_bytes(b"")
        send(160)
    assert told(Feed(attempt)) == [80, *LINES[10:]]


def test_records_without_a_checksum_do_not_take_later_lines_for_their_own(attempt):
    with supervisor(attempt) as send:
        send(80)
    stored = map(json.loads, attempt.journal.read_text().splitlines())
    plain = ({k: v for k, v in record.items() if k != "crc"} for record in stored)
    attempt.journal.write_text("".join(json.dumps(record) + "\n" for record in plain))
    attempt.snapshot.unlink()
    assert told(Feed(attempt)) == LINES[:10]
    attempt.log(0, 0).unlink()
    with supervisor(attempt) as send:
        send(160)
    assert told(Feed(attempt)) == [80, *LINES[10:]]


@pytest.mark.parametrize("size", [0, 16, 21])
def test_a_log_that_a_power_cut_has_shortened_is_made_whole(attempt, monkeypatch, size):
    with supervisor(attempt) as send:
        send(80)
    os.truncate(attempt.log(0, 0), size)
    monkeypatch.setattr(psutil, "boot_time", lambda: time.time() + 1)
    with supervisor(attempt) as send:
        send(160)
    assert (told(Feed(attempt)), attempt.log(0, 0).read_bytes()) == (LINES, NODE)


def test_a_torn_log_whose_end_the_node_has_freed_tells_no_line_twice(attempt):
    with supervisor(attempt) as send:
        send(80)
    os.truncate(attempt.log(0, 0), 21)
    with supervisor(attempt) as send:
        send(160, floor=50)
    assert told(Feed(attempt)) == [*LINES[:2], 59, *LINES[10:]]


def test_deleted_events_are_fetched_again_from_their_beginning(attempt):
    path = attempt.node_events(0)
    events = EventStream(path)
    events.receive(0, b"one\n")
    path.unlink()
    assert events.receive(4, b"two\n") == [b"two"]
    assert EventStream(path).offset == 0


@pytest.mark.parametrize("later", [1, 9], ids=["shorter", "longer"])
def test_events_that_went_back_to_an_older_copy_arrive_once(attempt, tmp_path, later):
    """A new link sends them to a new supervisor, whose copy has had a secret wiped."""
    node, path = Spool(str(tmp_path)), attempt.node_events(0)
    on_node = tmp_path / "events"
    on_node.touch()
    node.emit("raised", rank=0, message="secret")
    older = on_node.read_bytes()
    for rank in range(3):
        node.emit("hooked", rank=rank)
    path.write_bytes(on_node.read_bytes().replace(b"secret", b"******"))
    on_node.write_bytes(older)
    for rank in range(later):
        node.emit("exited", rank=rank)
    for expected in ([("exited", rank) for rank in range(later)], []):
        events = EventStream(path)
        list(events.stored())
        chunks = iter(Mirror(node, "events", events.offset, events.end).read, None)
        taken = [json.loads(line) for chunk in chunks for line in events.receive(*chunk)]
        assert [(event["type"], event["rank"]) for event in taken] == expected
    assert len(list(EventStream(path).stored())) == 4 + later


STEPS = """
    from holding import wait_for
    for word in ("early", "late"):
        for n in range(50):
            print(f"{word} {n}, step {n + 100 * (word == 'late')}")
        wait_for(word)
"""


def test_every_view_of_a_live_run_goes_on_after_its_log_is_emptied(alone):
    alone.write("job.py", STEPS)
    out = alone.project / "out"
    with out.open("w") as file:
        viewer = alone.spawn("run --json -n 1 job.py", stdout=file)
    until(lambda: "early 49" in out.read_text())
    terminal = alone.terminal("attach", width=120)
    terminal.expect("early 49")
    terminal.press("k")
    terminal.expect("scrolled")
    (alone.home / "runs/job-1/attempt-1/rank-0.log").write_bytes(b"")
    terminal.expect("gap of 880B")
    alone.touch("early")
    terminal.expect("late 49")
    terminal.expect("step 149", times=2)
    terminal.press("/")
    terminal.expect("Search all ranks")
    terminal.type("late 3,")
    terminal.expect("▶late 3,")
    alone.touch("late")
    assert viewer.wait(200) == 0
    late = [f"late {n}, step {n + 100}" for n in range(50)]
    events = (json.loads(line) for line in out.read_text().splitlines())
    seen = [e.get("text", "gap") for e in events if e["type"] in ("log", "gap")]
    assert seen[49:] == ["early 49, step 49", "gap", *late]
    gap = "ranktop: 880B of rank 0's log was removed from the run folder"
    assert alone("logs").out.splitlines() == [gap, *(f"[localhost:0] {line}" for line in late)]
    assert f"{gap}\n" in alone("attach --plain").out
    own = alone("logs --rank 0")
    assert own.out.splitlines() == late and "gap of 880B" in own.err


@pytest.mark.slow
def test_what_the_node_has_freed_is_not_fetched_again_as_zeros(alone):
    alone.write(
        "job.py",
        """
        from holding import wait_for
        for _ in range(80):
            print("x" * 999_999)
        print("flooded")
        wait_for("go")
        print("later")
    """,
    )
    alone.start("-n 1 job.py")
    log = alone.home / "runs/job-1/attempt-1/rank-0.log"
    journal = log.with_name("journal.jsonl")
    until(lambda: journal.exists() and '"end":80000008' in journal.read_text())
    (running,) = alone.processes("_runs.supervisor")
    running.kill()
    log.unlink()
    alone.touch("go")
    result = alone("attach --json")
    assert (result.status, result.lines(0)) == (0, ["later"])
    assert [gap["bytes"] for gap in result.events("gap")] == [80_000_008]
    assert log.read_bytes() == b"later\n"
