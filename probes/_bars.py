"""Progress bars in a log: the frames that the hook draws for rich, and rows that are drawn again.

A frame holds all rows of rich's display, between codes that save and restore the cursor. Without
its frames, a log is what the job wrote. tqdm's nested bars move the cursor up instead.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from ._text import visible

# As in `_node/inrank/rich_bars.py`.
FRAME_OPEN, NEXT_ROW, FRAME_CLOSE = b"\x1b7\x1b[?7l", b"\x1b[K\x1b[E", b"\x1b[J\x1b[?7h\x1b8"
_FRAME = re.compile(
    rb"%b([^\x1b\n]*(?:%b[^\x1b\n]*)*)%b"
    % tuple(map(re.escape, (FRAME_OPEN, NEXT_ROW, FRAME_CLOSE)))
)
CURSOR_UP = re.compile(rb"\x1b\[(\d{0,3})[AF]")
# The drawn part of tqdm's bar or of rich's.
GAUGE = re.compile(r"(?<=%\|)[█-▏#\d ]*(?=\|)|(?<!\S)[━╸╺]+ *(?=[ \d])")
BAR = re.compile(r"%\||[━╸╺]|\[\d[\d:]*[<,]|\d(?:%| ) *(?:\d+:\d\d:\d\d|-:--:--)")
_COMPLETE = re.compile(r"100%|\b(\d+)/\1\b")
_ESCAPE = b"\x1b"  # One byte is found thirty times as fast as two.
SHOW_EVERY = 5.0
_DEEPEST = 200  # No terminal lets the cursor climb further.


def last_frame(data: bytes) -> list[bytes]:
    """Its rows. There are none once the display has been closed."""
    found = _FRAME.match(data, max(0, data.rfind(FRAME_OPEN, 0, data.rfind(FRAME_CLOSE) + 1)))
    return found[1].split(NEXT_ROW) if found and found[1] else []


def without_frames(data: bytes) -> bytes:
    return _FRAME.sub(b"", data) if _ESCAPE in data else data


def without_cut_frames(data: bytes) -> bytes:
    """For a piece of a line, which may begin or end within a frame."""
    return without_frames(data).rpartition(FRAME_CLOSE)[2].partition(FRAME_OPEN)[0]


def leading_frames(data: bytes) -> int:
    """The length of the frames that nothing else comes before."""
    end = 0
    while found := _FRAME.match(data, end):
        end = found.end()
    return end


def settled_length(data: bytes) -> int:
    """Up to the end of the last line, state of a bar or frame."""
    ends = ((data.rfind(end), len(end)) for end in (b"\n", b"\r", FRAME_CLOSE))
    return max((at + length for at, length in ends if at >= 0), default=0)


def as_lines(data: bytes) -> bytes:
    """What the job wrote. If that is nothing, the last frame stands for a line."""
    return without_frames(data) or b"  ".join(last_frame(data))


def strokes(line: bytes) -> Iterator[tuple[int, int, int]]:
    """The parts of a line: how many rows the cursor climbs before each, its start and its end."""
    climb = start = 0
    for move in CURSOR_UP.finditer(line):
        yield climb, start, move.start()
        climb, start = int(move[1] or 1), move.end()
    yield climb, start, len(line)


def changes_row(stroke: bytes) -> bool:
    """One that only moves or hides the cursor leaves its row as it was."""
    if b"\x1b" not in stroke:
        return bool(stroke.strip(b"\r"))
    return b"\x1b[2K" in stroke or b"\x1b[K" in stroke or bool(_shown(stroke))


def _shown(stroke: bytes) -> str:
    return visible(stroke.decode("utf-8", "replace"))


class Redraws:
    """For output that can't be drawn again. A bar becomes a line now and then, and at its end.

    Any other text is passed on at once, even if the job erases it later.
    """

    def __init__(self) -> None:
        self._row = self._bottom = 0  # The cursor's, and the lowest that it has reached.
        self._held: dict[int, bytes] = {}  # By row.
        self._printed: dict[int, str] = {}
        self._shown_at = 0.0
        self._has_climbed = False

    def lines(self, data: bytes, now: float = 0) -> list[bytes] | None:
        """`data` is whole lines without the last newline. None if they stand as they are."""
        is_climbing = _ESCAPE in data and bool(CURSOR_UP.search(data))
        self._has_climbed |= is_climbing
        is_amid_bars = self._held or self._row < self._bottom
        if not (is_climbing or is_amid_bars or (self._has_climbed and b"\r" in data)):
            self._printed.clear()
            return None
        lines: list[bytes] = []
        for line in data.split(b"\n"):
            self._take(line, lines)
            self._printed.pop(self._row - _DEEPEST, None)
            self._row += 1
            self._bottom = max(self._bottom, self._row)
        if self._held and now >= self._shown_at + SHOW_EVERY:
            self._shown_at = now
            lines += self.rest()
        return lines

    def _take(self, line: bytes, lines: list[bytes]) -> None:
        parts = list(strokes(line))
        is_redraw = len(parts) > 1 or self._row < self._bottom or line.startswith(b"\r")
        for climb, start, end in parts:
            self._row = max(self._row - climb, self._bottom - _DEEPEST)
            stroke = line[start:end]
            if is_redraw and not changes_row(stroke):
                continue
            text = _shown(stroke).strip()
            self._held.pop(self._row, None)
            if is_redraw and text in ("", self._printed.get(self._row)):
                continue
            if is_redraw and BAR.search(text) and not _COMPLETE.search(text):
                self._held[self._row] = stroke
                continue
            if not is_redraw:
                lines += self.rest()
            self._printed[self._row] = text
            lines.append(stroke)

    def rest(self) -> list[bytes]:
        """The states of bars that have not been printed yet."""
        held, self._held = self._held, {}
        self._printed |= {row: _shown(stroke).strip() for row, stroke in held.items()}
        return [held[row] for row in sorted(held)]
