"""The Slurm step that hosts a node's agent starts at about the time that the link gets the plan."""

import time

from ranktop.probes._node.agent import agent_host
from ranktop.probes._node.common.restore import begin
from ranktop.probes._node.common.spool import DONE, Spool


def test_a_step_that_starts_before_the_plan_is_there_waits_for_it(tmp_path, monkeypatch):
    spool = Spool(str(tmp_path))

    def plan_arrives(_seconds):
        begin(spool, b"{}")
        spool.mark(DONE)

    monkeypatch.setattr(Spool, "around_this_code", classmethod(lambda cls: cls(spool.root)))
    monkeypatch.setattr(agent_host, "ignore_ending_signals", lambda: None)
    monkeypatch.setattr(time, "sleep", plan_arrives)
    agent_host.main()
    assert list(tmp_path.glob("*.lock"))
