"""Writes a live run's folder again after it was deleted, so that the job can still be found."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from ...probes._node.common.unpack import make_private
from .._store import records
from .._store.folder import RunFolder, write_whole
from .._store.state import AttemptState

# What the nodes send again, or a new supervisor makes anew.
_NOT_KEPT = re.compile(r".*\.(log|events|jsonl)|snapshot\.json|lock|heartbeat|stacks.*|\..*")


class Essentials:
    """In memory: on NFS a file that is held open would keep `rm` from removing its folder."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._files: dict[Path, bytes] = {}

    def keep(self, state: AttemptState) -> None:
        """Of the attempt that is about to run, and of what has changed in the earlier ones."""
        for attempt in self._run.attempts():
            if attempt.journal not in self._files or attempt.number >= state.folder.number - 1:
                known = (
                    state if attempt.number == state.folder.number else AttemptState.load(attempt)
                )
                kept = (record for record in (known.start, known.end) if record)
                self._files[attempt.journal] = b"".join(map(records.encode, kept))
                self._keep_files(attempt.path)
        self._keep_files(self._run.path)

    def _keep_files(self, folder: Path) -> None:
        for entry in os.scandir(folder):
            if entry.is_file() and not _NOT_KEPT.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    self._files[Path(entry.path)] = Path(entry.path).read_bytes()

    def rebuild(self) -> bool:
        """False if nothing was kept, or another run has taken the name."""
        path = self._run.path
        if not self._files or (path / "run.json").exists():
            return False
        shutil.rmtree(path, ignore_errors=True)
        make_private(str(path))
        for file in sorted(self._files, key=lambda file: file.name == "run.json"):
            file.parent.mkdir(0o700, exist_ok=True)
            write_whole(file, self._files[file], durable=False)
        return True
