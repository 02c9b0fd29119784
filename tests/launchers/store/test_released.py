"""What version 0.1.0 stored still opens whole.

`released/0.1.0` holds its files byte for byte: a project folder, and the RANKTOP_HOME beside it.
"""

import json
import shutil
import sys
from pathlib import Path
from secrets import token_hex
from socket import gethostname

import pytest

from ranktop.tui._picker.last_choices import recall

STORED = Path(__file__).with_name("released") / "0.1.0"
# Each run's exit status, its attempts, and the lines of its last attempt's ranks.
RUNS = {
    "reach-1": (0, ["failed", "succeeded"], [["using eth0", "done --lr 0.1"]] * 2),
    "flaky-2": (0, ["failed", "succeeded"], [["attempt 2 --resume"]]),
    "wait-3": (1, ["stopped"], [["attempt 1"]] * 2),
    "synced-4": (0, ["succeeded"], [[f"{rank} 4 from-setup"] for rank in range(4)]),
    "local-5": (0, ["succeeded"], [["0 1 from-the-shell"]]),
}


def move_in(user):
    """As if this user had written them, on this machine."""
    shutil.copytree(STORED / "project", user.project, dirs_exist_ok=True)
    shutil.copytree(STORED / "ranktop", user.home)
    machine = "lab" if user.cluster and user.cluster.isolated else gethostname()
    here = {
        "/srv/ada/project": str(user.project),
        "/srv/ada/ranktop": str(user.home),
        "/srv/lab/cluster/home": user.env["HOME"],
        "/srv/venv": sys.prefix,
        '"machine": "lab"': f'"machine": "{machine}"',
    }
    # A test ends its processes by their run's token, so tests that run at once can't share one.
    for path in user.home.glob("runs/*/run.json"):
        here[json.loads(path.read_text())["token"]] = token_hex(4)
    for path in user.home.glob("**/*.json"):
        text = path.read_text()
        for old, new in here.items():
            text = text.replace(old, new)
        path.write_text(text)
    return user


def test_every_run_is_listed(alone):
    listed = move_in(alone)("ls --json")
    assert [(run["run"], run["state"]) for run in listed.events()] == [
        (name, attempts[-1]) for name, (_, attempts, _) in RUNS.items()
    ]
    assert not listed.err


@pytest.mark.parametrize("run", RUNS)
def test_a_run_is_read_by_every_command(alone, run):
    status, attempts, lines = RUNS[run]
    replay = move_in(alone)(f"attach --json {run}")
    assert (replay.status, replay.end["state"]) == (status, attempts[-1]), replay
    assert [replay.lines(rank) for rank in range(len(lines))] == lines
    assert alone(f"status --json {run}").states == dict.fromkeys(range(len(lines)), attempts[-1])
    assert alone(f"logs --rank 0 {run}").out.splitlines() == lines[0]
    assert [attempt["state"] for attempt in alone(f"attempts --json {run}").events()] == attempts
    report = alone(f"report {run}")
    assert (report.status, lines[0][-1] in report.out) == (0, True), report


def test_earlier_attempts_keep_their_cause_and_what_followed(alone):
    failed = move_in(alone)("status --attempt 1 reach-1").out
    assert "[wrong-interface]" in failed and "GLOO_SOCKET_IFNAME=eth0 (was eth7)" in failed
    assert "ConnectionResetError" in alone("logs --attempt 1 flaky-2").out
    assert [a["by"] for a in alone("attempts --json flaky-2").events()] == ["user", "restart"]


@pytest.mark.parametrize(
    ("run", "lines"),
    [
        ("reach-1", RUNS["reach-1"][2]),
        ("flaky-2", [["attempt 3 --resume"]]),
        ("wait-3", [["attempt 2"]] * 2),
        ("synced-4", RUNS["synced-4"][2]),
        ("local-5", RUNS["local-5"][2]),
    ],
)
def test_a_run_is_retried_as_it_was_launched(user, isolated, run, lines):
    again = move_in(user)(f"retry --json {run}")
    assert (again.status, [again.lines(rank) for rank in range(len(lines))]) == (0, lines), again


def test_the_saved_fix_and_the_remembered_one_still_apply(user, isolated):
    assert move_in(user)("run --json -j reach").lines(1)[0] == "using eth0"
    (known,) = user("fixes --json").events()
    assert (known["id"], known["worked_in"]) == ("set-interface", "reach-1")
    assert user("run --json -H n1,n2 --fix set-interface reach.py").lines(1)[0] == "using eth0"


def test_the_picker_recalls_its_choices(alone, monkeypatch):
    monkeypatch.setenv("RANKTOP_HOME", str(move_in(alone).home))
    monkeypatch.chdir(alone.project)
    choices = recall()
    assert choices.form.command == "show.py --lr 3e-4"
    assert choices.ticks == (("cluster pair", "n1", None), ("cluster pair", "n2", None))
