"""Sizes as a user writes them."""

from __future__ import annotations

import re

_SIZE = re.compile(r"(?ai)(\d{1,12}(?:\.\d{1,12})?) ?([KMGT])(?:i?B)?")


def in_bytes(text: str) -> int | None:
    """A bare number is none: Slurm would take it for megabytes, and most tools for bytes."""
    found = _SIZE.fullmatch(" ".join(text.split()))
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2].upper())) if found else None
