"""What a node reads for the checks, and our prediction against NCCL itself."""

import json
import shlex
import socket
import sys
import textwrap
import venv
from importlib.metadata import version

import msgspec
import pytest

from ranktop.probes._diagnosis.checks.addresses import choose
from ranktop.probes._diagnosis.rules import fixes
from ranktop.probes._findings import Fix
from ranktop.probes._inspection import Inspection, Network, Packages
from ranktop.probes._node.checks import facts, kept, peer_probe, script
from ranktop.probes._node.system import logout, resources, software
from tests.cluster.cuda import nccl_library
from tests.cluster.hosts import await_link


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text))


START = "dist.init_process_group('nccl')"


@pytest.mark.parametrize(
    ("text", "backend"),
    [
        (START, "nccl"),
        ("init_process_group(backend='gloo')", "gloo"),
        (f"def main():\n  {START}\nif __name__ == '__main__':\n  main()", "nccl"),
        (f"def unused():\n  {START}", None),
        (f"if args.ddp:\n  {START}", None),
        (f"try:\n  {START}\nexcept OSError:\n  pass", None),
        (f"if args.prepare:\n  sys.exit()\n{START}", None),
        ("dist.init_process_group('nccl' if gpu else 'gloo')", None),
        ("dist.init_process_group('gloo', rank=0, world_size=1)", None),
        ("WORLD_SIZE = 1\ninit_process_group('gloo', world_size=WORLD_SIZE)", None),
        ("init_process_group('gloo', world_size=int(os.environ['WORLD_SIZE']))", "gloo"),
        ("os.environ['WORLD_SIZE'] = '1'\ninit_process_group('gloo')", None),
        (f"if __name__ == '__main__' and args.ddp:\n  {START}", None),
        (f"with contextlib.suppress(Exception):\n  {START}", None),
        (f"[{START} for _ in groups]", None),
        (f"# {START}", None),
        (f"{START} (", None),
    ],
)
def test_a_backend_is_certain_only_where_nothing_stands_before_it(tmp_path, text, backend):
    write(tmp_path, {"job.py": text})
    assert script.read(str(tmp_path), ["job.py"]).get("backend") == backend


@pytest.mark.parametrize(
    ("line", "signs"),
    [
        ("os.environ['GLOO_SOCKET_IFNAME'] = 'eth0'", ["gloo", "interface"]),
        ("os.environ[name] = value", ["variables"]),
        ("os.environ.update(config)", ["variables"]),
        ("os.environ['SEED'] = os.environ[name]", []),
    ],
)
def test_the_scripts_own_modules_are_read_too(tmp_path, line, signs):
    files = {"job.py": "from lib import a", "lib/a.py": "from .b import c", "lib/b.py": line}
    write(tmp_path, files)
    assert script.read(str(tmp_path), ["job.py"])["signs"] == signs


def test_a_shell_script_may_set_the_interface_too(tmp_path):
    write(tmp_path, {"run.sh": "export NCCL_SOCKET_IFNAME=eth0"})
    assert "interface" in script.read(str(tmp_path), ["bash", "run.sh"])["signs"]


def test_versions_come_from_files(tmp_path):
    assert kept.packages(str(tmp_path), {})["torch"].startswith(version("torch"))
    write(
        tmp_path,
        {
            "torch/__init__.py": "raise SystemExit('imported')",
            "torch/version.py": "__version__ = '2.8.0+cu128'\ncuda: Optional[str] = '12.8'\n",
            "nvidia_nccl_cu11-2.21.5.dist-info/METADATA": "",
            "nvidia_nccl_cu12-2.27.3.dist-info/METADATA": "",
        },
    )
    found = kept.packages("/", {"PYTHONPATH": str(tmp_path)})
    assert found == {"torch": "2.8.0+cu128", "cuda": "12.8", "is_rocm": False, "nccl": "2.27.3"}


def test_infiniband_ports(tmp_path):
    write(tmp_path, {"mlx5_0/ports/1/state": "4: ACTIVE\n", "mlx5_1/ports/1/state": "1: DOWN\n"})
    assert resources.infiniband_ports(str(tmp_path)) == {"mlx5_0:1": "ACTIVE", "mlx5_1:1": "DOWN"}


