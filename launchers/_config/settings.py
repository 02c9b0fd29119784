"""ranktop.toml: named clusters and jobs. Its keys are the options of `ranktop run`."""

from __future__ import annotations

import difflib
import json
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._errors import UserError
from .._spec.hostfile import read_text
from .._spec.hosts import LOCAL, parse_address, parse_hosts
from .._store.home import is_planted
from .job_parser import job_option_parser

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME = "ranktop.toml"
VERSION = 1
VIA = "RANKTOP_VIA"
CARRIED = "RANKTOP_CARRIED_SETTINGS"
Options = dict[str, Any]
NODE_KEYS = ("address", "nproc_per_node", "gpus", "python", "cwd", "setup", "exec_prefix", "env")
_SECTIONS = ("version", "defaults", "clusters", "jobs")
_MAX_BYTES = 2 << 20
_MOST_VALUES = 2048  # In one table. argparse's time grows with their square.
_DEEP_KEY = r"""(?m)(?:^|[{,])[ \t\[]*(?:(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.[ \t]*){32}"""
# The files of the machine that has sent this command with --via. No job may inherit their secrets.
_carried: dict[str, str] = json.loads(os.environ.pop(CARRIED, "{}"))


def users_folder() -> Path:
    from platformdirs import user_config_path

    return user_config_path("ranktop")


def this_folder() -> Path:
    """As the shell shows it: what a link points to may have another name on a node."""
    try:
        here, shown = os.getcwd(), os.environ.get("PWD", "")
    except FileNotFoundError:
        raise UserError("this folder no longer exists. Change to another") from None
    return Path(shown if os.path.isabs(shown) and os.path.realpath(shown) == here else here)


def nearest(here: Path | None = None) -> Path | None:
    here = (here or this_folder()).resolve()
    candidates = (folder / FILE_NAME for folder in (here, *here.parents))
    path = next((path for path in candidates if path.is_file()), None)
    if path and is_planted(path):  # As /tmp/ranktop.toml would be. It can name commands to run.
        raise UserError(
            f"{path} belongs to another user and is in a shared folder, so ranktop won't use it. "
            f"Put a {FILE_NAME} of your own in this folder; an empty one will do"
        )
    return path


def paths(here: Path | None = None) -> list[Path]:
    """The user's file, then the project's: the nearest one from this folder upwards."""
    users = [path for path in [users_folder() / FILE_NAME] if path.is_file()]
    users += [users_folder() / "carried.toml"] * ("user" in _carried)
    project = Path(_carried["folder"], FILE_NAME) if has_carried_project() else nearest(here)
    return list(dict.fromkeys(filter(None, (*users, project))))


def has_carried_project() -> bool:
    """Its user has agreed to it on their own machine."""
    return "project" in _carried


def to_carry(folder: str) -> str:
    """The value of `CARRIED`. `folder` is the project's on the other host."""
    texts = {
        "user" if path.parent == users_folder() else "project": _text_at(path) for path in paths()
    }
    return json.dumps({**texts, "folder": folder})


def _text_at(path: Path) -> str:
    if "user" in _carried and path == users_folder() / "carried.toml":
        return _carried["user"]
    if has_carried_project() and path == Path(_carried["folder"], FILE_NAME):
        return _carried["project"]
    return read_text(str(path), most_bytes=_MAX_BYTES)


def may_have_via() -> bool:
    """Without parsing, so that a mistake in a file without `via` doesn't block `ranktop stop`."""
    with suppress(UserError, OSError):
        return any(re.search(r"""\bvia["']?\s*=""", _text_at(path)) for path in paths())
    return False


def split_via(text: str) -> tuple[str, str | None]:
    """HOST or HOST:FOLDER. A folder begins with / or ~, and a port doesn't."""
    host, *folder = re.split(r":(?=~$|~?/(?!/))", text, maxsplit=1)
    parse_address(host)
    return host, folder[0] if folder else None


