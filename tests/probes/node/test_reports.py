"""What a node tells of a job is enough for the diagnosis."""

import json

from ranktop.probes._node.common.spool import EVENTS, Spool, log_name

FAILING = """
    raise RuntimeError(
        "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, "
        "OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600012 "
        "milliseconds before timing out."
    )
"""


def test_a_fix_that_the_setup_already_applies_is_not_offered(alone):
    alone.write("job.py", FAILING)

    def fixes(*options):
        cause = alone("run --json --no-check -n 2", *options, "job.py").end["cause"]
        return [fix["id"] for fix in cause["fixes"]]

    assert "disable-p2p" in fixes()
    left = fixes("--setup", "export NCCL_P2P_DISABLE=1")
    assert left and "disable-p2p" not in left


def test_an_exit_with_status_0_carries_the_end_of_the_log(tmp_path):
    spool = Spool(str(tmp_path))
    spool.mark(EVENTS)
    (tmp_path / log_name(1)).write_text("KeyError: 'labels'\n")
    spool.emit_exit(1, 0, None)
    assert json.loads((tmp_path / EVENTS).read_text())["tail"] == "KeyError: 'labels'\n"
