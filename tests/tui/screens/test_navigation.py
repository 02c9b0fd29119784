"""Looking around a run: search, the merged log, the heat map and the details."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktop.tui._app import RanktopApp
from ranktop.tui._logs import search
from ranktop.tui._logs.merging import Merger
from tests.tui.runs import failing
from tests.tui.screens.test_screen import sees


async def test_the_culprit_rank_0_and_the_pinned_get_the_panes(recording):
    async with RanktopApp(failing(recording).run).run_test(size=(80, 24)) as pilot:
        await sees(pilot, "rank 42 ·", "rank 0 ·")
        await pilot.press("h", "down", "right", "P", "enter")
        text = await sees(pilot, "rank 42 ·", "rank 0 ·", "pinned")
        assert len(re.findall(r"rank \d+ · gpu[67] · pinned", text)) == 1
        await pilot.press("h")
        await sees(pilot, "heat map")
        await pilot.click("#cells", offset=(8, 0))
        await sees(pilot, "━ rank 1 ·")


async def test_search_errors_and_evidence_lead_to_the_line(recording):
    run = failing(recording)
    for rank in (3, 60):
        run.prints(rank, f"Saved shard {rank}\n" + "more\n" * 50)
    async with RanktopApp(run.run).run_test(size=(80, 24)) as pilot:
        await pilot.press(*"/saved shard", "enter")
        await sees(pilot, "▶Saved shard 3")
        await pilot.press("n")
        await sees(pilot, "▶Saved shard 60")
        await pilot.press("y")
        assert pilot.app.clipboard == "Saved shard 60\n"
        await pilot.press("e")
        await sees(pilot, "▶KeyError")
        await pilot.press("G", *"/nowhere", "enter")
        await sees(pilot, "“nowhere” was not found", absent=["▶"])
        await pilot.press("tab", "f", "enter")
        await sees(pilot, "▶KeyError: '[/label]'")


async def test_a_pause_holds_the_view(recording):
    run = recording(1, 1)
    run.prints(0, "step 1 loss 2.5\n")
    async with RanktopApp(run.run).run_test(size=(80, 24)) as pilot:
        await sees(pilot, "loss 2.5")
        await pilot.press("space")
        run.prints(0, "step 2 loss nan\nstep 3 loss nan\n")
        await sees(pilot, "paused, 2 new lines", absent=["step 3"])
        await pilot.press("space")
        await sees(pilot, "step 3 loss nan")
        await pilot.press("ctrl+p", *"heat map")
        await sees(pilot, "key: h", absent=["key: m"])
        await pilot.press("enter")
        await sees(pilot, "› heat map")
        await pilot.press("escape", "t")
        assert not pilot.app.current_theme.dark


async def test_the_merged_log_reaches_its_whole_history(recording):
    run = recording(1, 4)
    for first in range(0, 9000, 100):
        for rank in range(4):
            run.prints(
                rank,
                "".join(
                    f"[rank{rank}]: line {n:04} {'.' * 40}\n" for n in range(first, first + 100)
                ),
            )
        run.prints(2, f"alone {first}\n")
    async with RanktopApp(run.run).run_test(size=(80, 24)) as pilot:
        await pilot.press("m")
        await sees(pilot, "0-3 │ line 8999", "2 │ alone 8900")
        run.prints(1, "news\n")
        await sees(pilot, "1 │ news")
        await pilot.press("g")
        await sees(pilot, "0-3 ▶ line 0000")
        await pilot.press(*"/alone 1", "enter")
        await sees(pilot, "alone 100", "alone 1900", absent=["line 0"])
        await pilot.press("k", "enter")
        await sees(pilot, "▶alone 1800", "━ rank 2")


def test_pages_cover_the_journal_once_in_both_directions(recording):
    run = recording(1, 2)
    for number in range(300):
        run.prints(number % 2, f"{number} {'.' * 9000}\n")
        run.reads()
    merger = Merger(run.folder, 2)
    back, forth = [merger.before(merger.size())], [merger.after(0)]
    while back[0].start:
        back.insert(0, merger.before(back[0].start))
    while forth[-1].end < merger.size():
        forth.append(merger.after(forth[-1].end))
    for pages in (back, forth):
        numbers = [int(row.text.split()[0]) for page in pages for row in merger.rows(page)]
        assert len(pages) > 3 and numbers == list(range(300))


@given(st.lists(st.sampled_from(["a", "hit", "b hit c", "", "dddddd"]), max_size=30), st.booleans())
def test_a_search_visits_every_match_in_order(tmp_path_factory, lines, forwards):
    path = tmp_path_factory.getbasetemp() / "searched.log"
    path.write_text("".join(f"{line}\n" for line in lines))
    starts = [
        sum(len(one) + 1 for one in lines[:n]) for n, line in enumerate(lines) if "hit" in line
    ]
    found, at = [], search.Hit(0, 0 if forwards else 1 << 40)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_BLOCK", 16)
        for _ in starts:
            hit = search.find([path], at, forwards, search.for_text("hit"), bool)
            found.append(hit.line)
            at = hit._replace(line=hit.line + forwards)
    assert found == (starts if forwards else starts[::-1])