CONF, KILL = "etc/systemd/logind.conf", "KillUserProcesses=yes"


@pytest.mark.parametrize(
    ("files", "user", "kills"),
    [
        ({CONF: "#KillUserProcesses=no"}, "ann", False),
        ({CONF: f"#{KILL}"}, "ann", True),
        ({CONF: KILL}, "root", False),
        ({CONF: f"{KILL}\nKillExcludeUsers=ann"}, "ann", False),
        ({CONF: "KillOnlyUsers=ann"}, "ann", True),
        ({CONF: KILL, f"{CONF}.d/9.conf": "KillUserProcesses=no"}, "ann", False),
        ({CONF: KILL, "proc/self/cgroup": "0::/user.slice/user@7.service/a.scope"}, "ann", False),
    ],
)
def test_logout_settings(tmp_path, files, user, kills):
    write(tmp_path, files)
    assert (logout.settings(f"{tmp_path}/", user) or {}).get("kills", False) == kills


BOTH_CHOICES = """
import ctypes, json, os, socket, sys
from ranktop.probes._node.checks import nccl_conf
from ranktop.probes._node.system import gpus, network
conf = nccl_conf.read(os.getcwd(), {}, gpus.open_gpus())["settings"]
seen, address = {**network.choices(dict(os.environ)), "conf": conf}, None
nccl, unique, version = ctypes.CDLL(sys.argv[1]), ctypes.create_string_buffer(128), ctypes.c_int()
nccl.ncclGetVersion(ctypes.byref(version))
if nccl.ncclGetUniqueId(unique) == 0:  # Eight bytes of magic, then a sockaddr.
    family = int.from_bytes(unique[8:10], sys.byteorder)
    address = socket.inet_ntop(family, unique[12:16] if family == socket.AF_INET else unique[16:32])
print(json.dumps([seen, version.value, address]), flush=True)
os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("interfaces", "settings"),
    [
        ("", ""),
        ("docker0 virbr0 eth0", ""),
        ("virbr0 docker0", ""),
        ("br-1 eth0", ""),
        ("eth0 ib0", ""),
        ("down0 eth0", ""),
        ("eth10 eth1", "export NCCL_SOCKET_IFNAME=eth1"),
        ("eth10 eth1", "export NCCL_SOCKET_IFNAME==eth1"),
        ("eth0 eno1", "export NCCL_SOCKET_IFNAME=eno1,eth0"),
        ("eth0 eno1", "export NCCL_SOCKET_IFNAME=^=lo,eth0"),
        ("eth0", "export NCCL_SOCKET_IFNAME=ib"),
        ("eth0", "export NCCL_SOCKET_IFNAME=x"),
        ("eth0", "export NCCL_SOCKET_FAMILY=AF_INET6"),
        ("eth0 eno1", "echo NCCL_SOCKET_IFNAME=eno >.nccl.conf"),
        ("eth0 eno1", "echo NCCL_SOCKET_IFNAME=eno >.nccl.conf; export NCCL_SOCKET_IFNAME=eth"),
        ("eth0 eno1", "echo NCCL_SOCKET_IFNAME=eno >own; export NCCL_CONF_FILE=own"),
    ],
)
@pytest.mark.nccl
def test_nccl_chooses_the_address_that_we_predict(isolated, tmp_path, interfaces, settings):
    library = nccl_library()
    lines = ["ip link set lo up", f"cd {tmp_path}", f"export HOME={tmp_path}", settings]
    for number, name in enumerate(interfaces.split(), 1):
        lines += [
            f"ip link add {name} type veth peer name end{number}",
            f"ip link set end{number} addrgenmode none; ip link set {name} up",
            f"ip addr add 10.9.{number}.1/24 dev {name}",
            f"ip addr add fd00:{number}::1/64 dev {name} nodad",
        ]
        if name != "down0":
            lines += [f"ip link set end{number} up", await_link(name)]
    lines.append(shlex.join([sys.executable, "-c", BOTH_CHOICES, str(library)]))
    printed = isolated.sh(shlex.join(["unshare", "-n", "sh", "-ec", "\n".join(lines)]))
    seen, code, address = json.loads(printed.splitlines()[-1])
    packages = Packages(nccl=f"{code // 10000}.{code // 100 % 100}.{code % 100}")
    choice = choose("nccl", Inspection(packages, network=msgspec.convert(seen, Network)))
    assert [own.ip for own in choice.addresses] == ([address] if address else [])


def test_a_node_reports_each_variable_that_a_fix_can_set_and_no_secret():
    known = (fix for fix in vars(fixes).values() if isinstance(fix, Fix) and fix.env)
    env = {name: "1" for fix in known for name in fix.env["*"]}
    assert "NCCL_P2P_DISABLE" in env
    assert software.settings(env | {"HOME": "/", "NCCL_API_TOKEN": "Zx81hq0PlmW3"}) == env


def test_a_module_is_found_with_the_jobs_own_path(tmp_path):
    write(tmp_path, {"lib/plain.py": "", "lib/space/inner.py": ""})
    names = ("plain", "space", "space.inner", "absent", "absent.inner")
    found = [name for name in names if facts._can_import("/", name, str(tmp_path / "lib"))]
    assert found == ["plain", "space", "space.inner"]


def test_a_node_that_refuses_a_connection_is_not_silent(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(peer_probe, "_PORTS", closed.getsockname()[1:])
        assert peer_probe.silent_ones(["127.0.0.1"]) == []


@pytest.fixture
def searches(tmp_path, monkeypatch):
    """A job's own Python with torch 1. Yields the searches that were made for torch."""
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (tmp_path / "site").symlink_to(site)
    files = {"site/later.pth": f"{tmp_path}/later\n{tmp_path}/last\nimport early", "job/x.py": ""}
    write(tmp_path, {**files, **torch_in("last", 1), **torch_in("other", 2), "site/early.py": ""})
    made, search = [], software.search
    monkeypatch.setattr(sys, "executable", str(tmp_path / "env/bin/python"))
    monkeypatch.setattr(software, "search", lambda *a, **k: made.append(a) or search(*a, **k))
    monkeypatch.setattr(kept, "offered", {})
    monkeypatch.setattr(kept, "_SETTLED", -1)
    return made


