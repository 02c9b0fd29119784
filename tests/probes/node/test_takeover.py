"""A spool outlasts a cleaner, and an agent that was killed while it started the ranks."""

import json
import marshal
import os
import shutil
import subprocess
import sys
import zlib

import psutil
import pytest

from ranktop.launchers._backends.planner import make_plan
from ranktop.launchers._spec.job import Job
from ranktop.launchers._spec.plan import Master
from ranktop.probes._bundle import bundle
from ranktop.probes._node import link
from ranktop.probes._node.agent.keeper import AS
from ranktop.probes._node.common import spool as names
from ranktop.probes._node.common.restore import GuardedSpool, begin
from ranktop.probes._node.common.unpack import unpack
from ranktop.probes._observations import NodeFacts
from tests.cluster.needs import until


@pytest.fixture
def spool(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKTOP_SPOOL_DIR", str(tmp_path))
    version, files = marshal.loads(zlib.decompress(bundle("")))
    spool = names.Spool(os.path.dirname(unpack("run", version, files)))
    job = Job(("sh", "-c", "echo $RANK >>ran"), str(tmp_path), nproc_per_node=3)
    facts = [NodeFacts(sys.executable, str(tmp_path), spool.root)]
    plan = make_plan(job, facts, Master("127.0.0.1", "29500"), "run", 1)
    begin(spool, f"code-{version}", json.dumps(plan.spec_for(plan.nodes[0])).encode())
    return spool


def test_a_cleaned_spool_is_put_back_and_one_that_ranktop_removed_is_not(spool):
    guarded = GuardedSpool(spool.root)
    shutil.rmtree(spool.root)
    os.makedirs(spool.path(names.CODE, "ranktop_node", "__pycache__"))  # As an import does.
    guarded.restore()
    assert spool.has(names.SPEC) and os.path.exists(spool.script("agent"))
    remove = (
        f"from ranktop.probes._node.system import removal as r; r.remove(r.Spool({spool.root!r}))"
    )
    subprocess.run([sys.executable, "-c", remove], check=True)
    guarded.restore()
    assert not os.path.exists(spool.root)


def test_a_cleaner_just_before_a_reconnects_start_does_not_begin_the_attempt_again(
    spool, monkeypatch
):
    monkeypatch.setattr(link.Link, "_begin", lambda *_: pytest.fail("it began again"))
    spec = spool.read(names.SPEC)
    spool.remove(names.SPEC)
    with pytest.raises(SystemExit, match="its spool was deleted"):
        link.Link(spool, "/")._on_start({"spec": spec})


def test_the_events_of_the_setup_never_come_back_in_place_of_the_later_ones(spool):
    spool.remove(names.SPEC)
    spool.remove(names.BACKUP)
    begin(spool, os.readlink(spool.path(names.CODE)), b"{}")  # With a file of events there.
    spool.emit("launched")
    first, second = GuardedSpool(spool.root), GuardedSpool(spool.root)
    shutil.rmtree(spool.root)
    first._events.lock()  # As it is while it restores them.
    second.restore()
    first.restore()
    assert b"launched" in first.events_from(0)


def test_each_rank_is_started_once(spool, tmp_path):
    # Rank 0 has ended, rank 1's keeper has only just made its claim, and rank 2 has no keeper.
    spool.emit("launched")
    subprocess.run([*spool.command("keeper"), AS, "0"], check=True)
    claim = spool.path(names.CLAIMS, "keeper-1")
    open(claim, "w").close()
    with subprocess.Popen(spool.command("agent")) as agent:
        try:
            until(lambda: "2" in (tmp_path / "ran").read_text())
            until(lambda: not psutil.Process(agent.pid).children())
            assert not spool.has(names.DONE)
            os.unlink(claim)
            subprocess.run([*spool.command("keeper"), AS, "1"], check=True)
            until(lambda: spool.has(names.DONE))
        finally:
            agent.kill()
    assert (tmp_path / "ran").read_text().split() == ["0", "2", "1"]
