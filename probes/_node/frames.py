"""Describes Python frames as plain data, from inside a rank."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_MAX_FRAMES = 60
_MAX_SOURCE = 2 << 20
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OURS = os.path.dirname(__file__) + os.sep
_source_lines: dict[tuple[str, int], str] = {}


def describe(places: list[tuple[FrameType, int]], with_source: bool) -> list[dict[str, Any]]:
    """Takes frames with their line numbers, outermost first."""
    described = []
    for frame, line in places[-_MAX_FRAMES:]:
        file = frame.f_code.co_filename
        if file.startswith(_OURS):
            continue
        own = is_own(file)
        described.append(
            {
                "file": file,
                "line": line or 0,
                "function": frame.f_code.co_name,
                "own": own,
                "source": _source(file, line) if with_source and own and line else "",
            }
        )
    return described


def is_own(file: str) -> bool:
    """Whether the user wrote it, as far as the path tells."""
    installed = "/site-packages/" in file or "/dist-packages/" in file
    return not installed and not file.startswith(("<frozen", _STANDARD_LIBRARY))


def _source(file: str, line: int) -> str:
    # Not linecache: the job's own tracebacks share its state.
    if (file, line) not in _source_lines:
        try:
            with open(file, "rb") as source:
                text = source.read(_MAX_SOURCE).splitlines()[line - 1]
        except (OSError, IndexError):
            text = b""
        _source_lines[file, line] = text.decode("utf-8", "replace").strip()[:200]
    return _source_lines[file, line]
