"""A profile from the request to the screen and the trace's file, with made-up ranks."""

import asyncio
import gzip
import json
import zlib

import pytest
from msgspec.structs import replace

from ranktop.launchers._profiling import asking, taking
from ranktop.launchers._store import requests
from ranktop.launchers._store.state import AttemptState
from ranktop.probes._diagnosis.profile.measured import Line, Traced
from ranktop.probes._node.inrank.profiling.trace_file import MARK
from ranktop.tui._app import RanktopApp
from ranktop.tui._cli.main import main
from tests.probes.diagnosis.test_profile import measured, thousand_ranks
from tests.tui.driver import sees


class Ranks:
    """Each node's clock, and each profiler's, is off by another amount."""

    def __init__(self, answers, ended=()):
        self._answers, self._ended = answers, ended
        self._asked = 0

    def hosts(self):
        return {rank: f"gpu{rank}" for rank in self._answers}

    def has_ended(self, rank):
        return rank in self._ended and self._asked > 0

    async def ask(self, ranks, order):
        self._asked += 1

        def answer(rank):
            traced = Traced("done", marked_at=500 * rank + rank / 10) if "trace" in order else None
            return replace(self._answers[rank], id=order["id"], passes=9, trace=traced)

        return {rank: answer(rank) for rank in ranks if self._answers[rank]}

    def clock_offset(self, rank):
        return 1e9 - 500 * rank

    async def trace_part(self, rank, offset):
        """Rank 1 began 0.1 s after rank 0, and both ended a collective at the same moment."""
        shared, zero = {"ph": "X", "pid": 77, "tid": 77, "dur": 0}, 7e6 * rank
        events = [
            {**shared, "name": MARK, "cat": "user_annotation", "ts": zero},
            {**shared, "name": "all_reduce", "ts": zero + 3e5 - rank * 1e5},
            {**shared, "name": "kernel", "pid": 0, "ts": zero},
            {**shared, "name": "arrow", "ph": "s", "id": 1, "ts": zero},
        ]
        return zlib.compress(json.dumps({"traceEvents": events}).encode()[offset:])


async def serve(run, ranks):
    while not (request := requests.waiting(run.folder, requests.TakeProfile)):
        await asyncio.sleep(0.02)
    requests.take(run.folder, request)
    await taking.Taking(run.folder, request, ranks).run()


async def command(run, ranks, *words):
    serving = asyncio.create_task(serve(run, ranks))
    status = await asyncio.to_thread(main, ["profile", "--seconds=1", *words])
    serving.cancel()
    assert not list(run.folder.path.glob("requests/*"))
    return status


async def test_a_thousand_ranks_fit_a_small_screen(recording):
    run = recording(1, 2)
    run.prints(0, "hello\n")
    answers = thousand_ranks()
    answers[0] = replace(answers[0], lines=(Line("/p/a.py", 3, "save(x[/b])", "checkpoint", 3),))
    async with RanktopApp(run.run).run_test(size=(80, 24)) as pilot:
        await sees(pilot, "hello")
        await pilot.press("s")
        await serve(run, Ranks(answers))
        await sees(pilot, "1024 ranks", "ranks 40-47", "rank 700", "a.py:3  save(x[/b])", "▒▒▒")
        await pilot.press("escape")
        await sees(pilot, "hello")


async def test_ranks_that_die_or_are_silent_give_a_partial_answer(recording, capsys, monkeypatch):
    monkeypatch.setattr(taking, "_PATIENCE", 0)
    whole = measured(compute=0.3333, unsplit=0.3333, input=0.3334)
    ranks = Ranks({0: whole, 1: replace(whole, is_done=False), 2: None}, ended=[1])
    assert await command(recording(3, 1), ranks, "--json") == 1
    said = capsys.readouterr()
    *events, finding = map(json.loads, said.out.splitlines())
    assert [e["partial"] for e in events] == [None, "ended after 10 s", "gave no answer"]
    assert [sum(e["shares"].values()) for e in events] == pytest.approx([1, 1, 1])
    assert events[0]["shares"]["other"] == events[0]["compute_or_communication"] == 0.3333
    assert finding["kind"] == "slow-input" and "The profile is partial" in said.err


async def test_the_profile_of_a_killed_command_ends_and_leaves_nothing(recording, monkeypatch):
    monkeypatch.setattr(taking, "_VIEWERS_SILENCE", 0.1)
    run = recording(1, 1)
    requests.send(run.folder, requests.TakeProfile(3600, id="killed"))
    ranks = Ranks({0: replace(measured(compute=1), is_done=False)})
    await asyncio.wait_for(serve(run, ranks), 20)
    assert not list(run.folder.path.glob("requests/*"))


async def test_a_profile_goes_on_while_its_command_waits(recording, monkeypatch):
    class Clock:
        """A second passes each time that the command has looked."""

        now = 0

        def monotonic(self):
            return self.now

    class Long(Ranks):
        async def ask(self, ranks, order):
            for _ in range(10):
                clock.now += 1
                asked.poll()
            return await super().ask(ranks, order) if clock.now > 90 else {}

    run, clock = recording(1, 1), Clock()
    monkeypatch.setattr(taking, "_ASK_EVERY", 0)
    for module in (taking, asking):
        monkeypatch.setattr(module, "time", clock)
    asked = asking.Asked(AttemptState.load(run.folder), requests.TakeProfile(120, id="long"))
    await serve(run, Long({0: measured(compute=1)}))
    assert requests.reply_to(run.folder, asked.request).profile.ranks[0].has_samples


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ('get(os.getenv("API_TOKEN", "Zq81hfJs92kdLLa0"))', 'get(os.getenv("API_TOKEN", "***"))'),
        ('wandb.login(key="0123456789abcdef0123456789abcdef01234567")', "wandb.login(key=***)"),
        ("token = next(tokens)", "token = next(tokens)"),
    ],
)
async def test_a_key_in_a_line_of_the_script_is_masked(recording, capsys, source, shown):
    answer = replace(measured(compute=1), lines=(Line("/p/a.py", 3, source, "compute", 3),))
    await command(recording(1, 1), Ranks({0: answer}), "--json")
    assert json.loads(capsys.readouterr().out)["lines"][0]["source"] == shown


async def test_traces_are_merged_on_one_clock(recording, tmp_path):
    ranks, path = Ranks(dict.fromkeys(range(3), measured(compute=1))), tmp_path / "t.json.gz"
    assert await command(recording(3, 1), ranks, f"--trace={path}", "--rank=0-1") == 0
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]

    def named(name):
        return [event for event in events if event["name"] == name]

    first, second = named("all_reduce")
    assert first["ts"] == pytest.approx(second["ts"], abs=1)
    assert first["pid"] != second["pid"] and first["tid"] != second["tid"]
    assert len({event["id"] for event in named("arrow")}) == 2
    names = [event["args"]["name"] for event in named("process_name")]
    assert names[2:] == ["rank 1 on gpu1", "rank 1 on gpu1, GPU 0"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "has --no-hook"),
        ("--seconds 0", "from 1 to 3600"),
        ("--rank 0", "needs --trace"),
        ("--trace t.json --rank 0-2", "has no ranks 1, 2"),
        ("--trace absent/t.json", "can't be written"),
        ("--trace /dev/null/t.json", "can't be written"),
        ("nothing", "no run 'nothing'"),
    ],
)
def test_what_can_not_be_profiled_is_refused(recording, capsys, monkeypatch, tmp_path, line, words):
    monkeypatch.chdir(tmp_path)
    recording(1, 1, hook=False)
    assert main(["profile", *line.split()]) == 2
    assert words in capsys.readouterr().err
