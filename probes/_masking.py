"""Takes secrets out of what is shown: by their values, and finds those that text spells out."""

from __future__ import annotations

import json
import re
from binascii import b2a_base64
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any

from ._node.common.fingerprints import IN_KEYS, SHORTEST, Fingerprint, halves, printed_forms, raw
from ._node.common.secret_names import KNOWN_KEY, is_ordinary, names_secret, suggests_secret
from ._secrets.encodings import Decoders, candidates, encodings
from ._secrets.labels import labelled

MASK = "***"
_LONG_VALUE = 128
_LONGEST_SOURCE_LINE = 2000
_BLANK = b"***~~~"  # In a stored log, more tildes fill a secret's place.
_CUTS = (b"\n", "…".encode())
# The fields of an event that hold free text. The others name things, and must go on matching.
_FREE_TEXT = frozenset(
    ("summary", "text", "title", "instructions", "reason", "error", "no_retry", "value",
     "command", "changes", "argv", "client")
)  # fmt: skip

# Compiled at first use, because `ls` and `status` need none of them.
_NAMED = r"""(?<![\w.-])(?:(?P<option>--[\w.-]+) +(?![-=:])|(?P<name>[\w.-]+)["']? ?[=:] ?)"""
_VALUE = r"""("[^"\n]+"|'[^'\n]+'|\[\w+\]|[^\s,;'"&)}\]]+)"""
_BY_SHAPE = (
    r"(?i)(?:://[^\s/:@]{1,100}:)(?P<password>[^\s/@]+)(?=@)"
    r"|\b(?:Bearer|Basic) (?P<header>[\w.~+/=-]{12,})"
    r"|[?&](?:X-Amz-)?(?:Signature|sig)=(?P<signature>[^\s&]+)"
    rf"|(?-i:\b(?P<key>{KNOWN_KEY}))"
)
_JSON_TEXT = rb'("(?:message|tail)": ?")((?:[^"\\]+|\\.)*)'
_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"
_BASE64_LINE = 76
_MOST_AT_ONCE, _MOST_PASSES = (
    60,
    8,
)  # For so few patterns the search has SIMD, and is far faster.
_SHORTEST_ENCODED_PART = 12  # Fewer digits of hex could be any number.


class _Search:
    """For the ends of the values and the samples of the fingerprints."""

    def __init__(self, values: dict[bytes, int], unseen: Iterable[Fingerprint]) -> None:
        from ahocorasick_rs import BytesAhoCorasick, MatchKind

        self.values: dict[bytes, list[bytes]] = {}
        self.unseen: dict[bytes, dict[Fingerprint, list[Decoders]]] = {}
        for value, part in values.items():
            for end in (value[:part], value[-part:]):
                self.values.setdefault(end, []).append(value)
        for wanted in unseen:
            for sample, decoders in ((wanted.sample, ()), *encodings(wanted.sample)):
                self.unseen.setdefault(sample, {}).setdefault(wanted, []).append(decoders)
        self._all = list({*self.values, *self.unseen})
        size = _MOST_AT_ONCE if len(self._all) <= _MOST_PASSES * _MOST_AT_ONCE else len(self._all)
        self._quick = [
            BytesAhoCorasick(self._all[first : first + size], MatchKind.LeftmostLongest)
            for first in range(0, len(self._all), size)
        ]
        self._overlapping = BytesAhoCorasick(self._all)

    def places_in(self, data: bytes) -> dict[bytes, list[int]]:
        found: dict[bytes, list[int]] = {}
        # Only a slower pass finds overlaps.
        if any(quick.find_matches_as_indexes(data) for quick in self._quick):
            for index, at, _ in self._overlapping.find_matches_as_indexes(data, overlapping=True):
                found.setdefault(self._all[index], []).append(at)
        return found


