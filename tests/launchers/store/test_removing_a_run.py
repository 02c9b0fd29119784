import os

from ranktop.launchers._spec.job import Job
from ranktop.launchers._store.folder import RunFolder


def test_a_run_goes_although_its_supervisor_still_writes(tmp_path, monkeypatch):
    run = RunFolder.create(Job(("train.py",), "/p"), root=tmp_path / "runs")
    remove_folder = os.rmdir

    def after_a_late_write(*args, **kwargs):
        if run.path.exists():
            (run.path / "heartbeat").touch()
        remove_folder(*args, **kwargs)

    monkeypatch.setattr(os, "rmdir", after_a_late_write)
    run.remove()
    assert [path.name for path in tmp_path.rglob("*")] == ["runs"]
