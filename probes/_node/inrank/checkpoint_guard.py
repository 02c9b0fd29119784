"""In a later attempt: learns which checkpoints the job loads, and keeps those it would destroy.

The holder guards the files that its search has found, against any program. This guards any file
against Python, and needs no copy for one that is about to be emptied. Python's audit events tell
of each file that is opened, renamed or removed. A first attempt loads none of this.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from functools import lru_cache, wraps

from ..checkpoints import aside, loaders
from ..checkpoints.clients import stand_ins
from ..checkpoints.clients.downloads import Downloads
from ..checkpoints.formats import is_checkpoint
from ..checkpoints.period import Period
from ..checkpoints.resuming import Loads, index_name
from ..common.light import Any, Callable, suppress
from ..common.quick_json import loads
from ..common.spool import VARIABLE, Spool
from .wrapping import C10D, after_import, listen_in, on_joining

# Their files are none of the job's, or are known from another event.
_PASSED_OVER = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen importlib")
_MOST_EVENTS = 50
_REFUSAL = "ranktop can't keep an earlier checkpoint that this command would destroy"
# They write in native code. Each has the module, the function, and the place and name of its path.
_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer", 0, "name_or_buffer"),
    ("torch.jit._script", "RecursiveScriptModule.save", 1, "f"),
    ("safetensors", "serialize_file", 1, "filename"),
)


class Guard:
    def __init__(self, earlier: str) -> None:
        self._period = Period(loads(earlier))
        self._spool = Spool(os.environ[VARIABLE])
        self._loads = Loads(self._spool, self._period)
        self._held: dict[int, list[Any]] | None = None  # By size.
        self._linked: set[tuple[str, int]] = set()
        self._events = 0
        self._objects: Any = None

    def install(self) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.rename": lambda _, target, __, folder: self._on_remove(target, folder),
            "os.remove": self._on_remove,
            "os.truncate": lambda path, _: self._before_write(path, aside.copy),
            "shutil.rmtree": self._on_rmtree,
            "os.system": lambda line: self._on_command(["sh", "-c", line], None),
            "subprocess.Popen": self._on_popen,
        }

        def on_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                _guarding(from_the_job, event, arguments)

        def from_the_job(event: str, arguments: tuple[Any, ...]) -> None:
            if not sys._getframe(3).f_code.co_filename.startswith(_PASSED_OVER):
                handlers[event](*arguments)

        sys.addaudithook(on_event)
        for writer in _WRITERS:
            self._watch_writer(*writer)
        self._watch_stores()
        if not _is_a_client():  # A script may have changed PATH.
            os.environ.update(stand_ins.changes(os.environ.get("PATH"), self._spool.root))
        elif os.environ.get(stand_ins.CODE) != "" and stand_ins.is_refused(sys.argv, None, None):
            os.write(2, f"{_REFUSAL}\n".encode())
            os._exit(1)
        loaders.watch(after_import, self._on_load)
        after_import(C10D, lambda c10d: on_joining(c10d, self._loads.joined))

    def _watch_stores(self) -> None:
        @lru_cache(maxsize=None)
        def guard() -> Any:
            from ..checkpoints.objects import Objects
            from ..checkpoints.store_calls import StoreCalls

            self._objects = Objects(self._period, self._loads, self._report)
            return StoreCalls(self._objects, _guarding)

        def on_file_system(files: Any, *_: Any, **__: Any) -> None:
            guard().on_file_system(files)

        listen_in("fsspec.spec", "AbstractFileSystem.__init__", on_file_system)
        after_import("botocore.client", lambda module: guard().on_botocore(module))
        after_import("boto3.s3.inject", lambda module: guard().on_boto3(module))
        after_import("s3torchconnector._s3client", lambda module: guard().on_connector(module))

    def _watch_writer(self, module: str, path: str, place: int, keyword: str) -> None:
        def wrap(imported: Any) -> None:
            outer, _, name = path.rpartition(".")
            owner = getattr(imported, outer) if outer else imported
            write = getattr(owner, name)

            @wraps(write)
            def guarded(*arguments: Any, **named: Any) -> Any:
                file = arguments[place] if len(arguments) > place else named.get(keyword)
                _guarding(self._before_write, file)
                return write(*arguments, **named)

            guarded.__module__ = module  # Where pickle must look for it.
            setattr(owner, name, guarded)

        after_import(module, wrap)

    def _on_open(self, path: Any, mode: str | None, flags: int) -> None:
        is_harmless = flags & os.O_ACCMODE == os.O_RDONLY or flags & (os.O_EXCL | os.O_APPEND)
        if not is_harmless and not isinstance(path, int):
            # The event doesn't say which folder `os.open` takes a relative path from.
            is_emptied = flags & os.O_TRUNC and (mode or os.path.isabs(path))
            self._before_write(path, aside.move if is_emptied else aside.copy)

    def _on_load(self, source: Callable[[], Any]) -> None:
        if not self._loads.wants_more():
            return
        with suppress(Exception):
            if self._objects and self._objects.on_load(source()):
                return
        content = loaders.Content(source())
        path, info = content.path, content.info
        if path:
            Downloads(self._spool, self._period).on_load(path)
        if (
            not info
            or not self._is_earlier(path, info)
            or not self._period.is_from_ranks(path, info)
        ):
            path = self._original_of(content) or path
            info = os.stat(path) if path else None
        if info and self._is_earlier(path, info) and is_checkpoint(path):
            # What set-up or the user has fetched since is newer, and yet no progress.
            written = info.st_mtime if self._period.is_from_ranks(path, info) else 0
            self._loads.note_load(os.path.realpath(path), written)

    def _original_of(self, content: loaders.Content) -> str | None:
        """A job may load its checkpoint from memory, or from a copy on a faster disk."""
        if self._held is None:
            self._held = {}
            for held in self._spool.read(index_name(self._period)) or ():
                self._held.setdefault(held["st_size"], []).append(held)
        for held in self._held.get(content.size, ()):
            is_later = not content.info or content.info.st_mtime >= held["st_mtime"]
            with suppress(OSError):
                if is_later and content.is_like(loaders.Content(held["path"])):
                    return str(held["path"])
        return None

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
                    for path in (path for path in paths if self._is_earlier(path, os.lstat(path))):
                        self._keep(path, aside.link, tree)

    def _on_popen(self, program: Any, words: Any, cwd: Any, variables: Any) -> None:
        if os.path.basename(program := os.fsdecode(program)) in stand_ins.NAMES:
            from shutil import which

            found = which(program, path=os.pathsep.join(os.get_exec_path(variables))) or program
            line = [found, *map(os.fsdecode, words[1:])]
            is_direct = stand_ins.FOLDER not in found and not _is_a_client()
            if is_direct and stand_ins.is_refused(line, cwd, variables):
                raise _NoRoom(errno.EIO, _REFUSAL, program)
        self._on_command(words, cwd)

    def _on_command(self, words: Any, cwd: Any) -> None:
        from ..checkpoints.file_commands import targets

        for program, path in targets(words, cwd):
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                if program == "cp":
                    self._before_write(path, aside.copy)
                elif os.path.isdir(path):
                    self._on_rmtree(path)
                else:
                    self._on_remove(path)

    def _is_earlier(self, path: str, info: os.stat_result) -> bool:
        return stat.S_ISREG(info.st_mode) and self._period.covers(path, info)

    def _is_unread(self, path: str) -> bool:
        info = os.lstat(path)
        if aside.is_kept(path):
            return self._is_earlier(path, info)
        # The clock is asked last, because that puts a file in the folder for a moment.
        is_wanted = stat.S_ISREG(info.st_mode) and is_checkpoint(path)
        if not is_wanted or not self._is_earlier(path, info):
            return False
        return not self._loads.supersede_anywhere(path, info.st_mtime)

    def _keep(self, path: str, how: aside.Way, tree: str = "") -> None:
        info = os.lstat(path)
        # Another rank has been quicker. As it empties a file, the size changes before the time.
        if not self._is_earlier(path, info) or not (info.st_size or tree):
            return
        try:
            kept = aside.keep(path, info, how, self._period.kept_in, tree)
        except OSError as error:
            self._report(path, None, error)
            return
        if how is aside.link:
            self._linked.add((path, info.st_ino))
        if kept:
            self._loads.note_kept(path, info.st_mtime, kept)
            self._report(path, kept)

    def _report(self, path: str, kept: str | None, error: OSError | None = None) -> None:
        if error:
            self._spool.emit("setaside", path=path, problem=error.strerror, was_refused=True)
            why = f"{error.strerror}: ranktop can't keep this earlier checkpoint, so it stays"
            raise _NoRoom(error.errno, why, path) from None
        self._events += 1
        if self._events <= _MOST_EVENTS:
            self._spool.emit("setaside", path=path, kept=kept)


def _is_a_client() -> bool:
    """Some are written in Python. One must not find its own stand-in again."""
    return os.path.basename(sys.argv[0]) in (*stand_ins.NAMES, "gsutil.py", "gcloud.py")


def _entry(name: Any, folder: int | None) -> str:
    """The path of a name, which may itself be a link. `folder` is a descriptor."""
    base = "" if folder in (None, -1) else os.readlink(f"/proc/self/fd/{folder}")
    parent, last = os.path.split(os.path.join(base, os.fsdecode(name)).rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(parent), last))


class _NoRoom(OSError):
    """The one error that the hook raises in a job."""


def _guarding(work: Callable[..., None], *arguments: Any) -> None:
    try:
        work(*arguments)
    except _NoRoom as error:
        raise OSError(error.errno, error.strerror, error.filename) from None
    except Exception:
        return
