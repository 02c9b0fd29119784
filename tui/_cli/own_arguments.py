"""Keeps the secrets that were typed on ranktop's own command line out of `ps` and of messages."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from ...launchers._spec.secrets import secrets_in_words
from ...probes._masking import Secrets

_ARG_START = 45  # In /proc/self/stat, counted from the field after the program's name.


def masked(message: str) -> str:
    return Secrets(secrets_in_words(sys.argv[1:])).mask(message)


def hide_from_ps() -> None:
    """`ps` reads them from this process's memory. Python works from a copy."""
    values = sorted(set(map(os.fsencode, secrets_in_words(sys.argv[1:]))), key=len, reverse=True)
    if not values:
        return
    with suppress(OSError, ValueError, IndexError):  # Only Linux has these files.
        with open("/proc/self/stat", "rb") as status:
            start, end = map(int, status.read().rpartition(b")")[2].split()[_ARG_START:][:2])
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            line = os.pread(memory.fileno(), end - start, start)
            for value in values:
                line = line.replace(value, b"*" * len(value))
            os.pwrite(memory.fileno(), line, start)
