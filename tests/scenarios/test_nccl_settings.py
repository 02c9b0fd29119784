"""NCCL's settings files and its log file, against the real library, which needs no GPU for them."""

import json
import os
import pwd
from contextlib import contextmanager
from types import SimpleNamespace

import msgspec
import pytest

from ranktop.probes._diagnosis.rules import fixes
from ranktop.probes._findings import Fix
from ranktop.probes._node.checks import nccl_conf
from tests.cluster.cuda import nccl_library

JOB = """
    import ctypes, json, os, sys, time
    failed = ctypes.CDLL({library!r}).ncclGetUniqueId(ctypes.create_string_buffer(128))
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    values = dict((name, getenv(name.encode())) for name in sys.argv[1:])
    print("NCCL has", json.dumps(values, default=bytes.decode))
    while os.environ.get("WAIT") and not os.path.exists("finish"):
        time.sleep(0.1)
    os._exit(failed)
"""
NO_INTERFACE = "Bootstrap : no socket interface found"


@pytest.fixture
def run(user, isolated):
    """With the project as the home folder, because the hosts' own is shared by all tests."""
    user.write("job.py", JOB.format(library=str(nccl_library())))
    return lambda line: user(f"run --json --no-check -H n1 -e HOME={user.project} {line}")


@contextmanager
def system_file(cluster, user, text):
    folder = user.write("etc/nccl.conf", text).parent
    layers = f"{folder}:{cluster.folder}/etc:/etc"
    cluster.sh(f"mount -t overlay -o lowerdir={layers} none /etc", "n1")
    try:
        yield
    finally:
        cluster.sh("umount -l /etc", "n1")


def seen(result):
    (line,) = (line for line in result.lines(0) if line.startswith("NCCL has "))
    return json.loads(line.removeprefix("NCCL has "))


@pytest.mark.nccl
def test_the_level_in_a_settings_file_holds(user, run):
    assert seen(run("job.py NCCL_DEBUG")) == {"NCCL_DEBUG": "WARN"}
    user.write(".nccl.conf", "NCCL_DEBUG=INFO\n")
    result = run("job.py NCCL_DEBUG")
    assert seen(result) == {"NCCL_DEBUG": "INFO"} and not result.findings


@pytest.mark.nccl
@pytest.mark.parametrize("source", ["variable", "file"])
def test_a_log_file_that_nccl_would_leave_alone_is_not_emptied(user, run, source):
    log = user.write("site.log", "an earlier job's log")
    user.write(".nccl.conf", "NCCL_DEBUG_FILE=site.log\n" * (source == "file"))
    assert run("-e NCCL_DEBUG_FILE=site.log " * (source == "variable") + "job.py").status == 0
    assert log.read_text() == "an earlier job's log"


@pytest.mark.nccl
@pytest.mark.parametrize("name", ["logs/%h.%p.100%%", "logs/all"])
def test_a_warning_in_the_users_log_file_is_diagnosed(user, run, name):
    user.write("logs/all", "n1:1:1 [0] a.cc:1 NCCL WARN Duplicate GPU detected : rank 0 and")
    user.write(".nccl.conf", f"NCCL_DEBUG=INFO\nNCCL_DEBUG_FILE={name}\nNCCL_SOCKET_IFNAME=ib9\n")
    result = run("job.py")
    cause = result.end["cause"]
    assert cause["summary"] == "NCCL_SOCKET_IFNAME=ib9 in nccl.conf, but n1 has no such interface"
    assert NO_INTERFACE in cause["evidence"][0]["text"]
    copied = [line for line in result.lines(0) if not line.startswith("NCCL has")]
    assert len(copied) == 1, copied
    assert any("NCCL INFO" in log.read_text() for log in user.project.glob("logs/*"))
    assert user("retry --json --fix set-interface").status == 0


