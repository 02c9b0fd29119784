"""Keeps an earlier checkpoint in an object store, by a copy that the store itself makes."""

from __future__ import annotations

import errno
import os
import time
from functools import partial

from ..common.bounded import Call
from ..common.light import Any, Callable, Iterator, suppress
from . import aside, formats
from .loaders import SAMPLE, Content, sample_starts
from .period import Period
from .resuming import Loads
from .stores import Object, Store

_MOST_REMEMBERED = 4096
_MOST_COMPARED = 8
_MOST_BESIDE = 64
_AT_ONCE = 16
_TICK = 1  # Stores count whole seconds.
_CLOCKS_APART = 15 * 60  # Beyond that, a store refuses the node's requests.


class Objects:
    def __init__(self, period: Period, loads: Loads, report: Callable[..., None]) -> None:
        self._period, self._loads, self._report = period, loads, report
        self._fetched: dict[str, tuple[Store, str]] = {}  # By URL, like the next two.
        self._looked_at: dict[str, Object | None] = {}
        self._settled: set[str] = set()  # This process has written or kept them.
        self.ahead: dict[str, float] = {}  # Each bucket's clock.

    def on_read(self, store: Store, path: Any) -> None:
        """It costs no request. Only a load tells whether the job has any use for the object."""
        key = store.key(path)
        if formats.may_be_named_so(key) and (url := store.url(key)) not in self._settled:
            self._fetched.pop(url, None)
            self._fetched[url] = store, key
            if len(self._fetched) > _MOST_REMEMBERED:
                self._looked_at.pop(oldest := next(iter(self._fetched)), None)
                del self._fetched[oldest]

    def on_load(self, source: Any) -> bool:
        """True if it was an object: by its URL, as an open file, from memory or from a copy."""
        if not self._fetched:
            return False
        name = source if isinstance(source, str) and "://" in source else None
        name = source.path if hasattr(source, "fs") else name
        if type(source).__module__.startswith("s3torchconnector."):
            name = f"{source.bucket}/{source.key}"
        if name:
            wanted = str(name).rpartition("://")[2].lstrip("/")
            urls = [url for url in list(self._fetched) if url.endswith(f"://{wanted}")]
            content = None
        else:
            urls, content = list(self._fetched)[: -_MOST_COMPARED - 1 : -1], Content(source)
        for url in urls:
            store, key = self._fetched[url]
            if url not in self._looked_at:
                self._looked_at[url] = _look(store, key)
            found = self._looked_at[url]
            if found and (not content or _is_like(content, store, found)):
                del self._fetched[url]
                self._note_load(store, found)
                return True
        return False

    def on_load_elsewhere(self, store: Store, key: str, size: int) -> None:
        """Another process has loaded a download of it."""
        if (found := _look(store, key)) and found.size == size:
            self._note_load(store, found)

    def _note_load(self, store: Store, found: Object) -> None:
        # A job that resumes as usual is spared the question about the store's clock.
        is_progress = self._period.ran_at(found.written, _TICK)
        is_progress = is_progress or self._period.ran_at(self._written(store, found), _TICK)
        if (is_progress or self._is_earlier(store, found)) and _is_checkpoint(store, found):
            head = store.read(found.key, 0, min(found.size, formats.HEAD))
            self._loads.note_load(store.url(found.key), found.written * is_progress, head)

    def is_of_interest(self, store: Store, path: Any) -> bool:
        """Without a request. Our own copies come this way too."""
        is_ours = not isinstance(path, list) and aside.is_kept(store.key(path))
        return not is_ours and not self._loads.has_resumed()

    def before_write(self, store: Store, path: Any) -> None:
        key = store.key(path)
        if found := self._unread(store, key):
            self._keep(store, found, key)
        self._settle(store, key)

    def before_removal(self, store: Store, paths: Any, is_recursive: bool = False) -> None:
        keys = store.expand(paths, is_recursive)
        self.before_loss(store, keys, os.path.commonpath(keys) if is_recursive and keys else "")

    def before_loss(self, store: Store, keys: list[str], doomed: str) -> None:
        """The objects beside a checkpoint, such as its config, are part of it.

        `doomed` is a folder that is about to be emptied.
        """
        unread = of_each(
            [*filter(formats.may_be_named_so, keys)], lambda key: self._unread(store, key)
        )
        room = {os.path.dirname(found.key): _MOST_BESIDE for found in unread}
        others = []
        for key in sorted({*keys} - {found.key for found in unread}):
            if room.get(os.path.dirname(key)) and store.url(key) not in self._settled:
                room[os.path.dirname(key)] -= 1
                others.append(key)
        beside = of_each(others, lambda key: _look(store, key))
        unread += [found for found in beside if self._is_earlier(store, found)]
        if doomed:  # It may take what was kept, too.
            unread += of_each([*filter(aside.is_kept, keys)], lambda key: _look(store, key))
        of_each(unread, lambda found: self._keep(store, found, doomed or found.key))

    def _settle(self, store: Store, key: str) -> None:
        if len(self._settled) >= _MOST_REMEMBERED:
            self._settled.clear()
        self._settled.add(store.url(key))

    def _unread(self, store: Store, key: str) -> Object | None:
        url = store.url(key)
        self._loads.note_write(url)
        if url in self._settled or aside.is_kept(key) or not formats.may_be_named_so(key):
            return None
        found = _look(store, key)
        if not found or self._loads.supersede_anywhere(url, found.written):
            return None
        return found if self._is_earlier(store, found) and _is_checkpoint(store, found) else None

    def _is_earlier(self, store: Store, found: Object) -> bool:
        return self._period.since - _TICK <= self._written(store, found) < self._period.until

    def _written(self, store: Store, found: Object) -> float:
        """By the node's clock. The store's is asked for only where it could change the answer."""
        period, bucket = self._period, found.key.lstrip("/").partition("/")[0]
        is_close = any(abs(found.written - t) < _CLOCKS_APART for t in (period.since, period.until))
        if is_close and bucket not in self.ahead:
            self.ahead[bucket] = _clock_ahead(store, found.key)
        return found.written - self.ahead.get(bucket, 0)

    def _keep(self, store: Store, found: Object, doomed: str) -> None:
        url, problem = store.url(found.key), "no other place in its bucket can take it"
        for target in _places(found.key, doomed, self._period.kept_in):
            try:
                kept = self._copy(store, found, target)
            except Exception as error:
                problem = str(error) or type(error).__name__
                if isinstance(error, TimeoutError):
                    break
            else:
                self._settle(store, found.key)
                self._report(url, store.url(kept))
                return
        if not _has_changed(store, found):  # Or another rank has kept it, and gone ahead.
            self._report(url, None, OSError(errno.EIO, problem))

    def _copy(self, store: Store, found: Object, target: str) -> str:
        """Another rank may have made the copy, and another run may have had this one's name."""
        name, number = target, 1
        while there := _look(store, name):
            if there.size == found.size and there.written >= found.written:
                return name
            number += 1
            name = f"{target}.{number}"
        store.copy(found, name)
        return name


