"""The picker's last choices in each folder, kept without their secrets."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...launchers._spec.secrets import is_secret
from ...launchers._store.folder import runs_folder, write_json
from ...probes._node.common.secret_names import names_secret
from .choices import HIDDEN, Form

FORMAT = 1
_MOST_FOLDERS = 50
_ASSIGNED = re.compile(r"""([\w.-]+)(=|(?<=\w) +(?!-))((?:"[^"]*"|'[^']*'|[^\s;&|])+)""")
_NAME = re.compile(r"(?<![\w.-])[\w.-]+(?==)|(?<!\S)--[\w-]+(?= )")
_IN_URL = re.compile(r"(://[^/\s:@]+:)[^/\s@]+@")


class Choices(Struct, frozen=True):
    form: Form = Form()
    ticks: tuple[tuple[str, str, tuple[int, ...] | None], ...] = ()  # Group, host, GPUs.
    typed: tuple[str, ...] = ()


class _Stored(Struct):
    format: int = FORMAT
    folders: dict[str, Choices] = {}  # The latest last.


def _path() -> Path:
    return runs_folder().parent / "picker.json"


def _read() -> _Stored:
    """A damaged file costs only some typing."""
    with suppress(OSError, ValueError, LookupError, TypeError, msgspec.ValidationError):
        document = json.loads(_path().read_bytes())
        if document["format"] > FORMAT:
            return _Stored(document["format"])
        return msgspec.convert(document, _Stored)
    return _Stored()


def recall() -> Choices:
    return _read().folders.get(os.getcwd(), Choices())


def remember(choices: Choices) -> None:
    stored, form = _read(), choices.form
    if stored.format > FORMAT:  # It is a newer ranktop's.
        return
    fields = {name: _line(getattr(form, name)) for name in ("command", "variables", "options")}
    form = replace(form, **fields, setup=_shell_code(form.setup))
    with suppress(OSError):
        stored.folders.pop(os.getcwd(), None)
        latest = [*stored.folders.items(), (os.getcwd(), replace(choices, form=form))]
        _path().parent.mkdir(0o700, parents=True, exist_ok=True)
        write_json(_path(), msgspec.to_builtins(_Stored(FORMAT, dict(latest[-_MOST_FOLDERS:]))))


def without_secrets(words: Sequence[str]) -> list[str]:
    kept = []
    for before, word in zip(("", *words), words, strict=False):
        name, _, value = word.partition("=")
        if before.startswith("--") and "=" not in before and _hides(before, word):
            kept.append(HIDDEN)
        elif before != "--setup" and " " not in name and _hides(name, value):
            kept.append(f"{name}={HIDDEN}")
        else:
            kept.append(_shell_code(word))
    return kept


def _hides(name: str, value: str) -> bool:
    if not value or value.startswith(("-", "$", '"$')):
        return False
    return is_secret(name, value) if name[-1:].isupper() else names_secret(name, value)


def _shell_code(code: str) -> str:
    for name in reversed(list(_NAME.finditer(code))):
        match = _ASSIGNED.match(code, name.start())
        if match and _hides(match[1], match[3]):
            code = code[: match.start(3)] + HIDDEN + code[match.end(3) :]
    return _IN_URL.sub(rf"\1{HIDDEN}@", code)


def _line(line: str) -> str:
    try:
        words = shlex.split(line)
    except ValueError:  # Where a secret in it ends can't be told.
        return ""
    kept = without_secrets(words)
    return line if kept == words else shlex.join(kept)
