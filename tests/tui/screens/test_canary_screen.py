"""The canary's key and dialog, on a run folder that is written here, as a supervisor would."""

import fcntl

import pytest

from ranktop.launchers._client import control
from ranktop.launchers._spec.job import Job
from ranktop.launchers._store import records, requests
from ranktop.launchers._store.folder import RunFolder
from ranktop.launchers._store.journal import Journal
from ranktop.probes._diagnosis.rules import fixes
from ranktop.probes._findings import Finding, Fix
from ranktop.tui._app import RanktopApp
from tests.tui.screens.test_screen import sees


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKTOP_HOME", str(tmp_path))
    run = RunFolder.create(Job(("train.py",), "/p"))
    journal = Journal(run.latest(), 1)
    offered = (fixes.DISABLE_P2P, fixes.NCCL_DEBUG)
    hang = Finding(id="hang", kind="collective-hang", summary="All wait", fixes=offered)
    journal.add(records.FindingRecord.of(hang, 0))
    with run.lock.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield journal
    journal.close()


async def test_it_asks_before_a_stop_shows_errors_as_text_and_can_be_called_off(journal):
    folder = journal.state.folder
    async with RanktopApp(folder.run).run_test(size=(80, 24)) as pilot:
        await sees(pilot, "All wait")
        await pilot.press("c", "n")
        assert not folder.stop_requested() and not requests.waiting(folder, requests.RunCanary)
        await pilot.press("f", "c")
        await sees(pilot, "for the canary?")
        await pilot.press("y")
        await sees(pilot, "stopping the job")
        order = requests.waiting(folder, requests.RunCanary)
        assert order and folder.stop_requested()
        journal.add(records.End("stopped", None))
        journal.add(records.Canary(None, order.id, "running"))
        trial = {"stage": "joining", "change": "[b]", "error": "[/data]"}
        journal.add(records.Canary(1, order.id, "failed", **trial))
        await sees(pilot, "[b]: failed in init_process_group", "[/data]")
        await pilot.press("x")
        await sees(pilot, "Cancelling")
        assert not requests.waiting(folder, requests.RunCanary)


def test_a_disproved_fix_is_no_longer_offered_but_its_id_still_works(journal):
    disproved = (records.Disproved("disable-p2p", fixes.DISABLE_P2P.env),)
    journal.add(records.Canary(None, "a", "finished", disproved))
    assert [fix.id for fix in journal.state.fixes()] == ["nccl-debug"]
    assert control.find_fix(journal.state.folder.run, "disable-p2p").applicable
    proven = (Fix("disable-shm", "", "workaround", "", True, proven=True),)
    journal.add(
        records.FindingRecord(id="canary", kind="shm-exhausted", summary="", fixes=proven, order=1)
    )
    assert [fix.id for fix in journal.state.fixes()] == ["disable-shm", "nccl-debug"]
