"""What lets a secret be recognised in a log by somebody who doesn't have it."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any, Iterable, Iterator, NamedTuple

SHORTEST = 6  # A shorter value would mask ordinary words and numbers.
_MOST = 512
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

    def matches(self, value: bytes) -> bool:
        return _digest(self.salt, value) == self.digest


def raw(text: str) -> bytes:
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return text.encode("utf-8", "replace")


def printed_forms(values: Iterable[str]) -> set[bytes]:
    """Line by line: as they are, and as Python, JSON and shells quote them."""
    forms = (raw(form) for value in set(values) for form in _forms(value))
    return {form for form in forms if len(form) >= SHORTEST}


def _forms(value: str) -> Iterator[str]:
    for line in map(str.strip, value.splitlines()):
        yield from (line, json.dumps(line)[1:-1], *(line.replace("'", q) for q in _SHELL_QUOTES))
        yield from (repr(line)[1:-1], repr(f'"{line}')[2:-1])


def fingerprints(values: Iterable[str], salt: str) -> list[str]:
    forms = sorted(printed_forms(values), key=lambda form: (len(form), form))[:_MOST]
    return [str(_fingerprint(form, bytes.fromhex(salt))) for form in forms]


def _fingerprint(value: bytes, salt: bytes) -> Fingerprint:
    size = 4 if len(value) >= 12 else 3
    starts = range(min(len(value) - size + 1, 64))
    offset = max(starts, key=lambda start: _rarity(value[start : start + size]))
    return Fingerprint(
        value[offset : offset + size], offset, len(value), salt, _digest(salt, value)
    )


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
