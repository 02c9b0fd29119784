"""How the logins to a thousand hosts are spread, with a stand-in for each login."""

import asyncio
from collections import Counter
from types import SimpleNamespace

from ranktop.launchers._spec.hosts import Host, parse_address
from ranktop.launchers._spec.job import Job
from ranktop.launchers._transports import ssh
from ranktop.launchers._transports.prompter import Prompter


async def test_neither_a_jump_host_nor_we_get_more_than_we_can_take(monkeypatch):
    pending, most_pending, carried = set(), [], Counter()

    async def connect(login, tunnel):
        pending.add(login)
        most_pending.append(len(pending))
        await asyncio.sleep(0.01)
        pending.remove(login)
        carried[id(tunnel)] += bool(tunnel)
        return SimpleNamespace(is_closed=lambda: False)

    async def settings_of(_hosts, address):
        return {"hostname": address.name}

    monkeypatch.setattr(ssh.SshLogin, "connect", connect)
    monkeypatch.setattr(ssh.SshHosts, "_settings_of", settings_of)
    names = [f"gpu{number}" for number in range(1024)]
    hosts = ssh.SshHosts(Job(("train.py",), "/p", tuple(map(Host, names))), Prompter(None))
    gate = parse_address("gate")
    await asyncio.gather(*(hosts.connection(n, (gate, parse_address(n)), "me") for n in names))
    # An sshd that may open 1,024 files refuses a connection's 1,016th forward.
    assert sorted((+carried).values()) == [512, 512]
    assert max(most_pending) <= 128
