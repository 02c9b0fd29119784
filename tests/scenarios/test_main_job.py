"""The whole path, as a person takes it."""

import re

import pytest


def test_wrong_interface_is_fixed_at_one_key_and_the_job_outlives_its_terminal(user, cluster):
    terminal = user.terminal("run -H n1,n2 -n 2 --no-check -e GLOO_SOCKET_IFNAME=eth7 train.py")
    terminal.expect("✗ failed 0:")
    terminal.expect("GLOO_SOCKET_IFNAME=eth7, but n1, n2 have no such interface")
    terminal.press("r")
    terminal.expect(f"n1, n2: GLOO_SOCKET_IFNAME={'eth0' if cluster.isolated else 'lo'} (was eth7)")
    terminal.press("Enter")
    terminal.expect("attempt 2")
    for rank in range(4):
        user.await_log(rank, "step 20 ")
        terminal.expect(f"rank {rank} · n{rank // 2 + 1} ● running")
    terminal.expect(" loss ", times=20)
    terminal.press("[")
    terminal.expect("attempt 1 of 2")
    terminal.expect("no such interface")

    terminal.kill()
    user.touch("finish")
    result = user("attach --json")
    assert (result.status, result.end["attempt"], result.end["cause"]) == (0, 2, None), result
    assert all(result.lines(rank)[-1] == "training finished" for rank in range(4))
    assert "Unable to find address for: eth7" in user("logs --attempt 1").out
    user.await_nothing_left()


@pytest.mark.slow
def test_demo_without_a_terminal_fixes_its_fault_and_learns(alone):
    result = alone("demo")
    assert result.status == 0, result
    assert "[wrong-interface]" in result.out
    assert "Retry:    ranktop retry demo-1 --fix set-interface" in result.out
    losses = [float(loss) for loss in re.findall(r":0\] epoch.*loss ([\d.]+)", result.out)]
    assert losses[-1] < losses[0] / 3
