"""Frames between the supervisor and a node: a JSON object, then raw bytes."""

from __future__ import annotations

import json
import re
import struct
from functools import lru_cache
from typing import Any, Callable

MAX_PART = 16 << 20
_MOST_VALUES = 1 << 20  # In a head. Parsed, each may take 25 times the memory that it did.
_LONGEST_TYPE = 256
_FLOOD = 256 << 10
_SIZES = struct.Struct("!II")


class WireError(Exception):
    """The other side sent something that is not a frame."""


def encode(message: dict[str, Any], data: bytes = b"") -> bytes:
    head = json.dumps(message, separators=(",", ":")).encode()
    return b"".join((_SIZES.pack(len(head), len(data)), head, data))


def expect_more(size: int) -> None:
    """For a process that is handed so many bytes of a log. In a flood, malloc would give each block
    back to the kernel and fault it in again. Once glibc has freed a larger one, it keeps them.
    """
    if size >= _FLOOD:
        _free_a_large_block()


@lru_cache(maxsize=None)
def _free_a_large_block() -> None:
    bytes(8 << 20)


class Decoder:
    """Turns bytes, split anywhere, back into frames."""

    def __init__(self, loads: Callable[[bytearray], Any] | None = None) -> None:
        """`loads` is a faster parser, which may refuse what the standard library takes."""
        self._buffer = bytearray()
        self._loads = loads

    def feed(self, received: bytes) -> list[tuple[dict[str, Any], bytes]]:
        buffer = self._buffer
        buffer += received
        frames, start, size = [], 0, len(buffer)
        while (head_start := start + _SIZES.size) <= size:
            head_size, data_size = _SIZES.unpack_from(buffer, start)
            if head_size > MAX_PART or data_size > MAX_PART:
                raise WireError(f"not a frame: {bytes(buffer[start : start + 60])!r}")
            data_start = head_start + head_size
            if size < data_start + data_size:
                break
            start = data_start + data_size
            head = _parse(buffer[head_start:data_start], self._loads)
            frames.append((head, bytes(memoryview(buffer)[data_start:start])))
        del buffer[:start]
        return frames


def _parse(head: bytearray, loads: Callable[[bytearray], Any] | None) -> dict[str, Any]:
    if len(head) > 2 * _MOST_VALUES and _has_too_many_values(head):
        raise WireError(f"a frame has over {_MOST_VALUES:,} values")
    try:
        try:
            message = loads(head) if loads else None
        except ValueError:
            message = None
        message = message or json.loads(head.decode())
    except (ValueError, RecursionError) as error:
        raise WireError(f"a frame's head is not JSON: {error}") from None
    kind = message.get("type") if isinstance(message, dict) else None
    if not isinstance(kind, str) or len(kind) > _LONGEST_TYPE:
        raise WireError("a frame has no type")
    return message  # type: ignore[no-any-return]


def _has_too_many_values(head: bytearray) -> bool:
    """Counts the marks that stand outside strings."""
    bare = bytes(head).replace(b"\\\\", b"").replace(b'\\"', b"")
    if bare.count(b'"') > 4 * _MOST_VALUES:
        return True
    outside = re.sub(rb'"[^"]*"', b"", bare)
    return sum(map(outside.count, (b",", b"[", b"{"))) > _MOST_VALUES
