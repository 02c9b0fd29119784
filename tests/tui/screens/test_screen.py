"""The run screen on run folders that are written here, as a supervisor would."""

import fcntl

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktop.launchers._spec.job import Job
from ranktop.launchers._store import records
from ranktop.launchers._store.folder import RunFolder
from ranktop.launchers._store.journal import Journal
from ranktop.probes._findings import Evidence, Finding, Fix
from ranktop.tui._app import RanktopApp
from ranktop.tui._logs.logfile import LogFile
from ranktop.tui._widgets.gauge import sparkline
from ranktop.tui._widgets.log_view import wrapped


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKTOP_HOME", str(tmp_path))
    run = RunFolder.create(Job(("train.py",), "/p"))
    journal = Journal(run.latest(), 1)

    def begin(ranks, per_node=2):
        nodes = [
            records.PlannedNode(f"n{node}", tuple(range(first, min(ranks, first + per_node))))
            for node, first in enumerate(range(0, ranks, per_node))
        ]
        journal.add(records.Run(None, ("train.py", "[/x]"), ("n0",), None, None, ()))
        journal.add(records.Plan("direct", ranks, nodes=tuple(nodes)))
        for rank in range(ranks):
            journal.add(records.Rank(rank, f"n{rank // per_node}", "running", 1, None, None))
        return RanktopApp(run), journal, lambda rank: run.latest().log(rank, 0)

    with run.lock.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield begin
    journal.close()


async def sees(pilot, *present, absent=()):
    for _ in range(200):
        await pilot.pause(0.02)
        text = "\n".join(strip.text for strip in pilot.app.screen._compositor.render_strips())
        if all(part in text for part in present) and not any(part in text for part in absent):
            return text
    pytest.fail(f"wanted {present} without {absent}:\n{text}")


async def test_scrolling_stops_following_and_g_follows_again(record):
    app, _, log = record(1)
    log(0).write_text("".join(f"line {n}.\n" for n in range(1000)))
    async with app.run_test(size=(80, 24)) as pilot:
        await sees(pilot, "line 999.")
        await pilot.press("k")
        with log(0).open("a") as file:
            file.write("new line\n")
        await sees(pilot, "line 998.", "scrolled", absent=["line 999.", "new line"])
        await pilot.press("g")
        await sees(pilot, "line 0.")
        await pilot.press("pagedown")
        await sees(pilot, "line 20.", absent=["line 0."])
        await pilot.press("G")
        await sees(pilot, "new line", absent=["scrolled"])


async def test_a_progress_bar_overwrites_its_line(record):
    app, _, log = record(1)
    log(0).write_text("epoch 1\n" + "".join(f"\rat {n}%" for n in range(5000)))
    async with app.run_test(size=(80, 24)) as pilot:
        await sees(pilot, "epoch 1", "at 4999%", absent=["at 4998%"])


async def test_text_stays_text_everywhere(record):
    app, journal, log = record(2)
    odd = "[rank0]: [/data] [PG ID=0] $x \x1bc\x1b]0;t\x07end"
    log(0).write_text(odd + "\n")
    finding = Finding(
        id="f", kind="unknown", summary=odd, evidence=(Evidence("log", 0, "n0", odd),)
    )
    journal.add(records.FindingRecord.of(finding, 0))
    async with app.run_test(size=(120, 30)) as pilot:
        shown = "[rank0]: [/data] [PG ID=0] $x end"
        await sees(pilot, f"unknown {shown}", f"┃{shown}", "train.py '[/x]'", absent=["\x1b"])
        await pilot.press("f")
        await sees(pilot, f"rank 0: {shown}")


async def test_nccl_lines_are_marked_in_their_pane(record):
    app, _, log = record(1)
    log(0).write_text("n0:1:2 [0] init.cc:9 NCCL WARN Cuda failure\nn0:1:2 [0] NCCL INFO fine\n")
    async with app.run_test(size=(80, 24)) as pilot:
        await sees(pilot, "▌n0:1:2 [0] init.cc:9 NCCL WARN", absent=["▌n0:1:2 [0] NCCL INFO"])
        parts = [part for strip in app.screen._compositor.render_strips() for part in strip]
        warn, info = (
            next(part.style.bgcolor for part in parts if word in part.text)
            for word in ("NCCL WARN", "NCCL INFO")
        )
        assert warn != info


async def test_zoom_wrap_and_help(record):
    app, _, log = record(4)
    log(1).write_text("x" * 100 + "far right\n")
    async with app.run_test(size=(80, 24)) as pilot:
        await sees(pilot, "rank 0", "rank 3", "far right", "q detach")
        await pilot.press("tab", "z", "w")
        await sees(pilot, "rank 1", absent=["rank 0", "far right"])
        await pilot.press("right", "right", "right")
        await sees(pilot, "far right")
        await pilot.press("escape", "escape")
        await sees(pilot, "rank 0", "rank 3")
        await pilot.press("question_mark")
        await sees(pilot, "next pane", "the job keeps running", "unknown")


