"""How the hook and py-spy read a process."""

import os
import shlex
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import pytest

from ranktop.probes._bundle import spy_for
from ranktop.probes._node.common import frame_patterns, frames
from ranktop.probes._node.common.spool import Spool
from ranktop.probes._node.inrank.wait_share import WaitShare
from ranktop.probes._node.system import pyspy
from tests.cluster.hosts import CHECKOUT
from tests.cluster.needs import program, until


def test_only_the_loop_that_polls_a_handle_counts_as_waiting(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        textwrap.dedent("""\
        while training:
            load()
            while not work.is_completed():
                time.sleep(0.1)
            step()
        while True:
            if work.is_completed():
                break
            idle()
        """)
    )
    loops = [frames.polling_loop(str(script), line) for line in range(1, 11)]
    assert loops == [None, None, 3, 3, None, 6, 6, 6, 6, None]


@pytest.mark.parametrize(
    ("source", "call"),
    [
        ("state = comm.bcast(state, root=0)", "bcast"),
        ("MPI.COMM_WORLD.Barrier()", "Barrier"),
        ("self.mpi_comm.recv(source=0)", "recv"),
        ("data = connection.recv(4096)", None),
        ("picked = logits.gather(1, labels)", None),
    ],
)
def test_mpi_calls_are_told_from_their_namesakes(source, call):
    assert frame_patterns.mpi_call(source) == call


def test_the_users_frame_is_kept_under_any_depth_of_library_frames():
    deep = [("/p/train.py", 9, "main"), *[("/env/site-packages/m.py", 1, "f")] * 200]
    described = frames.describe_lines(deep, with_source=False)
    assert (described[0]["file"], len(described) < 100) == ("/p/train.py", True)


@pytest.mark.parametrize(("rate", "spans"), [(10, [(20, 8, 2, 6)] * 3), (5, [(15, 6, 3, 9)] * 2)])
def test_a_span_has_enough_samples_and_no_long_pause(rate, spans):
    share = WaitShare()
    for second in range(100, 107):
        for sample in range(rate):
            share.sample(is_waiting=sample % 5 < 2)
        share.moved(second, 3 * second)
    assert share.read() == spans
    share.moved(160, 400)
    assert share.read() == []


@contextmanager
def holding_the_gil(folder, before=""):
    script = folder / "stuck.py"
    script.write_text(
        f"import ctypes; libc = ctypes.PyDLL(None); {before}\nprint(flush=True); libc.pause()\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process.pid
        finally:
            process.kill()


def test_a_node_without_py_spy_asks_for_ours_and_then_sees_past_the_gil(tmp_path, monkeypatch):
    packed, problem = spy_for(pyspy.platform())
    monkeypatch.setattr(pyspy, "installed", lambda: None)
    spool = Spool(str(tmp_path))
    watcher = pyspy.Spy(spool)
    with holding_the_gil(tmp_path) as pid:
        assert (watcher.stack_of(pid, 0), spool.has(pyspy.WANTED)) == ({}, True)
        pyspy.receive(spool, packed, problem)
        seen = until(lambda: watcher.stack_of(pid, 0))
    assert seen["stack"][-1]["source"].endswith("libc.pause()")
    assert not spool.has(pyspy.WANTED)


def test_a_nodes_old_py_spy_is_used_only_if_ours_is_refused(tmp_path, monkeypatch):
    old = tmp_path / "old"
    old.write_text("#!/bin/sh\necho py-spy 0.3.14\n")
    old.chmod(0o700)
    monkeypatch.setattr(pyspy, "installed", lambda: str(old))
    spool = Spool(str(tmp_path))
    assert (pyspy.Spy(spool).program(), spool.has(pyspy.WANTED)) == ((None, None), True)
    pyspy.receive(spool, *spy_for("linux s390x"))
    assert pyspy.Spy(spool).program() == (str(old), None)


def test_a_node_of_another_platform_is_told_how_to_get_py_spy(tmp_path, monkeypatch):
    monkeypatch.setattr(pyspy, "installed", lambda: None)
    spool = Spool(str(tmp_path))
    pyspy.receive(spool, *spy_for("linux s390x"))
    assert "pip install py-spy" in pyspy.Spy(spool).stack_of(os.getpid(), 0)["problem"]


def test_denied_ptrace_is_said(tmp_path):
    """The child forbids being read, and py-spy runs without root's power to do so regardless."""
    drop = [program("setpriv", "util-linux"), "--bounding-set=-sys_ptrace"] * (os.geteuid() == 0)
    weakened = tmp_path / "py-spy"
    weakened.write_text(f'#!/bin/sh\nexec {shlex.join([*drop, pyspy.installed()])} "$@"\n')
    weakened.chmod(0o700)
    with holding_the_gil(tmp_path, before="libc.prctl(4, 0, 0, 0, 0)") as pid:
        assert "ptrace is denied" in pyspy.dump(str(weakened), pid)["problem"]


def test_a_signal_that_the_script_blocks_waits_for_it():
    script = """
        import os, signal, sys, threading
        from probes._node.inrank.heartbeat import Heartbeat
        beaten = threading.Event()
        Heartbeat(lambda beat: beaten.set(), dict).start()
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        beaten.wait()
        os.kill(os.getpid(), signal.SIGTERM)
        signal.sigwait({signal.SIGTERM})
    """
    command = [sys.executable, "-B", "-c", textwrap.dedent(script)]
    assert subprocess.run(command, cwd=CHECKOUT, timeout=60).returncode == 0
