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
_NOT_KEPT = re.compile(
    r".*\.(log|events|jsonl)|snapshot\.json|lock|heartbeat|stacks.*|trim-.*|\..*"
)


class Essentials:
    """The files that a rebuild needs. On NFS, holding them open would block `rm`."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._files: dict[Path, bytes] = {}
        self._is_live = False

    def keep(self, state: AttemptState) -> None:
        """Keeps the files of the attempt about to run, and any that changed in earlier ones."""
        for attempt in self._run.attempts():
            if attempt.journal not in self._files or attempt.number >= state.folder.number - 1:
                is_present = attempt.number == state.folder.number
                known = state if is_present else AttemptState.load(attempt)
                kept = (record for record in (known.start, known.end) if record)
                self._files[attempt.journal] = b"".join(map(records.encode, kept))
                self._keep_files(attempt.path)
        self._keep_files(self._run.path)
        self._is_live = True

    def release(self, state: AttemptState) -> None:
        """An attempt that has ended may be deleted. An automatic retry needs its files again."""
        self._is_live = False
        changing = (self._run.path, state.folder.path)
        kept = self._files.items() if state.end and state.end.next else ()
        self._files = {path: data for path, data in kept if path.parent not in changing}

    def _keep_files(self, folder: Path) -> None:
        for entry in os.scandir(folder):
            if entry.is_file() and not _NOT_KEPT.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    self._files[Path(entry.path)] = Path(entry.path).read_bytes()

    def rebuild(self) -> bool:
        """False if nothing was kept, or another run has taken the name."""
        path = self._run.path
        if not self._is_live or (path / "run.json").exists():
            return False
        shutil.rmtree(path, ignore_errors=True)
        make_private(str(path))
        for file in sorted(self._files, key=lambda file: file.name == "run.json"):
            file.parent.mkdir(0o700, exist_ok=True)
            write_whole(file, self._files[file], durable=False)
        return True
