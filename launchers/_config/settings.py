"""ranktop.toml: named clusters and jobs. Its keys are the options of `ranktop run`."""

from __future__ import annotations

import difflib
import os
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .._errors import UserError
from .._spec.hostfile import read_text
from .._spec.hosts import parse_hosts
from .._store.home import is_planted
from .job_parser import job_option_parser

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME = "ranktop.toml"
VERSION = 1
Options = dict[str, Any]
NODE_KEYS = ("address", "nproc_per_node", "gpus", "python", "cwd", "setup", "exec_prefix", "env")
_SECTIONS = ("version", "defaults", "clusters", "jobs")
_LOCAL_PATHS = ("hostfile", "ssh_config")
_MAX_BYTES = 2 << 20
_MOST_VALUES = 2048  # In one table. argparse's time grows with their square.
_DEEP_KEY = r"""(?m)(?:^|[{,])[ \t\[]*(?:(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.[ \t]*){32}"""


def nearest(here: Path) -> Path | None:
    candidates = (folder / FILE_NAME for folder in (here, *here.parents))
    path = next((path for path in candidates if path.is_file()), None)
    if path and is_planted(path):  # As /tmp/ranktop.toml would be. It can name commands to run.
        raise UserError(
            f"{path} is another user's, in a folder that anybody can write, so it is not obeyed. "
            f"Put a {FILE_NAME} of your own in this folder; an empty one will do"
        )
    return path


def paths(here: Path | None = None) -> list[Path]:
    """The user's file, then the project's: the nearest one from this folder upwards."""
    from platformdirs import user_config_path

    try:
        found = (user_config_path("ranktop") / FILE_NAME, nearest(here or Path.cwd()))
    except FileNotFoundError:
        raise UserError("this folder no longer exists. Change to another") from None
    return [path for path in dict.fromkeys(found) if path and path.is_file()]


def document_at(path: Path) -> dict[str, Any]:
    try:
        text = read_text(str(path), most_bytes=_MAX_BYTES)
        if re.search(_DEEP_KEY, text):  # The parser's time grows with the square of the depth.
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a {FILE_NAME}") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None


class Settings:
    def __init__(self, files: list[Path] | None = None) -> None:
        self.defaults: list[Options] = []
        self.clusters: dict[str, Options] = {}
        self.jobs: dict[str, Options] = {}
        for path in files or paths():
            try:
                self._read(path)
            except UserError as error:
                raise UserError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None

    def _read(self, path: Path) -> None:
        document = document_at(path)
        _check_keys(document, _SECTIONS, "the top level")
        if document.get("version", VERSION) != VERSION:
            raise UserError(f"version = {document['version']!r}: this ranktop reads {VERSION}")
        self.defaults.append(
            _options(document.get("defaults", {}), "[defaults]", path, ("cluster",))
        )
        for name, table in _table(document.get("clusters", {}), "[clusters]").items():
            self.clusters[name] = _options(table, f"[clusters.{name}]", path, ())
        for name, table in _table(document.get("jobs", {}), "[jobs]").items():
            options = _options(table, f"[jobs.{name}]", path, ("cluster", "command"))
            self.jobs[name] = {"name": name, "source": str(path.parent), **options}

    def cluster(self, name: str) -> Options:
        return _named(self.clusters, "cluster", name)

    def job(self, name: str) -> Options:
        return _named(self.jobs, "job", name)


def _named(known: dict[str, Options], kind: str, name: str) -> Options:
    if name not in known:
        there = f"There are: {', '.join(known)}" if known else f"Add [{kind}s.{name}] to one"
        raise UserError(f"no {FILE_NAME} has a {kind} {name!r}. {_near(name, known) or there}")
    return known[name]


def _near(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower()[:100], list(known), n=1)
    return f"Did you mean {close[0]}?" if close else ""


def _table(value: object, where: str) -> Options:
    if not isinstance(value, dict):
        raise UserError(f"{where} must be a table, not {_kind(value)}")
    return value