@pytest.mark.nccl
def test_a_log_file_that_a_shell_script_names_is_followed_while_the_job_runs(user, run):
    user.write("run.sh", "NCCL_DEBUG_FILE=%p.log NCCL_SOCKET_IFNAME=ib9 python job.py; true")
    user.start(f"-H n1 -n 2 -e WAIT=1 -e PATH={user.env['PATH']} sh run.sh")
    for rank in (0, 1):
        user.await_log(rank, NO_INTERFACE)
    user.touch("finish")
    user("attach")
    assert [user(f"logs --rank {rank}").out.count(NO_INTERFACE) for rank in (0, 1)] == [1, 1]


@pytest.mark.nccl
def test_what_a_job_unsets_does_not_come_back_from_a_settings_file(user, run, isolated):
    """As by a remembered fix, which may unset the GID index and not override it."""
    user.write(".nccl.conf", "NCCL_NET=Plugin\nNCCL_IB_TC=106\nFI_PROVIDER=efa\n")
    names = "NCCL_NET NCCL_IB_TC FI_PROVIDER NCCL_IB_GID_INDEX NCCL_IB_HCA"
    with system_file(isolated, user, "NCCL_IB_GID_INDEX=3\nNCCL_IB_HCA=mlx5_9\n"):
        before = seen(run(f"job.py {names}"))
        unset = "--unset NCCL_NET --unset NCCL_IB_GID_INDEX --unset NCCL_IB_HCA"
        after = seen(user(f"retry --json {unset}"))
    assert list(before.values()) == ["Plugin", "106", "efa", "3", "mlx5_9"]
    assert list(after.values()) == [None, "106", "efa", "-1", ""]


@pytest.mark.nccl
def test_a_fix_against_the_systems_file_is_offered_and_takes_effect(user, run, isolated):
    user.write(
        "fails.sh", 'python job.py "$@"; echo "NCCL WARN Call to ibv_modify_qp failed"; false'
    )
    line = f"-e PATH={user.env['PATH']} sh fails.sh NCCL_IB_GID_INDEX"

    def offered(result):
        found = (f for f in result.findings if f["kind"] == "infiniband-failure")
        return [msgspec.convert(fix, Fix) for fix in next(found)["fixes"]]

    assert fixes.UNSET_GID not in offered(run(line))
    with system_file(isolated, user, "NCCL_IB_GID_INDEX=3\n"):
        assert offered(run(line))[0] == fixes.UNSET_GID
        retried = user("retry --json --fix unset-gid-index")
    assert seen(retried) == {"NCCL_IB_GID_INDEX": "-1"} and fixes.UNSET_GID not in offered(retried)


@pytest.mark.parametrize(
    ("visible", "version", "is_named", "expected"),
    [
        ("CUDA", "2.22.3", True, "account/.nccl.conf"),
        ("CUDA", "2.23.4", True, "named"),
        ("CUDA", "2.29.7", False, "account/.nccl.conf"),
        ("CUDA", "2.30.3", False, "home/.nccl.conf"),
        ("HIP", None, False, "account/.rccl.conf"),
    ],
)
def test_the_users_file_depends_on_the_library(
    tmp_path, monkeypatch, visible, version, is_named, expected
):
    for name in ("account/.nccl.conf", "account/.rccl.conf", "home/.nccl.conf", "named"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        text = f"NCCL_NET={name}\nNCCL_NET=later\nNCCL_API_TOKEN=Zx81hq0PlmW3\n#NCCL_ALGO=Ring\n"
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=tmp_path / "account"))
    monkeypatch.setattr(nccl_conf, "packages", lambda *_: {"nccl": version})
    env = {"HOME": os.fspath(tmp_path / "home"), "NCCL_CONF_FILE": "named" if is_named else None}
    gpus = SimpleNamespace(visible_variable=f"{visible}_VISIBLE_DEVICES")
    assert nccl_conf.read(str(tmp_path), env, gpus)["settings"] == {"NCCL_NET": expected}
