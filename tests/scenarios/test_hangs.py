"""Hangs from public bug reports, and others that need more than the hook, in real ranks."""

import os
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cluster.needs import lacks, program, until

pytestmark = pytest.mark.slow
# The test hosts share a kernel, so UCX would take them for one machine.
OPEN_MPI = "-e MPI4PY_MPIABI=openmpi -e UCX_TLS=tcp,self"


@pytest.fixture
def mpi(isolated):
    program("mpirun", "openmpi-bin")
    if not find_spec("mpi4py"):
        lacks("needs mpi4py, from the extra `launchers`")


def await_finding(user, kind):
    def is_awaited(finding):
        return finding["kind"] == kind

    (finding,) = user.await_status(lambda status: any(map(is_awaited, status.findings))).findings
    return finding


def test_a_hang_in_the_first_collective_is_stopped_and_fixed_unattended(user, mpi):
    """gloo stands in for NCCL, and an all_gather that never ends for the GPUs' broken link."""
    options = "--stall-after 6 --on-stall stop --auto-fix 1 --notify 'echo $RANKTOP_EVENT >> told'"
    launch = f"-H n1 -n 2 --launcher mpirun {OPEN_MPI}"
    result = user(f"run --json {launch} {options} resume.py --broken-p2p")
    assert [end["state"] for end in result.events("end")] == ["stopped", "succeeded"], result
    told = user.project / "told"
    until(lambda: told.read_text().split() == ["stall", "failure", "end"], told.read_text)


def test_an_mpi_broadcast_against_torchs_is_named_and_its_stacks_are_saved(user, mpi):
    """The calls are real; gloo stands in for NCCL."""
    stop = "--stall-after 4 --on-stall stop"
    result = user(
        f"run --json -H n1,n2 -n 2 --launcher mpirun {OPEN_MPI} {stop} resume.py --resume"
    )
    cause = result.end["cause"]
    assert (cause["kind"], cause["ranks"]) == ("collective-mismatch", [0]), result
    (saved,) = user.home.glob("runs/*/attempt-1/stacks.txt")
    odd, rest = saved.read_text().split("\n\n")
    assert odd.startswith("rank 0 on n1 at resume.py:") and "comm.bcast(" in odd
    assert rest.startswith("ranks 1-3 on n1, n2 at resume.py:")
    assert str(saved) in user("status").out
    user.await_nothing_left()


def test_mpi4py_started_without_mpi_is_retried_under_mpirun(user, mpi):
    result = user(f"run --json -H n1,n2 {OPEN_MPI} resume.py")
    assert result.lines(1)[-1] == "rank 0 of 1 has trained", result
    (mismatch,) = result.findings
    assert (mismatch["kind"], mismatch["fixes"][0]["launcher"]) == ("launcher-mismatch", "mpirun")
    result = user("retry --json --fix use-mpirun")
    assert (result.lines(1)[-1], result.findings) == ("rank 1 of 2 has trained", []), result


def test_launchers_that_all_think_they_are_node_0_are_given_their_ranks(user, isolated):
    """The hosts' own loopback interfaces stand in for separate machines."""
    user.write(
        "launch.sh", f"{sys.executable} -m torch.distributed.launch --nnodes 2 train.py --steps 2"
    )
    user.start("-H n1,n2 --launcher none sh launch.sh")
    found = await_finding(user, "rendezvous-failure")
    assert (found["kind"], found["hosts"]) == ("rendezvous-failure", ["n1", "n2"])
    assert "127.0.0.1:29500" in found["evidence"][1]["text"]
    result = user("retry --json --fix set-node-rank")
    assert (result.status, result.lines(1)[-1]) == (0, "training finished"), result


def test_the_line_of_a_rank_that_holds_the_gil_is_read_on_a_node_without_py_spy(user, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    Path(packages, "torch.pth").write_text(str(Path(find_spec("torch").origin).parents[1]))
    os.mkfifo(user.project / "fifo")
    user.start(f"-H n1,n2 --python {tmp_path}/env/bin/python holds_the_gil.py")
    stall = await_finding(user, "rank-stalled")
    assert stall["ranks"] == [1]
    if not any("ptrace" in item["text"] for item in stall["evidence"]):
        stall = user.await_status(lambda status: "fifo" in str(status.findings)).findings[0]
        assert stall["evidence"][0]["source"] == "py-spy"
    os.close(os.open(user.project / "fifo", os.O_WRONLY))
    assert user("attach --json").status == 0
