"""The input of the links' step. srun copies it to every node, so nothing may be in it twice.

The nodes are sent much the same. Short writes go through one compressor, which leaves only what
differs from the node before. A long one is sent once, and later ones refer to it.
"""

from __future__ import annotations

import time
import zlib

from ...probes._node.step_links import COPY, FORGET, FRAME, NUMBERS, PART, WRITE

_LONG = 8 << 10
_PIECE = 512
_SHIFT = 4 << 10  # How far a piece may have moved.
_MOST_KEPT = 32 << 20  # It counts towards the job's memory on each node.
_KEPT_FOR = 60


class Broadcast:
    def __init__(self) -> None:
        self._zip = zlib.compressobj()
        self._parts: list[bytes] = []
        self._frames: list[bytes] = []
        self._blocks: dict[bytes, tuple[int, float]] = {}  # Number and last use, the latest last.
        self._block_count = 0

    def order(self, kind: int, connection: int, first: int = 0, *more: int) -> None:
        self._add(kind, connection, NUMBERS.pack(*(first, *more, 0, 0)[:3]))

    def write(self, connection: int, data: bytes) -> None:
        if len(data) < _LONG:
            self._add(WRITE, connection, data)
            return
        block, pieces = self._most_like(data)
        if block not in self._blocks:
            self.forget(room_for=len(block))
            self._end_part()
            self._parts += (PART.pack(True, len(block)), block)
            self._blocks[block] = self._block_count, 0
            self._block_count += 1
        number, _ = self._blocks.pop(block)
        self._blocks[block] = number, time.monotonic()
        for piece in pieces:
            if isinstance(piece, bytes):
                self._add(WRITE, connection, piece)
            else:
                self.order(COPY, connection, number, piece.start, piece.stop)

    def forget(self, room_for: int = 0) -> None:
        size = room_for + sum(map(len, self._blocks))
        for block, (number, used_at) in list(self._blocks.items()):
            if size > _MOST_KEPT or time.monotonic() > used_at + _KEPT_FOR:
                size -= len(block)
                del self._blocks[block]
                self.order(FORGET, 0, number)

    def take(self) -> bytes:
        self._end_part()
        parts, self._parts = self._parts, []
        return b"".join(parts)

    def _add(self, kind: int, connection: int, data: bytes) -> None:
        self._frames += (FRAME.pack(kind, connection, len(data)), data)

    def _end_part(self) -> None:
        if self._frames:
            part = self._zip.compress(b"".join(self._frames)) + self._zip.flush(zlib.Z_SYNC_FLUSH)
            self._parts += (PART.pack(False, len(part)), part)
            self._frames.clear()

    def _most_like(self, data: bytes) -> tuple[bytes, list[bytes | range]]:
        """A block, which is the data itself if no other will do, and how to make the data of it."""
        if data not in self._blocks:
            alike = (block for block in self._blocks if abs(len(block) - len(data)) < _SHIFT)
            for block in list(alike)[:-3:-1]:
                if pieces := _from_pieces_of(block, data):
                    return block, pieces
        return data, [range(len(data))]


def _from_pieces_of(block: bytes, data: bytes) -> list[bytes | range] | None:
    """None if too much differs."""
    pieces: list[bytes | range] = []
    missing = 0
    for at in range(0, len(data), _PIECE):
        piece, last = data[at : at + _PIECE], pieces[-1] if pieces else None
        if isinstance(last, range) and block.startswith(piece, last.stop):
            pieces[-1] = range(last.start, last.stop + len(piece))
        elif (found := block.find(piece, max(0, at - _SHIFT), at + _SHIFT + _PIECE)) >= 0:
            pieces.append(range(found, found + len(piece)))
        elif (missing := missing + len(piece)) > min(len(data) // 2, 2 * _LONG):
            return None
        else:
            pieces.append(piece)
    return pieces
