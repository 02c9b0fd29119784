"""Shell completion, for bash, zsh and fish."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import argcomplete

from ...launchers._client.control import find_run, offered_fixes
from ...launchers._config.settings import Settings
from ...launchers._errors import UserError
from ...launchers._launcher_names import LAUNCHERS
from ...launchers._store.folder import all_runs
from .parser import build_parser


def completion(options: argparse.Namespace) -> int:
    print(argcomplete.shellcode(["ranktop"], shell=options.shell))
    return 0


def _ssh_hosts(typed: argparse.Namespace) -> Iterable[str]:
    from ...launchers._preflight.inventory import ssh_aliases

    return ssh_aliases(Path(getattr(typed, "ssh_config", "~/.ssh/config")).expanduser())


_CANDIDATES: dict[str, Callable[[argparse.Namespace], Iterable[str]]] = {
    "run": lambda _: (run.id for run in all_runs()),
    "fix": lambda typed: (f.id for f in offered_fixes(find_run(typed.run)) if f.applicable),
    "job": lambda _: Settings().jobs,
    "cluster": lambda _: Settings().clusters,
    "launcher": lambda _: LAUNCHERS,
    "hosts": _ssh_hosts,
}


class _Completer(argcomplete.completers.BaseCompleter):
    """Where it has nothing, the shell offers files."""

    def __call__(self, **context: Any) -> list[str]:
        with suppress(OSError, UserError, KeyError):
            return list(_CANDIDATES[context["action"].dest](context["parsed_args"]))
        return []


def complete() -> None:
    """Answers the shell, and ends the process."""
    parser = build_parser()
    argcomplete.autocomplete(parser, always_complete_options=False, default_completer=_Completer())
