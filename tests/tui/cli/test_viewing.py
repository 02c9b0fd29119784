"""`ls`, `status`, `logs` and `compare`, on recorded runs."""

import json
import math
import re
import time

import pytest

from ranktop.launchers._store import records
from ranktop.launchers._store.folder import write_json
from ranktop.tui._cli.main import main
from ranktop.tui._cli.viewing.differences import arguments


@pytest.fixture
def ranktop(capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def call(*words, status=0):
        assert main(list(words)) == status
        return capfd.readouterr()[bool(status)]

    return call


def trained(recording, rate, state="succeeded", nodes=1, **settings):
    run = recording(nodes, 1, **settings)
    losses = (f"step {n} loss {2 * math.exp(-rate * n):.4f}\n" for n in range(1, 21))
    run.prints(0, "".join(losses))
    if state:
        run.journal.add(records.End(state, None))
    return run


def listed(ranktop, *words):
    return [json.loads(line)["run"] for line in ranktop("ls", "--json", *words).splitlines()]


def test_ls_shows_step_and_loss_and_filters(recording, ranktop):
    trained(recording, 0.1, name="lr 0.1", source="/home/me/a")
    trained(recording, 0.2, "failed", nodes=2, source="/home/me/ab")
    trained(recording, 0.05, None, source="/home/me/a/b")
    assert re.search(r"lr-0-1-1 +succeeded .* 20 +0\.2707 ", ranktop("ls"))
    first, failed, live = listed(ranktop)
    for words, fitting in {
        "--state failed,live": [failed, live],
        "--name train --state failed": [failed],
        "--name lr.0.*": [first],
        "-H gpu[1-4]": [failed],
        "--folder /home/me/a": [first, live],
        "--since 1h --until 2999-01-01": [first, failed, live],
        "--since 2999-01-01": [live],
        "--until 2d": [],
        "-n 2": [failed, live],
        "--sort loss -n 2": [failed, first],
    }.items():
        assert listed(ranktop, *words.split()) == fitting, words
    assert "None of the 3 runs" in ranktop("ls", "--name", "other")
    assert "no state 'done'" in ranktop("ls", "--state", "done", status=2)
    assert "'noon' is not a time" in ranktop("ls", "--since", "noon", status=2)


def test_status_says_when_and_where(recording, ranktop):
    run = trained(recording, 0.1, source="/home/me/a")
    shown, ended = ranktop("status"), run.journal.state.end.time
    assert re.search(time.strftime("Ended: +%Y-%m-%d %H:%M:%S", time.localtime(ended)), shown)
    for part in ("train.py --lr 3e-4", "/p on gpu0", "/home/me/a", str(run.folder.log(0, 0))):
        assert part in shown
    summary = json.loads(ranktop("status", "--json").splitlines()[0])
    assert (summary["ended"], summary["logs"]) == (ended, str(run.folder.path))


@pytest.mark.parametrize("lines", [0, 1, 3, 70_001, 10**9])
def test_tail_is_the_end_of_the_whole_log(recording, ranktop, lines):
    run = recording(1, 2)
    for first in range(0, 80_000, 5000):
        for rank in (0, 1):
            run.prints(rank, "".join(f"line {n} of {rank}\n" for n in range(first, first + 5000)))
    for options in ((), ("--rank", "0"), ("--rank", "0", "--timestamps")):
        whole = ranktop("logs", *options).splitlines()
        tail = ranktop("logs", "--tail", str(lines), *options).splitlines()
        assert len(whole) == (80_000 if options else 160_000)
        assert tail == (whole[-lines:] if lines else [])


def test_tail_looks_past_the_updates_of_a_bar(recording, ranktop):
    run = recording(1, 1)
    updates = "".join(f"\n\reval: {n}/500 [00:01<00:01]\x1b[A" for n in range(501))
    run.prints(0, f"one\ntwo\nthree\nfour\nfive\nsix\n{updates}\n\ndone\n")
    for options in ((), ("--rank", "0")):
        whole = ranktop("logs", *options).split("\n")
        assert len(whole) < 20
        assert ranktop("logs", "--tail", "6", *options).split("\n") == whole[-7:]


def test_each_line_has_the_time_when_it_came(recording, ranktop):
    run = recording(1, 2)
    run.prints(1, "one\ntwo\n")
    came = run.journal.state.get(records.Output, "rank-1.log").time
    stamp = time.strftime(r"%Y-%m-%d %H:%M:%S\.\d{3}", time.localtime(came))
    assert re.fullmatch(rf"({stamp} \[gpu0:1] (one|two)\n){{2}}", ranktop("logs", "--timestamps"))
    assert re.fullmatch(f"{stamp} one\n{stamp} two\n", ranktop("logs", "--timestamps", "--rank=1"))


def test_compare_shows_what_differed_and_the_curves(recording, ranktop):
    for rate, nodes, token in ((0.1, 1, "first-secret"), (0.2, 2, "other-secret")):
        env = {"RATE": str(rate), "SAME": "1", "HF_TOKEN": token}
        run = trained(recording, rate, nodes=nodes, env=env)
        write_json(run.folder.path / "code.json", {"files": {"a.py": "ab", "b.py": f"c{nodes}"}})
    shown = ranktop("compare", "train")
    rows = [re.split(" {2,}", line) for line in shown.split("\n\n")[0].splitlines()]
    assert [row for row in rows if row[0] != "time"] == [
        ["", "train-1", "train-2"],
        ["state", "succeeded", "succeeded"],
        ["step", "20", "20"],
        ["loss", "0.2707", "0.0366 (lowest)"],
        ["RATE", "0.1", "0.2"],
        ["HF_TOKEN", "***", "***"],
        ["b.py", "c1", "c2"],
        ["hosts", "gpu0", "gpu0, gpu1"],
        ["ranks", "1", "2"],
    ]
    assert re.search("0.0366┤ {80,}[^ ●]+\n", shown) and "● train-1   ○ train-2" in shown
    assert shown.count("●") > 10 and shown.count("○") > 10
    as_json = ranktop("compare", "1", "2", "--json")
    second = json.loads(as_json.splitlines()[1])
    assert second["differs"]["variables"] == {"RATE": "0.2", "HF_TOKEN": "***"}
    assert second["curve"][-1] == [20, 0.0366] and "secret" not in as_json
    assert "only train-1" in ranktop("compare", "1", "train-1", status=2)


def test_arguments_are_compared_by_name():
    words = "-m train data --lr -0.1 --amp --layers 1 2 --seed=3 model.dim=8 +x=1 out"
    assert arguments(words.split()) == {
        "program": "-m train",
        "argument 1": "data",
        "--lr": "-0.1",
        "--amp": "",
        "--layers": "1 2",
        "--seed": "3",
        "model.dim": "8",
        "+x": "1",
        "argument 2": "out",
    }
