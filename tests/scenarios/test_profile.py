"""`ranktop profile` on real gloo jobs. Each job shows several causes in turn."""

import json

import pytest

from tests.cluster.needs import until
from tests.cluster.ordinary import environment, torchs_folder
from tests.scenarios.test_slurm_jobs import await_text, sbatch
from tests.scenarios.test_via import Laptop

PARTS = {"input", "compute", "communication", "checkpoint", "gc", "other"}


def line_of(user, words):
    lines = (user.project / "paced.py").read_text().split("\n")
    return next(number for number, line in enumerate(lines, 1) if words in line)


def switch(user, mode):
    user.write("mode", mode)
    for rank in (0, 1):
        user.await_log(rank, f"mode {mode} ")


def ranks_of(result):
    ranks = result.events("profile")
    assert [rank["rank"] for rank in ranks] == [0, 1], result
    for rank in ranks:
        assert set(rank["shares"]) == PARTS and sum(rank["shares"].values()) == pytest.approx(1)
    return ranks


def blames_the_loader_of_rank_1(user, result):
    waiting, slow = ranks_of(result)
    assert slow["shares"]["input"] > 0.25 > waiting["shares"]["input"], result
    assert line_of(user, "The slow read") in [line["line"] for line in slow["lines"][:2]], result
    assert (result.findings[0]["kind"], result.findings[0]["ranks"]) == ("slow-input", [1]), result
    return waiting


def all_reduces(path):
    """By rank: when each began and ended."""
    events, found = json.loads(path.read_text())["traceEvents"], {}
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    for event in sorted(
        (e for e in events if e["name"] == "gloo:all_reduce"), key=lambda e: e["ts"]
    ):
        found.setdefault(names[event["pid"]], []).append((event["ts"], event["ts"] + event["dur"]))
    return found


@pytest.mark.slow
def test_a_compiled_job_is_profiled_traced_and_seen_to_hang_and_die(user, isolated):
    user.write("mode", "one")
    user.start("-H n1,n2 -n 1 paced.py --compile")
    switch(user, "one")
    own = dict(user.env)
    with Laptop(user, isolated).login_node():
        result = user("--via login profile --json --seconds 2 --trace trace.json")
    user.env = own
    assert result.status == 0, result
    waiting = blames_the_loader_of_rank_1(user, result)
    assert waiting["shares"]["communication"] > 0.25 and waiting["step_seconds"] >= 0.4, result
    traced = all_reduces(user.project / "trace.json")
    assert sorted(traced) == ["rank 0 on n1", "rank 1 on n2"], traced
    # The first rank begins each long before the other, and can't end it before that one begins.
    (began, ended), (other_began, _) = traced["rank 0 on n1"][-1], traced["rank 1 on n2"][-1]
    assert began - 1e6 < other_began < ended + 1e5, traced

    switch(user, "gc-and-profiler")
    result = user("profile --json --seconds 1 --trace none.json --rank 1")
    assert result.status == 1 and "rank 1: the script has a profiler of its own" in result.err
    assert all(rank["shares"]["gc"] > 0.05 for rank in ranks_of(result)), result
    assert not (user.project / "none.json").exists()

    switch(user, "hang")
    assert len({line for line in user("logs --rank 0").out.split("\n") if "compiled" in line}) == 1
    results = []

    def said():
        return " ".join(results[-1].out.split())

    # Rank 0 has made its last step earlier, so one profile may name it alone.
    until(lambda: results.append(user("profile --seconds 2")) or "rank 1 made no step" in said())
    assert results[-1].status == 1 and "[slow-input" not in said(), said()

    screen = user.terminal("attach", 100, 30)
    screen.expect("mode hang")
    screen.press("s")
    screen.expect("● input")
    user.write("mode", "die")
    screen.expect("partial")
    screen.expect("ended after")
    assert not list(user.home.glob("runs/*/*/requests/*.trace"))


@pytest.mark.slow
def test_a_slurm_job_is_profiled_by_an_installed_hook_or_by_py_spy(user, slurm):
    hooked = environment(user.project / "env", packages=torchs_folder())
    assert user(f"hook install --python {hooked}").status == 0
    user.write("mode", "one")
    python = f"$([ $RANK = 0 ] && echo {hooked} || echo python)"
    user.write("rank.sh", f"export RANK=$SLURM_PROCID; exec {python} paced.py")
    variables = "MASTER_ADDR=g1 MASTER_PORT=29417 WORLD_SIZE=2"
    job = sbatch(user, "-p gpu -N 2", f"{variables} srun sh rank.sh")
    await_text(user.project / f"slurm-{job}.out", "mode one")
    result = user(f"profile --json --seconds 2 --trace trace.json {job}")
    blames_the_loader_of_rank_1(user, result)
    assert [rank["seen_by"] for rank in ranks_of(result)] == ["cpu", "py-spy"], result
    assert result.status == 1 and "rank 1: a trace needs the hook" in result.err, result
    assert list(all_reduces(user.project / "trace.json")) == ["rank 0 on g1"]