def is_here(host: str) -> bool:
    """A project's file travels with it, also to the host that its `via` names."""
    name = os.uname().nodename
    return host in (LOCAL, name, name.partition(".")[0])


def document_at(path: Path) -> dict[str, Any]:
    text = _text_at(path)
    try:
        if re.search(_DEEP_KEY, text):  # The parser's time grows with the square of the depth.
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a {FILE_NAME}") from None
    except ValueError as error:
        hint = ". It has no-break spaces, as text from a web page may" * ("\xa0" in text)
        raise UserError(f"{path}: {error}{hint}") from None


class Settings:
    def __init__(self, files: list[Path] | None = None) -> None:
        self.defaults: list[Options] = []
        self.clusters: dict[str, Options] = {}
        self.jobs: dict[str, Options] = {}
        for path in paths() if files is None else files:
            try:
                self._read(path)
            except UserError as error:
                raise UserError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None

    def _read(self, path: Path) -> None:
        document = document_at(path)
        _check_keys(document, _SECTIONS, "the top level")
        if document.get("version", VERSION) != VERSION:
            raise UserError(f"this ranktop reads {VERSION} as version, not {document['version']!r}")
        self.defaults.append(
            _file_table(document.get("defaults", {}), "[defaults]", path, ("cluster",))
        )
        for name, table in _table(document.get("clusters", {}), "[clusters]").items():
            self.clusters[name] = _file_table(table, f"[clusters.{name}]", path, ())
        for name, table in _table(document.get("jobs", {}), "[jobs]").items():
            options = _file_table(table, f"[jobs.{name}]", path, ("cluster", "command"))
            self.jobs[name] = {"name": name, "source": str(path.parent), **options}

    def cluster(self, name: str) -> Options:
        return _named(self.clusters, "cluster", name)

    def job(self, name: str) -> Options:
        return _named(self.jobs, "job", name)

    def layers(self, options: Options) -> list[Options]:
        """The tables for a job with these options. Later ones win."""
        layers = [*self.defaults, self.job(options["job"]) if "job" in options else {}]
        if cluster := self.cluster_for(options):
            # A cluster that the caller names outranks the job's own hosts.
            layers.insert(len(layers) - ("cluster" not in options), self.cluster(cluster))
        return layers

    def via_for(self, options: Options) -> str | None:
        return next((t["via"] for t in reversed(self.layers(options)) if "via" in t), None)

    def cluster_for(self, options: Options) -> str | None:
        layers = (options, self.jobs.get(options.get("job", ""), {}), *reversed(self.defaults))
        return next((layer["cluster"] for layer in layers if "cluster" in layer), None)


def _named(known: dict[str, Options], kind: str, name: str) -> Options:
    if name not in known:
        there = f"There are: {', '.join(known)}" if known else f"Add [{kind}s.{name}] to one"
        raise UserError(f"no {FILE_NAME} has a {kind} {name!r}. {_near(name, known) or there}")
    return known[name]


def _near(word: str, known: Iterable[str]) -> str:
    word, known = word.lower()[:100], list(known)
    close = difflib.get_close_matches(word, known, n=1) or [k for k in known if k.startswith(word)]
    return f"Did you mean {close[0]}?" if close else ""


def _table(value: object, where: str) -> Options:
    if not isinstance(value, Mapping):
        raise UserError(f"{where} must be a table, not {_kind(value)}")
    return {str(key): item for key, item in value.items()}


def _kind(value: object) -> str:
    """Not the value, which may be a secret."""
    kinds = {dict: "a table", list: "a list", str: "a string", bool: "true or false"}
    return kinds.get(type(value), type(value).__name__)


def _check_keys(table: Options, known: Iterable[str], where: str) -> None:
    for key in table:
        if key not in known:
            advice = _near(key, known) or f"It takes: {', '.join(known)}"
            raise UserError(f"{where} has an unknown key {key!r}. {advice}")


