"""A rank's trace on its node, from where the link sends it in parts."""

from __future__ import annotations

import os
import zlib

from ...common.light import suppress

PART_BYTES = 4 << 20
MOST_BYTES = 1 << 30
MARK = "ranktop: trace starts"  # Its time is known on the node's clock and on the trace's.


def path_of(folder: str, pid: int) -> str:
    return os.path.join(folder, f"trace-{pid:d}.json")


def part(folder: str, pid: int, offset: int) -> bytes:
    """Compressed, or empty if there is no trace. The file goes with its last part."""
    with suppress(OSError), open(path_of(folder, pid), "rb") as file:
        data = os.pread(file.fileno(), PART_BYTES, offset)
        if len(data) < PART_BYTES:
            os.unlink(file.name)
        return zlib.compress(data, 1)
    return b""
