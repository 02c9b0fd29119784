"""Properties of the parsers, the limits on their input, and what fuzzing found."""

import bz2
import io
import json
import os
import subprocess
from contextlib import closing, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranktop.launchers._config.pasted import understand
from ranktop.launchers._config.settings import Settings
from ranktop.launchers._errors import UserError
from ranktop.launchers._spec.hostfile import read_hostfile
from ranktop.launchers._spec.hosts import parse_hosts
from ranktop.launchers._spec.job import Job
from ranktop.launchers._store.folder import RunFolder
from ranktop.launchers._store.journal import Journal
from ranktop.launchers._store.streams import EventStream, LogStream
from ranktop.launchers._sync import project_files
from ranktop.launchers._transports import bootstrap
from ranktop.probes._logs import files
from ranktop.probes._node.common import wire
from ranktop.tui._cli.loading import job_from
from ranktop.tui._cli.parser import parse
from ranktop.tui._logs.logfile import LogFile

LOG = st.lists(st.sampled_from([b"\n", b"\r", b"a", b"\xff", b"\xc3\xa9", b"x" * 600])).map(
    b"".join
)
SHELLISH = st.lists(
    st.sampled_from([*"'\"\\$`!*?[]{}()<>|&;#~ \t\n-=a", "$(echo)", "${HOME}", "é", "\udcff"]),
    max_size=12,
).map("".join)


def in_pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@given(st.binary(max_size=40), st.binary(max_size=9))
def test_any_bytes_give_frames_or_a_refusal(head, more):
    with suppress(wire.WireError):
        for message, _ in wire.Decoder().feed(
            len(head).to_bytes(4, "big") + bytes(4) + head + more
        ):
            assert isinstance(message["type"], str)


def test_a_frame_that_is_too_large_is_refused_before_it_is_kept():
    with pytest.raises(wire.WireError):
        wire.Decoder().feed(bytes(4) + (wire.MAX_PART + 1).to_bytes(4, "big"))


@given(st.sets(st.integers(0, 400), min_size=1, max_size=5), st.integers(0, 9), st.integers(1, 4))
def test_a_range_names_just_its_numbers(tens, more, width):
    spans = [(10 * ten, 10 * ten + more) for ten in tens]
    text = ",".join(f"{first:0{width}}-{last:0{width}}" for first, last in spans)
    expected = [f"me@g{n:0{width}}.lab" for first, last in spans for n in range(first, last + 1)]
    assert [host.name for host in parse_hosts(f"me@g[{text}].lab")] == expected


