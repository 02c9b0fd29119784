"""Which of a job's variables and arguments are secrets."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ..probes._findings import Variables
from ..probes._masking import MASK, NOT_A_SECRET, spans

_SECRET = (
    r"(?i)TOKEN(?!I[SZ])|SECRET|PASSW|PASSPHRASE|CREDENTIAL|WEBHOOK|AUTHORIZATION"
    r"|(?:^|_)(?:API|ACCESS)?KEY(?:_|$)|_(?:PASS|PWD|PAT|AUTH)$"
)
_COUNT = r"(?i)TOKENS|(?:^|_)(?:MAX|MIN|NUM|LIMIT|BUDGET|COUNT|LEN|LENGTH|SIZE)(?:_|$)"
_PLACE = r"(?i)_(?:PATH|FILE|DIR|HOME)$"
_PATH = r"[~.]*/[\w/+-]*\.[\w./+-]*"  # With a dot, because base64 may begin with a slash too.
_ASSIGNMENT = r"""(?<![\w$])([A-Z_][A-Z0-9_]*)=("[^"]*"|'[^']*'|[^\s;&|,]+)"""
_SHORTEST_BARE_LOGIN = 16  # A token in the place of a user's name.
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")


def is_secret(name: str, value: str | None) -> bool:
    return value is not None and masked(name, value) != value


def masked(name: str, value: str) -> str:
    """For showing: TOKENIZERS_PARALLELISM=false stays readable, HF_TOKEN does not."""
    return MASK if _is_secret_by_name(name, value) else _LOGIN_IN_URL.sub(MASK, value)


def _is_secret_by_name(name: str, value: str) -> bool:
    if not re.search(_SECRET, name) or value.lower() in ("", "0", "1", "true", "false"):
        return False
    is_count = re.search(_COUNT, name) and re.fullmatch(r"[\d_.e]+[kKMB]?", value)
    is_path = re.search(_PLACE, name) or re.fullmatch(_PATH, value)
    return not (is_count or is_path or re.fullmatch(rf"{NOT_A_SECRET}TOKEN(?:_ID)?", name))


def secrets_in_variables(variables: Variables) -> Iterator[str]:
    """Of a URL only the login, so that a log still shows where the job went."""
    for name, value in variables.items():
        if value and _is_secret_by_name(name, value):
            yield value
        for login in _LOGIN_IN_URL.findall(value or ""):
            _, has_password, password = login.partition(":")
            if has_password or len(login) >= _SHORTEST_BARE_LOGIN:
                yield from filter(None, (login, password))


def secrets_in_words(words: Sequence[str]) -> Iterator[str]:
    """In a command line: NAME=VALUE, `--password VALUE`, and shell code that has either."""
    for word in words:
        if assigned := re.fullmatch(r"(?s)(?:--env=|-e|[^=\s]+:)?([A-Z_][A-Z0-9_]*)=(.*)", word):
            yield from secrets_in_variables({assigned[1]: assigned[2]})
    yield from secrets_in_line(" ".join(words))


def secrets_in_line(line: str) -> Iterator[str]:
    values = [line[start:end].strip("'\"") for start, end in spans(line)]
    for name, value in re.findall(_ASSIGNMENT, line):
        values += secrets_in_variables({name: value.strip("'\"")})
    # $(cat ~/.token) and ~/.token only lead to one.
    return (v for v in values if v and v[0] not in "$`" and not re.fullmatch(_PATH, v))
