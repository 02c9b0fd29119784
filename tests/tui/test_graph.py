import math

from hypothesis import given
from hypothesis import strategies as st

from ranktop.launchers._progress.words import number
from ranktop.tui._render.graph import Axis, graph


def drawn(line, size):
    x, y = (Axis.over((point[n] for point in line), number) for n in (0, 1))
    return ["".join(row) for row in graph(line, x, y, size)]


def test_a_line_joins_its_points_and_breaks_where_a_value_is_unknown():
    assert drawn([(0, 0), (4, 0), (5, None), (6, math.nan), (7, 8), (11, 8)], (11, 4)) == [
        "   8┤   ⠈⠉⠉",
        "   0┤⣀⣀⡀   ",
        "    └┬────┬",
        "     0   11",
    ]


@given(
    st.lists(st.tuples(st.integers(0, 10**9), st.none() | st.floats()), min_size=1, max_size=20),
    st.integers(14, 90),
    st.integers(0, 12),
)
def test_any_values_fill_the_width_exactly(line, width, height):
    assert {len(row) for row in drawn(line, (width, height))} == {width}