def _look(store: Store, key: str) -> Object | None:
    """None also where the store won't tell, as for a login that may only write."""
    with suppress(Exception):
        return store.look(key)
    return None


def _has_changed(store: Store, found: Object) -> bool:
    try:
        return store.look(found.key) != found
    except Exception as error:
        return isinstance(error, FileNotFoundError) or "(404)" in str(error)


def of_each(items: list[Any], work: Callable[[Any], Any]) -> list[Any]:
    """The results that are not None. Each request within has its own limit."""
    results = []
    for start in range(0, len(items), _AT_ONCE):
        calls = [Call(partial(work, item)) for item in items[start : start + _AT_ONCE]]
        for call in calls:
            while not call.wait(1):
                pass
        results += [call.result() for call in calls]
    return [result for result in results if result is not None]


def _is_checkpoint(store: Store, found: Object) -> bool:
    if not found.size or formats.is_named_so(found.key):
        return bool(found.size)
    with suppress(Exception):
        return formats.begins_so(store.read(found.key, 0, min(found.size, 512)))
    return False


def _is_like(content: Content, store: Store, found: Object) -> bool:
    if content.size != found.size or not found.size:
        return False
    size = min(SAMPLE, found.size)
    samples = of_each(sample_starts(found.size), lambda start: store.read(found.key, start, size))
    return samples == content.samples()


def _places(key: str, doomed: str, folder: str) -> Iterator[str]:
    """From the bucket's top down, since the job lists its own folders, and may write only there."""
    for end in (n + 1 for n, letter in enumerate(key) if letter == "/" and n):
        if not key[:end].startswith(f"{doomed}/") and not aside.is_kept(key[:end]):
            yield f"{key[:end]}{aside.FOLDER}/{folder}/{key[end:]}"


def _clock_ahead(store: Store, key: str) -> float:
    """From the time that it gives to a new object."""
    marker = f"{os.path.dirname(key)}/{aside.FOLDER}-clock-{os.urandom(6).hex()}"
    with suppress(Exception):
        before = time.time()
        store.make_empty(marker)
        try:
            after, stamp = time.time(), store.look(marker).written
        finally:
            with suppress(Exception):
                store.remove(marker)
        return 0 if before - _TICK <= stamp <= after else stamp - after
    return 0