@settings(max_examples=25)
@given(SHELLISH, SHELLISH, SHELLISH)
def test_a_real_shell_gets_the_folder_the_setup_and_the_variables_unchanged(
    tmp_path_factory, name, said, value
):
    top = tmp_path_factory.mktemp("quoting")
    folder, python = top / f"in {name}.", top / f"python {name}."
    folder.mkdir()
    python.write_text('#!/bin/sh\nprintf "%s\\0" "$8" "$SAID" "$LD_LIBRARY_PATH"\n')
    python.chmod(0o700)
    setup = "export SAID='{}'".format(said.replace("'", "'\\''"))
    job = Job(
        ("t.py",), str(folder), env={"LD_LIBRARY_PATH": value}, setup=setup, python=str(python)
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(["sh", "-s"], **pipes, start_new_session=True) as shell:
        shell.stdin.write(bootstrap.script(job, "localhost", "spool", "marker", None))
        heard = shell.stdout.read()
    assert os.fsdecode(heard).split("\0") == [str(folder), said, value, ""]


@given(LOG)
def test_a_pane_reads_the_same_lines_in_both_directions(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "pane.log"
    path.write_bytes(data)
    lines = list(LogFile(path).after(0))
    assert lines == list(LogFile(path).before(len(data)))[::-1]
    if data and len(data) < 8000:
        whole = data.removesuffix(b"\n").decode(errors="replace")
        assert [line.text for line in lines] == whole.split("\n")


@given(st.lists(st.integers(0, 40)), st.integers(1, 9))
def test_long_lines_are_cut_at_the_same_places_in_both_directions(tmp_path_factory, sizes, piece):
    path, text = tmp_path_factory.getbasetemp() / "long.log", "\n".join("x" * n for n in sizes)
    path.write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ranktop.tui._logs.logfile._PIECE", piece)
        lines = list(LogFile(path).after(0))
        assert lines == list(LogFile(path).before(len(text)))[::-1]
    assert "".join(line.text for line in lines) == text.replace("\n", "")
    assert all(len(line.text) < 2 * piece for line in lines)


@given(LOG, st.integers(1, 700))
def test_a_saved_log_comes_whole_in_chunks_of_any_size(data, size):
    data = b"first\nsecond\n" + data
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_CHUNK", 16 + size)
        assert b"".join(files.chunks(io.BufferedReader(io.BytesIO(data)))) == data


@settings(max_examples=40)
@given(LOG, st.integers(1, 700))
def test_a_stream_split_anywhere_is_stored_exactly_and_told_by_lines(tmp_path_factory, data, size):
    root = tmp_path_factory.mktemp("stream")
    folder, told = RunFolder.create(Job(("t.py",), "/"), root=root).latest(), []
    with closing(Journal(folder, 1)) as journal:
        log = LogStream(folder.log(0, 0), "a", 0, journal, told.append)
        events = EventStream(folder.node_events(0))
        lines = []
        for piece in in_pieces(data + b"\n", size):
            log.receive(log.offset, piece)
            lines += events.receive(events.offset, piece)
        log.flush()
    assert folder.log(0, 0).read_bytes() == b"".join(told) == data + b"\n"
    assert lines == [line for line in data.split(b"\n") if line]
    records = map(json.loads, folder.journal.read_text().splitlines())
    assert sum(record.get("lines", 0) for record in records) == data.count(b"\n") + 1


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["-H", "a" + "[1-60000]" * 9000, "t.py"], "more than 65,536 hosts"),
        (["-H", "a" * 100_000 + "[1-60000]", "t.py"], "over 512 characters"),
        (["-H", "a[1-300]", "-n", "1000", "t.py"], "the 262,144 that a job may have"),
        (["torchrun", "--nproc-per-node", "999999999", "t.py"], "the 1,024 that it may have"),
        (["mpirun", "-np", "999999999", "t.py"], "the 1,024 that it may have"),
        (["-e", "BIG=" + "x" * 2**17, "t.py"], "BIG is over 128 KiB"),
        (["t.py", *["x" * 2**16] * 17], "over 1 MiB"),
        (["-n", "999", "t.py", "x" * 2**16], "too long for 999 ranks"),
    ],
)
def test_a_job_past_a_limit_is_refused(words, problem, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=problem) as refusal:
        job_from(parse(["run", *words]))
    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("#" * 2**22, "over 2 MB"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("a" + ".a" * 200_000 + " = 1", "nested too deeply"),
        ("version = " + "9" * 5000, "ranktop.toml: "),
        ('[defaults]\nhostfile = "a\\u0000"', "NUL"),
        ("[defaults.env]\n" + "".join(f"V{n} = 1\n" for n in range(3000)), "more than 2,048"),
        ('[defaults]\nenv = { A_TOKEN = ["made-up"] }', "not a list$"),
    ],
    ids=lambda text: text[:20],
)
def test_settings_past_a_limit_are_refused(tmp_path, text, problem):
    (tmp_path / "ranktop.toml").write_text(text)
    with pytest.raises(UserError, match=problem):
        Settings([tmp_path / "ranktop.toml"])


def test_a_hostfile_of_too_many_lines_is_refused(tmp_path):
    (tmp_path / "hosts").write_text("\n" * 2**21)
    with pytest.raises(UserError, match="lines"):
        read_hostfile(str(tmp_path / "hosts"))


def test_a_line_of_launchers_without_end_is_refused():
    with pytest.raises(UserError, match="Keep one"):
        understand(["srun"] * 5000 + ["t.py"])


def test_a_packed_bomb_is_refused(monkeypatch):
    monkeypatch.setattr(files, "_UNPACKED_REGARDLESS", 1 << 20)
    bomb = bz2.compress(b"a line\n" * 50_000) * 100
    with pytest.raises(files.Unreadable, match="500 times"):
        list(files.chunks(io.BufferedReader(io.BytesIO(bomb)), ".bz2"))


def test_sync_refuses_a_folder_of_too_many_files(tmp_path, monkeypatch):
    monkeypatch.setattr(project_files, "_MOST_FILES", 2)
    for name in "abc":
        (tmp_path / name).touch()
    with pytest.raises(UserError, match="more than 2 files"):
        project_files.list_files(str(tmp_path))