def _kind(value: object) -> str:
    """Not the value, which may be a secret."""
    kinds = {dict: "a table", list: "a list", str: "a string", bool: "true or false"}
    return kinds.get(type(value), str(value))


def _check_keys(table: Options, known: Iterable[str], where: str) -> None:
    for key in table:
        if key not in known:
            advice = _near(key, known) or f"It takes: {', '.join(known)}"
            raise UserError(f"{where} has an unknown key {key!r}. {advice}")


def _options(value: object, where: str, path: Path, extra: tuple[str, ...]) -> Options:
    table = _normalised(value, where)
    _check_keys(table, (*job_option_parser().destinations, "node", *extra), where)
    special = {key: table.pop(key) for key in ("node", "cluster", "command") if key in table}
    options = _parse(table, where)
    for key in _LOCAL_PATHS:
        if key in options:
            options[key] = str(path.parent / os.path.expanduser(options[key]))
    if "cluster" in special:
        options["cluster"] = str(special["cluster"])
    if "command" in special:
        options["command"] = _command(special["command"], where)
    for host, own in _table(special.get("node", {}), f"{where} node").items():
        options.setdefault("node", {})[host] = _node(own, f"{where[:-1]}.node.{host}]")
    if "hosts" in options and "node" in options:
        names = [host.name for host in parse_hosts(",".join(options["hosts"]))]
        names += [host.name for host in parse_hosts(options["spare"])] if "spare" in options else []
        _check_keys(options["node"], names, f"{where[:-1]}.node]")
    return options


def _normalised(value: object, where: str) -> Options:
    return {key.replace("-", "_"): item for key, item in _table(value, where).items()}


def _node(value: object, where: str) -> Options:
    table = _normalised(value, where)
    _check_keys(table, NODE_KEYS, where)
    address = {"address": str(table.pop("address"))} if "address" in table else {}
    return {**_parse(table, where), **address}


def _command(value: object, where: str) -> list[str]:
    if isinstance(value, list):
        return list(map(str, value))
    try:  # A line that was copied from a web page has no-break spaces.
        return shlex.split(str(value).replace("\xa0", " "))
    except ValueError as error:
        raise UserError(f"{where} command: {error}") from None


def _parse(table: Options, where: str) -> Options:
    """Through the command line's own parser, so that both take and refuse the same values."""
    parser, words, switches = job_option_parser(), [], {}
    for key, value in table.items():
        if key in parser.switches:
            if not isinstance(value, bool):
                raise UserError(f"{where} {key} must be true or false, not {value!r}")
            switches[key] = value
        else:
            words += [f"--{key.replace('_', '-')}={text}" for text in _texts(key, value, where)]
    if len(words) > _MOST_VALUES:
        raise UserError(f"{where} has more than {_MOST_VALUES:,} variables and options")
    try:
        return vars(parser.parse_args(words)) | switches
    except UserError as error:
        raise UserError(f"{where} {str(error).partition('. See ')[0]}") from None


def _texts(key: str, value: object, where: str) -> list[str]:
    if key == "env" and isinstance(value, dict):
        return [f"{name}={_text(item, f'{where} env.{name}')}" for name, item in value.items()]
    texts = [
        _text(item, f"{where} {key}") for item in (value if isinstance(value, list) else [value])
    ]
    if key == "retry_args" and isinstance(value, list):
        return [shlex.join(texts)]
    if key in ("gpus", "spare") or (key == "hosts" and texts):
        return [",".join(texts)]
    takes_list = ("env", "setup", "launcher_arg", "slurm_arg", "sync_include", "sync_exclude")
    if len(texts) > 1 and key not in takes_list:
        raise UserError(f"{where} {key} takes one value, not a list")
    return texts


def _text(value: object, where: str) -> str:
    if isinstance(value, dict | list):
        raise UserError(f"{where} must be a string or a number, not {_kind(value)}")
    if "\0" in str(value):
        raise UserError(f"{where} has a NUL character, which no command or path can hold")
    return str(value).lower() if isinstance(value, bool) else str(value)
