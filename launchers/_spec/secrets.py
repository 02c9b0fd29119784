"""Which of a job's variables and arguments are secrets."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ...probes._masking import MASK, spans
from ...probes._node.common.secret_names import (
    LOGIN_IN_URL,
    is_path,
    is_secret_variable,
    secrets_in_options,
)
from ...probes._node.common.secret_names import secrets_in_variables as secrets_in_variables

_ASSIGNMENT = r"""(?<![\w$])([A-Z_][A-Z0-9_]*)=("[^"]*"|'[^']*'|[^\s;&|,]+)"""


def is_secret(name: str, value: str | None) -> bool:
    return value is not None and masked(name, value) != value


def masked(name: str, value: str) -> str:
    """For showing: TOKENIZERS_PARALLELISM=false stays readable, HF_TOKEN does not."""
    return MASK if is_secret_variable(name, value) else re.sub(LOGIN_IN_URL, MASK, value)


def secrets_in_words(words: Sequence[str]) -> Iterator[str]:
    """In a command line: NAME=VALUE, `--password VALUE`, and shell code that has either."""
    for word in words:
        if assigned := re.fullmatch(r"(?s)(?:--env=|-e|[^=\s]+:)?([A-Z_][A-Z0-9_]*)=(.*)", word):
            yield from secrets_in_variables({assigned[1]: assigned[2]})
    yield from filter(_is_spelled_out, secrets_in_options(words))
    yield from secrets_in_line(" ".join(words))


def secrets_in_line(line: str) -> Iterator[str]:
    values = [line[start:end].strip("'\"") for start, end in spans(line)]
    for name, value in re.findall(_ASSIGNMENT, line):
        values += secrets_in_variables({name: value.strip("'\"")})
    return filter(_is_spelled_out, values)


def _is_spelled_out(value: str) -> bool:
    """$(cat ~/.token) and ~/.token only lead to a secret."""
    return bool(value) and value[0] not in "$`" and not is_path(value)
