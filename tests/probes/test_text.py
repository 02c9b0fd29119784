import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktop.probes._text import encoding_of, name_ranks, visible

PIECES = st.sampled_from(
    ["\x1b", "[", "]", "31m", "\x07", "\r", "\x9b", "c", "2J", "\x00", "\udcff"]
)


@given(st.lists(PIECES | st.text(max_size=3)).map("".join))
def test_nothing_that_steers_a_terminal_gets_through(line):
    assert not [c for c in visible(line) if unicodedata.category(c) in ("Cc", "Cs") and c != "\t"]
    assert all(part[:1] == "[" for part in visible(line, keep_colour=True).split("\x1b")[1:])


@pytest.mark.parametrize(
    ("line", "shown"),
    [("10%\r20%", "20%"), ("done\r", "done"), ("a\r\x1b[K", "a"), ("\x1b[1A\x1b[2Kup", "up")],
)
def test_a_carriage_return_overwrites(line, shown):
    assert visible(line) == shown


def test_colour_can_be_kept():
    assert visible("\x1b[31mred\x1b[2J\x1bc", keep_colour=True) == "\x1b[31mred"


def test_ranks_in_words():
    assert (name_ranks([3]), name_ranks([9, 0, 1, 2, 8])) == ("rank 3", "ranks 0-2, 8, 9")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_text_is_decoded_with_or_without_a_byte_order_mark(encoding, mark):
    data = f"{mark}# café\n".encode(encoding)
    assert data.decode(encoding_of(data)) == "# café\n"
