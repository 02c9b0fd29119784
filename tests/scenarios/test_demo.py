"""`ranktop demo`: each fault on offer ends in a healthy run or in the right instruction."""

from contextlib import ExitStack, closing

import pytest

from tests.cluster.needs import lacks
from tests.cluster.user import User

CAUSES = {
    "stalled-rank": ("rank-stalled", [2], "prefetched.get()"),
    "collective-mismatch": ("collective-mismatch", [0], "dist.barrier()"),
    "exception": ("user-exception", [2], "KeyError"),
    "port-in-use": ("port-in-use", [0], "failed to listen"),
}


def offers(user):
    return {demo["name"]: demo for demo in user("demo --list --json").events("demo")}


def test_the_list_says_why_a_fault_is_not_on_offer(alone):
    demos = offers(alone)
    assert all(demos[name]["available"] for name in ("wrong-interface", "slow-input", *CAUSES))
    reason = demos["containers"]["reason"]
    assert reason in alone("demo --list").out.partition("Not available")[2]
    for name, words in (("containers", reason), ("nonsense", "demo --list")):
        refusal = alone(f"demo {name}")
        assert refusal.status == 2 and words in refusal.err


@pytest.mark.slow
def test_every_fault_ends_by_itself_without_a_terminal(alone, tmp_path):
    """All at once, because most of their time goes in waiting."""
    if reason := offers(alone)["no-mpirun"]["reason"]:
        lacks(reason)
    with ExitStack() as stack:
        users = {
            name: stack.enter_context(closing(User(tmp_path / name)))
            for name in (*CAUSES, "no-mpirun")
        }
        started = {name: user.spawn(f"demo --json {name}") for name, user in users.items()}
        mpi = User.finish(started.pop("no-mpirun"))
        assert [finding["kind"] for finding in mpi.findings] == ["launcher-mismatch"], mpi
        assert mpi.status == 0 and "rank 1 of 2 has joined" in mpi.lines(1)
        for name, (kind, ranks, words) in CAUSES.items():
            result = User.finish(started[name])
            cause = result.end["cause"]
            assert (result.status, cause["kind"], cause["ranks"]) == (1, kind, ranks), result
            assert any(words in item["text"] for item in cause["evidence"])
            assert cause["fixes"][0]["instructions"]
            users[name].await_nothing_left()