def torch_in(folder, number):
    return {
        f"{folder}/torch/__init__.py": "",
        f"{folder}/torch/version.py": f"__version__ = '{number}'",
    }


PUT_FIRST = "import sys; sys.path.insert(0, '../other')"
CHANGES = {
    "an upgrade": torch_in("last", 2),
    "one in the job's folder": torch_in("job", 2),
    "one in site-packages": torch_in("site", 2),
    "one in a folder that was missing": torch_in("later", 2),
    "a new .pth file": {"site/new.pth": PUT_FIRST},
    "an edited .pth file": {"site/later.pth": PUT_FIRST},
    "a module that a .pth file imports": {"site/early.py": PUT_FIRST},
    "a sitecustomize": {"site/usercustomize.py": "", "site/sitecustomize.py": PUT_FIRST},
    "PYTHONPATH": {},
}


@pytest.mark.parametrize("change", CHANGES)
def test_torchs_place_is_kept_only_while_it_holds(tmp_path, searches, change):
    job = str(tmp_path / "job")
    assert kept.packages(job, {"SSH_CLIENT": "a"})["torch"] == "1"
    write(tmp_path, {"job/model.pth": "A job's output changes nothing."})
    assert kept.packages(job, {"SSH_CLIENT": "b"})["torch"] == "1"
    assert len(searches) == 1
    write(tmp_path, CHANGES[change])
    env = {} if CHANGES[change] else {"PYTHONPATH": str(tmp_path / "other")}
    assert kept.packages(job, env)["torch"] == "2"


def test_torchs_place_is_not_kept_during_an_installation(tmp_path, searches, monkeypatch):
    monkeypatch.setattr(kept, "_SETTLED", 3600)
    assert kept.packages(str(tmp_path / "job"), {})["torch"] == "1"
    assert not kept.offered


def test_torchs_place_is_not_kept_when_a_link_leads_to_another_folder(tmp_path, searches):
    write(tmp_path, {**torch_in("old/vendor", 3), **torch_in("new/vendor", 4)})
    current = tmp_path / "current"
    for release, number in (("old", "3"), ("new", "4")):
        current.unlink(missing_ok=True)
        current.symlink_to(release)
        assert kept.packages(str(current), {"PYTHONPATH": "vendor"})["torch"] == number
