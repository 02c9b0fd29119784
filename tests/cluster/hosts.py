"""Real SSH hosts on one machine: n1 and n2 without GPUs, g1 and g2 with two stand-ins each.

As root they are namespaces on a bridge, inside a "lab" namespace in which ranktop runs too: no
packet can leave, and everything ends with the lab. Otherwise they are sshd ports on loopback.
"""

import json
import os
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.cluster.needs import build_nvml, program, until

HOSTS = ("n1", "n2", "g1", "g2")
CHECKOUT = Path(__file__).parents[2]
PASSWORD = "open sesame"  # Of every user inside the test hosts.
_HASH = "$5$test$Boz.quMKIKzS.UJFIgQ3KHTiNNKuZMECQKH61uLGij4"
_UNSHARE = ("unshare", "-nmup", "--kill-child", "--mount-proc")
_INTO_BOX = "nsenter --net=/run/netns/box"


def can_isolate():
    try:
        return subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def await_link(name):
    """Shell code. The kernel takes up to a second to see that a link runs, and NCCL asks that."""
    return f'until ip link show {name} | grep -q "state UP"; do sleep 0.02; done'


class Cluster:
    isolated = False

    def __init__(self, folder, hosts):
        self.folder = folder
        self.home = folder / "home"
        self.ssh_config = self.home / ".ssh" / "config"
        self.known_hosts = self.home / ".ssh" / "known_hosts"
        self.key = self.home / ".ssh" / "id_ed25519"
        self.sshd = program("sshd", "openssh-server")
        self.ssh_config.parent.mkdir(parents=True)
        self.make_key(self.key)
        self.make_key(folder / "host_key")
        self.nvml = build_nvml(folder / "nvml")
        self._started = []
        self.places = {name: self._place(number) for number, name in enumerate(hosts, 1)}
        host_key = (folder / "host_key.pub").read_text()
        names = (a if port == 22 else f"[{a}]:{port}" for a, port in self.places.values())
        self.known_hosts.write_text("".join(f"{name} {host_key}" for name in names))
        self.ssh_config.write_text(
            "".join(f"Host {n}\n  HostName {a}\n  Port {p}\n" for n, (a, p) in self.places.items())
        )

    @staticmethod
    def make_key(path, passphrase=""):
        keygen = program("ssh-keygen", "openssh-client")
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", passphrase, "-f", path], check=True)

    def _place(self, _number):
        with socket.create_server(("127.0.0.1", 0)) as free:
            return free.getsockname()

    def _sshd_command(self, name, port=None, settings=""):
        variables = {"TEST_HOST": name, "HOME": self.home}
        if not self.isolated:
            variables["RANKTOP_SPOOL_DIR"] = self.folder / f"{name}-tmp"
        if name.startswith("g"):
            holds = self.folder / f"{name}-holds"
            holds.mkdir(exist_ok=True)
            variables |= {"LD_LIBRARY_PATH": self.nvml, "STAND_IN_HOLDS": holds}
            variables |= {"STAND_IN_GPUS": 2, "STAND_IN_NODE": name}
        address, usual_port = self.places[name]
        name, port = (f"{name}-{port}", port) if port else (name, usual_port)
        config = self.folder / f"{name}.sshd"
        config.write_text(
            f"{settings}\n"
            f"ListenAddress {address}:{port}\nHostKey {self.folder}/host_key\n"
            f"AuthorizedKeysFile {self.key}.pub\nPidFile {self.folder}/{name}.pid\n"
            "UsePAM no\nStrictModes no\nPasswordAuthentication no\nMaxStartups 100\n"
            "KbdInteractiveAuthentication no\n"
            f"SetEnv {' '.join(f'{key}={value}' for key, value in variables.items())}\n"
        )
        return [self.sshd, "-D", "-f", str(config), "-E", f"{self.folder}/{name}.log"]

    def start(self):
        self._started = [subprocess.Popen(self._sshd_command(name)) for name in self.places]
        self._await_sshd()

    def _await_sshd(self):
        until(lambda: all((self.folder / f"{n}.pid").exists() for n in self.places), "sshd", 20)

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()

    def prefix(self, cwd="/", host=None):
        """Put before a command, it runs it where ranktop's user sits, or on a host."""
        return ["env", "-C", str(cwd)]

    def sh(self, script, host=None):
        command = [*self.prefix(host=host), "sh", "-ec", script]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def spools(self, host):
        names = (path.name for path in self._tmp(host).glob("ranktop-*/*"))
        return sorted(name for name in names if name not in ("kept-code", "kept-torch"))

    def heartbeats(self, host):
        files = self._tmp(host).glob("ranktop-*/*/heartbeats/*")
        return [json.loads(path.read_bytes()) for path in files if path.name.isdecimal()]

    def _tmp(self, host):
        return self.folder / f"{host}-tmp"


