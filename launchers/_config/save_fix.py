"""Takes a fix out of ranktop: as `export` lines, or into ranktop.toml."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import tomlkit
from msgspec.structs import replace

from ...probes._findings import Fix, Variables
from .._errors import UserError
from .._spec.hostfile import read_text
from .._spec.job import Job, apply_fix
from .._spec.secrets import is_secret
from .._store.folder import AttemptFolder
from . import settings, trust


def _combined(job: Job, fixes: Iterable[Fix]) -> Job:
    """A job that has nothing but what the fixes set."""
    bare = Job(job.command, job.cwd, job.hosts, launcher=job.launcher)
    return reduce(apply_fix, fixes, bare)


def export_lines(attempt: AttemptFolder, fixes: Sequence[Fix]) -> list[str]:
    """The same lines serve on every node."""
    wanted, plan = _combined(attempt.job, fixes), attempt.plan()
    by_host = {host.name: wanted.env_on(host.name) for host in wanted.hosts}
    first = next(iter(by_host.values()), wanted.env)
    if all(env == first for env in by_host.values()):
        lines = _exports(first)
    else:
        hostnames = {node.host: node.facts.hostname for node in plan.nodes} if plan else {}
        if len(set(hostnames.values())) < len(by_host):  # Containers may share one.
            hostnames = {}
        lines = _case("$(hostname)", {hostnames.get(h, h): env for h, env in by_host.items()})
    lines += _case("$RANK", wanted.rank_env) if wanted.rank_env else []
    options = [f"--launcher {fix.launcher}" for fix in fixes if fix.launcher]
    options += [f"-n {wanted.nproc_per_node}"] if wanted.nproc_per_node else []
    options += [f"without {', '.join(fix.without_hosts)}" for fix in fixes if fix.without_hosts]
    return [*lines, *([f"# and launch {'; '.join(options)}"] if options else [])]


def _exports(variables: Variables) -> list[str]:
    return [
        f"# {name} is a secret: set it yourself"
        if is_secret(name, value)
        else f"unset {name}"
        if value is None
        else f"export {name}={shlex.quote(value)}"
        for name, value in variables.items()
    ]


def _case(word: str, branches: Mapping[str, Variables]) -> list[str]:
    lines = [f'case "{word}" in']
    for key, variables in branches.items():
        lines += [
            f"  {shlex.quote(key)})",
            *(f"    {line}" for line in _exports(variables)),
            "    ;;",
        ]
    return [*lines, "esac"]


def save(job: Job, fixes: Sequence[Fix]) -> list[str]:
    """Into the job's or the cluster's table, or else for its hosts alone. Returns what to print."""
    path, place = _table_of(job)
    wanted, is_own_table = _combined(job, fixes), place != ("defaults",)
    if is_own_table:
        wanted = _with_overriding_nodes(wanted, path, *place)
    entries, left_out = _entries(wanted, is_own_table)
    left_out += ["the host that it leaves out"] * any(fix.without_hosts for fix in fixes)
    if launcher := next((fix.launcher for fix in reversed(fixes) if fix.launcher), None):
        if place[0] == "jobs":
            entries[("launcher",)] = launcher
        else:
            left_out.append("a launcher, except for a job that it names")
    if not entries:
        raise UserError(f"{settings.FILE_NAME} can't hold {', '.join(left_out) or 'this fix'}")
    with trust.kept_through_edit(path):
        _replace(path, _edited(path, {(*place, *keys): value for keys, value in entries.items()}))
    told = [f"Saved under [{'.'.join(place)}] in {path}"]
    return told + ([f"It can't hold {', '.join(left_out)}"] if left_out else [])


def _with_overriding_nodes(wanted: Job, path: Path, section: str, name: str) -> Job:
    """A node's own value would outrank the one that is saved for all, so it is changed too."""
    known = settings.Settings([path])
    nodes = (known.jobs if section == "jobs" else known.clusters)[name].get("node", {})
    host_env = dict(wanted.host_env)
    for host, own in nodes.items():
        names = {entry.partition("=")[0] for entry in own.get("env", ())}
        shadowed = {name: value for name, value in wanted.env.items() if name in names}
        host_env[host] = {**shadowed, **host_env.get(host, {})}
    return replace(wanted, host_env=host_env)


def _edited(path: Path, entries: Mapping[tuple[str, ...], object]) -> tomlkit.TOMLDocument:
    text = read_text(str(path)) if path.exists() else f"version = {settings.VERSION}\n"
    document = tomlkit.parse(text)
    if next(iter(entries))[0] not in document:
        document["defaults"] = {"node": tomlkit.table()}
    for keys, value in entries.items():
        _put(document, keys, value)
    return document


def _table_of(job: Job) -> tuple[Path, tuple[str, ...]]:
    source = Path(job.source or ".")
    for path in reversed(settings.paths(source) if job.table else []):
        if job.table[1] in settings.document_at(path).get(job.table[0], {}):
            return path, job.table
    return settings.nearest(source) or source / settings.FILE_NAME, ("defaults",)


def _entries(wanted: Job, is_own_table: bool) -> tuple[dict[tuple[str, ...], object], list[str]]:
    entries: dict[tuple[str, ...], object] = {}
    left_out = ["variables for single ranks"] if wanted.rank_env else []
    scopes: dict[tuple[str, ...], Variables] = {
        ("node", host.name): wanted.env_on(host.name) for host in wanted.hosts
    }
    if is_own_table:
        scopes = {(): wanted.env} | {("node", h): env for h, env in wanted.host_env.items()}
    for scope, variables in scopes.items():
        for name, value in variables.items():
            if value is None or is_secret(name, value):
                left_out.append(f"that {name} is unset" if value is None else f"the secret {name}")
            else:
                entries[(*scope, "env", name)] = value
        if wanted.nproc_per_node and is_own_table == (scope == ()):
            entries[(*scope, "nproc_per_node")] = wanted.nproc_per_node
    return entries, list(dict.fromkeys(left_out))


def _put(table: Any, keys: tuple[str, ...], value: object) -> None:
    key = keys[0]
    if len(keys) == 1:
        spelling = key.replace("_", "-")
        table[spelling if key.islower() and spelling in table else key] = value
    elif key == "env" and isinstance(table.get(key), list | str):  # As NAME=VALUE strings.
        if isinstance(table[key], str):
            table[key] = [table[key]]
        known, entry = table[key], f"{keys[1]}={value}"
        places = [n for n, old in enumerate(known) if str(old).partition("=")[0] == keys[1]]
        for position in places:
            known[position] = entry
        if not places:
            known.append(entry)
    else:
        if key not in table:  # A table with a header would capture the dotted keys below it.
            table[key] = tomlkit.inline_table()
        _put(table[key], keys[1:], value)


def _replace(path: Path, document: tomlkit.TOMLDocument) -> None:
    """Only if the new file reads back as it should."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        has_crlf = path.exists() and b"\r\n" in path.read_bytes()
        draft.unlink(missing_ok=True)
        draft.touch(0o600 if path.exists() else 0o644, exist_ok=False)  # It may hold secrets.
        draft.write_text(tomlkit.dumps(document), "utf-8", newline="\r\n" if has_crlf else "\n")
        settings.Settings([draft])
        if settings.document_at(draft) != document.unwrap():
            raise UserError("its other settings would change. Use --export")
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except UserError as error:
        problem = str(error).removeprefix(f"{draft}: ")
        raise UserError(f"{path} is unchanged, because then {problem}") from None
    except OSError as error:
        raise UserError(f"{path} can't be written: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
