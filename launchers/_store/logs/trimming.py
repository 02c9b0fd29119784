"""Cuts the middle out of a run's logs, so that together they fit a size.

A log that may still grow is trimmed only by its supervisor, between two of its own writes.
"""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..._errors import UserError
from ..._spec.sizes import in_bytes
from .. import disk_space
from ..folder import AttemptFolder, RunFolder, opener_0600
from .cuts import LEAST, Cut, Log, opened

_NAME = re.compile(r"(rank|node)-[\w-]+\.log")
_ASKED = re.compile(r"trim-(\d+)(\.taken)?")
_DRAFT = ".trimmed-"
_OWN_LINES = 256
_LINE_REACH = 16 << 10
_BLOCK = 1 << 20
_LOOK_EVERY = 0.5
_REST_PER_WORK = 20
_ABANDONED_AFTER = 600


def sizes(attempts: Iterable[AttemptFolder]) -> dict[str, int]:
    """Of the ranks' and launchers' logs, by path. It removes what a killed trim has left."""
    found, long_ago = {}, time.time() - _ABANDONED_AFTER
    for entry in (entry for attempt in attempts for entry in os.scandir(attempt.path)):
        with suppress(OSError):
            if _NAME.fullmatch(entry.name):
                found[entry.path] = entry.stat().st_size
            elif entry.name.startswith(_DRAFT) and entry.stat().st_ctime < long_ago:
                os.unlink(entry.path)
    return found


def _share(held: Iterable[int], total: int) -> int:
    """The most that a log may keep. The short ones stay whole, and the others share the rest."""
    ordered = sorted(held, reverse=True)
    while len(ordered) > 1 and ordered[-1] * len(ordered) <= total:
        total -= ordered.pop()
    return max(LEAST, total // max(1, len(ordered)))


async def trim(held: dict[str, int], total: int, slack: float = 1) -> None:
    """With `slack`, a log is left until it has so many times its share."""
    share, errors = _share(held.values(), total), []
    for path in (path for path, size in held.items() if size > share * slack):
        try:
            with suppress(FileNotFoundError), opened(path) as log:
                await _trim(Path(path), log, share)
        except OSError as error:  # The others are trimmed all the same.
            errors.append(error)
    if errors:
        raise errors[0]


def _line_start(log: Log, start: int, end: int, is_last: bool) -> int:
    """The first or the last in a range. A progress bar may have no newline for days."""
    text = log.read(start, end)
    ends = (text.rfind(each) if is_last else text.find(each) for each in (b"\n", b"\r"))
    return next((start + at + 1 for at in ends if at >= 0), end if is_last else start)


def _cut_for(log: Log, share: int) -> Cut:
    """A quarter of what is kept is the start."""
    old, start = log.cut, share // 4
    if old.end and old.start <= start:
        start = old.start
    else:
        start = _line_start(log, max(0, start - _LINE_REACH), start, is_last=True)
    end = log.size() - (share - start - _OWN_LINES)
    if end > max(start, old.end):
        return Cut(start, _line_start(log, end, end + _LINE_REACH, is_last=False))
    return Cut(start, old.end) if old.end else old


def _copy(log: Log, target: int, cut: Cut, start: int, end: int) -> int:
    """Returns how far it got."""
    while block := log.read(start, min(end, start + _BLOCK)):
        start += os.pwrite(target, block, cut.place(start))
    return start


def _write_most(log: Log, draft: Path, cut: Cut, end: int) -> None:
    """It has descriptors of its own, for a thread runs on when its task is cancelled."""
    try:
        with open(draft, "wb", buffering=0, opener=opener_0600) as file:
            file.write(cut.heading)
            _copy(log, file.fileno(), cut, 0, cut.start)
            os.pwrite(file.fileno(), cut.mark, cut.place(cut.start))
            _copy(log, file.fileno(), cut, cut.end, end)
            os.fsync(file.fileno())
    finally:
        os.close(log.descriptor)


async def _trim(path: Path, log: Log, share: int) -> None:
    cut, size = _cut_for(log, share), log.size()
    if cut == log.cut:
        return
    draft = path.with_name(f"{_DRAFT}{os.urandom(4).hex()}")
    copied = max(cut.end, size - _LINE_REACH)
    try:
        await asyncio.to_thread(_write_most, Log(os.dup(log.descriptor)), draft, cut, copied)
        # From here on nothing is awaited, so the log can't grow.
        found = os.fstat(log.descriptor)
        if os.path.samestat(found, path.stat()) and log.size() >= size:
            with open(draft, "r+b", buffering=0) as file:
                _copy(log, file.fileno(), cut, copied, log.size())
                os.fsync(file.fileno())  # The node may have freed its copy.
            os.utime(draft, ns=(found.st_atime_ns, found.st_mtime_ns))
            draft.replace(path)
    except OSError as error:
        if not disk_space.means_full(error):
            raise
        draft.unlink(missing_ok=True)
        _trim_in_place(path, log, cut)
    finally:
        draft.unlink(missing_ok=True)


def _trim_in_place(path: Path, log: Log, cut: Cut) -> None:
    """For a full disk. If this is killed, the journal's checksums make a gap of what it spoiled."""
    size, old = log.size(), log.cut
    if cut.place(size) >= old.place(size):
        return
    with open(path, "r+b", buffering=0) as file:
        # The end first: where even overwriting takes space, this fails while the start is whole.
        _copy(log, file.fileno(), cut, cut.end, size)
        file.truncate(cut.place(size))
        starts = range(0, cut.start, _BLOCK)
        for start in reversed(starts) if cut.place(0) > old.place(0) else starts:
            _copy(log, file.fileno(), cut, start, min(cut.start, start + _BLOCK))
        os.pwrite(file.fileno(), cut.mark, cut.place(cut.start))
        os.pwrite(file.fileno(), cut.heading, 0)


def ask(run: RunFolder, total: int) -> tuple[Path, Path]:
    """The request's names before and while it is served. It is empty, to fit on a full disk."""
    asked = run.path / f"trim-{total}"
    asked.touch(0o600)
    return asked, asked.with_suffix(".taken")


class Trimmer:
    """The supervisor's part: it serves `ranktop trim`, and keeps to `--max-log-size`."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._latest: AttemptFolder | None = None
        self._cap_at = 0.0

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            with suppress(OSError):  # The command reports a size that was not reached.
                await self._serve_requests()
            if time.monotonic() >= self._cap_at:
                await self.keep_cap()

    async def _serve_requests(self) -> None:
        for asked in filter(None, map(_ASKED.fullmatch, os.listdir(self._run.path))):
            taken = (self._run.path / asked[0]).replace(self._run.path / f"trim-{asked[1]}.taken")
            with suppress(OSError):
                await trim(sizes(self._run.attempts()), int(asked[1]))
            taken.unlink()

    def _cap(self) -> int | None:
        """The latest attempt's holds for the whole run."""
        latest = self._latest or self._run.latest()
        while (following := AttemptFolder(self._run, latest.number + 1)).path.is_dir():
            latest = following
        self._latest, size = latest, latest.request.job.max_log_size
        return in_bytes(size) if size else None

    async def keep_cap(self) -> None:
        """It begins early and halves the logs, so that a byte is copied about once."""
        with suppress(OSError, UserError):  # Others report a folder that can't be read.
            if cap := self._cap():
                began = time.monotonic()
                held = sizes(self._run.attempts())
                self._cap_at = time.monotonic() + _REST_PER_WORK * (time.monotonic() - began)
                if sum(held.values()) > cap * 7 // 8:
                    await trim(held, cap // 2, slack=1.5)
