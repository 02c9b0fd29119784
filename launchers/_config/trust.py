"""A project's ranktop.toml may be someone else's: it is obeyed once the user launches or agrees.

An agreement is to one table as it stands, with the project's files that the table names.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...probes._masking import MASK, spans
from ...probes._text import visible
from .._errors import UserError
from .._store.folder import runs_folder, write_json
from . import settings
from .settings import Options, Settings

FORMAT = 1
# These run nothing and name no host. A key that is not here needs the user's agreement.
_HARMLESS = frozenset(
    ("name", "source", "nproc_per_node", "gpus", "grace", "stall_after", "on_stall", "no_hook",
     "no_check", "auto_fix", "max_restarts", "master_port", "keep_allocation", "breakpoint_timeout",
     "free_gpus", "wait_for_gpus", "metric", "max_log_size")
)  # fmt: skip
_REPLACED_BY_OPTION = ("hosts", "hostfile", "python", "setup", "ssh_config", "jump", "exec_prefix")
_PATHS = ("hostfile", "ssh_config", "python", "launcher_program")
# Not any file that a command mentions: it may be one that the command writes.
_HOSTFILE = r"""--(?:host|machine)_?file[= ]+["']?([^\s"';&|)]+)"""
_PROGRAM = (
    r"""(?m)(?:(?:^|[\s;&|("'])(?:\.|source|(?:ba|z|da)?sh|python[\d.]*|(?i:include))\s+"""
    r"""|(?:^|[;&|(]|\b(?i:exec|ProxyCommand))[ \t]*)(?=["']?([^\s"';&|)]+))"""
)
_LARGEST_FILE = 1 << 20
_MOST_NAMES = 1024


class Table(NamedTuple):
    path: Path
    title: str
    options: Options  # Those that are not harmless.

    def digest(self) -> str:
        from hashlib import sha256

        files = [(name, sha256(data).hexdigest()) for name, data in _files_named(self)]
        told = json.dumps([self.options, files], sort_keys=True, default=str)
        return sha256(told.encode()).hexdigest()


def project_file() -> Path | None:
    """The user's own file is always obeyed, so it doesn't count."""
    path = settings.nearest()
    is_own = path and os.path.realpath(path.parent) == os.path.realpath(settings.users_folder())
    return None if is_own or settings.has_carried_project() else path


def tables_in(path: Path | None) -> list[Table]:
    if path is None or not path.exists():
        return []
    read = Settings([path])
    named = {"[defaults]": read.defaults[0]}
    named |= {f"[clusters.{name}]": options for name, options in read.clusters.items()}
    named |= {f"[jobs.{name}]": options for name, options in read.jobs.items()}
    return [Table(path, title, _not_harmless(options)) for title, options in named.items()]


def _not_harmless(options: Options) -> Options:
    kept = {key: value for key, value in options.items() if key not in (*_HARMLESS, "node")}
    nodes = {host: _not_harmless(own) for host, own in options.get("node", {}).items()}
    return kept | ({"node": nodes} if any(nodes.values()) else {})


def _settings_in(options: Options, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in options.items():
        if key == "node":
            for host, own in value.items():
                yield from _settings_in(own, f"node.{host}.")
        elif key == "env":
            yield from ((prefix + key, setting) for setting in value)
        else:
            words = value if isinstance(value, list | tuple) else [value]
            yield prefix + key, " ".join(map(str, words))


def _files_named(table: Table) -> Iterator[tuple[str, bytes]]:
    """A hostfile, an SSH config or a script in the project, and the scripts that those run."""
    folder, names = table.path.parent, []
    for key, text in _settings_in(table.options):
        kind = key.rpartition(".")[2]
        if kind in _PATHS:
            names.append(text)
        elif kind in ("setup", "exec_prefix"):
            names += re.findall(_PROGRAM, text)
        elif kind == "command":  # Its script is the user's to edit, and only a launch runs it.
            names += re.findall(_HOSTFILE, text)
    tried: set[str] = set()
    while names and len(tried) < _MOST_NAMES:
        if (name := names.pop(0)) in tried:
            continue
        tried.add(name)
        with suppress(OSError, ValueError):
            path = Path(os.path.normpath(folder / os.path.expanduser(name)))
            if path.is_relative_to(folder) and path.is_file():
                with open(path, "rb") as file:
                    data = file.read(_LARGEST_FILE)
                yield str(path.relative_to(folder)), data
                names += [] if b"\0" in data else re.findall(_PROGRAM, os.fsdecode(data))


def _store() -> Path:
    return runs_folder().parent / "trusted.json"


def _read() -> dict[str, Any]:
    """A damaged file, or a newer ranktop's, costs only a question."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        document = json.loads(_store().read_bytes())
        if document["format"] == FORMAT:
            return {path: dict(tables) for path, tables in dict(document["files"]).items()}
    return {}


def _untrusted(tables: Iterable[Table]) -> list[Table]:
    tables = [table for table in tables if table.options]
    agreed = _read().get(os.path.realpath(tables[0].path.parent), {}) if tables else {}
    return [table for table in tables if agreed.get(table.title) != table.digest()]


def agree(tables: Iterable[Table]) -> None:
    if new := _untrusted(tables):
        known = _read()
        own = known.setdefault(os.path.realpath(new[0].path.parent), {})
        own.update({table.title: table.digest() for table in new})
        try:
            write_json(_store(), {"format": FORMAT, "files": known}, durable=False)
        except OSError as error:
            raise UserError(f"{_store()} can't be written: {error.strerror}") from None


def agree_to_all() -> None:
    """A launch from this folder. It needs no record to go ahead."""
    with suppress(UserError):
        agree(tables_in(project_file()))


@contextmanager
def kept_through_edit(path: Path) -> Iterator[None]:
    """What ranktop itself writes is the user's own. What was not agreed to before stays so."""
    open_before = {table.title for table in _untrusted(tables_in(path))}
    yield
    with suppress(UserError):
        agree(table for table in tables_in(path) if table.title not in open_before)


def untrusted_for(options: Options) -> list[Table]:
    """The tables that a job with these options would obey, and that the user has not agreed to."""
    path = project_file()
    if path is None:
        return []
    job, cluster = options.get("job"), Settings().cluster_for(options)
    titles = ["[defaults]", cluster and f"[clusters.{cluster}]", job and f"[jobs.{job}]"]
    replaced = {key for key in _REPLACED_BY_OPTION if options.get(key)}
    used = (t for t in tables_in(path) if t.title in titles and t.options.keys() - replaced)
    return _untrusted(used)


def all_untrusted() -> list[Table]:
    return _untrusted(tables_in(project_file()))


def heading(tables: list[Table]) -> str:
    return f"{tables[0].path} is new to ranktop, or has changed. It would use:"


def described(tables: Iterable[Table]) -> list[str]:
    lines = []
    for table in (table for table in tables if table.options):
        lines.append(table.title)
        lines += (f"  {key} = {_shown(text)}" for key, text in _settings_in(table.options))
    return list(map(visible, lines))


def _shown(text: str) -> str:
    """Without its secrets. Shell code stays, or it could hide by posing as one."""
    for start, end in sorted(spans(text), reverse=True):
        if re.fullmatch(r"[\w+/=.:@-]+", text[start:end].strip("'\"")):
            text = text[:start] + MASK + text[end:]
    return text.replace("\n", " ; ")
