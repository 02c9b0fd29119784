"""Frames that have queued up behind a slow disk or link."""

import asyncio
from types import SimpleNamespace

from ranktop.launchers._store import recorder
from ranktop.launchers._store.state import AttemptState
from ranktop.launchers._transports.base import Pipe
from ranktop.launchers._transports.channel import Channel
from ranktop.probes._node import link as link_module
from ranktop.probes._node import mirror
from ranktop.probes._node.common import wire
from ranktop.probes._node.common.spool import Spool
from ranktop.tui._cli.viewing.status import summary
from ranktop.tui._render.plain_output import PlainOutput
from ranktop.tui._widgets import summaries
from tests.tui.runs import Recording


async def test_a_logs_frames_are_joined_but_not_across_a_gap_and_still_precede_the_exit():
    sent = [
        ("rank-0.log", 0, b"a"),
        ("rank-1.log", 0, b"x"),
        ("events", 0, b"started"),
        ("rank-0.log", 1, b"b"),
        ("rank-1.log", 9, b"y"),
        ("rank-1.log", 10, b"z"),
        ("events", 7, b"exited"),
    ]
    stream, silent = asyncio.StreamReader(), asyncio.StreamReader()
    for name, offset, data in sent:
        stream.feed_data(wire.encode({"type": "data", "name": name, "offset": offset}, data))
    silent.feed_eof()
    channel = Channel("n1", Pipe(stream.read, silent.read, len, None))
    frames = [await channel.receive() for _ in range(5)]
    assert [(message["name"], message["offset"], data) for message, data in frames] == [
        ("rank-0.log", 0, b"ab"),
        ("rank-1.log", 0, b"x"),
        ("events", 0, b"started"),
        ("rank-1.log", 9, b"yz"),
        ("events", 7, b"exited"),
    ]


def test_on_a_slow_link_an_exit_overtakes_the_floods_and_the_pong_tells_the_rest(
    tmp_path, monkeypatch
):
    clock, sent, decoder = [1.0], [], wire.Decoder()

    def write(frames):  # At 1 MB/s.
        clock[0] += len(frames) / 1e6
        sent.extend(message for message, _ in decoder.feed(frames))

    for module in (link_module, mirror):
        monkeypatch.setattr(module, "now", lambda: clock[0])
    floods = [f"rank-{rank}.log" for rank in range(4)]
    for name in floods:
        (tmp_path / name).write_bytes(b"x" * (2 << 20))
    (tmp_path / "rank-4.log").write_bytes(b"KeyError\n")
    (tmp_path / "events").write_bytes(b"exited\n")
    link = link_module.Link(Spool(str(tmp_path)), "/")
    link._write = write
    link._on_follow({"data": b"", "offsets": dict.fromkeys(["events", *floods, "rank-4.log"], 0)})
    link._on_ping({"sent": 0})
    for _ in range(4):
        link._send_batch(None)
    link._on_ping({"sent": 0})
    assert [m["name"] for m in sent[1:-1]] == [floods[0], "rank-4.log", "events", *floods[1:]]
    assert (sent[-1]["unsent"], round(sent[-1]["waited"])) == (4 << 20, 4)
    while link._send_batch(None):
        pass
    link._on_ping({"sent": 0})
    assert (sent[-1]["unsent"], sent[-1]["waited"]) == (0, 0)


def test_a_log_that_begins_anew_is_not_behind_by_what_the_old_one_held(tmp_path, monkeypatch):
    clock, path = [1.0], tmp_path / "rank-0.log"
    monkeypatch.setattr(mirror, "now", lambda: clock[0])
    log = mirror.Mirror(Spool(str(tmp_path)), path.name, 0)
    path.write_bytes(b"x" * 1000)
    assert log.waited(log.unsent()) == 0 and log.read()
    path.write_bytes(b"new\n")
    for _ in range(3):  # In a large job, pings are half a minute apart.
        clock[0] += 11
        log.read()
    path.write_bytes(b"new\nline\n")
    assert (log.unsent(), log.waited(5)) == (5, 0)


def test_a_backlog_is_shown_while_it_lasts(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RANKTOP_HOME", str(tmp_path))
    run, clock, plain = Recording(1, 1), [1.0], PlainOutput()
    monkeypatch.setattr(recorder, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    node, viewer = recorder.Recorder(run.journal, "gpu0"), AttemptState.load(run.folder)

    def shown_after(seconds, unsent=0):
        clock[0] += 3
        node.add_delay(seconds, unsent)
        for record in viewer.read_new():
            plain.event(record, viewer)
        return capsys.readouterr().out, summaries.findings(viewer, 99, 2).plain[2:]

    assert shown_after(3600) == shown_after(0) == shown_after(9) == ("", "")  # As after a sleep.
    said = "the logs are 0:12 behind, with 30M still to be sent: gpu0"
    assert shown_after(12, 30 << 20) == (f"ranktop: {said}\n", said)
    assert summary(viewer)["backlog"] == {"gpu0": 12}
    assert shown_after(4) == ("", "the logs are 0:04 behind: gpu0")
    assert shown_after(0.1) == ("ranktop: the logs are no longer behind\n", "")
