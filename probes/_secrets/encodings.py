"""How a secret looks in hex and base64, and how it is read back from around a sample of it."""

from __future__ import annotations

from binascii import a2b_base64, a2b_hex, b2a_base64
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from .._node.common.fingerprints import Fingerprint

_TO_URL_SAFE, _FROM_URL_SAFE = bytes.maketrans(b"+/", b"-_"), bytes.maketrans(b"-_", b"+/")

# Takes how many bytes before the sample to begin, and how many to read.
_Read = Callable[[int, int], bytes]
_Decoder = Callable[[_Read, int, int], bytes]
Decoders = tuple[_Decoder, ...]  # The outermost first.


def encodings(value: bytes) -> Iterator[tuple[bytes, Decoders]]:
    """Also inside base64 once more, as Kubernetes keeps a registry's login."""
    in_hex = value.hex().encode()
    for form, inner in ((in_hex, _from_hex), (in_hex.upper(), _from_hex), *_in_base64(value)):
        yield form, (inner,)
        yield from ((again, (outer, inner)) for again, outer in _in_base64(form))


def _in_base64(value: bytes) -> Iterator[tuple[bytes, _Decoder]]:
    """Only the characters that nothing around the value changes."""
    for shift, decoder in enumerate(_FROM_BASE64):
        whole = b2a_base64(bytes(shift) + value, newline=False)
        own = whole[shift + bool(shift) : (shift + len(value)) * 4 // 3]
        yield from ((form, decoder) for form in {own, own.translate(_TO_URL_SAFE)})


def _as_it_is(data: bytes, at: int, before: int, size: int) -> bytes:
    return data[at - before : at - before + size]


def _from_hex(read: _Read, before: int, size: int) -> bytes:
    return a2b_hex(read(2 * before, 2 * size))


def _from_base64(shift: int, read: _Read, before: int, size: int) -> bytes:
    groups, skipped = divmod(shift - before, 3)
    text = read(shift + bool(shift) - 4 * groups, ((skipped + size) * 4 + 2) // 3)
    return a2b_base64(text.translate(_FROM_URL_SAFE) + b"==")[skipped : skipped + size]


_FROM_BASE64 = [partial(_from_base64, shift) for shift in range(3)]


def candidates(
    data: bytes, places: list[int], wanted: Fingerprint, ways: Iterable[Decoders]
) -> set[bytes]:
    """What may be the fingerprint's value, around each place of its sample."""
    found = set()
    for decoders in set(ways):
        for at in places:
            read: _Read = partial(_as_it_is, data, at)
            for decoder in decoders:
                read = partial(decoder, read)
            try:  # `suppress` would cost more than the reading.
                found.add(read(wanted.offset, wanted.length))
            except ValueError:
                continue
    return found