class Secrets:
    """Known values, fingerprints, and what a line labels as a secret.

    A fingerprint's value is known once it has been seen whole, be it encoded.
    """

    def __init__(self, values: Iterable[str] = ()) -> None:
        values = set(values)
        self._short = {value for value in values if len(value) < SHORTEST}
        self._values: dict[bytes, int] = {}  # With the length of the shortest part that counts.
        self._expected: set[str] = set()
        self._unseen: set[Fingerprint] = set()
        self._search: _Search | None = None
        self._learn(printed_forms(values))

    def __bool__(self) -> bool:
        """Whether it has a value or a fingerprint."""
        self._catch_up()
        return bool(self._values or self._unseen)

    def _catch_up(self) -> None:
        """For those whose fingerprints come later."""

    def expect(self, fingerprints: Iterable[str]) -> None:
        for text in set(fingerprints) - self._expected:
            self._expected.add(text)
            with suppress(ValueError):
                wanted = Fingerprint.parse(text)
                if not any(len(v) == wanted.length and wanted.matches(v) for v in self._values):
                    self._unseen.add(wanted)
                    self._search = None

    def recognise(self, data: bytes) -> list[bytes]:
        """The values of which it has the beginning or the end, longest first."""
        if not self:
            return []
        search = self._search = self._search or _Search(self._values, self._unseen)
        if not (places := search.places_in(data)):
            return []
        seen = {
            wanted: value
            for sample in places.keys() & search.unseen
            for wanted, ways in search.unseen[sample].items()
            for value in candidates(data, places[sample], wanted, ways)
            if wanted.matches(value)
        }
        if seen:
            self._unseen -= seen.keys()
            self._learn(seen.values())
            return self.recognise(data)
        present = {value for end in places for value in search.values.get(end, ())}
        return sorted(present, key=lambda value: (-len(value), value))

    def _learn(self, values: Iterable[bytes]) -> None:
        for value in (value for value in values if len(value) >= SHORTEST):
            self._values[value] = SHORTEST
            forms = [form for form, _ in (*encodings(value), *halves(value))]
            whole = b2a_base64(value)[: len(value) * 4 // 3]  # As the `base64` program breaks it.
            forms += (whole[n : n + _BASE64_LINE] for n in range(0, len(whole), _BASE64_LINE))
            for form in (form for form in forms if len(form) > SHORTEST):
                self._values.setdefault(form, _SHORTEST_ENCODED_PART)
        self._search = None

    def mask_bytes(self, chunk: bytes) -> bytes:
        """Also the part of a value that stands at either end, where a long line was split."""
        return self._masked(chunk, ())

    def mask(self, text: str) -> str:
        """Also the part of a value that is left where a summary or a quote was cut short."""
        data = self._masked(before := raw(text), _CUTS)
        return text if data == before else data.decode("utf-8", "replace")

    def _masked(self, data: bytes, cuts: tuple[bytes, ...]) -> bytes:
        data = _shortened(data)
        for present in _wholes_then_parts(self.recognise(data)):
            for value in present:
                data = data.replace(value, b"***")
            for value in present:
                part = self._values[value]
                data = _without_tail(value, part, _without_head(value, part, data, cuts), cuts)
        places = labelled(data, self._short)
        return _replaced(data, places, lambda _: b"***") if places else data

    def mask_fields(self, fields: Any) -> Any:
        return with_free_text(fields, self.mask)

    def blank(self, chunk: bytes) -> bytes:
        """For a log that is stored. It keeps its length, because places in it are offsets.

        A value of plain words or numbers stays where nothing labels it, since the job may well
        mean something else by it.
        """
        for present in _wholes_then_parts(self.recognise(chunk)):
            for value in present:
                if self._values[value] != SHORTEST or not _is_plain(value):
                    # A first half waits for the rest of its word, to be overwritten with it.
                    end = len(chunk.rstrip(IN_KEYS) if self._is_first_half(value) else chunk)
                    chunk = chunk[:end].replace(value, _filler(len(value))) + chunk[end:]
            for value in present:  # Its beginning, where a line was cut short.
                for start, end in _heads(value, self._values[value], chunk):
                    if chunk.startswith(_CUTS, end) and not _is_plain(chunk[start:end]):
                        chunk = chunk[:start] + _filler(end - start) + chunk[end:]
        places = labelled(chunk, self._short)
        if not places or places[-1][1] < len(chunk):
            return _replaced(chunk, places, _filler) if places else chunk
        # The last may go on, which a star at its end says. It may yet turn out to be `None`.
        if re.fullmatch(rb"[A-Za-z_.]+", chunk[places[-1][0] :]):
            return _replaced(chunk, places[:-1], _filler)
        return _replaced(chunk, places, _filler)[:-1] + b"*"

    def _is_first_half(self, part: bytes) -> bool:
        return any(whole != part and whole.startswith(part) for whole in self._values) or any(
            wanted.may_begin_with(part) for wanted in self._unseen
        )

    def wipe(self, encoded: bytes) -> bytes:
        """JSON, which keeps its length."""
        self.recognise(encoded)
        for value, part in self._values.items():
            escaped = json.dumps(value.decode("utf-8", "surrogateescape"))[1:-1].encode()
            for form in {escaped, value}:  # The value may have been seen only as JSON has it.
                if form[:part] in encoded or form[-part:] in encoded:
                    encoded = re.sub(_JSON_TEXT, partial(_starred, form, part), encoded)

        def unlabelled(field: re.Match[bytes]) -> bytes:
            return field[1] + _replaced(field[2], labelled(field[2], self._short), _filler)

        return re.sub(_JSON_TEXT, unlabelled, encoded)


def _wholes_then_parts(values: list[bytes]) -> Iterator[list[bytes]]:
    """A half that went first would hide that a longer beginning of its value runs into a cut."""
    if values:
        parts = [part for part in values if sum(part in value for value in values) > 1]
        yield from ([value for value in values if value not in parts], parts)


def _is_plain(value: bytes) -> bool:
    return not re.search(rb"[^\w ./:,-]", value) and is_ordinary(value.decode())


def _filler(size: int) -> bytes:
    return _BLANK.ljust(size, b"~") if size >= len(_BLANK) else b"*" * size


def _replaced(data: bytes, places: list[tuple[int, int]], fill: Callable[[int], bytes]) -> bytes:
    pieces: list[bytes] = []
    passed = 0
    for start, end in places:
        pieces += (data[passed:start], fill(end - start))
        passed = end
    return b"".join([*pieces, data[passed:]])


def _shortened(data: bytes) -> bytes:
    return re.sub(rb"\*\*\*~{3,}(?:\*(?!\*))?", b"***", data) if _BLANK[-1] in data else data


def _heads(value: bytes, part: int, data: bytes) -> Iterator[tuple[int, int]]:
    """Where it has a beginning of the value, of at least `part` bytes."""
    start = -1
    while (start := data.find(value[:part], start + 1)) >= 0:
        yield start, start + sum(takewhile(bool, map(eq, value, data[start : start + len(value)])))


def _starred(value: bytes, part: int, field: re.Match[bytes]) -> bytes:
    """Also its parts, where a line or the text itself was cut short."""
    text = field[2].replace(value, b"*" * len(value))
    parts = [
        (start, end)
        for start, end in _heads(value, part, text)
        if end == len(text) or text.startswith((b"\\n", b"\\u2026"), end)
    ]
    parts += (
        (0, end - start) for start, end in _heads(value[::-1], part, text[::-1]) if end == len(text)
    )
    for start, end in parts:
        # Half an escape would be no JSON.
        if not re.search(rb"\\(u.{0,3})?$", text[:start]) and b"\\" not in text[start:end]:
            text = text[:start] + b"*" * (end - start) + text[end:]
    return field[1] + text


def with_free_text(fields: Any, change: Callable[[str], str], is_free_text: bool = False) -> Any:
    """An event with its free text changed, at any depth."""
    if isinstance(fields, dict):
        return {k: with_free_text(v, change, k in _FREE_TEXT) for k, v in fields.items()}
    if isinstance(fields, list | tuple):
        return [with_free_text(item, change, is_free_text) for item in fields]
    return change(fields) if is_free_text and isinstance(fields, str) else fields


def _without_head(value: bytes, part: int, data: bytes, cuts: tuple[bytes, ...]) -> bytes:
    """A beginning of the value that runs into a cut, or into the end."""
    pieces, passed = [], 0
    for start, end in _heads(value, part, data):
        if start >= passed and (end == len(data) or data.startswith(cuts, end)):
            pieces.append(data[passed:start])
            passed = end
    return b"***".join([*pieces, data[passed:]])


def _without_tail(value: bytes, part: int, data: bytes, cuts: tuple[bytes, ...]) -> bytes:
    if value[-part:] not in data:
        return data
    return _without_head(value[::-1], part, data[::-1], tuple(cut[::-1] for cut in cuts))[::-1]


def spans(text: str) -> Iterator[tuple[int, int]]:
    """Where it has a secret that its name, its option or its own shape gives away."""
    found = [match.span(match.lastgroup or 0) for match in re.finditer(_BY_SHAPE, text)]
    passed = 0
    for named in re.finditer(_NAMED, text):
        name = named["option"] or named["name"]
        is_open = named.start() >= passed and suggests_secret(name)
        if value := is_open and re.compile(_VALUE).match(text, named.end()):
            if value[0] != MASK and names_secret(name, value[0].strip("'\"")):
                found.append(value.span())
            if len(value[0]) > _LONG_VALUE:  # Or each name within it would have it read again.
                passed = value.end()
    reached = 0
    for start, end in sorted(found, key=lambda span: (span[0], -span[1])):
        if end > reached:
            yield max(start, reached), end
            reached = end


def mask_by_look(text: str) -> str:
    """Whatever merely looks like a secret."""
    text = re.sub(_PRIVATE_KEY, MASK, text)
    return _without(text, spans(text))


def _without(text: str, found: Iterable[tuple[int, int]]) -> str:
    pieces, passed = [], 0
    for start, end in sorted(found):
        if start >= passed:
            pieces.append(text[passed:start])
        passed = max(passed, end)
    return MASK.join([*pieces, text[passed:]])


def mask_source(text: str, is_python: bool) -> str:
    """As `mask_by_look`, for code: `token = next(it)` stays, and `env["TOKEN"] = "…"` doesn't."""

    def masked(line: str) -> str:
        if len(line) > _LONGEST_SOURCE_LINE:
            return mask_by_look(line)
        found = [span for span in spans(line) if not (is_python and _is_expression(line, *span))]
        return _without(line, [*found, *_literals_after_a_name(line)])

    return "\n".join(map(masked, re.sub(_PRIVATE_KEY, MASK, text).split("\n")))


def _is_expression(line: str, start: int, end: int) -> bool:
    before, value = line[:start], line[start:end]
    is_quoted = before.count('"') % 2 or before.count("'") % 2 or value[0] in "\"'"
    return not is_quoted and "#" not in before and is_ordinary(value.partition("(")[0])


def _literals_after_a_name(line: str) -> Iterator[tuple[int, int]]:
    """As in `api_key: str = "…"` and `getenv("HF_TOKEN", "…")`. A subscript only names a thing."""
    name = next((m for m in re.finditer(r"[\w-]+", line) if suggests_secret(m[0])), None)
    for literal in re.finditer(r"""(["'])(.*?)(?:\1|$)""", line) if name else ():
        (start, end), value = literal.span(2), literal[2]
        is_a_name = line[: literal.start()].endswith("[") or re.fullmatch(r"[A-Z_]+|--.*", value)
        is_later = name and start > name.end() and " " not in value
        if name and is_later and not is_a_name and names_secret(name[0], value):
            yield start, end
