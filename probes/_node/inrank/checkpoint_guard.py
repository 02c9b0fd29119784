"""In a later attempt: keeps an earlier one's checkpoint that the job is about to destroy unread.

Python's audit events tell of each file that is opened, renamed or removed. Only the writers and
readers that are native code need wrapping. A first attempt loads none of this.
"""

from __future__ import annotations

import os
import stat
import sys
from functools import partial

from ..checkpoints import aside
from ..checkpoints.formats import is_checkpoint
from ..checkpoints.resuming import Loads
from ..common.light import Any, Callable, suppress
from ..common.spool import VARIABLE, Spool
from .wrapping import C10D, after_import, listen, listen_in, on_joining

# Their files are none of the job's, or are known from another event.
_PASSED_OVER = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen importlib")
_MOST_EVENTS = 50


class Guard:
    def __init__(self, since: float, until: float, *ran: float) -> None:
        """The run's start, this attempt's start, and then each earlier one's start and end."""
        self._ran = list(zip(ran[::2], ran[1::2]))
        self._since, self._until = since, until
        self._spool = Spool(os.environ[VARIABLE])
        self._loads = Loads(self._spool)
        self._linked: set[tuple[str, int]] = set()
        self._events = 0

    def install(self) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.rename": lambda _, target, __, folder: self._on_remove(target, folder),
            "os.remove": self._on_remove,
            "os.truncate": lambda path, _: self._before_write(path, aside.copy),
            "shutil.rmtree": self._on_rmtree,
            "os.system": lambda line: self._on_command(["sh", "-c", line], None),
            "subprocess.Popen": lambda _, words, cwd, __: self._on_command(words, cwd),
        }

        def on_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                try:
                    if not sys._getframe(1).f_code.co_filename.startswith(_PASSED_OVER):
                        handlers[event](*arguments)
                except Exception:  # It would be raised in the job.
                    return

        sys.addaudithook(on_event)
        listen_in("torch.serialization", "_open_zipfile_writer", self._before_write)
        listen_in("torch.jit._script", "RecursiveScriptModule.save", self._before_save)
        after_import("safetensors", self._watch_safetensors)
        after_import(C10D, lambda c10d: on_joining(c10d, self._loads.joined))

    def _before_save(self, _: object, f: Any, **__: object) -> None:
        self._before_write(f)

    def _watch_safetensors(self, module: Any) -> None:
        def before_save(_: object, filename: Any, *__: object, **___: object) -> None:
            self._before_write(filename)

        listen(module, "serialize_file", before_save)
        module.safe_open = _announcing_class(module.safe_open, self._on_read)

    def _on_open(self, path: Any, mode: str | None, flags: int) -> None:
        if isinstance(path, int) or flags & os.O_EXCL:
            return
        if flags & os.O_ACCMODE == os.O_RDONLY:
            # A file that is only copied has not been loaded.
            if not sys._getframe(2).f_code.co_filename.endswith("/shutil.py"):
                self._on_read(path)
        elif not flags & os.O_APPEND:
            # The event doesn't say which folder `os.open` takes a relative path from.
            is_emptied = flags & os.O_TRUNC and (mode or os.path.isabs(path))
            self._before_write(path, aside.move if is_emptied else aside.copy)

    def _on_read(self, path: Any) -> None:
        if self._loads.wants_more():
            info = os.stat(path)
            if self._is_earlier(info) and is_checkpoint(os.fsdecode(path)):
                # What set-up or the user has fetched since is newer, and yet no progress.
                is_jobs = any(start <= info.st_mtime <= end for start, end in self._ran)
                written = info.st_mtime if is_jobs else 0
                self._loads.note_load(os.path.realpath(os.fsdecode(path)), written)

    def _before_write(self, path: Any, how: aside.Way = aside.move) -> None:
        if isinstance(path, (str, bytes, os.PathLike)):
            path = os.path.realpath(os.fsdecode(path))
            self._loads.note_write(path)
            if os.access(path, os.W_OK) and self._is_unread(path):
                self._keep(path, how)

    def _on_remove(self, name: Any, folder: int | None = None) -> None:
        path = _entry(name, folder)
        self._loads.note_write(path)
        if (path, os.lstat(path).st_ino) not in self._linked and self._is_unread(path):
            self._keep(path, aside.link)

    def _on_rmtree(self, name: Any, folder: int | None = None) -> None:
        """The files beside a checkpoint, such as its config, are part of it."""
        tree = _entry(name, folder)
        for parent, _, names in os.walk(tree) if not os.path.islink(tree) else ():
            paths = [os.path.join(parent, name) for name in names]
            with suppress(FileNotFoundError):  # Another rank removes it too, and has seen to it.
                if any(map(self._is_unread, paths)):
                    for path in (path for path in paths if self._is_earlier(os.lstat(path))):
                        self._keep(path, aside.link, tree)

    def _on_command(self, words: Any, cwd: Any) -> None:
        from ..checkpoints.file_commands import targets

        for program, path in targets(words, cwd):
            with suppress(OSError):
                if program == "cp":
                    self._before_write(path, aside.copy)
                elif os.path.isdir(path):
                    self._on_rmtree(path)
                else:
                    self._on_remove(path)

    def _is_earlier(self, info: os.stat_result) -> bool:
        return stat.S_ISREG(info.st_mode) and self._since <= info.st_mtime < self._until

    def _is_unread(self, path: str) -> bool:
        info = os.lstat(path)
        if not self._is_earlier(info):
            return False
        if aside.is_kept(path):
            return True
        return is_checkpoint(path) and not self._loads.supersede(path, info.st_mtime)

    def _keep(self, path: str, how: aside.Way, tree: str | None = None) -> None:
        info = os.lstat(path)
        if not self._is_earlier(info):  # Another rank has been quicker.
            return
        kept = problem = None
        try:
            kept = aside.keep(path, info, how, tree or path)
        except OSError as error:
            problem = error.strerror
        if how is aside.link:
            self._linked.add((path, info.st_ino))
        self._events += 1
        if (kept or problem) and self._events <= _MOST_EVENTS:
            self._spool.emit("setaside", path=path, kept=kept, problem=problem)


def _entry(name: Any, folder: int | None) -> str:
    """The path of a name, which may itself be a link. `folder` is a descriptor."""
    base = "" if folder in (None, -1) else os.readlink(f"/proc/self/fd/{folder}")
    parent, last = os.path.split(os.path.join(base, os.fsdecode(name)).rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(parent), last))


def _announcing_class(real: type, listener: Callable[[Any], None]) -> type:
    """For a native class that can't be inherited from. It makes the real class's instances."""

    def make(_: type, filename: Any, *arguments: Any, **named: Any) -> Any:
        with suppress(Exception):
            listener(filename)
        return real(filename, *arguments, **named)

    methods = {
        "__call__": make,
        "__instancecheck__": lambda _, value: isinstance(value, real),
        "__getattr__": staticmethod(partial(getattr, real)),
    }
    made: type = type("Announcing", (type,), methods)(real.__name__, (), {"__doc__": real.__doc__})
    made.__module__ = "safetensors"
    return made
