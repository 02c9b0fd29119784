"""A real job whose journal is split into parts and thinned while it is being followed."""

import signal
from subprocess import CompletedProcess

import pytest

from ranktop.launchers._client.events import Feed, log_texts
from ranktop.launchers._store import records
from ranktop.launchers._store.folder import RunFolder
from tests.cluster.needs import until
from tests.cluster.user import Result

TINY_PARTS = """
    import sys

    if "_runs.supervisor" in " ".join(sys.orig_argv):
        from ranktop.launchers._store import journal

        journal._PART_BYTES, journal._PART_SECONDS = 3000, 0
"""
JOB = """
    import itertools, os, time

    for step in itertools.count():
        if os.path.exists("finish"):
            break
        print(step, flush=True)
        time.sleep(0.01)
    print("steps:", step)
"""


def finish(process, output):
    errors = process.communicate(timeout=100)[1]
    return Result(CompletedProcess(process.args, process.returncode, output.read_bytes(), errors))


@pytest.mark.slow
def test_every_line_arrives_once_through_thinning_and_a_killed_supervisor(alone, tmp_path):
    alone.env["PYTHONPATH"] = str(alone.write("tiny/sitecustomize.py", TINY_PARTS).parent)
    alone.write("steps.py", JOB)
    parts = alone.home / "runs/steps-1/attempt-1/journal"

    def await_thinning_of_the_present_part():
        last = max(until(lambda: list(parts.glob("*.jsonl")), "a second part"))
        until(last.with_suffix(".jsonl.gz").exists, f"{last.name} to be thinned")

    def read_on():
        for record in feed.read_new():
            if isinstance(record, records.Output):
                fed[record.rank] += log_texts(feed.lines(record))

    with open(tmp_path / "follower", "wb") as out, open(tmp_path / "lagging", "wb") as lagging_out:
        follower = alone.spawn("run --json -n 2 steps.py", stdout=out)
        await_thinning_of_the_present_part()
        lagging = alone.spawn("attach --json", stdout=lagging_out)
    until((tmp_path / "lagging").read_bytes, "the second viewer's first events")
    lagging.send_signal(signal.SIGSTOP)
    # A frozen process finishes the file that it has open. The screen closes it after each poll.
    feed, fed = Feed(RunFolder(parts.parents[1]).latest()), {0: [], 1: []}
    read_on()
    await_thinning_of_the_present_part()
    read_on()
    (supervisor,) = alone.processes("_runs.supervisor")
    supervisor.kill()
    await_thinning_of_the_present_part()
    lagging.send_signal(signal.SIGCONT)
    alone.touch("finish")

    results = [finish(follower, tmp_path / "follower"), finish(lagging, tmp_path / "lagging")]
    results.append(alone("attach --json"))
    read_on()
    for rank in (0, 1):
        steps = int(fed[rank][-1].removeprefix("steps: "))
        assert fed[rank] == [*map(str, range(steps)), f"steps: {steps}"]
        assert [result.lines(rank) for result in results] == [fed[rank]] * 3
    for result in results:
        numbers = [event["seq"] for event in result.events()]
        assert numbers == sorted(set(numbers))
        assert (result.status, result.end["state"], result.events("gap")) == (0, "succeeded", [])
