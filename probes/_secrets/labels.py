"""Finds the values that a log's own line calls secrets, as in `DB_PASSWORD=…` or `Bearer …`.

What it finds is overwritten in the stored log, so it asks for more than a report's masking does.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from functools import cache, lru_cache
from string import ascii_letters, digits

from .._node.common.secret_names import (
    KNOWN_KEY,
    KNOWN_KEY_STARTS,
    SERVICES,
    is_ordinary,
    is_path,
    suggests_secret,
)

_LONG_VALUE = 128
_IN_NAMES = f"{ascii_letters}{digits}_.-".encode()
# How names end. Logs are full of tokens, so that word counts only with what follows it.
_WORDS = ("assw", "assphrase", "ecret", "key", "Key", "_pass", "_pwd", "_pat=", "_auth")
_ENDINGS = (*_WORDS, *(f"oken{after}" for after in "=:'\"\\ \x1b"))
_COLOUR = rb"(?:\x1b\[[\d;]*m)*"
_AFTER_NAME = (
    rb"""(?P<name>_?[A-Za-z]{1,12})(?:\\?["'])?%b(?P<sign> *[=:](?![=:]) *| +(?!-))%b"""
    rb"(?! |\d+\.\d+[\s,}])"  # A measurement, which may be in every line.
    rb"""(?:b?(?P<quote>\\?["'])(?P<quoted>[^\r\n]{0,8192}?)(?P=quote)"""
    rb"""|(?P<bare>(?:(?![&,;|][\w.-]{1,40}[=:])[^\x00-\x20"'\\])+))"""
) % (_COLOUR, _COLOUR)
_KNOWN_KEY = rb"(?:(?<![\w-])|(?<=\\n|\dm))(?P<random>%b)" % KNOWN_KEY.encode()
# Each takes in the stars of a beginning that was overwritten before the rest came.
_SHAPES = {
    b"://": rb"""://[^\s/:@"']{0,100}:(?P<any>[^\s/@"'\\]{1,2048})@""",
    b"Bearer ": rb"Bearer (?P<random>[\w.~*+/=-]{12,})",
    b"Basic ": rb"Basic (?P<random>[\w~*+/=]{8,})",
    b"sig=": rb"(?<=[?&])sig=(?P<random>[\w%~*+/=-]{12,})",
    b"Signature=": rb"Signature=(?P<random>[\w%~*+/=-]{12,})",
    b"***~~~": rb"(?P<rest>\*\*\*~+\*[\w.-]*)",
    **dict.fromkeys(map(str.encode, KNOWN_KEY_STARTS), _KNOWN_KEY),
}
_CERTAIN = (
    r"(PASSW(OR)?D|PASSPHRASE|SECRET|_PWD|(DB|SQL|SSH|PG|REDIS|SMTP|ADMIN|PROXY)_?PASS"
    rf"|({SERVICES}|REFRESH|BEARER|GITHUB)_?(KEY|TOKEN))$"
)
_NO_SECRET = (
    r"(?i:|[01]|true|false|none|null|yes|no|(un)?set|empty|missing|str|bytes|value|\*{6,}|\.+|…)"
    r"|<.*>|\[.*\]?|\{.*|\$[({A-Z_].*|%[s(].*"
)
_CODE = r"[A-Za-z_][\w.]*[(\[].*|[a-z_]+(\.[A-Za-z_]+)+"


@cache
def _search() -> tuple[Callable[[bytes], list[tuple[int, int, int]]], list[re.Pattern[bytes]]]:
    from ahocorasick_rs import BytesAhoCorasick, MatchKind

    endings = (spelled.encode() for each in _ENDINGS for spelled in (each, each.upper()))
    table = dict.fromkeys(endings, _AFTER_NAME) | _SHAPES
    search = BytesAhoCorasick(list(table), MatchKind.LeftmostLongest)
    return search.find_matches_as_indexes, list(map(re.compile, table.values()))


def labelled(data: bytes, short: Collection[str] = ()) -> list[tuple[int, int]]:
    """Their places, in order. `short` are known secrets, too short to be masked everywhere."""
    find, patterns = _search()
    hits = find(data)
    return list(_places(data, hits, patterns, short)) if hits else []


def _places(
    data: bytes,
    hits: list[tuple[int, int, int]],
    patterns: list[re.Pattern[bytes]],
    short: Collection[str],
) -> Iterator[tuple[int, int]]:
    passed = 0
    for index, at, _ in hits:
        if at < passed or not (match := patterns[index].match(data, at)):
            continue
        group = match.lastgroup or ""
        start, found = match.start(group), match[group]
        found = found.rstrip(b",;)}]") if group == "bare" else found
        if group in ("bare", "quoted"):
            before = data[max(0, at - 80) : at]
            name = before[len(before.rstrip(_IN_NAMES)) :] + match["name"]
            is_secret = _is_named(name, found, match, short)
        else:
            value = found.decode("latin-1")
            is_secret = not re.fullmatch(_NO_SECRET, value) and (group == "any" or _is_odd(value))
        if is_secret:
            yield start, start + len(found)
        if is_secret or len(found) > _LONG_VALUE:  # Or each name within would have it read again.
            passed = start + len(found)


def _is_named(name: bytes, found: bytes, match: re.Match[bytes], short: Collection[str]) -> bool:
    doubt, sign = _doubt(name), match["sign"]
    if not doubt or not (sign.strip() or name.startswith(b"--")):
        return False
    value = found.decode("utf-8", "replace")
    if re.fullmatch(_NO_SECRET, value) or is_path(value):
        return False
    if value in short or (value.startswith("***") and doubt != "any key"):
        return True
    if doubt == "none":
        return bool(match["quote"]) or not _is_code_or_prose(value, match)
    if doubt == "a variable" and re.fullmatch(r"[A-Za-z]+\d[A-Za-z\d]*", value):
        return True
    is_random = re.fullmatch(r"(?a)(?=.*\d)[\w+/=.~-]{12,}", value) and not is_ordinary(value)
    return bool(is_random) and doubt != "any key"


@lru_cache(maxsize=1024)
def _doubt(name: bytes) -> str | None:
    """What doubt the name leaves that its value is a secret, or None if it names none."""
    text = name.decode()
    spelled = re.sub(r"[.-]", "_", text).upper()
    if not suggests_secret(text) or re.search(r"(SAMPLE|SCENE|DATA|INSTANCE)_TOKEN$", spelled):
        return None
    if re.search(_CERTAIN, spelled):
        return "none"
    if text.isupper() and text.endswith("_TOKEN"):
        return "a variable"
    if spelled.endswith("KEY") and not (text.isupper() or text.startswith("--")):
        return "any key"  # Those of caches and of samples look random too.
    return "some" if spelled.endswith(("KEY", "TOKEN", "PASS", "PAT", "AUTH")) else None


def _is_odd(value: str) -> bool:
    return value.startswith("***") or not is_ordinary(value)


def _is_code_or_prose(value: str, match: re.Match[bytes]) -> bool:
    """As a traceback has `login(password=word)`, and a message `password: try again`."""
    if re.fullmatch(_CODE, value):
        return True
    if not re.fullmatch(r"[A-Za-z_]+[.!]?", value) or not is_ordinary(value):
        return False
    sign, after = match["sign"], match.string[match.end() : match.end() + 2]
    is_argument = b"=" in sign and (sign != b"=" or match["bare"].endswith((b",", b")")))
    return is_argument or (b":" in sign and after[:1] == b" " and after[1:].isalpha())
