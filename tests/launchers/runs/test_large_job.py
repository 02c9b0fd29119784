"""A job whose nodes send summaries: a made-up one, through the supervisor's real parts."""

import json

import msgspec
import pytest

from ranktop.launchers._store import records
from ranktop.probes._diagnosis.facts.summary import Summary
from ranktop.probes._node import link as link_module
from ranktop.probes._node.common import wire
from ranktop.probes._node.common.spool import EVENTS, Spool
from ranktop.probes._node.pace import Pace
from ranktop.probes._node.summary import Summariser
from ranktop.probes._observations import Readings
from ranktop.probes._validation import validated
from tests.benchmarks import replay as made_up
from tests.benchmarks.replay import STALL_AT, MadeUpNode, replaying

NODES = 33


def readings_at(node, second):
    return wire.Decoder().feed(list(node.frames(second))[-1])[0][0]


def sent(seconds, change=lambda second, readings: None):
    """For each second: the node's readings, and the type and fields of its message."""
    node, summariser = MadeUpNode(range(4), 8), Summariser()
    for second in seconds:
        change(second, readings := readings_at(node, second))
        yield readings, *json.loads(json.dumps(summariser.message(readings, second)))


def test_a_node_that_moves_sends_whole_readings_every_ten_seconds():
    wholes = [second for second, (_, kind, _) in enumerate(sent(range(60))) if kind == "readings"]
    assert wholes[0] == 0 and 5 <= wholes[1] <= 10
    assert wholes[1:] == list(range(wholes[1], 60, 10))


def test_in_a_stall_a_summary_gives_back_the_whole_reading():
    summaries = 0
    for readings, kind, fields in sent(range(STALL_AT + 4, STALL_AT + 20)):
        if kind == "readings":
            whole = msgspec.convert(fields, Readings)
        else:
            summaries += 1
            summary = msgspec.convert(fields, Summary)
            assert summary.is_all
            assert summary.applied_to(whole) == msgspec.convert(readings, Readings)
    assert summaries >= 13


@pytest.mark.parametrize(
    "fault",
    [
        lambda readings: readings["gpus"][0].update(power=float("nan")),
        lambda readings: readings["gpus"][0]["processes"][0].update(memory=2**64 - 1),
        lambda readings: readings["ranks"][0]["progress"].update(
            groups=readings["ranks"][0]["progress"]["groups"][:1] * 5000
        ),
    ],
    ids=["not a number", "an absurd number", "a long list"],
)
def test_what_is_forgiven_in_a_whole_reading_is_in_a_summary_too(fault):
    whole, summary = sent(range(STALL_AT + 4, STALL_AT + 6), lambda _, readings: fault(readings))
    assert summary[1] == "summary"
    made = validated(summary[2], Summary).applied_to(validated(whole[2], Readings))
    assert made == validated(summary[0], Readings)


def test_stacks_that_keep_changing_are_sent_every_third_second():
    def work(second, readings):
        readings["ranks"][0]["progress"]["stack"][-1]["line"] = second

    messages = list(sent(range(STALL_AT + 4, STALL_AT + 13), work))
    assert [kind for _, kind, _ in messages] == ["readings", "summary", "summary"] * 3
    assert not any(fields.get("is_all") for _, _, fields in messages)


@pytest.mark.parametrize("very_many", [2048, 0])
async def test_each_second_has_every_reading_and_line_and_a_stall_is_named_in_time(
    monkeypatch, very_many
):
    monkeypatch.setattr("ranktop.launchers._runs.node_record._VERY_MANY_RANKS", very_many)
    with replaying(NODES, 2) as replay:
        replay.second = STALL_AT - 12
        await replay.advance()
        list(replay.viewer.read_new())
        while replay.second < STALL_AT:
            await replay.advance()
            news = list(replay.viewer.read_new())
            busy = [each.utilization for each in news if isinstance(each, records.Gpu)]
            assert busy == [80 + (replay.second - 1) % 20] * 2 * NODES
            loads = [load for each in news if isinstance(each, records.Load) for load in each.loads]
            steps = replay.second - STALL_AT + 12
            assert [load.collectives for load in loads] == [steps] * 2 * NODES
            assert sum(each.lines for each in news if isinstance(each, records.Output)) == 2 * NODES
        assert replay.viewer.history("utilization", "gpu32", 1) == list(range(88, 100))
        assert replay.viewer.findings() == []
        for _ in range(6):
            await replay.advance()
        replay.viewer.catch_up()
        assert [(f.kind, f.ranks) for f in replay.viewer.findings()] == [("rank-stalled", (0,))]
        assert [r.state for r in replay.viewer.ranks()] == ["stalled", *["waiting"] * 65]
        replay.second = 3600
        for _ in range(4):
            await replay.advance()
        replay.viewer.catch_up()
        assert replay.viewer.findings() == []
        assert {rank.state for rank in replay.viewer.ranks()} == {"running"}


def never_waits(readings):
    readings["progress"]["wait_share"] = [[20, 0, 2.0, 10]] * 15


@pytest.mark.parametrize(
    ("part", "fault", "kind", "within"),
    [
        ("_rank", never_waits, "straggler", 11),
        ("_gpu", lambda gpu: gpu.update(throttled=["hot"]), "gpu-throttled", 4),
        ("_gpu", lambda gpu: gpu.update(ecc_errors=1), "gpu-fault", 1),
    ],
)
async def test_a_fault_that_begins_between_whole_readings(monkeypatch, part, fault, kind, within):
    healthy = getattr(made_up, part)

    def faulty(rank, *arguments):
        reading = healthy(rank, *arguments)
        if rank == 41:
            fault(reading)
        return reading

    with replaying(NODES, 2) as replay:
        for _ in range(12):
            await replay.advance()
        monkeypatch.setattr(made_up, part, faulty)
        for _ in range(within):
            await replay.advance()
        assert [(f.kind, f.ranks) for f in replay.journal.state.findings()] == [(kind, (41,))]


def test_logs_wait_for_the_next_second_and_take_turns_but_all_precede_an_event(
    tmp_path, monkeypatch
):
    spool, writes, clock = Spool(str(tmp_path)), [], [100.0]
    monkeypatch.setattr(link_module, "now", lambda: clock[0])
    link, logs = link_module.Link(spool, "."), [f"rank-{rank}.log" for rank in range(3)]
    link._pace, link._write = Pace(0.5, 2), writes.append
    link._on_follow({"data": b"", "offsets": dict.fromkeys([EVENTS, *logs], 0)})

    def batches(at, *grown, readings=None, text="more\n"):
        for name in grown:
            with open(tmp_path / name, "a") as file:
                file.write(text)
        writes.clear()
        clock[0] = at
        link._send_batch(readings)
        frames = (wire.Decoder().feed(each) for each in writes if each)
        return [[head.get("name", head["type"]) for head, _ in batch] for batch in frames]

    assert batches(100.0, *logs) == [logs[:2]]
    assert batches(100.4, *logs, readings={"at": 1}) == []
    assert batches(100.5) == [["readings", logs[2], logs[0]]]
    assert batches(101.5, readings={"at": 2}) == [["summary", logs[1]]]
    assert batches(101.6, *logs, EVENTS) == [[*logs, EVENTS]]
    assert batches(102.5, logs[0], text="x" * (3 << 19)) == [logs[:1]]
    assert batches(102.6) == [logs[:1]]  # A flood does not wait.
