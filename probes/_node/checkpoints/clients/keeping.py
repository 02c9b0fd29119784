"""Runs before a client's command, and has that client copy what the command would destroy."""

from __future__ import annotations

import glob
import os
import re
import select
import shlex
import sys
from fnmatch import fnmatchcase
from stat import S_ISFIFO, S_ISREG

from ...common.light import Iterator, NoReturn, suppress
from ...common.quick_json import loads
from ...common.spool import CLAIMS, SPEC, VARIABLE, Spool
from ..formats import may_be_named_so
from ..objects import Objects, of_each
from ..period import Period
from ..resuming import Loads
from ..starts import EARLIER
from ..stores import Object
from .downloads import Downloads
from .lines import Line
from .stand_ins import REFUSED
from .tools import Client, remote, tool_of

_JOBS_ERRORS = 9  # The descriptor under which a stand-in passes them on.
_WILDCARD = re.compile(r"[*?]")
_LOOKED_AT_ONE_BY_ONE = 4
_BLOCK = 4096
_INPUT = "/dev/stdin"
_FAILING_COMMAND = b"cat refused-by-ranktop\n"


class Keeping:
    def __init__(self, program: str) -> None:
        self._program, self._tool = program, tool_of(program)
        self._spool, period = Spool(os.environ[VARIABLE]), Period(loads(os.environ[EARLIER]))
        self._loads, self._downloads = Loads(self._spool, period), Downloads(self._spool, period)
        self._objects = Objects(period, self._loads, self._report)
        self._is_filter = self._has_refused = False

    def _before_batch(self, line: Line) -> None:
        """`s5cmd run`. Commands that come through a pipe are passed on, each once it may run."""
        path = line.operands[-1] if line.operands else _INPUT
        # Only Linux opens the input anew. Elsewhere, reading it would take it from the client.
        if S_ISREG(os.stat(path).st_mode) and (path != _INPUT or sys.platform == "linux"):
            with open(path, "rb") as file:
                while commands := file.readlines(_BLOCK):
                    self._checked(line, commands)
        elif S_ISFIFO(os.fstat(1).st_mode):  # Or else no stand-in has started us.
            source, self._is_filter = 0 if path == _INPUT else os.open(path, os.O_RDONLY), True
            os.write(1, b"!")
            with open(1, "wb", closefd=False) as client:
                try:
                    for commands in _as_they_come(source):
                        client.writelines(self._checked(line, commands))
                        client.flush()
                except BaseException:  # The client must not take that for the end of its work.
                    client.write(b"\n" + _FAILING_COMMAND)

    def _checked(self, batch: Line, commands: list[bytes]) -> list[bytes]:
        self._has_refused = False
        of_each(commands, lambda command: self._before_command(batch, command))
        if not self._has_refused:
            return commands
        if len(commands) == 1:
            return [_FAILING_COMMAND]
        return [self._checked(batch, [command])[0] for command in commands]

    def _before_command(self, batch: Line, command: bytes) -> None:
        with suppress(Exception):  # The later ones must be guarded all the same.
            words = shlex.split(os.fsdecode(command), comments=True)
            if Line(self._tool, words).kind != "batch":  # s5cmd refuses that.
                self.before([*batch.login, *words])

    def before(self, words: list[str]) -> None:
        line = Line(self._tool, words)
        if not line.kind or self._loads.has_node_resumed():
            return
        if line.kind == "batch" and self._tool == "s5cmd":
            self._before_batch(line)
            return
        places = [remote(self._program, line, word) for word in line.operands]
        stored = [place for place in places if place]
        if not stored:
            return
        if line.kind in ("remove", "empty"):
            for client, key in stored:
                self._keep(client, key, [each for _, each in self._named(line, client, key)])
            return
        last = max(n for n, place in enumerate(places) if place)
        after = [n for n in range(last + 1, len(places)) if _is_operand(line, n, last)]
        is_download = bool(after) and line.verb not in ("pipe", "rcat")
        sources = stored if is_download else stored[:-1]
        if is_download:
            for client, key in sources:
                self._downloads.note(client.url(self._fixed_part(key)), line.operands[after[0]])
        else:
            local = [word for word, place in zip(line.operands[:last], places) if not place]
            self._before_upload(line, local, sources, *stored[-1])
        for client, key in sources if line.kind == "move" else ():
            self._keep(client, key, [each for _, each in self._named(line, client, key)])

    def _before_upload(
        self,
        line: Line,
        local: list[str],
        stored: list[tuple[Client, str]],
        client: Client,
        key: str,
    ) -> None:
        """Clients differ in whether a source folder's own name is repeated, so both count."""
        folder = key.rstrip("/")
        written: dict[str, os.stat_result | None] = {}
        sources = [each for word in local for each in _local_files(word)]
        for other, source in stored:
            top = os.path.basename(source.rstrip("/"))
            sources += [(top, name, None) for name, _ in self._named(line, other, source, False)]
        for top, name, info in sources:
            for inner in (name, f"{top}/{name}", os.path.basename(name)) if name else (top,):
                is_flat = inner != name and "/" not in inner and name
                if line.includes(name or top) and (not is_flat or self._tool == "s5cmd"):
                    written[f"{folder}/{inner}"] = info
        if not key.endswith("/") and not any(name for _, name, _ in sources):
            written[key] = None
        wanted = [each for each in written if may_be_named_so(each) and "/" in each]
        is_few = len(wanted) <= _LOOKED_AT_ONE_BY_ONE and not line.deletes_the_rest
        doomed = []
        for prefix in ([key] if key in wanted else wanted) if is_few else [folder]:
            for found in client.listing(prefix):
                if found.key in written:
                    if not self._is_skipped(line, written[found.key], found):
                        doomed.append(found)
                elif line.deletes_the_rest and found.key.startswith(f"{folder}/"):
                    doomed += [found] if line.includes(found.key[len(folder) + 1 :]) else []
        self._keep(client, folder if line.deletes_the_rest else "", doomed)

    def _is_skipped(self, line: Line, info: os.stat_result | None, found: Object) -> bool:
        """The others compare checksums or times of their own."""
        is_by_time = line.kind == "sync" and self._tool in ("aws", "s5cmd")
        is_same = info and info.st_size == found.size and info.st_mtime <= found.written
        return bool(is_by_time and is_same)

    def _named(
        self, line: Line, client: Client, key: str, must_exist: bool = True
    ) -> Iterator[tuple[str, Object]]:
        """Each with its name in the folder that `key` is, or with none if it is that object."""
        folder = self._fixed_part(key)
        is_pattern = folder != key.rstrip("/")
        if not is_pattern and not line.is_recursive:
            if not must_exist or may_be_named_so(key):
                yield "", Object(key, 0, 0)
            return
        for found in client.listing(folder):
            name = found.key[len(folder) + 1 :]
            if found.key == key or found.key.startswith(f"{folder}/"):
                is_match = fnmatchcase(found.key, key) or fnmatchcase(found.key, f"{key}/*")
                if (is_match or not is_pattern) and line.includes(name):
                    yield name, found

    def _fixed_part(self, key: str) -> str:
        found = _WILDCARD.search(key) if self._tool in ("s5cmd", "gsutil", "gcloud") else None
        return os.path.dirname(key[: found.start()]) if found else key.rstrip("/")

    def _keep(self, client: Client, named: str, doomed: list[Object]) -> None:
        """No copy may go into the folder that is `named`."""
        if not doomed:
            return
        for url, size in self._downloads.loaded():
            if url.startswith(head := client.url("")):
                self._objects.on_load_elsewhere(client, url[len(head) :], size)
        keys = [found.key for found in doomed]
        bucket = keys[0].partition("/")[0]
        # Asking the store for its time takes three commands, so one process does it for all.
        note = f"{CLAIMS}/clock-{bucket}"
        if (ahead := self._spool.noted(note)) is not None:
            self._objects.ahead[bucket] = ahead
        self._objects.before_loss(client, keys, _WILDCARD.split(named)[0].rstrip("/"))
        if bucket in self._objects.ahead:
            self._spool.note(note, self._objects.ahead[bucket])

    def _report(self, path: str, kept: str | None, error: OSError | None = None) -> None:
        if not error:
            is_unwatched = not (self._spool.read(SPEC) or {}).get("hook", True)
            self._spool.emit("setaside", path=path, kept=kept, was_unwatched=is_unwatched)
            return
        self._spool.emit("setaside", path=path, problem=error.strerror, was_refused=True)
        with suppress(OSError):
            why = f"ranktop can't keep the earlier checkpoint {path}, so it stays: {error.strerror}"
            os.write(_JOBS_ERRORS, os.fsencode(why + "\n"))
        if not self._is_filter:
            os._exit(REFUSED)
        self._has_refused = True


