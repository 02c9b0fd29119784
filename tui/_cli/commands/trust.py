"""A project's ranktop.toml may be a stranger's: it is obeyed once the user launches or agrees.

An agreement is to one table as it stands, with the project's files that the table names.
"""

from __future__ import annotations

import json
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ....launchers._backends.planner import needs_facts
from ....launchers._config import settings
from ....launchers._config.settings import Options, Settings
from ....launchers._errors import UserError
from ....launchers._prompts import Question
from ....launchers._spec.job import Job
from ....launchers._store.folder import runs_folder, write_json
from ....probes._masking import MASK, spans
from ....probes._text import visible
from ..terminal import ask, can_ask

FORMAT = 1
# These run nothing and name no host. A key that is not here needs the user's agreement.
_HARMLESS = frozenset(
    ("name", "source", "nproc_per_node", "gpus", "grace", "stall_after", "on_stall", "no_hook",
     "no_check", "auto_fix", "max_restarts", "master_port", "keep_allocation")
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


def _project_file() -> Path | None:
    path = settings.nearest(Path.cwd())
    return None if path is None or _is_users_own(path) else path


def _is_users_own(path: Path) -> bool:
    from platformdirs import user_config_path

    return os.path.realpath(path.parent) == os.path.realpath(user_config_path("ranktop"))


def _tables(path: Path | None) -> list[Table]:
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


def _unagreed(tables: Iterable[Table]) -> list[Table]:
    tables = [table for table in tables if table.options]
    agreed = _read().get(os.path.realpath(tables[0].path.parent), {}) if tables else {}
    return [table for table in tables if agreed.get(table.title) != table.digest()]


def agree(tables: Iterable[Table]) -> None:
    if new := _unagreed(tables):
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
        agree(_tables(_project_file()))


@contextmanager
def kept_through_edit(path: Path) -> Iterator[None]:
    """What ranktop itself writes is the user's own. What was not agreed to before stays so."""
    open_before = {table.title for table in _unagreed(_tables(path))}
    yield
    with suppress(UserError):
        agree(table for table in _tables(path) if table.title not in open_before)


def wanted_for(typed: Namespace) -> list[Table]:
    """The tables that this command line would obey, and that the user has not agreed to."""
    path = _project_file()
    if path is None:
        return []
    both = Settings()
    layers = [*both.defaults, both.jobs.get(typed.job, {})]
    named = [layer["cluster"] for layer in layers if "cluster" in layer]
    cluster = typed.cluster or (named[-1] if named else None)
    titles = ["[defaults]", *[f"[clusters.{cluster}]"] * bool(cluster)]
    titles += [f"[jobs.{typed.job}]"] * bool(typed.job)
    replaced = {key for key in _REPLACED_BY_OPTION if getattr(typed, key, None)}
    used = (t for t in _tables(path) if t.title in titles and t.options.keys() - replaced)
    return _unagreed(used)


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


def require(typed: Namespace) -> None:
    """Before anything is run or contacted."""
    tables = wanted_for(typed)
    if not tables:
        return
    told = [
        f"{tables[0].path} is new to ranktop, or has changed. It would use:",
        *described(tables),
    ]
    if not can_ask():
        advice = "Nothing was run or contacted. If you trust the file, agree with `ranktop trust`"
        raise UserError("\n".join([*told, advice]))
    question = "\n".join([*told, "Run its commands and contact its hosts? [y/N] "])
    if (ask(Question("", question, False)) or "").strip().lower() not in ("y", "yes"):
        raise UserError("nothing was run or contacted")
    with suppress(UserError):  # Then it is asked again next time.
        agree(tables)


def require_for_preview(typed: Namespace, job: Job) -> None:
    """A preview that needs no node is a safe way to read a stranger's job."""
    if job.sync or needs_facts(job):
        require(typed)


def trust(_options: Namespace) -> int:
    settings.paths()  # It refuses a folder that is gone.
    path = _project_file()
    if path is None:
        raise UserError(f"there is no project's {settings.FILE_NAME} in this folder or above it")
    agree(tables := _tables(path))
    print("\n".join([visible(f"Agreed to {path}, until it changes."), *described(tables)]))
    return 0
