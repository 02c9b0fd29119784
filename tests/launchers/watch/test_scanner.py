"""What the scanner reports of a real process."""

import os
import subprocess
import sys

import pytest

from ranktop.probes._node.common.spool import Spool
from ranktop.probes._node.watch.discovery import Finder
from ranktop.probes._node.watch.scanner import ProcessScanner
from ranktop.probes._validation import validated
from ranktop.probes._watched import ProcessSnapshot

SETTINGS = {"NCCL_IB_DISABLE": "1", "GLOO_SOCKET_IFNAME": "eth1", "CUDA_VISIBLE_DEVICES": "3"}


@pytest.mark.skipif(sys.platform != "linux", reason="watch reads /proc")
def test_it_reports_the_variables_that_a_fix_can_set_and_no_secret(tmp_path, monkeypatch):
    others = {"NCCL_API_TOKEN": "kq83Jd0vLx52TnB7wZ", "EDITOR": "vi"}
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": str(os.getpid())}
    command = [sys.executable, "-c", "print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env | SETTINGS | others, **pipes) as rank:
        rank.stdout.readline()
        find = Finder._python  # Other tests' ranks run on this machine too.
        monkeypatch.setattr(Finder, "_python", lambda it, pid: pid == rank.pid and find(it, pid))
        message, _ = ProcessScanner(Spool(str(tmp_path))).scan(with_stacks=False)
        rank.communicate(b"\n")
    (found,) = validated(message, ProcessSnapshot).processes
    assert (found.pid, found.env) == (rank.pid, SETTINGS)