def _as_they_come(source: int) -> Iterator[list[bytes]]:
    """Whole lines, until the input ends or the client has."""
    poller, rest = select.poll(), b""
    poller.register(source, select.POLLIN)
    poller.register(1, select.POLLERR)
    while all(ready == source for ready, _ in poller.poll()):
        if not (data := os.read(source, _BLOCK)):
            yield [rest]
            return
        *lines, rest = (rest + data).split(b"\n")
        yield [line + b"\n" for line in lines]


def _is_operand(line: Line, number: int, last_stored: int) -> bool:
    """A word after an unknown option is its value, unless the command would have no source."""
    has_source = any(n not in line.maybe_values or _exists(line, n) for n in range(last_stored))
    return number not in line.maybe_values or not has_source


def _exists(line: Line, number: int) -> bool:
    word = line.operands[number]
    return word == "-" or ":" in word or "/" in word or bool(glob.glob(word))


def _local_files(word: str) -> Iterator[tuple[str, str, os.stat_result | None]]:
    """The source's own name, and each file's name in it, which is none if the source is a file."""
    for path in [word] if os.path.lexists(word) else glob.glob(word):
        top = os.path.basename(os.path.abspath(path))
        if not os.path.isdir(path):
            yield top, "", os.stat(path)
        for parent, _, names in os.walk(path, followlinks=True):
            for file in (os.path.join(parent, name) for name in names):
                with suppress(OSError):
                    yield top, os.path.relpath(file, path), os.stat(file)


def main() -> NoReturn:
    try:
        Keeping(sys.argv[1]).before(sys.argv[2:])
    finally:
        os._exit(0)  # A request may hang.
