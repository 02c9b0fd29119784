"""A new attempt costs no more after many others."""

from contextlib import closing

from ranktop.launchers._runs import ending
from ranktop.launchers._runs.rebuilding import Essentials
from ranktop.launchers._spec.job import Job
from ranktop.launchers._store import records
from ranktop.launchers._store.folder import RunFolder
from ranktop.launchers._store.journal import Journal
from ranktop.launchers._store.state import AttemptState


def test_restarts_do_not_read_the_earlier_attempts_again(tmp_path, monkeypatch):
    run = RunFolder.create(Job(("train.py",), "/p", max_restarts=30), root=tmp_path)
    essentials, loaded, load = Essentials(run), [], AttemptState.load
    monkeypatch.setattr(AttemptState, "load", lambda a: loaded.append(a.number) or load(a))
    for _ in range(30):
        with closing(Journal(run.latest(), 1)) as journal:
            essentials.keep(journal.state)
            ending.end(journal, records.End("failed", None))
            essentials.release(journal.state)
    assert loaded.count(2) == loaded.count(29) == 3
    assert run.latest().request.reason.startswith("restart 30 of 30")
    with closing(Journal(run.latest(), 1)) as journal:
        essentials.keep(journal.state)
    run.remove()
    assert essentials.rebuild()
    assert [bool(load(attempt).end) for attempt in run.attempts()] == [True] * 30 + [False]
