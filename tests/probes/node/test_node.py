import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktop.probes._node.common import quick_json, trim, wire
from ranktop.probes._node.common.restore import GrowingFile
from ranktop.probes._node.common.spool import Spool
from ranktop.probes._node.common.unpack import make_private, unpack
from ranktop.probes._node.mirror import Mirror
from ranktop.probes._node.system import network
from ranktop.probes._node.system.processes import ProcessTable, ProcSource, PsutilSource
from tests.cluster.hosts import CHECKOUT
from tests.cluster.needs import oldest_python

FRAMES = st.lists(
    st.tuples(st.fixed_dictionaries({"type": st.text(), "n": st.integers()}), st.binary())
)


@given(FRAMES, st.integers(1, 40))
def test_frames_survive_any_split(frames, step):
    stream, decoder = b"".join(wire.encode(*frame) for frame in frames), wire.Decoder()
    pieces = (stream[start : start + step] for start in range(0, len(stream), step))
    assert [frame for piece in pieces for frame in decoder.feed(piece)] == frames


@pytest.mark.parametrize(
    "junk", [b"Welcome to n1\n", b"\0\0\0\2\0\0\0\0[]", b"\0\0\0\1\0\0\0\0\xff"]
)
def test_what_is_not_a_frame_is_refused(junk):
    with pytest.raises(wire.WireError):
        wire.Decoder().feed(junk)


def drain(mirror):
    return list(iter(mirror.read, None))


def test_a_log_over_the_cap_loses_its_head_and_no_hole_is_sent(tmp_path):
    spool, log = Spool(str(tmp_path)), tmp_path / "log"
    log.write_bytes(b"start")
    mirror = Mirror(spool, "log", 0)
    assert drain(mirror) == [(0, b"start")]
    with log.open("ab") as file:
        file.write(b"x" * (4 << 20))
    trim.enforce_cap(spool, ["log"], cap=1 << 20)
    assert log.stat().st_blocks * 512 <= 1 << 20
    chunks = drain(mirror)
    kept = log.stat().st_size - chunks[0].offset
    assert 512 << 10 <= kept <= 576 << 10
    assert b"".join(chunk.data for chunk in chunks) == b"x" * kept


def test_what_is_stored_is_freed_and_the_rest_still_arrives(tmp_path):
    log = tmp_path / "log"
    log.write_bytes(b"x" * (1 << 20))
    mirror = Mirror(Spool(str(tmp_path)), "log", 0)
    drain(mirror)
    mirror.release(1 << 20)
    with log.open("ab") as file:
        file.write(b"more")
    assert drain(mirror) == [(1 << 20, b"more")]
    assert log.stat().st_blocks * 512 < 64 << 10


def test_what_was_freed_is_not_sent_to_a_supervisor_that_asks_for_it_again(tmp_path):
    (tmp_path / "log").write_bytes(b"x" * (2 << 20))
    first = Mirror(Spool(str(tmp_path)), "log", 0)
    drain(first)
    first.release((1 << 20) + 5)
    assert drain(Mirror(Spool(str(tmp_path)), "log", 0)) == [
        (1 << 20, b""),
        (1 << 20, b"x" * (1 << 20)),
    ]


@pytest.mark.parametrize("planted", ["link", "open"])
def test_a_spool_folder_that_is_not_private_is_not_used(tmp_path, monkeypatch, planted):
    monkeypatch.setenv("RANKTOP_SPOOL_DIR", str(tmp_path))
    root, elsewhere = tmp_path / f"ranktop-{os.getuid()}", tmp_path / "elsewhere"
    (elsewhere / "run" / "code").mkdir(parents=True)
    elsewhere.chmod(0o700 if planted == "link" else 0o777)
    root.symlink_to(elsewhere) if planted == "link" else elsewhere.rename(root)
    with pytest.raises(SystemExit, match="not private"):
        unpack("run", "1", {"a.py": b""})


@pytest.mark.parametrize("source", [ProcSource, PsutilSource])
def test_processes_are_found_by_their_mark_and_never_by_a_reused_pid(source, tmp_path):
    table = ProcessTable(source())
    command = [sys.executable, "-c", "print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env={"MARK": str(tmp_path)}, **pipes) as child:
        child.stdout.readline()
        (found,) = table.marked_or_below("MARK", str(tmp_path), root=2**22 + 1)
        assert (found.pid, found.parent, found.memory > 0) == (child.pid, os.getpid(), True)
        table.send(found._replace(born=found.born - 100), 9)
        child.communicate(b"\n")
    assert child.returncode == 0
    assert not table.is_alive(found)


def test_the_route_to_loopback_is_the_loopback_interface():
    assert "127.0.0.1" in network.interfaces()[network.route_to("127.0.0.1")["interface"]]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(JSON, st.integers(0, 30))
def test_quick_json_is_json(value, torn_at):
    text = json.dumps(value, separators=(",", ":"))
    assert quick_json.dumps(value) == text
    assert quick_json.loads(text) == quick_json.loads(f" {text}\n") == value
    with pytest.raises(ValueError):
        quick_json.loads(f"[{text}"[:torn_at])


def test_an_agent_and_a_keeper_start_without_the_slow_modules():
    slow = {"json", "re", "enum", "typing", "contextlib", "subprocess"}
    code = f"import sys, _node.agent.agent, _node.agent.keeper; print({slow} & {{*sys.modules}})"
    for python in (sys.executable, oldest_python()):
        command = [python, "-BS", "-c", code + "; assert _node.common.quick_json._encode"]
        assert subprocess.check_output(command, cwd=CHECKOUT / "probes") == b"set()\n"


def test_a_log_that_is_restored_from_an_older_copy_loses_nothing(tmp_path):
    root = tmp_path / "private/spool"
    make_private(str(root))
    writer = GrowingFile(Spool(str(root)), "log", is_writer=True)
    os.write(writer.descriptor, b"old\nnew\n")
    (root / "log").unlink()
    (root / "log").write_bytes(b"old\n")
    writer.follow()
    assert ((root / "log").read_bytes(), writer.is_deleted()) == (b"old\nnew\n", False)
