"""How long `watch --once` looks, on a clock that is made up here."""

from types import SimpleNamespace

import pytest

from ranktop.launchers._spec.hosts import Host
from ranktop.launchers._spec.job import Job
from ranktop.launchers._watch import watcher as watching
from ranktop.probes._watched import ProcessSnapshot
from ranktop.tui._cli.commands.watch import _print_verdicts
from tests.probes.diagnosis.test_external_job import process


@pytest.mark.parametrize(("stall_after", "most"), [(None, 13), (20, 33)])
async def test_slow_hosts_are_named_and_not_waited_for(
    tmp_path, monkeypatch, capsys, stall_after, most
):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(watching, "time", SimpleNamespace(monotonic=lambda: clock.now))
    job = Job(("-",), "/", (Host("late"), Host("mute")), stall_after=stall_after)
    watcher = watching.Watcher(job, None, tmp_path, once=True)
    waiting = (process(0, 1, at_rendezvous=True, age=3),)

    async def tick():
        clock.now += 1
        if clock.now >= most - 3 or (stall_after and clock.now == 1):
            watcher.take_snapshot("late", ProcessSnapshot(processes=waiting))
            watcher._update_jobs()

    watcher.tick = tick
    await watcher.verdict(began=0)
    _print_verdicts(watcher, as_json=False)
    await watcher.close()
    told = capsys.readouterr().out
    assert clock.now == most
    assert "late was slow to answer" in told and "mute doesn't answer" in told
    assert "✓" not in told
