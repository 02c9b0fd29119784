"""`ranktop rm`."""

import json


def test_ended_runs_are_removed_by_name_or_by_age_and_a_live_one_is_not(alone):
    for name in ("old", "new"):
        assert alone(f"run --name {name} true").status == 0
    alone.start("count.py")
    attempt = alone.home / "runs/old-1/attempt-1"
    alone.await_status(lambda status: status.states == {0: "running"})
    records = map(json.loads, (attempt / "journal.jsonl").read_text().splitlines())
    aged = (json.dumps(record | {"time": record["time"] - 9 * 86400}) for record in records)
    (attempt / "journal.jsonl").write_text("\n".join(aged) + "\n")
    (attempt / "snapshot.json").unlink()

    def runs():
        return [run["run"] for run in alone("ls --json").events()]

    assert (alone("rm").status, alone("rm new-2 absent").status) == (2, 2)
    assert alone("rm --older-than 7 --dry-run").out.startswith("Would remove old-1, ")
    assert runs() == ["old-1", "new-2", "count-3"]
    assert [event["run"] for event in alone("rm --older-than 7 --json").events()] == ["old-1"]
    result = alone("rm --force count-3 new")
    assert (result.status, "count-3 is kept: it is live" in result.err) == (1, True)
    assert runs() == ["count-3"]
    assert [path.name for path in alone.home.glob(".removed-*")] == []


def test_a_damaged_run_is_removed_only_with_force(alone):
    alone("run true")
    (alone.home / "runs/true-1/attempt-1/job.json").write_text("{")
    assert "job.json can't be read" in alone("rm 1").err
    assert alone("rm --force 1").status == 0
    assert "No runs yet" in alone("ls").out
