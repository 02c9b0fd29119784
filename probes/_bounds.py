"""Bounded types, for every field that a node sends. msgspec checks the bounds as it decodes."""

from collections.abc import Mapping
from typing import Annotated, TypeVar

from msgspec import Meta

_T = TypeVar("_T")
MAX_RANKS = 1 << 18
MAX_GPUS = 128
MAX_ITEMS = 1024
MAX_NUMBER = (1 << 63) - 1
_PRINTABLE = r"\A[^\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]*\Z"

Int = Annotated[int, Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]
Count = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
Float = Annotated[float, Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]
Name = Annotated[str, Meta(max_length=1024, pattern=_PRINTABLE)]  # Safe to print.
Text = Annotated[str, Meta(max_length=64 << 10)]  # May hold control codes, as a path may.
Items = Annotated[tuple[_T, ...], Meta(max_length=MAX_ITEMS)]
Listed = Annotated[list[_T], Meta(max_length=MAX_ITEMS)]
ManyItems = Annotated[tuple[_T, ...], Meta(max_length=MAX_RANKS)]  # As one for each rank or host.
Gpus = Annotated[tuple[_T, ...], Meta(max_length=MAX_GPUS)]
ByName = Annotated[Mapping[Name, _T], Meta(max_length=MAX_ITEMS)]
