import codecs
import time

import pytest

from ranktop.launchers._errors import UserError
from ranktop.launchers._spec.hostfile import read_hostfile, read_text


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "hosts"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


def pairs(path):
    return [(host.name, host.slots) for host in read_hostfile(path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it(saved, encoding, mark, newline):
    text = "# café\ngpu1\n"
    assert read_text(saved((mark + text.replace("\n", newline)).encode(encoding))) == text


@pytest.mark.parametrize(
    "content", [b"\x7fELF\x02\x01\0\0", b"caf\xe9", codecs.BOM_UTF16_LE + b"a", b"\0" * 9]
)
def test_what_is_not_text_is_refused(saved, content):
    with pytest.raises(UserError, match="UTF-8"):
        read_text(saved(content))


def test_a_file_that_is_missing_or_huge_is_refused(saved, tmp_path):
    for path in (tmp_path / "none", tmp_path, saved(b"#" * (17 << 20))):
        with pytest.raises(UserError, match=tmp_path.name):
            read_text(str(path))


@pytest.mark.parametrize(
    "content",
    [
        "g1 slots=2 max_slots=4096\ng2 count=2\n",
        "g1 cpu=2\ng2 max-slots=2",
        "# ours\n\n\tG1\u00a0SLOTS = 2 # new\ng2 : 2\u200b\n",
        "g1:2 binding=user:0,1 ifhn=10.0.0.1\ng2:2",
        "g1*2, g2*2,",
        "g[1-2] slots=2",
        "g1\ng2\nG1\ng2",
        "g1 slots=1\ng2:2\ng1 slots=1",
        b"# caf\xe9\ng[1,2]*2",
    ],
)
def test_every_format_gives_the_same_hosts(saved, content):
    assert pairs(saved(content)) == [("g1", 2), ("g2", 2)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a\nb:2", [("a", None), ("b", 2)]),
        ("a\nb\nb", [("a", 1), ("b", 2)]),
        ("Me@Box\nb username=You\nc:2 user=x", [("Me@box", None), ("You@b", None), ("x@c", 2)]),
        ("FD00::1:4\nme@[fd00::2]:4", [("fd00::1:4", None), ("me@fd00::2", 4)]),
        ("::1 slots=2\n10.0.0.[1-2]:3", [("::1", 2), ("10.0.0.1", 3), ("10.0.0.2", 3)]),
    ],
)
def test_counts_users_and_addresses(saved, content, expected):
    assert pairs(saved(content)) == expected


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("", 1),
        ("#!/bin/sh\nls", 1),
        ("a\nThese are our nodes", 2),
        ("host,slots\na,4", 1),
        ("a,4", 1),
        ('{"hosts": ["a"]}', 1),
        ("# hosts\n127.0.0.1 localhost", 2),
        ("a slots=0", 1),
        ("a slot=2", 1),
        ("a:2 slots=4", 1),
        ("a:2:4", 1),
        ("a:1000\na:25", 2),
        ("a\n-oBatchMode", 2),
        ("a user=-x", 1),
        ("a[1-999999999]", 1),
        ("a[1-40000]\nb[1-40000]", 2),
        pytest.param("a" * 1_000_000 + "!", 1, id="long"),
    ],
)
def test_a_wrong_file_is_refused_at_once_with_its_line(saved, content, line):
    start = time.process_time()
    with pytest.raises(UserError, match=f"hosts, line {line}: ") as caught:
        read_hostfile(saved(content))
    assert "\n" not in str(caught.value)
    assert time.process_time() - start < 3
