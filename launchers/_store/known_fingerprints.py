"""The fingerprints of the secrets whose values a run's folder does not hold."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from ...probes._node.common.fingerprints import fingerprints
from .folder import RunFolder, opener_0600

FILE = "fingerprints.txt"
_MOST = 4096
# One for all nodes, so that a secret which they share is looked for once.
SALT = os.urandom(8).hex()


def stored(run: RunFolder) -> list[str]:
    with suppress(OSError):
        return (run.path / FILE).read_text("ascii", "replace").split()
    return []


def store(run: RunFolder, found: Iterable[str]) -> None:
    """They are only ever added, each batch in one write, so two writers need no lock."""
    wanted = [each for each in dict.fromkeys(found) if each.isascii()]
    known = set(stored(run)) if wanted else set()
    if new := [each for each in wanted if each not in known][: max(0, _MOST - len(known))]:
        with open(run.path / FILE, "ab", opener=opener_0600) as file:
            file.write("".join(f"\n{each}\n" for each in new).encode())


def store_for(run: RunFolder, values: Iterable[str]) -> None:
    store(run, fingerprints(values, SALT))