@pytest.mark.parametrize(
    ("ranks", "size"), [(16, (80, 24)), (1024, (80, 24)), (64, (200, 50)), (4, (30, 8))]
)
async def test_the_rank_at_fault_is_brought_into_view(record, ranks, size):
    app, journal, _ = record(ranks, per_node=8)
    async with app.run_test(size=size) as pilot:
        await sees(pilot, "rank 0 ·")
        finding = Finding(id="f", kind="killed", summary="Gone", ranks=(ranks - 1,))
        journal.add(records.FindingRecord.of(finding, 0))
        await sees(pilot, f"rank {ranks - 1} ·", "✗ killed Gone")
        await pilot.press("tab")
        await sees(pilot, "rank 0 ·")


async def test_keys_in_a_burst_do_not_scroll_by_another_ranks_offsets(record):
    app, _, log = record(3)
    log(0).write_text("a long log\n" * 1000)
    log(1).write_text("short\n")
    async with app.run_test(size=(80, 24)) as pilot:
        await sees(pilot, "a long log")
        await pilot.press("z")
        app.screen.action_select(1)
        app.screen.action_zoom()
        app.screen.action_move(1)
        await sees(pilot, "short", "a long log", absent=["scrolled"])


@given(st.lists(st.text("aé ", max_size=700)), st.booleans())
def test_a_log_reads_the_same_in_both_directions(tmp_path_factory, lines, unfinished):
    path = tmp_path_factory.getbasetemp() / "log"
    path.write_text("".join(f"{line}\n" for line in lines) + "last" * unfinished)
    log = LogFile(path)
    forwards = list(log.after(0))
    assert [line.text for line in forwards] == lines + ["last"] * unfinished
    assert list(log.before(log.size())) == forwards[::-1]


def test_an_unknown_reading_is_not_drawn_as_zero():
    assert sparkline([0, None, 50, 100], 100, 5) == " ▁·▅█"


def offer(journal, *names, **more):
    fixes = tuple(
        Fix(name, f"Set {name}", "fix", "none", True, env={"*": {name: "1"}}, **more)
        for name in names
    )
    finding = Finding(id="f", kind="nccl-error", summary="It broke", fixes=fixes)
    journal.add(records.FindingRecord.of(finding, 0))
    journal.add(records.End("failed", finding))


def next_job(journal):
    return journal.state.folder.run.attempts()[1].request.job


async def test_fixes_are_combined(record):
    app, journal, _ = record(2)
    offer(journal, "A", "B", "C", proven=True)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("r")
        await sees(pilot, "localhost: C=1", "proven on these nodes; cost: none")
        await pilot.press("space", "tab", "tab", "space", "y")
        await sees(pilot, "[x] Set C", "[ ] Set B", "In all")
        assert app.clipboard == "export A=1\nexport C=1\n"
        await pilot.press("r")
        await sees(pilot, "attempt 2")
        await pilot.press("a")
        await sees(pilot, "Attempt 1", "Attempt 2", "nccl-error: It broke")
    assert next_job(journal).env == {"A": "1", "C": "1"}


async def test_a_fix_is_edited_and_a_bad_edit_is_refused(record):
    app, journal, _ = record(2)
    offer(journal, "A")
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("r", "e", "backspace", *"[q]", "tab", "x", "enter")
        await sees(pilot, "directx")
        await pilot.press("backspace", "tab", "3", "tab", "tab", *"--resume", "enter")
        await sees(pilot, "A='[q]'", "→ 3", "arguments: --resume")
        await pilot.press("enter")
        await sees(pilot, "attempt 2")
    job = next_job(journal)
    assert (job.env, job.nproc_per_node, job.command[-1]) == ({"A": "[q]"}, 3, "--resume")


async def test_the_bell_rings_once_for_a_stall_and_once_for_the_end(record, monkeypatch):
    app, journal, _ = record(2)
    rung = []
    monkeypatch.setattr(app, "bell", lambda: rung.append(1))
    async with app.run_test() as pilot:
        for words in ("stuck", "still stuck"):
            journal.add(records.FindingRecord(id="s", kind="rank-stalled", summary=words, order=0))
            await sees(pilot, words)
        assert len(rung) == 1
        journal.add(records.End("stopped", None))
        await sees(pilot, "stopped")
    assert len(rung) == 2


@given(st.text("ab ", max_size=60), st.integers(1, 12))
def test_wrapping_loses_only_blanks(line, width):
    rows = wrapped(line, width)
    assert rows and max(map(len, rows)) <= width
    assert "".join(rows).replace(" ", "") == line.replace(" ", "")
