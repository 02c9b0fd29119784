"""The picker's last choices in each folder, kept without their secrets."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...launchers._spec.secrets import secrets_in_line, secrets_in_words
from ...launchers._store.folder import runs_folder, write_json
from ...probes._masking import MASK
from .choices import Form

FORMAT = 1
_MOST_FOLDERS = 50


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
    form = replace(form, **fields, setup=_masked(form.setup, secrets_in_line(form.setup)))
    with suppress(OSError):
        stored.folders.pop(os.getcwd(), None)
        latest = [*stored.folders.items(), (os.getcwd(), replace(choices, form=form))]
        _path().parent.mkdir(0o700, parents=True, exist_ok=True)
        write_json(_path(), msgspec.to_builtins(_Stored(FORMAT, dict(latest[-_MOST_FOLDERS:]))))


def without_secrets(words: Sequence[str]) -> list[str]:
    secrets = list(secrets_in_words(words))
    return [_masked(word, secrets) for word in words]


def _masked(text: str, secrets: Iterable[str]) -> str:
    """Unlike in a log, even a short secret is hidden. `$NAME` only leads to one, so it stays."""
    for secret in sorted(secrets, key=len, reverse=True):
        if not secret.startswith(("$", '"$')):
            value = re.escape(secret)  # In a URL up to its host, or else to the end of the word.
            word = rf"""['"]?(?<!\w){value}(?!\w)[^\s;&|]*"""
            text = re.sub(rf"(?<=[:/]){value}(?=@)|{word}", MASK, text)
    return text


def _line(line: str) -> str:
    try:
        words = shlex.split(line)
    except ValueError:  # Where a secret in it ends can't be told.
        return ""
    kept = without_secrets(words)
    return line if kept == words else shlex.join(kept)
