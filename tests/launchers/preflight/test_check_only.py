import sys

from ranktop.launchers._errors import NodeError
from ranktop.launchers._preflight.check_only import check_nodes
from ranktop.launchers._spec.hosts import LOCAL, Host
from ranktop.launchers._spec.job import Job
from ranktop.launchers._sync import code_record


def test_a_node_that_is_lost_midway_hides_no_other(tmp_path, monkeypatch):
    compare = code_record.compare

    async def lose_b(channel, job, code):
        if channel.host == "b":
            await channel.discard()
            raise NodeError("b", "the connection closed")
        return await compare(channel, job, code)

    monkeypatch.setattr(code_record, "compare", lose_b)
    monkeypatch.setenv("RANKTOP_HOME", str(tmp_path / "ranktop"))
    hosts = tuple(Host(name, 1, LOCAL) for name in "ab")
    job = Job(("sleep", "1"), str(tmp_path), hosts=hosts, python=sys.executable)
    report = check_nodes(job, ask=None, may_clear=lambda _: {})
    states = {(cell.host, cell.name): cell.state for cell in report.cells()}
    assert (states["b", "login"], states.get(("a", "port"))) == ("error", "ok")
    assert ("a", "disk") in states
