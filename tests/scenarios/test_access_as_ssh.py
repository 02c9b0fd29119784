"""Passwords, forwardings, revoked keys and masters: no more is given away than by ssh."""

import os
import subprocess

import pytest

from tests.cluster.hosts import PASSWORD
from tests.cluster.needs import program, until
from tests.scenarios.test_getting_in import BY_PASSWORD, both, configure


def ssh(user, *words, **options):
    command = user.command("ssh", "-F", "config", "-oBatchMode=yes", *words)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=user.project, env=user.env, **pipes | options)


@both
def test_a_jump_hosts_password_is_not_tried_on_the_nodes(user, isolated, transport):
    configure(user, "User guest\nHost far*\n HostName n2\n Port 2221\n ProxyJump n1:2221")
    with (
        isolated.another_sshd("n1", 2221, BY_PASSWORD),
        isolated.another_sshd("n2", 2221, BY_PASSWORD) as node,
    ):
        line = f"run --plain --no-check -F config --transport {transport} -H far[1-2] true"
        terminal = user.terminal(line)
        terminal.expect("password:")
        terminal.type(PASSWORD)
        until(lambda: terminal.text().count("password:") == 2 or "Accepted" in node.read_text())
        assert "Accepted" not in node.read_text()
        terminal.type(PASSWORD)
        terminal.expect("exit status 0")
        assert terminal.text().count("password:") == 2


@pytest.mark.slow
def test_in_the_picker_a_password_stays_in_its_cluster(user, isolated):
    configure(user, "User guest\nHost a* b*\n HostName n1\n Port 2222")
    user.env |= {"SLURM_CONF": os.devnull, "XDG_CONFIG_HOME": str(user.project / "own")}
    user.write(
        "own/ranktop/ranktop.toml",
        f'[defaults]\nssh_config = "{user.project}/config"\n'
        '[clusters.a]\nhosts = "a[1-2]"\n[clusters.b]\nhosts = "b[1-2]"',
    )
    with isolated.another_sshd("n1", 2222, BY_PASSWORD) as log:
        terminal = user.terminal("", 120, 40)
        terminal.expect("Logging in to ")
        other = "b" if "Logging in to a" in terminal.text() else "a"
        terminal.type(PASSWORD)
        terminal.expect(f"Logging in to {other}")
        assert log.read_text().count("Accepted") <= 2
        terminal.type(PASSWORD)
        terminal.expect("● no GPU", times=5)


@pytest.mark.parametrize(
    "config",
    [
        "ForwardX11Trusted yes\nSendEnv PASSED_ON\nSendEnv -PASSED_*",
        "ForwardAgent yes\nSendEnv PASSED_ON\nRemoteForward 127.0.0.1:2299 127.0.0.1:9",
    ],
    ids=["nothing", "agent"],
)
@both
def test_no_more_is_forwarded_than_by_ssh(user, isolated, transport, config):
    program("xauth", "xauth")
    configure(user, config)
    user.env |= {"DISPLAY": ":77", "SSH_AUTH_SOCK": "/tmp/test-agent", "PASSED_ON": "variable"}
    user.env["XAUTHORITY"] = str(user.project / "xauthority")
    agent = isolated.sh("ssh-agent -s -a /tmp/test-agent").split("SSH_AGENT_PID=")[1].split(";")[0]
    look = "echo ${DISPLAY:+x11} ${SSH_AUTH_SOCK:+agent} $PASSED_ON"
    look += " $(grep -q ':08FB 0*:0000 0A' /proc/net/tcp && echo port)"
    try:
        with isolated.another_sshd("n1", 2223, "X11Forwarding yes\nAcceptEnv PASSED_ON"):
            line = f"run --json --no-check -F config --transport {transport} -H n1:2223 -- sh -c"
            ours = set(user(line, look).lines(0)[0].split())
            theirs = set(ssh(user, "-p2223", "n1", look).communicate()[0].split())
    finally:
        isolated.sh(f"kill {agent}")
    assert theirs == ({"agent", "variable", "port"} if "Agent" in config else set())
    assert ours == theirs - {"port"}


@pytest.mark.parametrize("how", ["list", "krl", "marker", "jump", "another key"])
@pytest.mark.parametrize("transport", [pytest.param("auto", marks=pytest.mark.slow), "asyncssh"])
def test_a_host_is_refused_if_ssh_refuses_its_key(user, isolated, transport, how):
    key = isolated.folder / "host_key.pub"
    if how == "krl":
        subprocess.run(["ssh-keygen", "-qkf", user.project / "krl", key], check=True)
    revoked = {"krl": user.project / "krl", "another key": f"{isolated.key}.pub"}.get(how, key)
    config = {
        "marker": "",
        "jump": f"Host n1\n ProxyJump n2\nHost n2\n RevokedHostKeys {revoked}",
    }.get(how, f"RevokedHostKeys {revoked}")
    known = configure(user, config)
    if how == "marker":
        known.write_text(f"@revoked [10.77.0.1]:2224 {key.read_text()}10.77.0.1 {key.read_text()}")
    with isolated.another_sshd("n1", 2224, ""):
        is_let_in = ssh(user, "-p2224", "n1", "true", stdout=None).wait() == 0
        result = user(f"run --dry-run -F config --transport {transport} -H n1:2224 true")
    assert is_let_in == (how == "another key")
    assert (result.status, "ost key" in result.err) == ((0, False) if is_let_in else (2, True))
    assert how != "marker" or "is revoked" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "shared"),
    [("", "n1"), ("ProxyJump n2", "n2"), ("ProxyCommand ssh -F config -W %h:%p n2", "n2")],
    ids=["node", "jump", "command"],
)
def test_the_users_own_ssh_outlives_ours(user, isolated, route, shared):
    configure(user, f"ControlMaster auto\nControlPath /tmp/shared-%n\nHost n1\n {route}")
    user.start("--no-check -F config -H n1 count.py")
    user.await_log(0, "line")
    own = ssh(user, shared, "cat", stdin=subprocess.PIPE)

    def echoes():
        print("here", file=own.stdin, flush=True)
        return own.stdout.readline() == "here\n"

    assert echoes()
    assert user("stop").status == 0
    user.await_nothing_left()
    assert echoes()
    own.communicate()


def test_a_master_that_persists_is_still_made(user, isolated):
    configure(user, "ControlMaster auto\nControlPath /tmp/kept-%n\nControlPersist 60")
    assert user("run --no-check -F config -H n1 true").status == 0
    user.await_nothing_left()
    assert ssh(user, "-O", "exit", "n1", stdout=None).wait() == 0
