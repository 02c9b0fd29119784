"""From `ranktop` alone to a running job, on a real terminal."""

import os

import pytest

from tests.cluster.hosts import PASSWORD
from tests.cluster.needs import program, until
from tests.tui.driver import COMMAND, HOSTS, LOGIN, NOTICE, PROMPT, RECENT_RUNS, REVIEW, RUN, send

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_other_slurm(user):
    user.env.setdefault("SLURM_CONF", os.devnull)


def test_a_new_user_gets_to_a_job_on_two_nodes(user, cluster):
    terminal = user.terminal("")
    terminal.expect("not contacted", times=4)
    send(terminal, HOSTS, "Down", "Down", "Down", "Space", "Down", "Space")
    terminal.expect("2 of 2 free", times=2)
    send(terminal, HOSTS, "Enter")
    send(terminal, COMMAND, line="cont.py")
    terminal.expect("there is no cont.py")
    send(terminal, REVIEW, "Enter")
    terminal.expect("Nothing was started")
    send(terminal, NOTICE, "Enter")
    terminal.expect("2 of 2 free", times=2)
    send(terminal, HOSTS, "Tab")
    send(terminal, COMMAND, "C-u", line="count.py")
    terminal.expect("4 ranks on 2 nodes")
    terminal.expect("2 nodes checked")
    send(terminal, REVIEW, "Enter")
    status = user.await_status(lambda status: list(status.states.values()) == ["running"] * 4)
    assert {rank["host"] for rank in status.events("rank")} == {"g1", "g2"}
    send(terminal, RUN, "q")
    terminal.expect("exit status 3")
    assert "$ ranktop run -H g1,g2 count.py" in terminal.text()
    assert "Traceback" not in terminal.text()

    again = user.terminal("")
    again.expect("$ ranktop run -H g1,g2 count.py")
    send(again, HOSTS, "o")
    again.expect("count-1  ● running")
    send(again, RECENT_RUNS, "Enter")
    again.expect("q detach")
    assert user("stop").status == 0
    for host in ("g1", "g2"):
        until(lambda host=host: not [s for s in cluster.spools(host) if s.startswith("look-")])


def test_a_password_is_asked_in_a_dialog_and_serves_the_checks(user, isolated):
    with isolated.another_sshd("n1", 2214, "PasswordAuthentication yes\nPubkeyAuthentication no"):
        user.write(
            "config",
            "Host n1\nHostName 10.77.0.1\nUser guest\nPort 2214\n"
            "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null",
        )
        user.write("ranktop.toml", '[clusters.lab]\nhosts = "n1"\nssh_config = "config"')
        user("trust")
        terminal = user.terminal("")
        terminal.expect("Logging in to n1")
        send(terminal, LOGIN, "Escape")
        terminal.expect("v tries again")
        send(terminal, HOSTS, "v")
        send(terminal, LOGIN, line=PASSWORD)
        terminal.expect("● no GPU", times=2)
        send(terminal, HOSTS, "Enter")
        send(terminal, COMMAND, line="count.py")
        terminal.expect("1 node checked")


def test_slurms_nodes_are_picked_without_ssh(user, slurm, cluster):
    def logins():
        return [(cluster.folder / f"{host}.log").read_text() for host in ("n1", "n2")]

    before = logins()
    user.write("ranktop.toml", '[clusters.lab]\nhosts = "n[1-2]"')
    user("trust")
    terminal = user.terminal("")
    terminal.expect("says Slurm", times=2)
    send(terminal, HOSTS, "Enter")
    send(terminal, COMMAND, line="count.py")
    terminal.expect("--nodelist=n1,n2")
    send(terminal, REVIEW, "Enter")
    user.await_status(lambda status: list(status.states.values()) == ["running"] * 2)
    assert user("stop").status == 0
    assert [log.count("Accepted") for log in logins()] == [b.count("Accepted") for b in before]


def test_a_fix_from_the_checks_goes_into_the_line(user, story_d):
    terminal = user.terminal("", 120, 50)
    terminal.expect("not contacted", times=4)
    send(terminal, HOSTS, "+")
    send(terminal, PROMPT, line="n[1-2]")
    terminal.expect("2 nodes: n1, n2")
    send(terminal, HOSTS, "Enter")
    send(terminal, COMMAND, line="train.py")
    terminal.expect("r add the fix's variables")
    send(terminal, REVIEW, "r")
    terminal.expect("-e GLOO_SOCKET_IFNAME=eth0")
    terminal.expect("✓ eth0")


@pytest.mark.parametrize("transport", ["asyncssh", "ssh"])
def test_a_reading_does_not_outlast_its_link(user, isolated, transport):
    user.write("ranktop.toml", f'[clusters.lab]\nhosts = "g1"\ntransport = "{transport}"')
    user("trust")
    terminal = user.terminal("")
    terminal.expect("2 of 2 free")
    with isolated.cut("g1"):
        terminal.expect("v tries again")
        assert "2 of 2 free" not in terminal.text()
    terminal.expect("2 of 2 free")
    send(terminal, HOSTS, "q")
    terminal.expect("exit status 0")
    assert terminal.text().strip() == "exit status 0"
    until(lambda: not [name for name in isolated.spools("g1") if name.startswith("look-")])


def test_while_slurm_is_silent_no_cluster_is_contacted(user, isolated):
    program("sinfo", "slurm-client")
    config = "ClusterName=x\nSlurmctldHost=localhost\nSlurmctldPort=1\nAuthType=auth/none\n"
    user.env["SLURM_CONF"] = str(user.write("slurm.conf", config))
    user.write("ranktop.toml", '[clusters.lab]\nhosts = "n1,n2,g1,g2"')
    user("trust")
    terminal = user.terminal("")
    terminal.expect("● no GPU")
    assert "Slurm" in terminal.text()
    assert terminal.text().count("not contacted") == 4