class IsolatedCluster(Cluster):
    isolated = True

    def __init__(self, folder, hosts, shared):
        """`shared` is a folder that all hosts see, even if it lies in /tmp."""
        program("ip", "iproute2")
        self._shared = {shared, CHECKOUT, Path(sys.prefix), Path(sys.base_prefix)}
        self._inits = {}
        super().__init__(folder, hosts)

    def _place(self, number):
        return f"10.77.0.{number}", 22

    def start(self):
        self._write_etc()
        binds = (f"mount --bind {self.folder}/etc/{name} /etc/{name}" for name in self._etc)
        self._enter(None, [], binds)
        self.sh(
            "ip link set lo up; ip link add br0 type bridge; ip link set br0 up\n"
            "ip addr add 10.77.0.254/24 dev br0"
        )
        for name in self.places:
            self._start_host(name)
        self._await_sshd()

    def _write_etc(self):
        users = [
            line for line in Path("/etc/passwd").read_text().splitlines() if line[:5] != "root:"
        ]
        addresses = [f"{address} {name}" for name, (address, _) in self.places.items()]
        ours = [
            ("root", self.home, "/bin/bash"),
            ("guest", self.home, "/bin/bash"),
            ("cshuser", self.home, "/usr/bin/tcsh"),
            ("fishuser", self.home, "/usr/bin/fish"),
            ("homeless", "/proc/self", "/bin/sh"),
        ]
        self._etc = {
            "hosts": ["127.0.0.1 localhost", "10.77.0.254 lab", *addresses],
            "passwd": [
                *(f"{name}:{_HASH}:0:0::{home}:{shell}" for name, home, shell in ours),
                *users,
            ],
            "nsswitch.conf": ["passwd: files", "group: files", "hosts: files"],
        }
        (self.folder / "etc").mkdir()
        for name, lines in self._etc.items():
            (self.folder / "etc" / name).write_text("\n".join(lines) + "\n")

    def _enter(self, host, prefix, setup):
        """Makes namespaces whose first process reaps orphans, and ends when our pipe closes."""
        keep = [shlex.quote(str(p)) for p in sorted(self._shared) if p.is_relative_to("/tmp")]
        script = [
            *setup,
            f"hostname {host or 'lab'}",
            "mount -t tmpfs none /run; mkdir -p /run/sshd /run/tmp; mount -t tmpfs none /run/tmp",
            *(f"mkdir -p /run{path}; mount --bind {path} /run{path}" for path in keep),
            "mount --rbind /run/tmp /tmp; mount -t tmpfs none /dev/shm",
            "echo ready; cat; :",
        ]
        command = [*prefix, *_UNSHARE, "bash", "-ec", "\n".join(script)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._started.insert(0, process)
        assert process.stdout.readline() == b"ready\n"
        self._inits[host] = next(
            child.pid
            for child in psutil.Process(process.pid).children(True)
            if child.name() == "bash"
        )

    def _start_host(self, name):
        self._enter(name, self.prefix(), [])
        # The link is made from outside the lab's pid namespace, where the host's pid is known.
        in_lab_network = ["nsenter", "-t", str(self._inits[None]), "-n", "sh", "-ec"]
        # Its index leaves room for an interface that comes before it.
        link = f"ip link add to-{name} index {100 + list(self.places).index(name)} type veth"
        link += f" peer name eth0 index 10 netns {self._inits[name]}"
        subprocess.run(
            [*in_lab_network, f"{link}; ip link set to-{name} master br0 up"], check=True
        )
        self.sh(
            f"ip addr add {self.places[name][0]}/24 dev eth0\n"
            "ip link set lo up; ip link set eth0 up",
            name,
        )
        self._start_sshd(name)

    def _start_sshd(self, name):
        self.sh(f"setsid {shlex.join(self._sshd_command(name))} </dev/null >/dev/null 2>&1 &", name)

    def close(self):
        for process in self._started:
            process.stdin.close()
            process.stdout.close()
            process.wait()

    def prefix(self, cwd="/", host=None):
        return [
            "nsenter",
            "-t",
            str(self._inits[host]),
            "-n",
            "-m",
            "-u",
            "-p",
            *super().prefix(cwd),
        ]

    def _tmp(self, host):
        return self.seen_from_outside("/tmp", host)

    @contextmanager
    def another_sshd(self, host, port, settings, before=":"):
        """Yields its log. `before` runs in its own mount namespace."""
        command = shlex.join(self._sshd_command(host, port, f"{settings}\nPermitRootLogin yes"))
        script = shlex.quote(f"{before}; exec {command}")
        self.sh(f"setsid unshare -m sh -ec {script} </dev/null >/dev/null 2>&1 &", host)
        pid = self.folder / f"{host}-{port}.pid"
        until(pid.exists, "sshd", 20)
        try:
            yield pid.with_suffix(".log")
        finally:
            self.sh(f"kill $(cat {pid})", host)
            until(lambda: not pid.exists())
            pid.with_suffix(".log").unlink()

    @contextmanager
    def _on_each(self, hosts, script, undo):
        """`{n}` in the script is a number of the host's own, from 2."""
        with ExitStack() as stack:
            for number, host in enumerate(hosts, 2):
                stack.callback(self.sh, undo, host)
                self.sh(script.replace("{n}", str(number)), host)
            yield

    def misleading_addresses(self, hosts=("n1", "n2")):
        """Each host's first interface, and its own name, have an address that no peer reaches."""
        script = (
            "ip link add ctr0 index 5 type veth peer name ctr0-end index 6\n"
            "ip addr add 172.17.0.{n}/32 dev ctr0; ip link set ctr0 up; ip link set ctr0-end up\n"
            "{ echo 172.17.0.{n} $(uname -n); grep -vw $(uname -n) /etc/hosts; } >/run/hosts\n"
            f"mount --bind /run/hosts /etc/hosts; {await_link('ctr0')}"
        )
        return self._on_each(hosts, script, "umount /etc/hosts; ip link del ctr0")

    @contextmanager
    def bridged_containers(self, hosts=("n1", "n2")):
        """A network behind a bridge on each host, as Docker makes it. Yields the way in."""
        script = (
            "ip netns add box; ip link add docker0 type veth peer name eth0 netns box\n"
            "ip addr add 172.18.0.1/16 dev docker0; ip link set docker0 up\n"
            "touch /run/.containerenv\n"
            f"{_INTO_BOX} sh -ec 'ip addr add 172.18.0.2/16 dev eth0; ip link set eth0 up\n"
            f"ip link set lo up; ip route add default via 172.18.0.1; {await_link('eth0')}'"
        )
        with self._on_each(
            hosts, script, "ip link del docker0; ip netns del box; rm /run/.containerenv"
        ):
            yield _INTO_BOX

    @contextmanager
    def _dropping(self, host, table, match):
        nft = program("nft", "nftables")
        self.sh(
            f"{nft} add table ip {table}\n"
            f"{nft} add chain ip {table} in '{{ type filter hook input priority 0; }}'\n"
            f"{nft} add rule ip {table} in {match} drop",
            host,
        )
        try:
            yield
        finally:
            self.sh(f"{nft} delete table ip {table}", host)

    def cut(self, host):
        """Drops the packets between ranktop's machine and the host, which still has its peers."""
        return self._dropping(None, f"cut_{host}", f"ip saddr {self.places[host][0]}")

    def cut_flow(self, port):
        """Drops one connection of ranktop's machine, as a change of VPN does."""
        return self._dropping(None, "cut_flow", f"tcp dport {port}")

    def off_the_network(self, host):
        """To the others it is as after a loss of power: no connection is closed."""
        return self._dropping(host, "off", "iifname eth0")

    def _sshd_processes(self, host):
        space = os.readlink(f"/proc/{self._inits[host]}/ns/pid")
        for process in psutil.Process(self._inits[host]).children(recursive=True):
            with suppress(psutil.Error, OSError):
                if process.name() == "sshd" and os.readlink(f"/proc/{process.pid}/ns/pid") == space:
                    yield process

    @contextmanager
    def without_sshd(self, host):
        """Its sessions end with it."""
        for process in list(self._sshd_processes(host)):
            with suppress(psutil.Error):
                process.kill()
        (self.folder / f"{host}.pid").unlink()
        try:
            yield
        finally:
            self._start_sshd(host)
            self._await_sshd()

    @contextmanager
    def frozen_sshd(self, host):
        """Connections are still accepted, and nothing answers."""
        with suspended(list(self._sshd_processes(host))):
            yield

    @contextmanager
    def small_disk(self, host, size):
        """Yields its path there. A host of None is ranktop's machine."""
        folder = self.folder / "small"
        folder.mkdir(exist_ok=True)
        self.sh(f"mount -t tmpfs -o size={size},mode=700 none {folder}", host)
        try:
            yield folder
        finally:
            self.sh(f"umount -l {folder}", host)

    def seen_from_outside(self, path, host=None):
        return Path(f"/proc/{self._inits[host]}/root{path}")


@contextmanager
def suspended(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.resume()


@contextmanager
def running_cluster(shared, hosts=HOSTS):
    folder = shared / "cluster"
    isolate = os.geteuid() == 0 and can_isolate()
    cluster = IsolatedCluster(folder, hosts, shared) if isolate else Cluster(folder, hosts)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()
