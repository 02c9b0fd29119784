"""What lets a secret be recognised in a log by somebody who doesn't have it."""

from __future__ import annotations

import json
import re
from functools import lru_cache
from itertools import chain
from typing import Any, Iterable, Iterator, NamedTuple

from .secret_names import is_ordinary

SHORTEST = 6  # A shorter value would mask ordinary words and numbers.
IN_KEYS = bytes(byte for byte in range(128) if chr(byte).isalnum()) + b"_+/=.-"
_MOST = 512
_SHORTEST_HALF = 20  # Beside its sample, 16 digits of hex are left to guess from its fingerprint.
_SHORTEST_HALVED = 32
_SHELL_QUOTES = ("'\\''", "'\"'\"'")  # A quote between quotes.
_COMMON = frozenset(b"abcdefghilmnoprstuy0123456789 .-_/=:")


class Fingerprint(NamedTuple):
    """A log is searched for the few bytes of `sample`, and only what surrounds them is hashed."""

    sample: bytes
    offset: int  # Of the sample in the value.
    length: int
    salt: bytes
    digest: bytes

    def __str__(self) -> str:
        sizes = f"{self.offset}:{self.length}"
        return f"{self.sample.hex()}:{sizes}:{self.salt.hex()}:{self.digest.hex()}"

    @classmethod
    def parse(cls, text: str) -> Fingerprint:
        """Raises ValueError."""
        sample, offset, length, salt, digest = text.split(":")
        read = bytes.fromhex
        found = cls(read(sample), int(offset), int(length), read(salt), read(digest))
        if not 3 <= len(found.sample) < SHORTEST <= found.length or found.offset < 0:
            raise ValueError("no secret has this fingerprint")
        return found

    def may_begin_with(self, half: bytes) -> bool:
        return len(half) == _half_of(self.length) and half.startswith(self.sample, self.offset)

    def matches(self, value: bytes) -> bool:
        return _digest(self.salt, value) == self.digest


def raw(text: str) -> bytes:
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return text.encode("utf-8", "replace")


def printed_forms(values: Iterable[str]) -> set[bytes]:
    """Line by line: as they are, and as Python, JSON, URLs and shells quote them."""
    return {raw(form) for line in _lines(values) for form in _forms(line)}


def halves(value: bytes) -> Iterator[tuple[bytes, range]]:
    """Of a key that is cut short or wrapped, one stays whole. Each comes with its own places."""
    size = _half_of(len(value))
    if size and not value.strip(IN_KEYS):
        shared = max(0, 2 * size - len(value))
        both = ((value[:size], range(size - shared)), (value[-size:], range(shared, size)))
        yield from (each for each in both if not is_ordinary(each[0].decode()))


def _half_of(length: int) -> int:
    return max(_SHORTEST_HALF, length // 2) if length >= _SHORTEST_HALVED else 0


def _lines(values: Iterable[str]) -> set[str]:
    lines = {line.strip() for value in values for line in value.splitlines()}
    return {line for line in lines if len(raw(line)) >= SHORTEST}


def _forms(line: str) -> Iterator[str]:
    yield line
    if not re.fullmatch(r"(?a)[\w.-]*", line):
        yield from _quoted(line)


def _quoted(line: str) -> Iterator[str]:
    in_json = json.dumps(line)[1:-1]
    yield from (in_json, in_json.replace("/", "\\/"), json.dumps(in_json)[1:-1])
    yield json.dumps(line, ensure_ascii=False)[1:-1]
    yield from (repr(line)[1:-1], repr(f'"{line}')[2:-1], repr(raw(line))[2:-1])
    yield from (line.replace("'", quote) for quote in _SHELL_QUOTES)
    in_url = re.sub(rb"[^\w.~-]", lambda byte: b"%%%02X" % ord(byte[0]), raw(line)).decode()
    yield from (in_url, in_url.replace("%2F", "/"), in_url.replace("%20", "+"))
    yield re.sub("%..", lambda code: code[0].lower(), in_url)
    yield in_url.replace("%", "%25")


def fingerprints(values: Iterable[str], salt: str) -> list[str]:
    """Base64 and hex need none of their own, for their samples follow from the value's."""
    lines = sorted(_lines(values), key=lambda line: (len(line), line))
    each = [list(_of_forms(line, bytes.fromhex(salt))) for line in lines[:_MOST]]
    plain_first = chain((forms[0] for forms in each), *each)
    return list(dict.fromkeys(map(str, plain_first)))[:_MOST]


def _of_forms(line: str, salt: bytes) -> Iterator[Fingerprint]:
    """All samples are from one place in each half, or together they would spell it out."""
    value = raw(line)
    size = 4 if len(value) >= 12 else 3
    parts = [(half, _rarest(half, places, size)) for half, places in halves(value)]
    if parts:  # A sample of its own would give away more.
        start = value.index(parts[0][0]) + parts[0][1]
    else:
        start = _rarest(value, range(len(value)), size)
    before = value[:start].decode("utf-8", "ignore")
    offsets = (start, *(len(raw(form)) for form in _quoted(before)))
    for form, offset in zip(map(raw, _forms(line)), offsets):
        offset = start if form == value else min(offset, len(form) - size)
        sample = form[offset : offset + size]
        yield Fingerprint(sample, offset, len(form), salt, _digest(salt, form))
    for half, start in parts:
        yield Fingerprint(half[start : start + size], start, len(half), salt, _digest(salt, half))


def _rarest(value: bytes, places: range, size: int) -> int:
    return max(places[: 1 - size][:64], key=lambda start: _rarity(value[start : start + size]))


def _rarity(sample: bytes) -> int:
    """Logs are words and numbers. A sample that is neither is seldom found in vain."""
    changes = sum((sample[n] > 64) != (sample[n - 1] > 64) for n in range(1, len(sample)))
    return changes + len(set(sample)) + sum(byte not in _COMMON for byte in sample)


def _digest(salt: bytes, value: bytes) -> bytes:
    digest: bytes = _blake2b()(salt + value, digest_size=8).digest()
    return digest


@lru_cache(maxsize=None)
def _blake2b() -> Any:
    from hashlib import blake2b  # It loads OpenSSL, which a node without secrets is spared.

    return blake2b