def _file_table(value: object, where: str, path: Path, extra: tuple[str, ...]) -> Options:
    options = read_options(value, where, (*extra, "via"))
    options |= local_paths(options, path.parent)
    if "hosts" in options and "node" in options:
        names = [host.name for host in parse_hosts(",".join(options["hosts"]))]
        names += [host.name for host in parse_hosts(options["spare"])] if "spare" in options else []
        _check_keys(options["node"], names, _inside(where, "node"))
    return options


def read_options(value: object, where: str, extra: tuple[str, ...] = ()) -> Options:
    """Checks a table of `run`'s options, which may also have `extra`. Errors name it `where`."""
    table = _normalised(value, where)
    _check_keys(table, (*job_option_parser().destinations, "node", *extra), where)
    special = {key: table.pop(key) for key in ("node", *extra) if key in table}
    options = _parse(table, where)
    if "cluster" in special:
        options["cluster"] = str(special["cluster"])
    if "via" in special:
        options["via"] = _text(special["via"], f"{where} via")
    if "command" in special:
        line = special["command"]
        words = map(str, line) if _is_list(line) else split_words(f"{where} command", str(line))
        options["command"] = list(words)
    for host, own in _table(special.get("node", {}), f"{where} node").items():
        options.setdefault("node", {})[host] = _node(own, _inside(where, f"node.{host}"))
    return options


def local_paths(options: Options, folder: Path) -> Options:
    """The options that name a file on this machine, with their paths starting at the folder."""
    named = (key for key in ("hostfile", "ssh_config") if key in options)
    named = (key for key in named if (key, options[key]) != ("ssh_config", "none"))
    return {key: str(folder / os.path.expanduser(options[key])) for key in named}


def _inside(where: str, key: str) -> str:
    return f"{where[:-1]}.{key}]" if where.endswith("]") else f"{where} {key}"


def _normalised(value: object, where: str) -> Options:
    return {key.replace("-", "_"): item for key, item in _table(value, where).items()}


def _node(value: object, where: str) -> Options:
    table = _normalised(value, where)
    _check_keys(table, NODE_KEYS, where)
    address = {"address": str(table.pop("address"))} if "address" in table else {}
    return {**_parse(table, where), **address}


def split_words(label: str, line: str) -> list[str]:
    try:  # A line that was copied from a web page has no-break spaces.
        return shlex.split(line.replace("\xa0", " "))
    except ValueError as error:
        raise UserError(f"{label}: {str(error).lower()}") from None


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
    if len(words) > _MOST_VALUES and where.startswith("["):  # Only a file may be someone else's.
        raise UserError(f"{where} has more than {_MOST_VALUES:,} variables and options")
    # argparse's time grows with the square of their number, and it checks nothing in them.
    variables = [word.removeprefix("--env=") for word in words if word.startswith("--env=")]
    try:
        given = vars(parser.parse_args([word for word in words if not word.startswith("--env=")]))
        return given | switches | ({"env": variables} if variables else {})
    except UserError as error:
        raise UserError(f"{where} {error}") from None


def _texts(key: str, value: Any, where: str) -> list[str]:
    if key == "env" and isinstance(value, Mapping):
        return [f"{name}={_text(item, f'{where} env.{name}')}" for name, item in value.items()]
    texts = [_text(item, f"{where} {key}") for item in (value if _is_list(value) else [value])]
    if key == "retry_args" and _is_list(value):
        return [shlex.join(texts)]
    if key in ("gpus", "spare") or (key == "hosts" and texts):
        return [",".join(texts)]
    takes_list = ("env", "setup", "launcher_arg", "slurm_arg", "sync_include", "sync_exclude")
    if len(texts) > 1 and key not in takes_list:
        raise UserError(f"{where} {key} takes one value, not a list")
    return texts


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range)


def _text(value: object, where: str) -> str:
    if value is None or (isinstance(value, Collection) and not isinstance(value, str)):
        raise UserError(f"{where} must be a string or a number, not {_kind(value)}")
    if "\0" in str(value):
        raise UserError(f"{where} has a NUL character, which no command or path can hold")
    return str(value).lower() if isinstance(value, bool) else str(value)
